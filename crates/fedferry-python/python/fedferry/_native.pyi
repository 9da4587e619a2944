from pathlib import Path
from typing import Any

__version__: str

class Error(RuntimeError): ...

class Link:
    @staticmethod
    def is_first_rank() -> bool: ...
    @staticmethod
    def job_config() -> dict[str, Any]: ...
    def explain(self, cause: str) -> None: ...
    def next_task(
        self, timeout: float | None
    ) -> tuple[str, str, int, int | None, Path, Path | None, Path, dict[str, Any], dict[str, Any] | None] | None: ...
    def submit(
        self,
        id: str,
        is_difference: bool | None,
        metrics: dict[str, Any],
        meta: dict[str, Any],
        outline: dict[Any, Any] | None,
    ) -> None: ...
    def log(
        self,
        tag: str,
        value: Any,
        data_type: str,
        step: int | None,
        extra: tuple[str, str | None, dict[str, Any]] | None = None,
    ) -> None: ...
    def flush(self) -> tuple[bool, int]: ...

class Writer:
    names: list[str]
    def __init__(
        self, path: Path, tensors: list[tuple[str, str, list[int]]], metadata: dict[str, str] | None
    ) -> None: ...
    def write(self, data: Any) -> None: ...
    def finish(self) -> None: ...

def read_layout(path: Path) -> tuple[list[tuple[str, str, list[int], int, int]], dict[str, str] | None]: ...
