"""A trainer's side of a job, with the names of NVFlare's Client API.

Only one process speaks for a site: rank 0, and not its children. In any other `is_running()` is false, `receive()`
gives None, and sending and logging do nothing.
"""

from __future__ import annotations

import atexit
import functools
import inspect
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedferry._native import Error
from fedferry._native import Link as _Link
from fedferry.client import _exchange
from fedferry.client._model import AnalyticsDataType, FLModel, ParamsType
from fedferry.client._session import Session as _Session
from fedferry.client._session import is_model as _is_model

__all__ = [
    "AnalyticsDataType",
    "FLModel",
    "ParamsType",
    "clear",
    "dataset",
    "evaluate",
    "get_config",
    "get_job_id",
    "get_site_name",
    "get_task_name",
    "init",
    "is_evaluate",
    "is_running",
    "is_submit_model",
    "is_train",
    "job_config",
    "log",
    "previous_state_dir",
    "receive",
    "send",
    "shutdown",
    "spend_privacy",
    "state_dir",
    "system_info",
    "train",
]

# Pickles then name the public module.
AnalyticsDataType.__module__ = FLModel.__module__ = ParamsType.__module__ = __name__

_session: _Session | None = None


def _current() -> _Session:
    if _session is None:
        raise Error("call fedferry.client.init() first")
    return _session


def init(rank: int | str | None = None) -> None:
    """Connects to the site that started this process. `rank` defaults to the launcher's. Only the first call counts."""
    global _session
    if _session is None:
        _session = _Session(rank)
        atexit.register(_session.close)
        os.register_at_fork(after_in_child=_session.leave_to_parent)


def is_running() -> bool:
    """Waits for a task, and says whether one came before the job's end."""
    return receive() is not None


def receive(timeout: float | None = None) -> FLModel | None:
    """Waits for a task, and returns its model until that is answered. None means the job's end, or the timeout."""
    return _current().receive(timeout)


def send(
    model: FLModel, clear_cache: bool = True, *, weight: float | None = None, models: Mapping[str, Any] | None = None
) -> None:
    """Answers the task. Its tensors may be changed again on return.

    `weight` is how much the answer counts in the mean, usually the number of examples. `models` are further
    dicts of tensors for a workflow, under the names that the job file lists.

    In a script of NVFlare's Client API, `clear_cache` drops the params of this model and of the received one.
    Without it, `receive()` gives the same model until `clear()`.
    """
    _current().send(model, clear_cache, weight, models)


def dataset(name: str) -> Path:
    """Where this site has one of the job's `datasets`. It needs no `init()`, and any process may ask."""
    return Path(_Link.dataset(name))


def spend_privacy(dataset: str, *, noise_multiplier: float, sample_rate: float, steps: int) -> float:
    """Charges the site's ledger for `steps` of DP-SGD on one of the job's datasets, and returns the ε spent so far.

    Call it before those steps are taken. If they would pass the budget, it charges nothing and raises
    `fedferry.BudgetSpent`. The site cannot see whether the script then adds this noise.
    """
    return _current().spend_privacy(dataset, noise_multiplier, sample_rate, steps)


def state_dir() -> Path:
    """An empty folder for this task. What it holds at `send` is kept at the site, if the answer counts."""
    return _current().state_dir()


def previous_state_dir() -> Path | None:
    """The last `state_dir()` that was kept and not empty, to be read only. With no task at hand, it waits for one."""
    return _current().previous_state_dir()


def clear() -> None:
    """Lets go of a task that has been answered, so that `receive()` waits for the next."""
    _current().clear()


def log(key: str, value: Any, data_type: AnalyticsDataType | str = AnalyticsDataType.SCALAR, **options: Any) -> None:
    """Queues a value for the site. The options are `global_step`, `writer`, `path` and any that a tracker takes."""
    session = _current()
    if not session.link:
        return
    step, writer, path = (options.pop(name, None) for name in ("global_step", "writer", "path"))
    writer = getattr(writer, "name", writer) or "TORCH_TB"
    try:
        session.link.log(key, value, getattr(data_type, "name", data_type), step, (writer, path, options))
    except (TypeError, ValueError) as error:
        # Under NVFlare a value that cannot be logged costs no training.
        if not session.follows_nvflare:
            raise
        warnings.warn(f"{key!r} is not logged: {error}", stacklevel=2)


def shutdown() -> None:
    """Sends the metrics that are left, and leaves the job. It also runs when Python exits."""
    if _session:
        _session.close()


def job_config() -> dict[str, Any]:
    """The job's `[config]`, with this site's `[site_config]` and then its own `local/config.toml` laid over it."""
    return _Link.job_config()


def get_config() -> dict[str, Any]:
    """Where it runs, and under `TASK_EXCHANGE` the formats, the transfer type and the names of the tasks."""
    return {**system_info(), "TASK_EXCHANGE": _exchange.settings()}


def get_site_name() -> str:
    return _current().site


def get_job_id() -> str:
    return _current().job


def system_info() -> dict[str, str]:
    return {"site_name": get_site_name(), "job_id": get_job_id()}


def get_task_name() -> str:
    """The name of the latest task, or nothing before the first."""
    return _current().task_name


def _is_task(key: str) -> bool:
    return bool(get_task_name() == _exchange.settings()[key])


def is_train() -> bool:
    return _is_task("train_task_name")


def is_evaluate() -> bool:
    return _is_task("eval_task_name")


def is_submit_model() -> bool:
    return _is_task("submit_model_task_name")


def train(function: Callable[..., FLModel] | None = None, **_: Any) -> Any:
    """Decorates a function whose first argument is to be the task's model, and sends the FLModel that it returns."""

    def answer(model: FLModel) -> None:
        session = _current()
        if session.scores is not None and _is_model(model):
            model.metrics, session.scores = session.scores, None
        send(model)

    return _decorated(function, answer) if function else train


def evaluate(function: Callable[..., Any] | None = None, **_: Any) -> Any:
    """As `train`, for a function that returns a dict of scores. In a training task they go with the trained model."""

    def answer(scores: Any) -> None:
        if is_train():
            _current().scores = scores
        else:
            send(FLModel(metrics=scores))

    return _decorated(function, answer) if function else evaluate


def _decorated(function: Callable[..., Any], answer: Callable[[Any], None]) -> Callable[..., Any]:
    first = next(iter(inspect.signature(function).parameters))

    @functools.wraps(function)
    def on_task(*arguments: Any, **named: Any) -> Any:
        # The task's model takes the place of whatever the caller has passed first.
        named.pop(first, None)
        returned = function(receive(), *arguments[1:], **named)
        if returned is None:
            raise TypeError(f"{function.__name__}() has returned None, so there is nothing to send")
        answer(returned)
        return returned

    return on_task
