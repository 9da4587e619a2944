"""What a trainer receives and sends."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class ParamsType(StrEnum):
    """Whether `params` is a whole model, or its difference from the one that was received."""

    FULL = "FULL"
    DIFF = "DIFF"


class AnalyticsDataType(StrEnum):
    """What a logged value is."""

    SCALAR = "SCALAR"
    SCALARS = "SCALARS"
    IMAGE = "IMAGE"
    TEXT = "TEXT"
    LOG_RECORD = "LOG_RECORD"
    PARAMETER = "PARAMETER"
    PARAMETERS = "PARAMETERS"
    METRIC = "METRIC"
    METRICS = "METRICS"
    MODEL = "MODEL"
    TAG = "TAG"
    TAGS = "TAGS"
    INIT_DATA = "INIT_DATA"


@dataclass(eq=False)
class FLModel:
    """A model with what describes it. `meta["NUM_STEPS_CURRENT_ROUND"]` is the `weight` that `send` also takes."""

    params_type: ParamsType | str | None = None
    params: Any = field(default=None, repr=False)
    optimizer_params: Any = field(default=None, repr=False)
    """As in NVFlare, this is never sent."""
    metrics: dict[str, Any] | None = None
    start_round: int | None = 0
    current_round: int | None = None
    total_rounds: int | None = None
    meta: dict[str, Any] = field(default_factory=dict)
    models: dict[str, Any] = field(default_factory=dict, repr=False)
    """A workflow's further models by name, each a dict of tensors like `params`."""

    def __post_init__(self) -> None:
        if self.params_type is not None:
            self.params_type = ParamsType(self.params_type)
            if self.params is None:
                raise ValueError(f"an FLModel of the type {self.params_type} needs params")
        elif self.params is not None:
            self.params_type = ParamsType.FULL
        self.meta = self.meta or {}
