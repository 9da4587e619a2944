"""Builds the wheel with maturin, after putting the `fedferry` program where the wheel's scripts go."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin

PACKAGE = Path(__file__).resolve().parents[1]
SCRIPTS = PACKAGE / "wheel-data/scripts"
# That of RHEL 8.
OLDEST_GLIBC = "2.28"


def build_wheel(
    wheel_directory: str, config_settings: dict[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    """`--config-settings profile=dev` makes a wheel that is quicker to build and slower to run.

    `target=aarch64-unknown-linux-gnu` makes one for any Linux on that processor. It needs cargo-zigbuild and zig.
    """
    if not shutil.which("cargo"):
        raise SystemExit("building fedferry needs Rust; install it from https://rustup.rs, or install a wheel")
    settings = config_settings or {}
    profile = settings.get("profile", "dist")
    cargo, for_maturin = ["cargo", "build"], f"--profile {profile}"
    if target := settings.get("target"):
        cargo = ["cargo", "zigbuild", "--target", f"{target}.{OLDEST_GLIBC}"]
        for_maturin += f" --zig --target {target} --compatibility manylinux_{OLDEST_GLIBC.replace('.', '_')}"
    os.environ["MATURIN_PEP517_ARGS"] = f"{for_maturin} {os.environ.get('MATURIN_PEP517_ARGS', '')}"
    wheels = Path(wheel_directory).resolve()
    # A source distribution is the whole workspace, and is built from its top.
    with contextlib.chdir(PACKAGE):
        program = _build_program([*cargo, "--profile", profile])
        SCRIPTS.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copy(program, SCRIPTS)
            return str(maturin.build_wheel(str(wheels), None, metadata_directory))
        finally:
            shutil.rmtree(SCRIPTS.parent)


def _build_program(cargo: list[str]) -> str:
    command = [*cargo, "--locked", "--package", "fedferry-node", "--message-format=json-render-diagnostics"]
    built = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    return next(str(path) for line in built.stdout.splitlines() if (path := json.loads(line).get("executable")))
