"""Logging in the words of TensorBoard, MLflow, and Weights & Biases."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fedferry import client

__all__ = ["MLflowWriter", "SummaryWriter", "WandBWriter"]


class _Writer:
    def __init__(self, ctx: object = None) -> None:
        """A process has one session, so NVFlare's `ctx` has nothing to choose."""


class SummaryWriter(_Writer):
    """Sends values to the job's server. Numbers may be Python's, NumPy's or torch's. Only `flush` ever waits."""

    def add_scalar(self, tag: str, scalar: Any, global_step: int | None = None, **options: Any) -> None:
        session = client._current()
        if options or session.follows_nvflare:
            client.log(tag, scalar, "SCALAR", global_step=global_step, **options)
        elif link := session.link:  # the call of a training loop, so it takes the short way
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


class MLflowWriter(_Writer):
    """Sends values to the job's server, marked as MLflow's."""

    def log_param(self, key: str, value: Any) -> None:
        client.log(key, value, "PARAMETER", writer="MLFLOW")

    def log_params(self, values: Mapping[str, Any]) -> None:
        client.log("params", dict(values), "PARAMETERS", writer="MLFLOW")

    def log_metric(self, key: str, value: Any, step: int | None = None) -> None:
        client.log(key, value, "METRIC", global_step=step, writer="MLFLOW")

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        client.log("metrics", dict(metrics), "METRICS", global_step=step, writer="MLFLOW")

    def log_text(self, text: str, artifact_file_path: str) -> None:
        client.log("text", text, "TEXT", path=artifact_file_path, writer="MLFLOW")

    def set_tag(self, key: str, tag: Any) -> None:
        client.log(key, tag, "TAG", writer="MLFLOW")

    def set_tags(self, tags: Mapping[str, Any]) -> None:
        client.log("tags", dict(tags), "TAGS", writer="MLFLOW")


class WandBWriter(_Writer):
    """Sends values to the job's server, marked as those of Weights & Biases."""

    def log(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        client.log("metrics", dict(metrics), "METRICS", global_step=step, writer="WANDB")
