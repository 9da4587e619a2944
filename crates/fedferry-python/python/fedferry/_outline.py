"""The params and meta of an app of NVFlare's Client API. They travel as they are, with a stand-in for each tensor."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedferry import _native, _tensors

NAME, TYPE = "fedferry_tensor", "type"
# The names of the tensors in meta start with this.
META = "fedferry_meta"
# Stand-ins call the formats by these names.
TYPES = {"numpy": "numpy", "pytorch": "torch"}


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) or is_torch(value)


def fill(value: Any, file: _tensors.ModelFile, usual: str, forced: str | None = None) -> Any:
    """`value` with its tensors. Each has the type `forced`, or else the one in which it came, or else `usual`."""
    if isinstance(value, list):
        return [fill(item, file, usual) for item in value]
    if not isinstance(value, dict):
        return value
    if NAME not in value:
        return {key: fill(item, file, usual) for key, item in value.items()}
    wanted = forced or value[TYPE] or usual
    tensor = file.tensor(value[NAME], as_torch=wanted == "torch")
    return tensor[()] if wanted == "scalar" else tensor


@dataclass
class Difference:
    """Of two tensors of one type. It is worked out as it is written, so that only one is in memory at a time."""

    new: Any
    old: Any

    def values(self, part: Any = ...) -> Any:
        new = self.new[part]
        return _tensors.as_tensor("", (new.cpu() if is_torch(new) else new) - self.old[part], None)

    def sample(self) -> Any:
        """Has its dtype, and takes no memory."""
        return self.values(slice(0) if self.new.ndim else ...)


def difference(new: Any, old: Any, name: str = "params") -> Any:
    """Only what both have is kept, as in NVFlare."""
    if isinstance(new, Mapping) and isinstance(old, Mapping):
        if unknown := [key for key in new if key not in old]:
            warnings.warn(f"the difference leaves out what the task's {name} lack: {unknown}", stacklevel=1)
        common = {key: difference(new[key], old[key], f"{name}[{key!r}]") for key in old if key in new}
        if old and not common:
            raise ValueError(f"cannot send a difference: {name} has no name in common with the task's")
        return common
    if isinstance(new, list) and isinstance(old, list):
        return [difference(*pair, name) for pair in zip(new, old, strict=True)]
    if not is_tensor(new) and not is_tensor(old):
        return new - old
    new = (
        _tensors.as_tensor(name, new, None) if is_tensor(new) else np.asarray(new, np.result_type(np.asarray(old), new))
    )
    old = sys.modules["torch"].as_tensor(old) if is_torch(new) else np.asarray(old)
    if tuple(new.shape) != tuple(old.shape):
        shapes = f"{name} has the shape {tuple(new.shape)}, and the task's has {tuple(old.shape)}"
        raise ValueError(f"cannot send a difference: {shapes}")
    return Difference(new, old)


class Result:
    """Takes the tensors out of a result, and writes them to its file."""

    def __init__(self) -> None:
        self._tensors: dict[str, Any] = {}
        self._described: list[tuple[str, str, list[int]]] = []

    def of_params(self, params: Mapping[Any, Any], forced: str | None) -> dict[Any, Any]:
        """Only their top level gets the type `forced`, as in NVFlare."""
        return {key: self._outline(value, str(key), forced) for key, value in params.items()}

    def of_meta(self, meta: Mapping[Any, Any]) -> dict[Any, Any]:
        """A single number at its top level stays there, since the site reads the result's weight from it."""
        return {
            key: value if getattr(value, "ndim", None) == 0 else self._outline(value, f"{META}/{key}")
            for key, value in meta.items()
        }

    def _outline(self, value: Any, name: str, forced: str | None = None) -> Any:
        if isinstance(value, Mapping):
            return {key: self._outline(item, f"{name}/{key}") for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._outline(item, f"{name}/{index}") for index, item in enumerate(value)]
        if isinstance(value, np.generic) and name.startswith(f"{META}/"):
            return value
        if isinstance(value, Difference):
            sample, shape = value.sample(), value.new.shape
        elif is_torch(value) or (is_tensor(value) and value.dtype.kind not in "OSU"):
            value = _tensors.as_tensor(name, value, None)
            sample, shape = value, value.shape
        else:
            return value
        if name in self._tensors:
            raise ValueError(f"the result has two tensors that are named {name!r}")
        dtype, _ = _tensors.describe(name, sample, None)
        wanted = forced or ("torch" if is_torch(sample) else "numpy")
        if wanted == "numpy" and dtype not in _tensors.COMMON:
            advice = 'convert it, or export the job with server_expected_format="pytorch"'
            raise ValueError(f"{name!r} has the dtype {dtype}, which NumPy lacks; {advice}")
        self._tensors[name] = value
        self._described.append((name, dtype, list(shape)))
        return {NAME: name, TYPE: wanted}

    def write(self, path: Path) -> None:
        writer = _native.Writer(path, self._described, None)
        for name in writer.names:
            tensor = self._tensors[name]
            writer.write(_tensors.bytes_of(tensor.values() if isinstance(tensor, Difference) else tensor))
        writer.finish()
