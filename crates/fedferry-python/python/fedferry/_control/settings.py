"""Python values as flags of the program."""

from __future__ import annotations

import datetime
import json
import os
from collections.abc import Mapping
from typing import Any

from fedferry._native import Error


def flags_for(settings: Mapping[str, Any] | None, **paths: str | os.PathLike[str] | None) -> list[str]:
    flags = [f"--set={key}={_toml(value, key)}" for key, value in (settings or {}).items()]
    return flags + [f"--{name}={os.fspath(path)}" for name, path in paths.items() if path is not None]


def _toml(value: Any, key: str) -> str:
    """A text is always quoted, so that "1" stays a text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    match value:
        case bool():
            return json.dumps(value)
        case int() | float():
            return repr(value)
        case str() | os.PathLike():
            return json.dumps(os.fspath(value), ensure_ascii=False)
        case datetime.date() | datetime.time():
            return value.isoformat()
        case list() | tuple() | range():
            return f"[{', '.join(_toml(item, key) for item in value)}]"
        case Mapping():
            pairs = (f"{_toml(str(name), key)} = {_toml(item, key)}" for name, item in value.items())
            return f"{{{', '.join(pairs)}}}"
    raise Error(f"set[{key!r}] holds {value!r}, which a job file cannot; give a number, text, list or dict")
