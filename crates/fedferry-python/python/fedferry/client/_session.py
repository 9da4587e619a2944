"""This process's part in its job."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedferry import _native
from fedferry.client._exchange import EXCHANGE, ClientApiExchange, Task, TrainerExchange, read_further, write_further
from fedferry.client._model import FLModel, ParamsType
from fedferry.metrics import _to_send

# Set once a process speaks for the site. Its children inherit it, and so know that they do not.
SPEAKER = "FEDFERRY_SPEAKER"
WEIGHT = "NUM_STEPS_CURRENT_ROUND"
NOT_IN_JOB = (
    "this script is a trainer, and must be started by a site: name it under `trainer` in a job file, and start that "
    "with `fedferry run JOB.toml`. `fedferry new DIR` writes an example"
)
IN_WORKFLOW = "this script is the job's workflow, so begin it with job = fedferry.workflow.init()"


class Session:
    def __init__(self, rank: int | str | None) -> None:
        if not {"FEDFERRY_PIPE", "FEDFERRY_SITE"} <= os.environ.keys():
            raise _native.Error(IN_WORKFLOW if "FEDFERRY_SEED" in os.environ else NOT_IN_JOB)
        self.site, self.job = os.environ["FEDFERRY_SITE"], os.environ["FEDFERRY_JOB"]
        self.exchange = ClientApiExchange() if EXCHANGE in os.environ else TrainerExchange()
        # Whether `send` treats `clear_cache` as NVFlare does. Scripts written for fedferry do not expect that.
        self.follows_nvflare = EXCHANGE in os.environ
        # NVFlare's helpers want its own class.
        self.make_model: Callable[..., FLModel] = FLModel
        # The task that has yet to be answered.
        self.task: Task | None = None
        # What `receive` gives. It outlasts its task if the script asks for that.
        self.model: FLModel | None = None
        self.task_name = ""
        # The further models that have come with the task. A script that sends its FLModel back does not mean these.
        self.given_models: dict[str, Any] = {}
        # What a function under `@evaluate` has returned, for the one under `@train` to send.
        self.scores: dict[str, Any] | None = None
        # None in a process that does not speak for the site, or no longer does.
        self.link: _native.Link | None = None
        is_first = _native.Link.is_first_rank() if rank is None else str(rank) == "0"
        if is_first and SPEAKER not in os.environ:
            self.link, os.environ[SPEAKER] = _native.Link(), str(os.getpid())

    def receive(self, timeout: float | None) -> FLModel | None:
        if self.link and self.model is None:
            try:
                given = self.link.next_task(timeout)
            except TimeoutError:
                return None
            if given:
                self.task = Task(**given)
                self.task_name = self.task.name
                self.model = self._model_of(self.task)
        return self.model

    def _model_of(self, task: Task) -> FLModel:
        model = self.make_model(**self.exchange.read(task))
        if model.metrics is None:
            model.metrics = model.meta.get("initial_metrics")
        model.meta |= self._own_meta()
        self.given_models = read_further(task)
        model.models = dict(self.given_models)
        return model

    def _own_meta(self) -> dict[str, str]:
        return {"job_id": self.job, "site_name": self.site}

    def _meta_of(self, model: FLModel) -> dict[str, Any]:
        """A script that sends back the model it has received does not mean to send what `receive` has added."""
        meta = dict(model.meta or {})
        if EXCHANGE not in os.environ:
            for key, text in self._own_meta().items():
                if isinstance(meta.get(key), str) and meta[key] == text:
                    del meta[key]
        return meta

    def _outputs_of(self, model: FLModel, models: Mapping[str, Any] | None) -> dict[str, Any]:
        own = getattr(model, "models", None) or {}
        return {name: it for name, it in own.items() if it is not self.given_models.get(name)} | dict(models or {})

    def state_dir(self) -> Path:
        self._check_speaks("state_dir()")
        if not self.task:
            raise _native.Error("state_dir() belongs to a task: write into it after receive() and before send()")
        return self.task.state_dir

    def previous_state_dir(self) -> Path | None:
        self._check_speaks("previous_state_dir()")
        if not self.task:
            # Only the next task says whether the last answer has counted.
            self.clear()
            self.receive(None)
        return self.task.previous_state_dir if self.task else None

    def spend_privacy(self, dataset: str, noise_multiplier: float, sample_rate: float, steps: int) -> float:
        link = self._check_speaks("spend_privacy()")
        if steps < 1:
            raise _native.Error(f"steps must be from 1 to a billion, not {steps}")
        return link.spend_privacy(dataset, noise_multiplier, sample_rate, steps)

    def _check_speaks(self, call: str) -> _native.Link:
        if not self.link:
            raise _native.Error(f"{call} is only for the process that speaks for the site; broadcast from rank 0")
        return self.link

    def send(self, model: FLModel, clear_cache: bool, weight: float | None, models: Mapping[str, Any] | None) -> None:
        if not self.link:
            return
        if not self.task:
            advice = "receive()" if self.model is None else "clear() and receive()"
            raise _native.Error(f"there is no task to answer: call {advice} before each send()")
        _check(model)
        meta = _with_weight(self._meta_of(model), weight)
        outputs = self._outputs_of(model, models)
        if model.params is None and model.metrics is None and not outputs and meta.get(WEIGHT) != 0:
            raise ValueError("the FLModel has neither params nor metrics")
        is_difference = model.params_type == ParamsType.DIFF
        try:
            answer = self.exchange.write(self.task, model.params, is_difference, meta)
            write_further(self.task, outputs, self.exchange.layout)
        except _native.Error as error:
            self.link.explain(str(error))  # in our own words, such as that the disk is full
            raise
        scores = _to_send(dict(model.metrics or {}))
        self.link.submit(self.task.id, answer.is_difference, scores, answer.meta, answer.outline, list(outputs))
        self.task, self.given_models = None, {}
        if self.follows_nvflare and clear_cache:
            for each in filter(None, (model, self.model)):
                each.params = each.optimizer_params = None
        if clear_cache or not self.follows_nvflare:
            self.clear()

    def clear(self) -> None:
        if not self.task:
            self.model = None

    def close(self) -> None:
        link, self.link, self.task, self.model = self.link, None, None, None
        is_flushed, dropped = link.flush() if link else (True, 0)
        if dropped or not is_flushed:
            print(f"fedferry: metrics that were dropped: {dropped}{'' if is_flushed else ' or more'}", file=sys.stderr)

    def leave_to_parent(self) -> None:
        self.link, self.task, self.model = None, None, None


def is_model(value: Any) -> bool:
    """Whether it is an FLModel of ours or of NVFlare's."""
    theirs = getattr(sys.modules.get("nvflare.app_common.abstract.fl_model"), "FLModel", FLModel)
    return isinstance(value, (FLModel, theirs))


def _check(model: FLModel) -> None:
    if not is_model(model):
        raise TypeError(f"send() takes an FLModel, not a {type(model).__name__}; pass FLModel(params=...)")
    if model.params is not None and not isinstance(model.params, Mapping):
        raise TypeError(f"params is a {type(model.params).__name__}; pass a dict, such as a state_dict()")


def _with_weight(meta: dict[str, Any], weight: float | None) -> dict[str, Any]:
    if weight is None:
        return meta
    if meta.get(WEIGHT, weight) != weight:
        raise ValueError(f"send() got weight={weight!r}, but meta has {WEIGHT} = {meta[WEIGHT]!r}; give only one")
    return meta | {WEIGHT: weight}
