"""The coordinator's side of a researcher's own algorithm.

A job that goes on runs the script again from its first line, and answers its finished steps at once. So the script must
ask for the same things each time: take randomness from `job.seed`, and nothing from the clock.
"""

from __future__ import annotations

import functools
import os
import random
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, SupportsFloat

import numpy as np

from fedferry import _native, _tensors
from fedferry._native import TooFewAnswers
from fedferry.workflow._model import Model, handle_of
from fedferry.workflow._results import Result, Results
from fedferry.workflow._unknown import Unknown

__all__ = ["Job", "Model", "Result", "Results", "TooFewAnswers", "init"]

# On import, so that a seed which the script sets itself comes later, and holds.
if (_seed := os.environ.get("FEDFERRY_SEED")) is not None:
    random.seed(int(_seed))
    np.random.seed(int(_seed) % 2**32)


class _Inputs(NamedTuple):
    model: _native.Handle | None
    models: dict[str, _native.Handle]
    meta: dict[str, Any]


def _inputs(
    model: Model | None = None, models: Mapping[str, Model] | None = None, meta: Mapping[str, Any] | None = None
) -> _Inputs:
    handles = {name: handle_of(it, f"models[{name!r}]") for name, it in (models or {}).items()}
    return _Inputs(None if model is None else handle_of(model, "model"), handles, dict(meta or {}))


def _inputs_of(site: str, given: Mapping[str, Any]) -> _Inputs:
    if not isinstance(given, Mapping) or not given.keys() <= set(_Inputs._fields):
        raise TypeError(f'each[{site!r}] must be a dict with any of the keys "model", "models" and "meta"')
    return _inputs(**given)


class Job:
    """What `init()` returns. `model` and `rounds` are None if the job file has none."""

    def __init__(self) -> None:
        self._job = _native.Job()
        handle = self._job.model()
        # `Any` spares a script that knows its own job file a test for None.
        self.model: Model | Any = handle and Model(handle)
        self.rounds: int | Any = self._job.rounds()
        self.sites: list[str] = self._job.sites()
        self.config: dict[str, Any] = self._job.config()
        self.seed: int = self._job.seed()

    def ask(
        self,
        task: str,
        model: Model | None = None,
        *,
        models: Mapping[str, Model] | None = None,
        meta: Mapping[str, Any] | None = None,
        sites: Iterable[str] | None = None,
        each: Mapping[str, Mapping[str, Any]] | None = None,
        round: int | None = None,
        min_sites: int | None = None,
        deadline: float | None = None,
        weighted: Mapping[str, bool] | None = None,
    ) -> Results:
        """Gives sites a task, and returns their answers. It raises `TooFewAnswers`, after which the job can go on.

        `each` has a site's own `model`, `models` or `meta`. `weighted` says, by output, whether secure aggregation
        weights it; by default it weights only "model".
        """
        if isinstance(sites, str):
            raise TypeError(f"sites is one text; pass a list, such as [{sites!r}]")
        for name, number in [("round", round), ("min_sites", min_sites)]:
            if number is not None and number < 0:
                raise ValueError(f"{name} cannot be below 0, as {number} is")
        named = None if sites is None else list(sites)
        own = {site: _inputs_of(site, given) for site, given in (each or {}).items()}
        inputs = _inputs(model, models, meta)
        return Results(self._job.ask(task, inputs, own, named, round, min_sites, deadline, dict(weighted or {})))

    def evaluate(self, model: Model, round: int | None = None) -> dict[str, float]:
        """Has every site score the model, and returns the weighted means. `round` defaults to the latest step's."""
        return self._job.evaluate(handle_of(model, "model"), round)

    def log(self, tag: str, value: SupportsFloat, round: int | None = None) -> None:
        """Adds a point to a curve. `round` defaults to the latest step's."""
        if not isinstance(value, Unknown):
            self._job.log(tag, float(value), round)

    def save(self, model: Model, name: str = "model") -> None:
        """Writes NAME.safetensors in the output folder. "model" has the types and frozen tensors of the job's own."""
        self._job.save(handle_of(model, "model"), name)

    def from_numpy(self, arrays: Mapping[str, Any]) -> Model:
        """A model with these arrays, which may be changed again on return."""
        if not isinstance(arrays, Mapping):
            raise TypeError(f"from_numpy() takes a dict of arrays, not a {type(arrays).__name__}")
        tensors = _tensors.flat(arrays, _tensors.Layout()).items()
        described = [(name, *_tensors.describe(name, it, None), _tensors.bytes_of(it)) for name, it in tensors]
        return Model(self._job.model_of(described))


@functools.cache
def init() -> Job:
    """Connects to the coordinator that started this script."""
    return Job()
