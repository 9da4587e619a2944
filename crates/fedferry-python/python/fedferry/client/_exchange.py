"""How a task's files become an FLModel, and a result becomes a file. There is one way for each kind of app."""

from __future__ import annotations

import json
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fedferry import _native, _outline, _tensors

# A site sets this only for an app of NVFlare's Client API.
EXCHANGE = "FEDFERRY_EXCHANGE"


class Task(NamedTuple):
    id: str
    name: str
    round: int
    start_round: int
    total_rounds: int | None
    model: Path
    frozen: Path | None
    models: dict[str, Path]
    result: Path
    state_dir: Path
    previous_state_dir: Path | None
    meta: dict[str, Any]
    outline: dict[str, Any] | None


@dataclass
class Answer:
    """What goes with a result's file."""

    is_difference: bool | None
    meta: dict[Any, Any]
    outline: dict[Any, Any] | None = None


def settings() -> dict[str, Any]:
    """NVFlare's `TASK_EXCHANGE`."""
    given: dict[str, Any] = json.loads(os.environ.get(EXCHANGE, "{}"))
    tensors = os.environ.get("FEDFERRY_FORMAT", "numpy")
    usual = {
        "exchange_format": tensors,
        "server_expected_format": tensors,
        "transfer_type": "FULL",
        "train_with_eval": False,
        "train_task_name": "train",
        "eval_task_name": "validate",
        "submit_model_task_name": "submit_model",
        "launch_once": True,
    }
    return usual | given


def _is_for_torch() -> bool:
    return bool(settings()["exchange_format"] == "pytorch")


def read_further(task: Task) -> dict[str, dict[str, Any]]:
    """The models that a workflow has sent beside the main one."""
    return {name: _tensors.load(file, None, _is_for_torch())[0] for name, file in task.models.items()}


def write_further(task: Task, models: Mapping[str, Any], given: _tensors.Layout) -> None:
    for name, tensors in models.items():
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
            raise ValueError(f"{name!r} cannot be an output's name; use one that the job file lists")
        if not isinstance(tensors, Mapping):
            raise TypeError(f"models[{name!r}] is a {type(tensors).__name__}; pass a dict of tensors")
        # A free output may have any names, which only the site knows.
        _tensors.save(_native.Link.result_of(task.result, name), tensors, given, keeps_tied=True)


class TrainerExchange:
    """For an app whose executor is `fedferry.Trainer`: params are the tensors of a model file."""

    def __init__(self) -> None:
        self.layout = _tensors.Layout()
        self._results = 0

    def read(self, task: Task) -> dict[str, Any]:
        """The arguments of the task's FLModel."""
        params, self.layout = _tensors.load(task.model, task.frozen, _is_for_torch())
        return {
            "params": params or None,
            "start_round": task.start_round,
            "current_round": task.round,
            "total_rounds": task.total_rounds,
            "meta": task.meta,
        }

    def write(self, task: Task, params: Mapping[Any, Any] | None, is_difference: bool, meta: dict[Any, Any]) -> Answer:
        if params is None:
            return Answer(None, meta)
        self._results += 1
        # Reading all frozen tensors can take longer than a round, so only results 1, 2, 4, 8 and so on are compared
        # with them, and the last.
        compares = self._results.bit_count() == 1 or task.round + 1 == task.total_rounds
        frozen = _tensors.ModelFile(task.frozen) if task.frozen and compares else None
        _tensors.save(task.result, params, self.layout, frozen)
        return Answer(is_difference, meta)


class ClientApiExchange:
    """For an app whose executor is NVFlare's `ClientAPIExecutor`: params and meta are as the server has them."""

    def __init__(self) -> None:
        given = settings()
        self.layout = _tensors.Layout()
        self._sends_difference = given["transfer_type"] == "DIFF"
        script, wire = _outline.TYPES.get(given["exchange_format"]), _outline.TYPES.get(given["server_expected_format"])
        self._usual = wire or "numpy"
        converts = script and wire and script != wire
        self._in_script, self._on_wire = (script, wire) if converts else (None, None)
        # What a torch script has sent that is no tensor. As in NVFlare, it comes back with the next task.
        self._kept: dict[Any, Any] = {}

    def read(self, task: Task) -> dict[str, Any]:
        """The arguments of the task's FLModel."""
        outline = task.outline or {}
        headers, file = outline["headers"], _tensors.ModelFile(task.model)
        meta = _outline.fill(task.meta, file, self._usual)
        for header, key in [("submit_model_name", "submit_model_name"), ("_validate_type", "validate_type")]:
            if header in headers:
                meta[key] = headers[header]
        params = self._params(task, file)
        return {
            "params_type": "DIFF" if outline["kind"] == "WEIGHT_DIFF" else None,
            "params": None if params is None else params | self._kept,
            "metrics": _outline.fill(outline["data"], file, self._usual) if outline["kind"] == "METRICS" else None,
            "start_round": headers.get("start_round"),
            "current_round": headers.get("current_round"),
            "total_rounds": headers.get("num_rounds"),
            "meta": meta,
        }

    def _params(self, task: Task, file: _tensors.ModelFile) -> dict[Any, Any] | None:
        if not task.outline or task.outline["kind"] in (None, "METRICS"):
            return None
        data = task.outline["data"]
        params = {key: _outline.fill(value, file, self._usual, self._in_script) for key, value in data.items()}
        if self._in_script == "torch":
            params = {key: _as_torch(value) for key, value in params.items()}
        return params

    def write(self, task: Task, params: Mapping[Any, Any] | None, is_difference: bool, meta: dict[Any, Any]) -> Answer:
        result = _outline.Result()
        answer = Answer(None, result.of_meta(meta), {})
        if params is not None:
            # Mapped afresh, since the script may have trained the tensors that it received in place.
            if self._sends_difference and not is_difference:
                if given := self._params(task, _tensors.ModelFile(task.model)):
                    params, is_difference = _outline.difference(params, given), True
            if self._in_script == "torch":
                self._kept = {key: value for key, value in params.items() if not _travels_as_numpy(value)}
                params = {key: value for key, value in params.items() if key not in self._kept}
            if self._kept:
                warnings.warn(f"these params are not tensors, and stay at the site: {list(self._kept)}", stacklevel=1)
            answer.is_difference, answer.outline = is_difference, result.of_params(params, self._on_wire)
        result.write(task.result)
        return answer


def _travels_as_numpy(value: Any) -> bool:
    return _outline.is_torch(value) or isinstance(value, _outline.Difference)


def _as_torch(value: Any) -> Any:
    """NVFlare hands a torch script even numbers and their lists as tensors."""
    import torch

    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        return value
