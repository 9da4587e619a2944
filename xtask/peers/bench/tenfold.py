"""Ten times the usual size of what has a limit. Each work returns its seconds for a count."""

from __future__ import annotations

import json
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import numpy as np
from blake3 import blake3

from bench.common import FEDFERRY, TARGET, finish, folder, many_tensors, provision, start, transfer
from bench.rounds import ADDER, write_job
from bench.sites import SECURE, served
from bench.small import log
from bench.table import Row
from bench.workflows import FEDAVG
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


def timed(*arguments: object) -> tuple[float, Json]:
    began = time.monotonic()
    result = fedferry(*arguments)
    return time.monotonic() - began, result


def expect(what: str, found: int, count: int) -> None:
    if found != count:
        raise RuntimeError(f"there are {found} {what}, and not {count}")


def queued_jobs(count: int) -> float:
    """No site is up, so all of them wait."""
    with folder() as root:
        provision(root)
        job, kit = write_job(root, many_tensors(root / "model", 1), ADDER, 1, 1), root / "kits/server"
        server = start(FEDFERRY, "serve", kit, stderr=subprocess.DEVNULL)
        try:
            until("the server is up", lambda: start(FEDFERRY, "jobs", kit).communicate()[0])
            seconds = sum(timed("submit", kit, job)[0] for _ in range(count))
            expect("jobs", len(fedferry("jobs", kit)["jobs"]), count)
            return seconds
        finally:
            server.terminate()
            server.communicate()


def write_table(path: Path, columns: int) -> Path:
    rows = np.random.default_rng(0).integers(0, 100, (500, columns))
    np.savetxt(path, rows, "%d", ",", header=",".join(f"x{it}" for it in range(columns)), comments="")
    return path


def check_tables(tables: int, columns: int) -> float:
    with folder() as root:
        provision(root)
        entries = [f"d{it}.path = '{write_table(root / f'{it}.csv', columns)}'" for it in range(tables)]
        (root / "kits/site-1/local/datasets.toml").write_text("\n".join(entries))
        seconds, result = timed("datasets", root / "kits/site-1")
        expect("columns", sum(len(it["columns"]) for it in result["datasets"]), tables * columns)
        return seconds


def run_with(script: str, rounds: int, *flags: str, keys: str = "") -> tuple[float, Json]:
    """Runs a job with one site and a small model, whose app also has the workflow `flow.py`."""
    with folder() as root:
        job = write_job(root, many_tensors(root / "model", 1), script, 1, rounds)
        (root / "app/flow.py").write_text(FEDAVG)
        (root / "heart.csv").touch()
        job.write_text(f"{job.read_text()}\n{keys}")
        return timed("run", job, "--out", root / "out", *flags)


def workflow_steps(count: int) -> float:
    seconds, result = run_with(ADDER, count, keys="workflow = ['python3', 'flow.py']")
    expect("steps", len(result["rounds"]), count)
    return seconds


def sweep_runs(count: int) -> float:
    seconds, result = run_with(ADDER, 1, f"--sweep=config.seed={','.join(map(str, range(count)))}")
    expect("runs", result["groups"][0]["n"], count)
    return seconds


def before_sending(lines: str) -> str:
    return ADDER.replace("    flare.send", f"{lines}\n    flare.send")


def state_files(count: int) -> float:
    lines = f"""\
    assert not model.current_round or len(list(flare.previous_state_dir().iterdir())) == {count}
    for number in range({count}):
        (flare.state_dir() / str(number)).write_text(str(number) * 100)"""
    return run_with(before_sending(lines), 3)[0]


def charges(count: int) -> float:
    lines = f"""\
    for _ in range({count}):
        flare.spend_privacy("heart", noise_multiplier=2, sample_rate=0.01, steps=1)"""
    budget = "datasets = ['heart']\nsite_datasets.site-1.heart = { path = 'heart.csv', epsilon = 8, delta = 1e-5 }"
    return run_with(before_sending(lines), 1, keys=budget)[0]


WORKS: list[tuple[str, Callable[[int], float], int]] = [
    ("tensors sent", tensors, 20_000),
    ("files in an app", app_files, 1000),
    ("files to approve", files_to_approve, 1000),
    ("metrics", metrics, 60_000),
    ("lines of an audit record", audit_lines, 20_000),
    ("tensors in a secure round", round_with(SECURE), 2000),
    ("tensors in a round with bits = 4", round_with("transfer.bits=4"), 2000),
    ("tensors in a round with keep = 0.03", round_with("transfer.keep=0.03"), 2000),
    ("jobs in a server's queue", queued_jobs, 50),
    ("datasets of a site", lambda count: check_tables(count, 20), 100),
    ("columns of a table", lambda count: check_tables(1, count), 1000),
    ("steps of a workflow", workflow_steps, 200),
    ("runs of a sweep", sweep_runs, 5),
    ("files in a trainer's state", state_files, 1000),
    ("charges to a privacy budget", charges, 200),
]


def tenfold() -> Iterator[Row]:
    for name, work, usual in WORKS:
        few, many = ([work(count) for _ in range(3)] for count in (usual, 10 * usual))
        yield Row(
            f"Time for {10 * usual:,} {name}, as a multiple of that for {usual:,}",
            [it / median(few) for it in many],
            "",
        )
