"""A researcher's own workflow: its speed beside the built-in rounds, its memory, and its replay."""

from __future__ import annotations

import contextlib
import hashlib
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from bench.common import FEDFERRY, MIB, TARGET, Peak, each, finish, folder, gpt2, interleaved, many_tensors, start
from bench.rounds import ADDER, ROUNDS, check_sum, intervals, write_job
from bench.table import Row
from federation import Json

STEPS = 1000

FEDAVG = """\
import fedferry.workflow

job = fedferry.workflow.init()
x = job.model
for round in range(job.rounds):
    x = job.ask("train", x, round=round).mean()
job.save(x)
"""
SCAFFOLD = """\
import fedferry.workflow

job = fedferry.workflow.init()
x = job.model
c = x.zeros_like()
for round in range(job.rounds):
    results = job.ask("train", x, models={"c": c}, round=round)
    x = results.mean()
    c = c + results.mean("dc", weighted=False) * (len(results) / len(job.sites))
    job.log("size", x.norm(), round=round)
job.save(x)
job.save(c, "c")
"""
# Each round adds 1.5 to `c`.
WITH_VARIATE = ADDER.replace("n}))", 'n}), models={"dc": {key: 0 * it + n for key, it in model.models["c"].items()}})')


class PeakWithScript(Peak):
    """The peaks of a coordinator and of its workflow, added up."""

    def _watch(self) -> None:
        peaks: dict[int, float] = {}
        while not self._done.wait(0.1):
            with contextlib.suppress(psutil.Error, OSError, IndexError):
                scripts = [child for child in self._process.children(True) if "flow.py" in child.cmdline()]
                for process in [self._process, *scripts]:
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peaks[process.pid] = 1024 * int(status.split("VmHWM:")[1].split()[0]) / MIB
                self.mib = sum(peaks.values())


def write(root: Path, model: Path, flow: str | None, rounds: int, script: str = ADDER) -> list[object]:
    """Returns the command that runs the job."""
    job = write_job(root, model, script, 2, rounds)
    if flow:
        (root / "app/flow.py").write_text(flow)
        job.write_text(job.read_text() + '\nworkflow = ["python3", "flow.py"]\noutputs = ["dc"]')
    return [FEDFERRY, "--json", "run", job, "--out", root / "out"]


def averaging(flow: str | None) -> Json:
    with folder(TARGET) as root:
        began = time.monotonic()
        result = finish(start(*write(root, gpt2(), flow, ROUNDS)))
        whole = time.monotonic() - began
        check_sum(load_file(result["model"]), gpt2(), 2)
        with open(result["model"], "rb") as model:
            return {"whole": whole, "rounds": intervals(root), "hash": hashlib.file_digest(model, "sha256").digest()}


def scaffold(rounds: int = 3) -> Json:
    with folder(TARGET) as root:
        process = start(*write(root, gpt2(), SCAFFOLD, rounds, WITH_VARIATE))
        with PeakWithScript(process) as peak:
            result = finish(process)
        check_sum(load_file(result["model"]), gpt2(), 2, rounds)
        for variate in load_file(result["saved"]["c"]).values():
            torch.testing.assert_close(variate, torch.full_like(variate, 1.5 * rounds))
        return {"rounds": intervals(root), "mib": peak.mib}


def replays() -> list[float]:
    with folder(TARGET) as root:
        command, seconds = write(root, many_tensors(root / "model", 1), SCAFFOLD, STEPS, WITH_VARIATE), []
        finish(start(*command))
        for _ in range(5):
            began = time.monotonic()
            result = finish(start(*command))
            seconds.append(time.monotonic() - began)
        check_sum(load_file(result["model"]), root / "model", 2, STEPS)
        return seconds


def workflows() -> Iterator[Row]:
    runs = interleaved({"ours": partial(averaging, FEDAVG), "built-in": partial(averaging, None)}, 3)
    if len({run["hash"] for side in runs.values() for run in side}) != 1:
        raise RuntimeError("the workflow's model is not that of the built-in rounds")
    ours, built_in = (each(side, "whole") for side in runs.values())
    yield Row(f"FedAvg as a workflow, {ROUNDS} rounds of GPT-2", ours, "s", "built in", built_in, 1 / 1.2)
    ours, built_in = ([seconds for run in side for seconds in run["rounds"]] for side in runs.values())
    yield Row("One of those rounds", ours, "s", "built in", built_in, 1 / 1.2)
    run = scaffold()
    yield Row("A round of SCAFFOLD with GPT-2", run["rounds"], "s")
    yield Row("The peak memory of the coordinator and its script in it", [run["mib"]], "MiB", at_most=200)
    yield Row(f"A whole run that replays {STEPS:,} steps of SCAFFOLD", replays(), "s", at_most=2)
