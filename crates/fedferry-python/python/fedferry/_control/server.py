"""A researcher's commands to a standing server."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, overload

from fedferry._control.outcome import Fetched
from fedferry._control.program import AnyPath, call
from fedferry._control.settings import flags_for

Settings = Mapping[str, Any] | None


@dataclass(frozen=True)
class Submitted:
    id: str


@dataclass(frozen=True)
class JobState:
    id: str
    state: str


@dataclass(frozen=True)
class ListedJob:
    id: str
    name: str
    owner: str
    state: str
    rounds_done: int
    rounds: int
    waiting: str | None
    error: str | None


@dataclass(frozen=True)
class ListedSite:
    name: str
    connected: bool
    version: str | None
    free: Any


@dataclass(frozen=True)
class SiteDatasets:
    name: str
    datasets: list[dict[str, Any]] | None
    error: str | None


class _HasId(Protocol):
    @property
    def id(self) -> str: ...


def connect(kit: AnyPath) -> Server:
    """The server of a researcher's kit. It raises `fedferry.Error` unless that answers."""
    server = Server(kit)
    server.jobs()
    return server


class Server:
    """Each method is the command of its name. A job is given by its id, or by anything returned here that has one."""

    def __init__(self, kit: AnyPath) -> None:
        self.kit = Path(kit).absolute()

    @overload
    def submit(
        self, job: AnyPath, out: None = None, *, set: Settings = None, evaluate: AnyPath | None = None
    ) -> Submitted: ...
    @overload
    def submit(
        self, job: AnyPath, out: AnyPath, *, set: Settings = None, evaluate: AnyPath | None = None
    ) -> Fetched: ...
    def submit(
        self, job: AnyPath, out: AnyPath | None = None, *, set: Settings = None, evaluate: AnyPath | None = None
    ) -> Submitted | Fetched:
        """Sends a job file. With `out` it also waits for the job and fetches it; an interrupt leaves it running."""
        fields = call("submit", [self.kit, job], flags_for(set, out=out, evaluate=evaluate))
        return Submitted(fields["id"]) if out is None else _fetched(fields)

    def jobs(self) -> list[ListedJob]:
        return [ListedJob(**it) for it in call("jobs", [self.kit])["jobs"]]

    def sites(self) -> list[ListedSite]:
        return [ListedSite(**it) for it in call("sites", [self.kit])["sites"]]

    def datasets(self) -> list[SiteDatasets]:
        return [SiteDatasets(**it) for it in call("datasets", [self.kit])["sites"]]

    def watch(self, id: str | _HasId) -> JobState:
        """Shows the job's log until it ends, and raises `fedferry.Error` if it has failed or was stopped."""
        return _state(call("watch", self._naming(id)))

    def stop(self, id: str | _HasId) -> JobState:
        return _state(call("stop", self._naming(id)))

    def resume(self, id: str | _HasId, job: AnyPath | None = None, *, set: Settings = None) -> JobState:
        """Goes on with a job that has ended. Give the `job` file to change the app's files."""
        mended = [] if job is None else [job]
        return _state(call("resume", [*self._naming(id), *mended], flags_for(set)))

    def fetch(self, id: str | _HasId, out: AnyPath) -> Fetched:
        return _fetched(call("fetch", self._naming(id), flags_for(None, out=out)))

    def _naming(self, id: str | _HasId) -> list[AnyPath]:
        return [self.kit, id if isinstance(id, str) else id.id]


def _state(fields: dict[str, Any]) -> JobState:
    return JobState(fields["id"], fields["state"])


def _fetched(fields: dict[str, Any]) -> Fetched:
    return Fetched.of(fields, id=fields["id"], state=fields["state"])
