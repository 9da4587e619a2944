"""`nvflare.client` and `nvflare.client.api`: `fedferry.client` with NVFlare's classes and its contexts."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedferry import client
from fedferry.client import evaluate, train

__all__ = [
    "AnalyticsDataType",
    "FLModel",
    "ParamsType",
    "clear",
    "evaluate",
    "get_config",
    "get_context",
    "get_job_id",
    "get_site_name",
    "get_task_name",
    "init",
    "is_evaluate",
    "is_running",
    "is_submit_model",
    "is_train",
    "log",
    "previous_state_dir",
    "receive",
    "send",
    "shutdown",
    "state_dir",
    "system_info",
    "train",
]

# NVFlare's own if it is installed, and otherwise ours.
_models = importlib.import_module("nvflare.app_common.abstract.fl_model")
FLModel, ParamsType = _models.FLModel, _models.ParamsType
AnalyticsDataType = importlib.import_module("nvflare.apis.analytix").AnalyticsDataType


@dataclass
class Context:
    """A process has one session, so this says only its rank."""

    rank: str

    def __enter__(self) -> Context:
        return self

    def __exit__(self, *_: object) -> None:
        client.shutdown()


_context: Context | None = None


def init(rank: int | str | None = None, config_file: str | None = None) -> Context:
    """`config_file` would say how to reach NVFlare's worker. A native site says how to reach it in the environment."""
    global _context
    if _context is None:
        client.init(rank)
        session = client._current()
        session.follows_nvflare, session.make_model = True, FLModel
        _context = Context(os.environ.get("RANK", "0") if rank is None else str(rank))
    return _context


def get_context(ctx: Context | None = None) -> Context | None:
    return ctx or _context


def late_attribute(name: str) -> Any:
    if name == "default_context":
        return _context
    if name == "IPCAgent":
        return importlib.import_module("nvflare.client.ipc.ipc_agent").IPCAgent
    raise AttributeError(f"nvflare.client, as fedferry serves it, has no attribute {name!r}")


def _with_context(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def ignoring_context(*arguments: Any, ctx: Context | None = None, **named: Any) -> Any:
        return function(*(each for each in arguments if not isinstance(each, Context)), **named)

    return ignoring_context


clear = _with_context(client.clear)
get_config = _with_context(client.get_config)
get_job_id = _with_context(client.get_job_id)
get_site_name = _with_context(client.get_site_name)
get_task_name = _with_context(client.get_task_name)
is_evaluate = _with_context(client.is_evaluate)
is_running = _with_context(client.is_running)
is_submit_model = _with_context(client.is_submit_model)
is_train = _with_context(client.is_train)
log = _with_context(client.log)
previous_state_dir = _with_context(client.previous_state_dir)
receive = _with_context(client.receive)
send = _with_context(client.send)
shutdown = _with_context(client.shutdown)
state_dir = _with_context(client.state_dir)
system_info = _with_context(client.system_info)
