"""What a job has left in its output folder."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

Row = dict[str, Any]


@dataclass(frozen=True)
class Round:
    round: int
    seconds: float
    sites: list[str]
    weights: Any


@dataclass(frozen=True)
class Best:
    round: int
    metric: str
    value: float
    model: Path
    needs_local_tensors: bool = False


class _Lines(NamedTuple):
    """A file of JSON lines, and how long it was when the job ended. It grows if the job goes on."""

    file: Path | None
    length: int

    @classmethod
    def of(cls, file: Path | None) -> _Lines:
        return cls(file, file.stat().st_size if file and file.exists() else 0)

    def rows(self) -> list[Row]:
        if not (self.file and self.length):
            return []
        with self.file.open("rb") as opened:
            return [json.loads(line) for line in opened.read(self.length).splitlines()]


@dataclass(frozen=True)
class Outcome:
    """The fields of `fedferry run --json`, with absolute paths. Its `metrics` is `metrics_file` here."""

    model: Path | None
    best: Best | None
    stopped_early: bool
    report: Path | None
    evaluation: Path | None
    metrics_file: Path
    saved: dict[str, Path]
    result: Row | None = field(repr=False)
    rounds: list[Round] = field(repr=False)
    scores: list[Row] = field(repr=False)
    _evaluations: _Lines = field(repr=False)
    _metrics: _Lines = field(repr=False)

    @classmethod
    def of(cls, fields: dict[str, Any], **more: Any) -> Self:
        best, evaluation, metrics = fields["best"], _path(fields["evaluation"]), Path(fields["metrics"]).absolute()
        return cls(
            model=_path(fields["model"]),
            best=best and Best(**best | {"model": _path(best["model"])}),
            stopped_early=fields["stopped_early"],
            report=_path(fields["report"]),
            evaluation=evaluation,
            metrics_file=metrics,
            saved={name: Path(file).absolute() for name, file in fields.get("saved", {}).items()},
            result=fields.get("result"),
            rounds=[Round(**it) for it in fields["rounds"]],
            scores=fields["scores"],
            _evaluations=_Lines.of(evaluation),
            _metrics=_Lines.of(metrics),
            **more,
        )

    @cached_property
    def evaluations(self) -> list[Row]:
        """For `pandas.DataFrame`: the lines of `evaluation.jsonl`, with a further column for each score."""
        return [line | line["metrics"] | line for line in self._evaluations.rows()]

    @cached_property
    def metrics(self) -> list[Row]:
        """For `pandas.DataFrame`: the lines of `metrics.jsonl`."""
        return self._metrics.rows()


@dataclass(frozen=True)
class Fetched(Outcome):
    """What a server's job has brought so far."""

    id: str
    state: str


def _path(text: str | None) -> Path | None:
    return None if text is None else Path(text).absolute()
