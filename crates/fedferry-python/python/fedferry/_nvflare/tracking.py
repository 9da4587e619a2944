"""`nvflare.client.tracking`."""

from typing import NoReturn

from fedferry._nvflare.api import get_context, init, log, shutdown
from fedferry.client.tracking import MLflowWriter, SummaryWriter, WandBWriter

__all__ = ["MLflowWriter", "SummaryWriter", "WandBWriter", "get_context", "init", "log", "shutdown"]


def late_attribute(name: str) -> NoReturn:
    raise AttributeError(f"nvflare.client.tracking, as fedferry serves it, has no attribute {name!r}")
