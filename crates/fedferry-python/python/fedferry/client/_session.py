"""This process's part in its job."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fedferry import _native, _tensors
from fedferry.client._model import FLModel, ParamsType

# Set once a process speaks for the site. Its children inherit it, and so know that they do not.
SPEAKER = "FEDFERRY_SPEAKER"
NOT_IN_JOB = (
    "this script is a trainer, and must be started by a site: name it under `trainer` in a job file, and start that "
    "with `fedferry run JOB.toml`. `fedferry new DIR` writes an example"
)


@dataclass
class Task:
    id: str
    result: Path
    model: FLModel
    layout: _tensors.Layout


class Session:
    def __init__(self, rank: int | str | None) -> None:
        if "FEDFERRY_PIPE" not in os.environ:
            raise _native.Error(NOT_IN_JOB)
        self.site, self.job = os.environ["FEDFERRY_SITE"], os.environ["FEDFERRY_JOB"]
        self.task: Task | None = None
        self.task_name = ""
        # None in a process that does not speak for the site, or no longer does.
        self.link: _native.Link | None = None
        is_first = _native.Link.is_first_rank() if rank is None else str(rank) == "0"
        if is_first and SPEAKER not in os.environ:
            self.link, os.environ[SPEAKER] = _native.Link(), str(os.getpid())

    def receive(self, timeout: float | None) -> FLModel | None:
        if self.link and not self.task:
            try:
                given = self.link.next_task(timeout)
            except TimeoutError:
                return None
            if given:
                task_id, self.task_name, number, total, path, frozen, result, meta = given
                params, layout = _tensors.load(path, frozen, os.environ.get("FEDFERRY_FORMAT") == "pytorch")
                model = FLModel(params=params or None, current_round=number, total_rounds=total, meta=meta)
                model.metrics = meta.get("initial_metrics")
                model.start_round = meta.get("start_round", 0)
                model.meta |= {"job_id": self.job, "site_name": self.site}
                self.task = Task(task_id, result, model, layout)
        return self.task.model if self.task else None

    def send(self, model: FLModel) -> None:
        if not self.link:
            return
        if not self.task:
            raise _native.Error("there is no task to answer: call receive() before each send()")
        if not isinstance(model, FLModel):
            raise TypeError(f"send() takes an FLModel, not a {type(model).__name__}; pass FLModel(params=...)")
        if model.params is None and model.metrics is None:
            raise ValueError("the FLModel has neither params nor metrics")
        is_difference = None
        if model.params is not None:
            if not isinstance(model.params, Mapping):
                raise TypeError(f"params is a {type(model.params).__name__}; pass a dict, such as a state_dict()")
            try:
                _tensors.save(self.task.result, model.params, self.task.layout)
            except _native.Error as error:
                self.link.explain(str(error))  # in our own words, such as that the disk is full
                raise
            is_difference = model.params_type == ParamsType.DIFF
        self.link.submit(self.task.id, is_difference, dict(model.metrics or {}), dict(model.meta or {}))
        self.task = None

    def close(self) -> None:
        link, self.link, self.task = self.link, None, None
        is_flushed, dropped = link.flush() if link else (True, 0)
        if dropped or not is_flushed:
            print(f"fedferry: metrics that were dropped: {dropped}{'' if is_flushed else ' or more'}", file=sys.stderr)

    def leave_to_parent(self) -> None:
        self.link, self.task = None, None
