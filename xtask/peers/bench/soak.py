"""Many rounds, and ten times the usual size of what has a limit."""

from __future__ import annotations

import contextlib
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import psutil
from safetensors.torch import load_file

from bench.common import FEDFERRY, MIB, TARGET, finish, folder, many_tensors, provision, start, transfer
from bench.rounds import ADDER, check_sum, write_job
from bench.small import log
from bench.table import Row


def disk_mib(root: Path) -> float:
    sizes = {}
    for path in root.rglob("*"):
        with contextlib.suppress(OSError):
            sizes[path.stat().st_ino] = path.stat().st_size
    return sum(sizes.values()) / MIB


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
                family: list[psutil.Process] = [serve, sites[0], *sites[0].children()]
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


def tenfold() -> Iterator[Row]:
    def tensors(count: int) -> float:
        with folder() as root:
            return float(transfer(many_tensors(root / "model", count, 16), None)["seconds"])

    def app_files(count: int) -> float:
        with folder() as root:
            job = write_job(root, many_tensors(root / "model", 1), ADDER, 1, 1)
            for number in range(count):
                (root / f"app/{number}.txt").write_text(str(number) * 1000)
            began = time.monotonic()
            finish(start(FEDFERRY, "--json", "run", job, "--out", root / "out"))
            return time.monotonic() - began

    def metrics(count: int) -> float:
        return float(count / log(count)["written"])

    works: list[tuple[str, Callable[[int], float], int]]
    works = [("tensors sent", tensors, 20_000), ("files in an app", app_files, 1000), ("metrics", metrics, 60_000)]
    for name, work, usual in works:
        few, many = ([work(count) for _ in range(3)] for count in (usual, 10 * usual))
        yield Row(
            f"Time for {10 * usual:,} {name}, as a multiple of that for {usual:,}",
            [it / median(few) for it in many],
            "",
        )
