"""What the sections share: models, processes and their memory."""

from __future__ import annotations

import contextlib
import filecmp
import json
import os
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from bench.sides import Role, run_sides
from cell_peer import write_certificates
from federation import Json, free_port

T = TypeVar("T")

FEDFERRY, TARGET = Path(os.environ["FEDFERRY"]), Path(os.environ["FEDFERRY_TARGET"])
PROBE, RAM = TARGET / "dist/probe", Path("/dev/shm")
RUNS = 5
MIB = 1 << 20


def gpt2() -> Path:
    return Path(hf_hub_download("openai-community/gpt2", "model.safetensors"))


def many_tensors(path: Path, count: int, floats: int = 1024) -> Path:
    rows = np.random.default_rng(0).random((count, floats), "f4")
    save_file({f"layer.{number}.weight": row for number, row in enumerate(rows)}, path)
    return path


@contextlib.contextmanager
def folder(within: Path = RAM) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=within) as name:
        yield Path(name)


def interleaved(sides: dict[str, Callable[[], T]], runs: int = RUNS) -> dict[str, list[T]]:
    """Runs each side in turn, again and again, so that a noisy minute falls on all of them."""
    turns = [{name: run() for name, run in sides.items()} for _ in range(runs)]
    return {name: [turn[name] for turn in turns] for name in sides}


def start(*command: object, **settings: Any) -> psutil.Popen:
    """The clean environment's Python comes first on its PATH."""
    environment = os.environ | {"PATH": f"{FEDFERRY.parent}{os.pathsep}{os.environ['PATH']}"}
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": environment} | settings
    return psutil.Popen([str(word) for word in command], **settings)


def finish(process: psutil.Popen) -> Json:
    """Its last line of JSON, with its peak memory in MiB."""
    with Peak(process) as peak:
        printed, log = process.communicate()
    if process.returncode:
        raise RuntimeError(f"{process.args} has failed: {log}")
    return {**json.loads(printed.splitlines()[-1]), "mib": peak.mib}


class Peak:
    """The most resident memory of a process, or with `tree` of it and its descendants together."""

    def __init__(self, process: psutil.Process, tree: bool = False) -> None:
        self.mib, self._process, self._tree, self._done = 0.0, process, tree, threading.Event()
        self._watcher = threading.Thread(target=self._watch)

    def _watch(self) -> None:
        while not self._done.wait(0.1 if self._tree else 0.01):
            with contextlib.suppress(psutil.Error, OSError, IndexError):
                if self._tree:
                    now = sum(each.memory_info().rss for each in [self._process, *self._process.children(True)])
                else:
                    now = 1024 * int(
                        Path(f"/proc/{self._process.pid}/status").read_text().split("VmHWM:")[1].split()[0]
                    )
                self.mib = max(self.mib, now / MIB)

    def __enter__(self) -> Peak:
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._watcher.join()


class Unreclaimable(Peak):
    """The most memory of a process and its descendants together that is no file's, so that only swap could free it."""

    def _watch(self) -> None:
        while not self._done.wait(0.1):
            with contextlib.suppress(psutil.Error, OSError):
                family = [self._process, *self._process.children(True)]
                lines = [line for each in family for line in Path(f"/proc/{each.pid}/status").read_text().splitlines()]
                kib = sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon:", "RssShmem:")))
                self.mib = max(self.mib, kib / 1024)


class DiskPeak(Peak):
    """The most that the files in `folder` hold, with those that have lost their names but are still open."""

    def __init__(self, process: psutil.Process, folder: Path) -> None:
        super().__init__(process)
        self._folder = folder

    def _watch(self) -> None:
        while not self._done.wait(0.1):
            with contextlib.suppress(OSError):
                held = Path(f"/proc/{self._process.pid}/fd").iterdir()
                paths = [*self._folder.rglob("*"), *(it for it in held if it.readlink().is_relative_to(self._folder))]
                sizes = {about.st_ino: about.st_size for about in map(Path.stat, paths)}
                self.mib = max(self.mib, sum(sizes.values()) / MIB)


class Relay(contextlib.AbstractContextManager["Relay"]):
    """A link of 200 Mbit/s to a loopback port."""

    MBIT = 200

    def __init__(self, port: int, delay_ms: int = 0) -> None:
        self._process = start(PROBE, "relay", port, self.MBIT, delay_ms, stdin=subprocess.PIPE)
        self.port = int(self._process.stdout.readline())

    def carried(self) -> list[int]:
        """The bytes so far, in each direction."""
        print(file=self._process.stdin, flush=True)
        return [int(count) for count in self._process.stdout.readline().split()]

    def __exit__(self, *_: object) -> None:
        self._process.communicate()


def provision(root: Path, sites: int = 1) -> int:
    """Writes kits into `root/kits`, and returns the server's port."""
    port, names = free_port(), ",".join(f"site-{n + 1}" for n in range(sites))
    flags = ["--server", f"127.0.0.1:{port}", "--sites", names, "--no-approval"]
    finish(start(FEDFERRY, "--json", "provision", root / "kits", *flags))
    return port


def transfer(model: Path, kits: Path | None, scheme: str = "tcp", to: Path = RAM, delay_ms: int | None = None) -> Json:
    """`send` to `receive`, under TLS with `kits`, and with `delay_ms` through a relay. The copy is compared."""
    receiving, sending = ([f"--kit={kits / name}"] if kits else [] for name in ["server", "site-1"])
    with folder(to) as inbox, contextlib.ExitStack() as stack:
        receiver = start(FEDFERRY, "--json", "receive", f"{scheme}://127.0.0.1:0", "--out", inbox / "copy", *receiving)
        port = int(receiver.stderr.readline().rsplit(":", 1)[1])
        relay = None if delay_ms is None else stack.enter_context(Relay(port, delay_ms))
        with Peak(receiver) as peak:
            sent = finish(
                start(
                    FEDFERRY, "--json", "send", model, f"{scheme}://127.0.0.1:{relay.port if relay else port}", *sending
                )
            )
        finish(receiver)
        if not filecmp.cmp(model, inbox / "copy", shallow=False):
            raise RuntimeError("the copy differs")
        wire = {"wire": sum(relay.carried())} if relay else {}
    return sent | wire | {"mb_s": sent["bytes"] / 1e6 / sent["seconds"], "peak": max(sent["mib"], peak.mib)}


def peer(sender: Role, receiver: Role | None = None, model: Path = RAM, scheme: str = "tcp") -> Json:
    """One run of a peer's case. Connecting, loading and comparing are not timed."""
    with folder() as workdir:
        if scheme == "stcp":
            write_certificates(workdir, ["server", "site-1"])
        settings = {"model": model, "workdir": workdir, "scheme": scheme, "port": free_port()}
        reports = run_sides(sender, receiver or sender, int(receiver is not None), 120, **settings)
    first, last = reports[0], reports[-1]
    if first.get("digest") != last.get("digest"):
        raise RuntimeError("what arrived differs from what was sent")
    seconds = (last if "bytes" in first else first)["end"] - first["start"]
    rates = {"mb_s": first.get("bytes", 0) / 1e6 / seconds, "per_s": first.get("count", 0) / seconds}
    return {**rates, "peak": max(report["peak_mb"] for report in reports) * 1e6 / MIB, **first.get("extra", {})}


def each(runs: list[Json], key: str) -> list[float]:
    return [run[key] for run in runs]
