"""Measures fedferry beside NVFlare, gloo and the machine's own limits. Run `cargo xtask bench`."""
