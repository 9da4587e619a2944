"""Runs each side of a peer's case in a process of its own, and measures it."""

from __future__ import annotations

import contextlib
import hashlib
import multiprocessing
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
MB = 1e6
Report = dict[str, Any]


def memory_mb(key: str) -> float:
    """Return one field of this process's memory status (VmRSS, VmHWM) in MB."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{key}:")) * 1024 / MB


def digest_tensors(tensors: Mapping[str, Any]) -> str:
    """Hash names, types, shapes and contents, whatever the order of the mapping."""
    import torch

    digest = hashlib.blake2b()
    for name in sorted(tensors):
        value = tensors[name]
        tensor = value if isinstance(value, torch.Tensor) else value.materialize()
        digest.update(f"{name}|{tensor.dtype}|{tuple(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


def percentiles_ms(seconds: list[float]) -> Report:
    ordered = sorted(seconds)
    return {
        "p50_ms": ordered[len(ordered) // 2] * 1e3,
        "p99_ms": ordered[len(ordered) * 99 // 100] * 1e3,
        "max_ms": ordered[-1] * 1e3,
    }


@dataclass
class Side:
    """One process's view of a run. Rank 0 sends; the other ranks receive."""

    rank: int
    receivers: int
    model: Path
    workdir: Path
    scheme: str
    port: int
    timeout: float
    barrier: threading.Barrier
    report: Report = field(default_factory=dict)
    imported_mb: float = 0.0

    def sync(self) -> None:
        """Wait until every process of the run has reached the same point."""
        self.barrier.wait(2 * self.timeout)

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """Measure the block. CPU and peak memory count until every side has left it."""
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM to the current RSS
        before_mb = memory_mb("VmRSS")
        self.sync()
        cpu = time.process_time()
        self.report["start"] = time.monotonic()  # one clock for all processes on Linux
        yield
        self.report["end"] = time.monotonic()
        self.sync()
        peak_mb = memory_mb("VmHWM")
        self.report["cpu_s"] = time.process_time() - cpu
        self.report["peak_mb"] = peak_mb - self.imported_mb
        self.report["growth_mb"] = peak_mb - before_mb


Role = Callable[[Side], None]


def _run_side(role: Role, side: Side, results: Any) -> None:
    os.dup2(2, 1)  # the peers' logging must stay out of the JSON lines
    os.chdir(side.workdir)
    side.imported_mb = memory_mb("VmRSS")
    try:
        role(side)
    except Exception as error:
        traceback.print_exc()
        side.report["error"] = repr(error)
    results.put((side.rank, side.report))
    time.sleep(3 * side.timeout)  # keep the connection up until the parent ends the run


def run_sides(sender: Role, receiver: Role, receivers: int, timeout: float, **settings: Any) -> list[Report]:
    """Run each side in a new process and return the reports in rank order."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "bench.cases"])
    barrier, results = context.Barrier(receivers + 1), context.Queue()
    sides = [Side(rank, receivers, timeout=timeout, barrier=barrier, **settings) for rank in range(receivers + 1)]
    processes = [context.Process(target=_run_side, args=(receiver if s.rank else sender, s, results)) for s in sides]
    reports: dict[int, Report] = {}
    try:
        for process in processes:
            process.start()
        while len(reports) < len(processes):
            rank, report = _next_report(results, timeout)
            reports[rank] = report
    finally:
        for process in processes:
            if process.pid is not None:
                process.kill()
                process.join()
    return [reports[rank] for rank in sorted(reports)]


def _next_report(results: Any, timeout: float) -> tuple[int, Report]:
    try:
        rank, report = results.get(timeout=timeout + 30)
    except queue.Empty:
        raise RuntimeError(f"no result within {timeout:.0f} s") from None
    if "error" in report:
        raise RuntimeError(f"rank {rank}: {report['error']}")
    return rank, report
