"""Whole jobs. Each trainer notes when a model reaches it, and a round runs from one last arrival to the next."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

import jobs
from bench import flower
from bench.common import FEDFERRY, PROBE, RAM, TARGET, Peak, Relay, Unreclaimable, finish, folder, gpt2, start
from bench.table import Row
from federation import SERVER, Federation, Json

# The first two find no files to write over, and are the slowest.
ROUNDS = 8
# Their rounds are long, and vary little.
PEERS_ROUNDS = 4
# Native and stock sites differ by less than their rounds do.
NATIVE_ROUNDS = 9

ADDER = """\
import sys, time
import nvflare.client as flare

flare.init()
site = flare.get_site_name()
n = int(site.rsplit("-", 1)[1])
while flare.is_running() and (model := flare.receive()):
    with open(f"{sys.argv[1]}/{site}.times", "a") as times:
        times.write(f"{time.monotonic()}\\n")
    for name in model.params:
        model.params[name] = model.params[name] + n
    flare.send(flare.FLModel(params=model.params, meta={"NUM_STEPS_CURRENT_ROUND": n}))
"""


def intervals(root: Path) -> list[float]:
    return list(np.diff(np.max([np.loadtxt(path) for path in root.glob("site-*.times")], axis=0)))


def check_sum(final: dict[str, Any], model: Path, sites: int, rounds: int = ROUNDS) -> None:
    gain = rounds * (2 * sites + 1) / 3  # each round adds sum(N * N) / sum(N)
    for name, value in load_file(model).items():
        torch.testing.assert_close(final[name], value + gain, rtol=1e-5, atol=1e-5 * gain)


def write_job(root: Path, model: Path, script: str, sites: int, rounds: int, *arguments: str, **more: str) -> Path:
    (root / "app").mkdir()
    (root / "app/train.py").write_text(script.replace("nvflare", "fedferry"))
    keys: Json = {"name": "bench", "model": str(model), "rounds": rounds, "app": "app", **more}
    keys |= {
        "sites": [f"site-{n + 1}" for n in range(sites)],
        "trainer": ["python3", "train.py", str(root), *arguments],
    }
    (root / "job.toml").write_text("\n".join(f"{key} = {json.dumps(value)}" for key, value in keys.items()))
    return root / "job.toml"


def ours(model: Path, sites: int, within: Path = RAM, rounds: int = ROUNDS) -> Json:
    with folder(within) as root:
        result = finish(
            start(FEDFERRY, "--json", "run", write_job(root, model, ADDER, sites, rounds), "--out", root / "out")
        )
        check_sum(load_file(result["model"]), model, sites, rounds)
        return {"seconds": intervals(root), "server": result["mib"]}


def bare(model: Path) -> list[float]:
    with folder(TARGET) as root:
        (root / "train.py").write_text(ADDER.replace("nvflare", "fedferry"))
        result = finish(start(PROBE, "round", model, root, ROUNDS, "python3", root / "train.py", root))
        check_sum(load_file(result["model"]), model, 2)
        return intervals(root)


def on_flower(model: Path) -> list[float]:
    with folder(TARGET) as root:
        check_sum(load_file(flower.run(root, model, PEERS_ROUNDS)), model, 2, PEERS_ROUNDS)
        return intervals(root)


def on_nvflare(
    model: Path,
    native: bool = False,
    script: str = ADDER,
    sites: int = 2,
    slow: bool = False,
    within: Path = RAM,
    quantization: str | None = None,
    rounds: int = PEERS_ROUNDS,
) -> Json:
    """With its default, NumPy, on the wire; over the `slow` relay with torch, since NumPy has no bf16."""
    with folder(within) as root, contextlib.ExitStack() as stack:
        federation, names, tensors = Federation(root), ["site-1", "site-2"][:sites], "pytorch" if slow else "numpy"
        if slow:
            config, relay = (
                federation.kit("site-1") / "startup/fed_client.json",
                stack.enter_context(Relay(federation.ports[0])),
            )
            config.write_text(config.read_text().replace(f":{federation.ports[0]}", f":{relay.port}"))
        stack.callback(federation.stop)
        torch.save(load_file(model), root / "initial.pt")
        server = jobs.fedavg("pytorch", sites=sites)
        server.config["workflows"][0]["args"]["num_rounds"] = rounds
        server.config["components"][0]["args"] = {
            "source_ckpt_file_full_name": str(root / "initial.pt"),
            "allow_numpy_conversion": not slow,
        }
        app = jobs.stock(tensors, script)
        app.config["executors"][0]["executor"]["args"]["task_script_args"] = str(root)
        if quantization:
            path = "app_opt.pt.quantization"
            outgoing = jobs.component(f"{path}.quantizer.ModelQuantizer", quantization_type=quantization)
            incoming = jobs.component(f"{path}.dequantizer.ModelDequantizer")
            for end, of_tasks, of_results in [(server, outgoing, incoming), (app, incoming, outgoing)]:
                end.config["task_data_filters"] = [{"tasks": ["train"], "filters": [of_tasks]}]
                end.config["task_result_filters"] = [{"tasks": ["train"], "filters": [of_results]}]
        federation.start(SERVER)
        for name in names:
            if native:
                federation.start_fedferry(name, python=str(FEDFERRY.with_name("python")))
            else:
                federation.start(name)
        first = federation.processes["site-1"]
        with Peak(federation.processes[SERVER], True) as peak, Peak(first) as site, Unreclaimable(first) as whole:
            result = federation.complete(jobs.write_job(root, server, *[app] * sites))
        final = torch.load(next(result.rglob("FL_global_model.pt")), weights_only=True)["model"]
        return {"seconds": intervals(root), "server": peak.mib, "site": site.mib, "whole": whole.mib, "model": final}


def rounds() -> Iterator[Row]:
    model = gpt2()
    before, stock, after = ours(model, 2, TARGET), on_nvflare(model, within=TARGET), ours(model, 2, TARGET)
    check_sum(stock.pop("model"), model, 2, PEERS_ROUNDS)
    work, on_disk = "A round of GPT-2, two sites, on a disk", before["seconds"] + after["seconds"]
    yield Row(work, on_disk, "s", "NVFlare", stock["seconds"], 5)
    yield Row(work, on_disk, "s", "a bare round", bare(model), 0.9)
    # On a disk, since the files of eight sites and their coordinator take 19 GB.
    eight = ours(model, 8, TARGET, rounds=2)["server"]
    yield Row("The coordinator's peak memory with 8 sites", [eight], "MiB", at_most=128)
    more = eight - max(before["server"], after["server"])
    yield Row("The coordinator's memory for each further site up to 8, on a disk", [more / 6], "MiB", at_most=4)


def beside_flower() -> Iterator[Row]:
    model = gpt2()
    theirs = on_flower(model)
    yield Row("A round of GPT-2, two sites, on a disk", ours(model, 2, TARGET)["seconds"], "s", "Flower", theirs, 8)


def in_memory() -> Iterator[Row]:
    model = gpt2()
    before, stock, after = ours(model, 2), on_nvflare(model), ours(model, 2)
    check_sum(stock.pop("model"), model, 2, PEERS_ROUNDS)
    yield Row(
        "That round in a RAM-backed folder", before["seconds"] + after["seconds"], "s", "NVFlare", stock["seconds"], 6
    )
    peaks = [before["server"], after["server"]]
    yield Row("The coordinator's peak memory", peaks, "MiB", "NVFlare", [stock["server"]], at_most=128)


def native() -> Iterator[Row]:
    """One job of NVFlare's Client API, with stock sites and with native ones whose Python has no NVFlare."""
    model, runs = gpt2(), []
    for is_native in [False, True]:
        runs.append(on_nvflare(model, is_native, within=TARGET, rounds=NATIVE_ROUNDS))
        check_sum(runs[-1].pop("model"), model, 2, NATIVE_ROUNDS)
    stock, ours = runs
    yield Row("A round of an unchanged NVFlare job, native", ours["seconds"], "s", "stock sites", stock["seconds"], 1)
    yield Row("Such a site's peak memory, without its trainer", [ours["site"]], "MiB", at_most=128)
    yield Row("With its trainer, what cannot be reclaimed", [ours["whole"]], "MiB", "a stock site", [stock["whole"]], 2)
