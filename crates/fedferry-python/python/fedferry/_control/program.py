"""Calls the `fedferry` program that came with this package."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from fedferry._control.outcome import Outcome
from fedferry._control.settings import flags_for
from fedferry._native import Error

AnyPath = str | os.PathLike[str]


def run(
    job: AnyPath, out: AnyPath | None = None, *, set: Mapping[str, Any] | None = None, evaluate: AnyPath | None = None
) -> Outcome:
    """Runs a job file with all its sites on this machine, as `fedferry run` does. Trainers get this Python.

    An interrupt stops the job, which goes on when it is run with the same `out` again.
    """
    return Outcome.of(call("run", [job], flags_for(set, out=out, evaluate=evaluate)))


def call(command: str, arguments: list[AnyPath], flags: list[str] | None = None) -> dict[str, Any]:
    """Returns the fields that the command prints with `--json`. Its log goes to `sys.stderr`, as a notebook needs."""
    words = [_program(), "--json", command, *(flags or []), "--", *(os.fspath(it) for it in arguments)]
    search_path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    with tempfile.TemporaryFile() as printed:
        status, last_lines = _wait_for(words, os.environ | {"PATH": search_path}, printed)
        printed.seek(0)
        fields: dict[str, Any] = json.loads(printed.read() or "{}")
    if not fields.pop("ok", False):
        raise Error(fields.get("error") or f"fedferry {command} has ended with the status {status}:\n{last_lines}")
    return fields


def _program() -> str:
    # It takes as long to import as all else that a trainer needs.
    from importlib import metadata

    for file in metadata.files("fedferry") or []:
        if file.name == "fedferry":
            return str(Path(str(file.locate())).resolve())
    raise Error("this package lacks its fedferry program; install it again with pip")


def _wait_for(words: list[str], environment: dict[str, str], printed: IO[bytes]) -> tuple[int, str]:
    """Returns its exit status, and the last lines of its log."""
    process = subprocess.Popen(
        words,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=printed,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
    )
    with process:
        try:
            last_lines = _relay(process)
        except BaseException:
            # A terminal has sent it a Ctrl-C already, and a second one would cut its orderly end short.
            process.terminate()
            _relay(process)
            raise
    return process.returncode, last_lines


def _relay(process: subprocess.Popen[str]) -> str:
    last_lines: deque[str] = deque(maxlen=10)
    for line in process.stderr or []:
        print(line, end="", file=sys.stderr, flush=True)
        last_lines.append(line)
    process.wait()
    return "".join(last_lines).strip()
