"""Requests, metrics, leases, averaging and an idle site."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from bench import cases
from bench.common import FEDFERRY, MIB, PROBE, each, finish, folder, gpt2, interleaved, many_tensors, peer, start
from bench.rounds import write_job
from bench.table import Row
from federation import SERVER, Federation, Json

QUEUE = 65_536

# `flush` returns with the last few thousand in the site's socket.
LOGGER = """\
import sys, time
import fedferry.client as flare
from fedferry.client.tracking import SummaryWriter

flare.init()
model, writer, began = flare.receive(), SummaryWriter(), time.monotonic()
for step in range(int(sys.argv[2])):
    writer.add_scalar("loss", float(step), step)
writer.flush()
flushed = time.monotonic()
flare.send(model)
flare.receive()
open(sys.argv[1] + "/seconds", "w").write(f"{flushed - began} {time.monotonic() - began}")
"""


def ask(*model: Path) -> Json:
    with folder() as inbox:
        answerer = start(PROBE, "answer", inbox)
        figures = finish(start(PROBE, "ask", answerer.stdout.readline().strip(), *model))
        answerer.communicate()
    return figures


def requests() -> Iterator[Row]:
    runs = interleaved(
        {
            "ours": partial(ask),
            "theirs": partial(peer, partial(cases.send_requests, channel=cases.DIRECT_CHANNEL), cases.answer_requests),
            "ours busy": partial(ask, gpt2()),
            "theirs busy": partial(peer, partial(cases.send_tensors, with_pings=True), cases.receive_tensors, gpt2()),
        }
    )
    yield Row("Small requests", each(runs["ours"], "per_s"), "/s", "NVFlare", each(runs["theirs"], "per_s"), 5)
    ours, theirs = (each(runs[name], "p99_ms") for name in ["ours busy", "theirs busy"])
    yield Row("Their p99 while GPT-2 moves", ours, "ms", "NVFlare", theirs, 3)


def log(count: int) -> Json:
    with folder() as root:
        job = write_job(root, many_tensors(root / "model", 1), LOGGER, 1, 1, str(count))
        result = finish(start(FEDFERRY, "--json", "run", job, "--out", root / "out"))
        with open(result["metrics"]) as lines:
            lost = count - sum(1 for _ in lines)
        to_site, to_disk = map(float, (root / "seconds").read_text().split())
    return {"per_s": count / to_site, "written": count / to_disk, "lost": lost}


def metrics() -> Iterator[Row]:
    runs = interleaved(
        {"ours": partial(log, 10 * QUEUE), "theirs": partial(peer, cases.send_metrics, cases.receive_metrics)}
    )
    yield Row(
        "Metrics from Python to the site",
        each(runs["ours"], "per_s"),
        "/s",
        "NVFlare",
        each(runs["theirs"], "per_s"),
        100,
    )
    yield Row("The same, until the coordinator has written them", each(runs["ours"], "written"), "/s")
    yield Row(f"Lost, of {10 * QUEUE:,}", each(runs["ours"], "lost"), "", at_most=0)


def leases() -> Iterator[Row]:
    def ours(held: int) -> Json:
        return finish(start(PROBE, "leases", held))

    runs = interleaved(
        {"none": partial(ours, 0), "many": partial(ours, 100_000), "theirs": partial(peer, cases.cycle_resources)}
    )
    rate = {name: each(figures, "per_s") for name, figures in runs.items()}
    yield Row("Check, allocate, free", rate["none"], "/s", "NVFlare", rate["theirs"], 30)
    yield Row("With 100,000 held", rate["many"], "/s", "none held", rate["none"], 1 / 3)


def averaging() -> Iterator[Row]:
    weights = load_file(gpt2())
    for name, dtype in [("f32", torch.float32), ("f16", torch.float16), ("bf16", torch.bfloat16)]:
        with folder() as root:
            first, second = ({key: (value + shift).to(dtype) for key, value in weights.items()} for shift in (0, 0.01))
            save_file(first, root / "a")
            save_file(second, root / "b")
            runs = []
            for _ in range(5):
                (root / "mean").unlink(missing_ok=True)
                runs.append(finish(start(PROBE, "average", root / "a", root / "b", root / "mean")))
            for key, mean in load_file(root / "mean").items():
                exact = (first[key].double() + 3 * second[key].double()) / 4
                torch.testing.assert_close(mean, exact.to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-7)
            size = (root / "a").stat().st_size / 1e6
        ours, plain = ([size / seconds for seconds in each(runs, key)] for key in ["average_s", "plain_s"])
        yield Row(f"Averaging two {name} models", ours, "MB/s", "reading and writing", plain, 0.6)


def idle() -> Iterator[Row]:
    def join(name: str) -> Json:
        (federation.root / f"{name}.log").write_text("")
        began = time.monotonic()
        (federation.start_fedferry if name == "site-1" else federation.start)(name)
        while "registered" not in federation.log(name).replace("registered aux", ""):
            if federation.processes[name].poll() is not None:
                raise RuntimeError(federation.log(name))
            time.sleep(0.002)
        seconds = time.monotonic() - began
        time.sleep(2)
        mib = federation.processes[name].memory_info().rss / MIB
        federation.stop(name)
        (federation.kit(name) / ".fedferry/site.json").unlink(missing_ok=True)  # or it would need no registering
        return {"seconds": seconds, "mib": mib}

    with folder() as root:
        federation = Federation(root)
        try:
            federation.start(SERVER)
            runs = interleaved({name: partial(join, name) for name in ["site-1", "site-2"]})
        finally:
            federation.stop()
    ours, theirs = runs.values()
    yield Row("An idle site's memory", each(ours, "mib"), "MiB", "NVFlare", each(theirs, "mib"), 8)
    yield Row("From its start to registered", each(ours, "seconds"), "s", "NVFlare", each(theirs, "seconds"), 10)
