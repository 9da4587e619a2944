"""A model as a workflow holds it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, cast

from fedferry import _native, _tensors
from fedferry.workflow._unknown import Unknown


class Model:
    """Tensors on the coordinator's disk, which never change. Arithmetic gives new ones, in `float32` at least."""

    # So that NumPy leaves `np.float64(2) * model` to this class.
    __array_ufunc__ = None

    def __init__(self, handle: _native.Handle) -> None:
        self._handle = handle

    def _before(self, sign: str, right: Model | float) -> Model:
        if isinstance(right, Model):
            return Model(self._handle.with_model(sign, right._handle))
        return Model(self._handle.with_number(sign, _number(right)))

    def _after(self, left: float, sign: str) -> Model:
        return Model(self._handle.after_number(_number(left), sign))

    def __add__(self, other: Model | float) -> Model:
        return self._before("+", other)

    def __sub__(self, other: Model | float) -> Model:
        return self._before("-", other)

    def __mul__(self, other: Model | float) -> Model:
        return self._before("*", other)

    def __truediv__(self, other: Model | float) -> Model:
        return self._before("/", other)

    def __radd__(self, other: float) -> Model:
        return self._after(other, "+")

    def __rsub__(self, other: float) -> Model:
        return self._after(other, "-")

    def __rmul__(self, other: float) -> Model:
        return self._after(other, "*")

    def __rtruediv__(self, other: float) -> Model:
        return self._after(other, "/")

    def __neg__(self) -> Model:
        return self * -1

    def __deepcopy__(self, _: Any) -> Model:
        return self

    def sqrt(self) -> Model:
        return Model(self._handle.sqrt())

    def norm(self) -> float:
        """The Euclidean length of all its values together."""
        return _measured(self._handle.norm)

    def dot(self, other: Model) -> float:
        return _measured(lambda: self._handle.dot(handle_of(other, "other")))

    def zeros_like(self) -> Model:
        return Model(self._handle.zeros_like())

    def select(self, patterns: str | Iterable[str]) -> Model:
        """The tensors whose whole names match any of the patterns, in which `*` stands for any text."""
        return Model(self._handle.select([patterns] if isinstance(patterns, str) else list(patterns)))

    def to_numpy(self) -> dict[str, Any]:
        """All its tensors, in this process's memory. The output folder keeps them too, for when the job goes on."""
        return _tensors.to_numpy(self._handle.tensors())


def _measured(measure: Callable[[], float]) -> float:
    try:
        return measure()
    except _native.ModelIsGone as error:
        return cast(float, Unknown(str(error)))


def _number(value: Any) -> float:
    if not isinstance(value, Real | Unknown):
        kind = type(value).__name__
        raise TypeError(f"a model goes with a number or a model, not a {kind}; job.from_numpy() makes a model")
    return float(value)


def handle_of(model: Any, what: str) -> _native.Handle:
    if not isinstance(model, Model):
        raise TypeError(f"{what} is a {type(model).__name__}, not a model; job.from_numpy() makes one of arrays")
    return model._handle
