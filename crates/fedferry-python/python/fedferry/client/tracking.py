"""Logging in TensorBoard's words."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fedferry import client

__all__ = ["SummaryWriter"]


class SummaryWriter:
    """Sends values to the job's server. Numbers may be Python's, NumPy's or torch's. Only `flush` ever waits."""

    def add_scalar(self, tag: str, scalar: Any, global_step: int | None = None, **options: Any) -> None:
        if options:
            client.log(tag, scalar, "SCALAR", global_step=global_step, **options)
        elif link := client._current().link:  # the call of a training loop, so it takes the short way
            link.log(tag, scalar, "SCALAR", global_step)

    def add_scalars(self, tag: str, scalars: Mapping[str, Any], global_step: int | None = None, **options: Any) -> None:
        client.log(tag, dict(scalars), "SCALARS", global_step=global_step, **options)

    def add_text(self, tag: str, text: str, global_step: int | None = None, **options: Any) -> None:
        client.log(tag, text, "TEXT", global_step=global_step, **options)

    def flush(self) -> None:
        """Waits until the site has what was logged."""
        if link := client._current().link:
            link.flush()

    def close(self) -> None:
        self.flush()
