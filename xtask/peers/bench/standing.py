"""A standing server: its memory with many jobs and with none, and how soon a job starts."""

from __future__ import annotations

import contextlib
import json
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from bench.common import FEDFERRY, MIB, RUNS, TARGET, Peak, finish, folder, many_tensors, start
from bench.rounds import ADDER, write_job
from bench.table import Row
from federation import Json, free_port, until

QUEUED, RUNNING, ROUNDS = 100, 10, 3
# It notes when it has started, and waits for as long as the file `hold` is there.
TRAINER = 'date +%s.%N >> "$0/started"; while [ -e "$0/hold" ]; do sleep 0.5; done; exec python3 train.py "$0"'


def ask(*arguments: object) -> Json:
    return finish(start(FEDFERRY, "--json", *arguments))


def give_gpus(kit: Path) -> None:
    path = kit / "local/resources.json"
    text = path.read_text().replace('"num_of_gpus": 0', f'"num_of_gpus": {RUNNING}')
    path.write_text(text.replace('"ignore_host": false', '"ignore_host": true'))


def approve(kit: Path) -> None:
    [app] = until("the app waits", lambda: ask("review", kit)["waiting"])
    ask("approve", kit, app["hash"])


def starts(root: Path) -> list[float]:
    path = root / "started"
    return [float(line) for line in path.read_text().split()] if path.exists() else []


def seconds_to_start(root: Path, job: Path) -> float:
    """From the start of `submit` to that of the later site's trainer."""
    (root / "started").unlink(missing_ok=True)
    began = time.time()
    ask("watch", root / "kits/ana", ask("submit", root / "kits/ana", job)["id"])
    return max(starts(root)) - began


def standing() -> Iterator[Row]:
    with folder(TARGET) as root, contextlib.ExitStack() as stack:
        kit, sites = root / "kits/ana", [root / "kits/site-1", root / "kits/site-2"]
        members = ["--sites", "site-1,site-2", "--researchers", "ana"]
        ask("provision", root / "kits", "--server", f"127.0.0.1:{free_port()}", *members)
        model = many_tensors(root / "model", 256)
        job = write_job(root, model, ADDER, len(sites), ROUNDS)
        trainer = json.dumps(["sh", "-c", TRAINER, str(root)])
        job.write_text(job.read_text().split("trainer =")[0] + f"trainer = {trainer}\nresources.num_of_gpus = 1")
        for site in sites:
            give_gpus(site)
        commands = [("serve", root / "kits/server"), *(("site", site) for site in sites)]
        server, *others = [start(FEDFERRY, *command, stderr=subprocess.DEVNULL) for command in commands]
        for process in [server, *others]:
            stack.callback(process.communicate)
            stack.callback(process.terminate)
        time.sleep(5)
        idle = server.memory_info().rss / MIB

        first = ask("submit", kit, job)["id"]
        for site in sites:
            approve(site)
        ask("watch", kit, first)
        seconds = [seconds_to_start(root, job) for _ in range(RUNS)]

        (root / "started").unlink()
        (root / "hold").touch()
        with Peak(server) as peak:
            ids = [ask("submit", kit, job)["id"] for _ in range(RUNNING + QUEUED)]
            until("ten jobs run", lambda: len(starts(root)) == RUNNING * len(sites))
            states = [it["state"] for it in ask("jobs", kit)["jobs"]]
            if (states.count("running"), states.count("queued")) != (RUNNING, QUEUED):
                raise RuntimeError(f"the jobs are {states}")
            (root / "hold").unlink()
            for each in ids:
                ask("watch", kit, each)
        for each in ids:
            final = load_file(root / "kits/server/jobs" / each / "out/model.safetensors")
            for name, value in load_file(model).items():
                np.testing.assert_allclose(final[name], value + ROUNDS * 5 / 3, rtol=1e-5)
        time.sleep(5)
        idle_again = server.memory_info().rss / MIB
    yield Row("An idle standing server's memory", [idle], "MiB", at_most=32)
    yield Row(f"Its peak with {QUEUED} queued and {RUNNING} running jobs of 1 MB", [peak.mib], "MiB", at_most=256)
    yield Row("Its memory once those have ended", [idle_again], "MiB", at_most=32)
    yield Row("From `submit` to the start of an approved job's trainers", seconds, "s", at_most=1)
