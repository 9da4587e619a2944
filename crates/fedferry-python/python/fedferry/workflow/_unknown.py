"""A number that cannot be worked out any more."""

from __future__ import annotations

from numbers import Real
from typing import NoReturn

from fedferry._native import Error


class Unknown:
    """A new `norm()` or `dot()` amid finished steps, whose models are gone. It lets a script gain a curve and go on.

    It can be logged, printed and used in sums. Anything that could decide the script's course raises `cause`.
    """

    def __init__(self, cause: str) -> None:
        self._cause = cause

    def _refuse(self, *_: object) -> NoReturn:
        raise Error(self._cause)

    def _spread(self, other: object = 0) -> Unknown:
        return self if isinstance(other, Real | Unknown) else self._refuse()

    def __array_ufunc__(self, *_: object) -> Unknown:
        return self

    def __format__(self, _: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return "unknown"

    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __neg__ = __abs__ = __round__ = _spread
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = _spread
    __float__ = __int__ = __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
