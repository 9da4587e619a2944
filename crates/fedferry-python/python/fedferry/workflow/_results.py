"""What comes back from a step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, overload

from fedferry import _native
from fedferry.workflow._model import Model


@dataclass(frozen=True, eq=False)
class Result:
    """One site's answer. Its weight is 1 if no site has given one."""

    site: str
    weight: float
    metrics: dict[str, Any]
    meta: dict[str, Any]
    _has_model: bool = field(repr=False)
    _outputs: list[str] = field(repr=False)
    _all: _native.Results = field(repr=False)

    @property
    def model(self) -> Model | Any:
        """Its params, or None if it has sent none. A difference has been added to the model that was sent."""
        return Model(self._all.model(self.site, None)) if self._has_model else None

    @property
    def models(self) -> dict[str, Model]:
        """Its further models, by name."""
        return {name: Model(self._all.model(self.site, name)) for name in self._outputs}


class Results(Sequence[Result]):
    """The answers that count, sorted by site. Wherever a name is asked for, None is the main model."""

    def __init__(self, results: _native.Results) -> None:
        self._all = results
        self._sites = [Result(**fields, _all=results) for fields in results.sites()]
        self.failures: dict[str, str] = results.failures()
        """The other sites that were asked, each with the cause."""

    def __len__(self) -> int:
        return len(self._sites)

    @overload
    def __getitem__(self, index: int) -> Result: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Result]: ...
    def __getitem__(self, index: int | slice) -> Result | Sequence[Result]:
        return self._sites[index]

    def __repr__(self) -> str:
        return f"Results({self._sites}, failures={self.failures})"

    def mean(self, name: str | None = None, weighted: bool = True) -> Model:
        return Model(self._all.mean(name, weighted))

    def sum(self, name: str | None = None, weighted: bool = False) -> Model:
        """With `weighted`, each site's values are multiplied by its weight first."""
        return Model(self._all.sum(name, weighted))

    def median(self, name: str | None = None) -> Model:
        return Model(self._all.median(name))
