"""Many sites, secure aggregation and the sandbox. A round runs from one of the coordinator's lines to the next."""

from __future__ import annotations

import contextlib
import json
import re
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
import torch
from safetensors.torch import load_file

from bench.common import (
    FEDFERRY,
    MIB,
    PROBE,
    RAM,
    TARGET,
    DiskPeak,
    Peak,
    folder,
    gpt2,
    many_tensors,
    provision,
    start,
)
from bench.rounds import ADDER, check_sum, write_job
from bench.table import Row
from federation import Json

SECURE = "secure_aggregation.range=64"
SANDBOX = "approve = false\n[launcher]\nkind = 'sandbox'\nwrite = [{}]"


def follow(*arguments: object, out: Path, watches_disk: bool = False) -> Json:
    """Runs a coordinator to its end."""
    server, marks, log = start(FEDFERRY, *arguments, "--out", out, stdout=subprocess.DEVNULL), [], []
    with contextlib.ExitStack() as stack:
        memory, disk = stack.enter_context(Peak(server)), DiskPeak(server, out)
        if watches_disk:
            stack.enter_context(disk)
        for line in server.stderr:
            log.append(line)
            if re.search(r"round \d+ \(\d+ of", line):
                marks.append((time.monotonic(), server.cpu_times(), disk.mib))
    if server.wait():
        raise RuntimeError("".join(log[-20:]))
    times, usage, disks = zip(*marks, strict=True)
    records = map(json.loads, (out / "checkpoint/rounds.jsonl").read_text().splitlines())
    return {
        "seconds": list(np.diff(times)),
        "processor": list(np.diff([it.user + it.system for it in usage])),
        "server": memory.mib,
        "disk": disks[-2],  # after the last round, the model is published too
        "received": [record["traffic"]["received"] for record in records],
        "model": out / "model.safetensors",
    }


def served(model: Path, sites: int, rounds: int, *settings: str, is_confined: bool = False) -> Json:
    """With files on a disk."""
    with folder(TARGET) as root, contextlib.ExitStack() as stack:
        provision(root, sites)
        job, peaks = write_job(root, model, ADDER, sites, rounds), list[Peak]()
        (root / "times").mkdir()
        job.write_text(job.read_text().replace(json.dumps(str(root)), json.dumps(str(root / "times"))))
        for kit in (root / "kits").glob("site-*"):
            if is_confined:
                (kit / "local").mkdir(exist_ok=True)
                (kit / "local/policy.toml").write_text(SANDBOX.format(json.dumps(str(root / "times"))))
            site = start(FEDFERRY, "site", kit, stderr=subprocess.DEVNULL)
            stack.callback(site.communicate)
            stack.callback(site.terminate)
            if len(peaks) < 3:
                peaks.append(stack.enter_context(Peak(site)))
        options = [f"--set={setting}" for setting in settings]
        run = follow("serve", root / "kits/server", job, *options, out=root / "out", watches_disk=True)
        check_sum(load_file(run["model"]), model, sites, rounds)
    return run | {"site": [peak.mib for peak in peaks]}


def secure() -> Iterator[Row]:
    model = gpt2()
    size = sum(value.nbytes for value in load_file(model).values())
    plain, masked = served(model, 3, 5), served(model, 3, 5, SECURE)
    yield Row("A secure round of GPT-2, 3 sites", masked["seconds"], "s", "a plain one", plain["seconds"], 1 / 1.3)
    yield Row("The coordinator's peak memory in it", [masked["server"]], "MiB", at_most=128)
    yield Row("A site's peak memory in it", masked["site"], "MiB", at_most=128)
    yield Row(
        "A masked update's share of the raw bytes",
        [100 * it / 3 / size for it in masked["received"]],
        "%",
        at_most=100.1,
    )
    yield Row(
        "Disk at the coordinator of a plain job, in models beside one for each site",
        [plain["disk"] * MIB / size - 3],
        "",
    )
    with folder() as root:
        model = many_tensors(root / "model", 8192)
        for count in (3, 10, 30):
            plain, masked = served(model, count, 4), served(model, count, 4, SECURE)
            yield Row(
                f"A secure round of 34 MB, {count} sites", masked["seconds"], "s", "a plain one", plain["seconds"]
            )


def sandbox() -> Iterator[Row]:
    with folder() as root:
        model = many_tensors(root / "model", 256, 65_536)
        runs = [served(model, 2, 10, is_confined=is_confined)["seconds"] for is_confined in [False, True] * 2]
    yield Row("A round of 67 MB in the sandbox", runs[1] + runs[3], "s", "plain processes", runs[0] + runs[2], 0.95)


def sites() -> Iterator[Row]:
    runs, rounds = {}, 6
    with folder(RAM) as hub:
        url = f"tcp://127.0.0.1:{provision(hub, 1000)}"
        model = many_tensors(hub / "model", 256)
        for count in (100, 1000):
            with folder(RAM) as root:
                simulated = start(PROBE, "sites", hub / "kits", count, url, stderr=None)
                job = write_job(root, model, "", count, rounds)
                runs[count] = follow("serve", hub / "kits/server", job, out=root / "out")
                simulated.kill()
                simulated.communicate()
                final = load_file(runs[count]["model"])
            for name, value in load_file(model).items():
                torch.testing.assert_close(final[name], value + rounds)
    for work, key, unit in [
        ("A round of 1 MB", "seconds", "s"),
        ("The coordinator's processor time in it", "processor", "s"),
    ]:
        tenfold = [10 * median(runs[100][key])]
        yield Row(f"{work}, 1,000 sites", runs[1000][key], unit, "ten times that with 100", tenfold, 1)
    yield Row("The coordinator's peak memory, 1,000 sites", [runs[1000]["server"]], "MiB", at_most=400)
