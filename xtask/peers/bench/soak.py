"""Many rounds, to show that nothing grows with their number."""

from __future__ import annotations

import contextlib
import subprocess
from collections.abc import Iterator
from pathlib import Path

import psutil
from safetensors.torch import load_file

from bench.common import FEDFERRY, MIB, TARGET, finish, folder, many_tensors, provision, start
from bench.rounds import ADDER, check_sum, write_job
from bench.table import Row


def disk_mib(root: Path) -> float:
    sizes = {}
    for path in root.rglob("*"):
        with contextlib.suppress(OSError):
            sizes[path.stat().st_ino] = path.stat().st_size
    return sum(sizes.values()) / MIB


def trainer_of(site: psutil.Process) -> psutil.Process:
    """The site's other child is the trainer's watchdog."""
    (trainer,) = (child for child in site.children() if "train.py" in child.cmdline())
    return trainer


def soak() -> Iterator[Row]:
    """Compares rounds 50 to 150 with the last 100 of 500, after each of which it takes a sample."""
    with folder(TARGET) as root:
        provision(root, 2)
        model, samples = many_tensors(root / "model", 2048), []
        job = write_job(root, model, ADDER, 2, 500)
        serve = start(FEDFERRY, "--json", "serve", root / "kits/server", job, "--out", root / "out")
        sites = [start(FEDFERRY, "site", root / f"kits/site-{n}", stderr=subprocess.DEVNULL) for n in (1, 2)]
        try:
            for _ in zip(range(499), (line for line in serve.stderr if " round " in line), strict=False):
                family: list[psutil.Process] = [serve, sites[0], trainer_of(sites[0])]
                usage = [figure for one in family for figure in (one.memory_info().rss / MIB, one.num_fds())]
                samples.append([*usage, disk_mib(root)])
            check_sum(load_file(finish(serve)["model"]), model, 2, 500)
        finally:
            for site in sites:
                site.terminate()
                site.communicate()
    whose = ["The coordinator's", "A site's", "Its trainer's"]
    names = [(f"{who} {what}", unit) for who in whose for what, unit in [("memory", "MiB"), ("descriptors", "")]]
    for column, (name, unit) in zip(zip(*samples, strict=True), [*names, ("Disk in all", "MiB")], strict=True):
        yield Row(f"{name}, rounds 400 to 500", column[400:], unit, "rounds 50 to 150", column[50:150], 0.9)
