"""Between safetensors files and dicts of NumPy arrays or torch tensors."""

from __future__ import annotations

import mmap
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedferry import _native

# By their names in safetensors. NumPy and torch spell these alike.
COMMON = {"BOOL": "bool", "F16": "float16", "F32": "float32", "F64": "float64", "C64": "complex64"}
COMMON |= {f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
# NumPy lacks these, so it gets their bytes in a field that has the dtype's name.
TORCH_ONLY = {
    "BF16": "bfloat16",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F4": "float4_e2m1fn_x2",
}
# The bits of those whose values share bytes.
PACKED = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
SPELLINGS = COMMON | TORCH_ONLY
DTYPES = {spelling: dtype for dtype, spelling in SPELLINGS.items()}
COMPARED_AT_ONCE = 1 << 20


class Info(NamedTuple):
    dtype: str
    shape: list[int]
    size: int


@dataclass
class Layout:
    tensors: dict[str, Info] = field(default_factory=dict)
    metadata: dict[str, str] | None = None
    frozen: set[str] = field(default_factory=set)


def load(path: Path, frozen: Path | None, as_torch: bool) -> tuple[dict[str, Any], Layout]:
    """The tensors of a task, whose frozen ones may be in a file of their own."""
    params, layout = _map(path, as_torch)
    if frozen:
        more, their_layout = _map(frozen, as_torch)
        params |= more
        layout.tensors |= their_layout.tensors
        layout.frozen = set(more)
    return {name: params[name] for name in sorted(params, key=_in_layer_order)}, layout


class ModelFile:
    """The mapping is private, so writing to a tensor copies its pages and leaves the file alone."""

    def __init__(self, path: Path) -> None:
        listed, metadata = _native.read_layout(path)
        with path.open("rb") as file:
            if _native.can_map(path):
                self._data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
            else:
                # The site may remove it from another machine, and touching a mapping would then end the trainer.
                self._data = np.fromfile(file, np.uint8)
        self.layout = Layout({name: Info(dtype, shape, size) for name, dtype, shape, _, size in listed}, metadata)
        self._starts = {name: start for name, _, _, start, _ in listed}

    def tensor(self, name: str, as_torch: bool) -> Any:
        info, start = self.layout.tensors[name], self._starts[name]
        return _typed(self._data[start : start + info.size], info, as_torch)

    def holds(self, name: str, tensor: Any) -> bool:
        """Whether it has just this tensor, with the same dtype and bytes."""
        info, start = self.layout.tensors[name], self._starts[name]
        if describe(name, tensor, info) != (info.dtype, info.shape):
            return False
        ours, theirs = self._data[start : start + info.size], bytes_of(tensor)
        pieces = (slice(at, at + COMPARED_AT_ONCE) for at in range(0, info.size, COMPARED_AT_ONCE))
        return all(np.array_equal(ours[piece], theirs[piece]) for piece in pieces)


def _map(path: Path, as_torch: bool) -> tuple[dict[str, Any], Layout]:
    file = ModelFile(path)
    return {name: file.tensor(name, as_torch) for name in file.layout.tensors}, file.layout


def _in_layer_order(name: str) -> list[tuple[int, str]]:
    """Sorts `arr_2` before `arr_10`."""
    return [(len(part) * (index % 2), part) for index, part in enumerate(re.split(r"([0-9]+)", name))]


def _typed(raw: Any, info: Info, as_torch: bool) -> Any:
    shape = info.shape
    if bits := PACKED.get(info.dtype):
        shape = [*shape[:-1], shape[-1] * bits // 8] if shape[-1] * bits % 8 == 0 else [info.size]
    if as_torch:
        import torch

        if dtype := getattr(torch, SPELLINGS.get(info.dtype, ""), None):
            return torch.frombuffer(raw, dtype=dtype).reshape(shape) if info.size else torch.empty(shape, dtype=dtype)
    if info.dtype in COMMON:
        return raw.view(COMMON[info.dtype]).reshape(shape)
    advice = '; to compute with them, set format = "pytorch"' * (not as_torch)
    warnings.warn(f"NumPy has no {info.dtype}, so such tensors come as their bytes{advice}", stacklevel=1)
    return raw.view([(info.dtype, "<u2" if info.dtype == "BF16" else "u1")]).reshape(shape)


def save(
    path: Path, params: Mapping[Any, Any], given: Layout, frozen: ModelFile | None = None, keeps_tied: bool = False
) -> None:
    """Writes a result of the model `given`. At most one tensor is copied at a time.

    Of its frozen tensors, only those are written that differ from the file `frozen`, for the site to judge.
    """
    tensors = flat(params, given)
    if not keeps_tied:
        # A model file holds tied weights under one name, and a state dict under all of them.
        expected = {_place(tensor) for name, tensor in tensors.items() if name in given.tensors}
        tensors = {name: it for name, it in tensors.items() if name in given.tensors or _place(it) not in expected}
    # The site needs the frozen tensors only to tell whether a name that it does not know is tied to one of them.
    if tensors.keys() <= given.tensors.keys():
        for name in given.frozen & tensors.keys():
            if frozen is None or frozen.holds(name, tensors[name]):
                del tensors[name]

    described = [(name, *describe(name, tensor, given.tensors.get(name))) for name, tensor in tensors.items()]
    writer = _native.Writer(path, described, given.metadata)
    for name in writer.names:
        writer.write(bytes_of(tensors[name]))
    writer.finish()


def flat(params: Mapping[Any, Any], given: Layout) -> dict[str, Any]:
    """Each as an array or a torch tensor, with those of a nested dict under names such as `head/bias`."""
    tensors: dict[str, Any] = {}
    for name, value in _flattened(params, ""):
        if name in tensors:
            raise ValueError(f"params has two tensors that are named {name!r}")
        tensors[name] = as_tensor(name, value, given.tensors.get(name))
    return tensors


def to_numpy(tensors: list[tuple[str, str, list[int], bytearray]]) -> dict[str, Any]:
    """Of tensors that are each a name, dtype, shape and bytes. `bfloat16`, which NumPy lacks, comes as `float32`."""
    arrays = {}
    for name, dtype, shape, data in sorted(tensors, key=lambda tensor: _in_layer_order(tensor[0])):
        raw = np.frombuffer(data, np.uint8)
        if dtype == "BF16":
            arrays[name] = (raw.view("<u2").astype("<u4") << 16).view("<f4").reshape(shape)
        else:
            arrays[name] = _typed(raw, Info(dtype, shape, len(data)), as_torch=False)
    return arrays


def _flattened(params: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in params.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def as_tensor(name: str, value: Any, given: Info | None) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if isinstance(value, bool | int | float):
        # Python's numbers have no width, so they take the model's unless that would cut off a fraction.
        width = np.dtype(COMMON[given.dtype]) if given and given.dtype in COMMON else type(value)
        return np.asarray(value, width if np.can_cast(type(value), width, "same_kind") else None)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        if value.is_meta or value.layout != torch.strided or hasattr(value, "full_tensor"):
            raise TypeError(f"params[{name!r}] is sparse, sharded or has no data; send a dense tensor with all of it")
        return value.detach()
    raise TypeError(f"params[{name!r}] is a {type(value).__name__}, not a tensor, array or number; put it in meta")


def _place(tensor: Any) -> tuple[Any, ...]:
    if isinstance(tensor, np.ndarray):
        return tensor.ctypes.data, tensor.shape, tensor.strides, tensor.dtype
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def describe(name: str, tensor: Any, given: Info | None) -> tuple[str, list[int]]:
    if isinstance(tensor, np.ndarray):
        only_field = ",".join(tensor.dtype.names or ())
        dtype = only_field if only_field in TORCH_ONLY or only_field in PACKED else DTYPES.get(tensor.dtype.name)
    else:
        dtype = DTYPES.get(str(tensor.dtype).removeprefix("torch."))
    if dtype is None:
        raise TypeError(f"params[{name!r}] has the dtype {tensor.dtype}, which a model file cannot hold; convert it")
    shape = list(tensor.shape)
    if bits := PACKED.get(dtype):
        if given and (given.dtype, given.size) == (dtype, tensor.nbytes):
            return dtype, given.shape
        shape = [*shape[:-1], (shape or [1])[-1] * 8 // bits]
    return dtype, shape


def bytes_of(tensor: Any) -> Any:
    """Row-major and little-endian, with one copy at most."""
    if isinstance(tensor, np.ndarray):
        order = tensor.dtype.newbyteorder("<") if tensor.dtype.byteorder == ">" else tensor.dtype
        return np.ascontiguousarray(tensor, order).reshape(-1).view(np.uint8)
    torch = sys.modules["torch"]
    if tensor.numel() == 0:
        return b""
    if tensor.device.type != "cpu" or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        # NumPy's memory, since malloc cannot always reuse torch's aligned blocks, and the copies would pile up.
        copy = torch.from_numpy(np.empty(tensor.nbytes, np.uint8))
        tensor = copy.view(tensor.dtype).reshape(tensor.shape).copy_(tensor)
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
