"""Ten times the usual size of what has a limit. Each work returns its seconds for a count."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from blake3 import blake3

from bench.common import FEDFERRY, TARGET, finish, folder, many_tensors, provision, start, transfer
from bench.rounds import ADDER, write_job
from bench.sites import SECURE, served
from bench.small import log
from bench.table import Row
from federation import Json, until


def fedferry(*arguments: object) -> Json:
    return finish(start(FEDFERRY, "--json", *arguments))


def tensors(count: int) -> float:
    with folder() as root:
        return float(transfer(many_tensors(root / "model", count, 16), None)["seconds"])


def job_with_files(root: Path, count: int) -> Path:
    job = write_job(root, many_tensors(root / "model", 1), ADDER, 1, 1)
    for number in range(count):
        (root / f"app/{number}.txt").write_text(str(number) * 1000)
    return job


def app_files(count: int) -> float:
    with folder() as root:
        job = job_with_files(root, count)
        began = time.monotonic()
        fedferry("run", job, "--out", root / "out")
        return time.monotonic() - began


def files_to_approve(count: int) -> float:
    with folder(TARGET) as root:
        provision(root)
        job, kit = job_with_files(root, count), root / "kits/site-1"
        (kit / "local/policy.toml").write_text("approve = true")
        began = time.monotonic()
        processes = [
            start(FEDFERRY, "serve", root / "kits/server", job, "--out", root / "out"),
            start(FEDFERRY, "site", kit),
        ]
        try:
            until("the app waits", lambda: fedferry("review", kit)["waiting"])
            fedferry("approve", kit, fedferry("review", kit)["waiting"][0]["hash"])
            return time.monotonic() - began
        finally:
            for process in processes:
                process.terminate()
                process.communicate()


def metrics(count: int) -> float:
    return float(count / log(count)["written"])


def audit_lines(count: int) -> float:
    with folder() as root:
        provision(root)
        kit, chain = root / "kits/site-1", ""
        entry = {"time": "2026-01-01T00:00:00.000Z", "event": "command", "topic": "sys.info", "sender": "server"}
        with (kit / "audit.jsonl").open("w") as record:
            for number in range(1, count + 1):
                line = {"format_version": 1, "line": number, **entry, "verdict": "done", "previous": chain}
                hashed = json.dumps(line, separators=(",", ":")).removesuffix("}")
                chain = blake3(hashed.encode()).hexdigest()
                record.write(f'{hashed},"chain":"{chain}"}}\n')
        began = time.monotonic()
        if fedferry("audit", kit)["last_hash"] != chain:
            raise RuntimeError("the record was not read to its end")
        return time.monotonic() - began


def round_with(setting: str) -> Callable[[int], float]:
    def work(count: int) -> float:
        with folder() as root:
            return float(median(served(many_tensors(root / "model", count, 256), 3, 3, setting)["seconds"]))

    return work


WORKS: list[tuple[str, Callable[[int], float], int]] = [
    ("tensors sent", tensors, 20_000),
    ("files in an app", app_files, 1000),
    ("files to approve", files_to_approve, 1000),
    ("metrics", metrics, 60_000),
    ("lines of an audit record", audit_lines, 20_000),
    ("tensors in a secure round", round_with(SECURE), 2000),
    ("tensors in a round with bits = 4", round_with("transfer.bits=4"), 2000),
]


def tenfold() -> Iterator[Row]:
    for name, work, usual in WORKS:
        few, many = ([work(count) for _ in range(3)] for count in (usual, 10 * usual))
        yield Row(
            f"Time for {10 * usual:,} {name}, as a multiple of that for {usual:,}",
            [it / median(few) for it in many],
            "",
        )
