"""Rounds with an optimiser, a median and an adapter."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from bench.common import FEDFERRY, TARGET, finish, folder, gpt2, start
from bench.rounds import ADDER, intervals, write_job
from bench.table import Row
from federation import Json

ADAPTER_BYTES = 2**20
# It is given every tensor and sends every tensor, as a script with `state_dict()` does.
ADAPTER_ADDER = ADDER.replace("for name in model.params:", 'for name in [it for it in model.params if "lora_" in it]:')


def study(model: Path, sites: int, rounds: int, setting: str, script: str = ADDER) -> Json:
    with folder(TARGET) as root:
        job = write_job(root, model, script, sites, rounds)
        result = finish(start(FEDFERRY, "--json", "run", job, "--out", root / "out", "--set", setting))
        lines = (root / "out/checkpoint/rounds.jsonl").read_text().splitlines()
        traffic = [json.loads(line)["traffic"] for line in lines]
        final = load_file(result["model"])
        return {"seconds": intervals(root), "server": result["mib"], "traffic": traffic, "model": final}


def studies() -> Iterator[Row]:
    weights = load_file(gpt2())
    # The median of 8 sites adds 4.5 a round. Adam's first two steps are 0.01 and 0.0135 whatever the change.
    for name, gain in [("fedadam", 0.02343), ("median", 9.0)]:
        run = study(gpt2(), 8, 2, f"strategy.name={name}")
        torch.testing.assert_close(run["model"]["wpe.weight"], weights["wpe.weight"] + gain, rtol=0, atol=1e-4)
        yield Row(f"A round of GPT-2 under {name}, 8 sites", run["seconds"], "s")
        yield Row("The coordinator's peak memory in it", [run["server"]], "MiB", at_most=128)

    with folder(TARGET) as root:
        adapter = {f"h.{index}.lora_{half}": torch.randn(ADAPTER_BYTES // 64) for index in range(8) for half in "AB"}
        save_file(weights | adapter, root / "model")
        full = study(root / "model", 2, 6, "strategy.name=fedavg")
        part = study(root / "model", 2, 12, 'tensors.train=["*lora_*"]', ADAPTER_ADDER)
    for name, value in (weights | adapter).items():
        torch.testing.assert_close(part["model"][name], value + (20 if name in adapter else 0))
    yield Row("A later round of a 1 MB adapter in GPT-2", part["seconds"][1:], "s", "a full round", full["seconds"], 20)
    moved = [size / 2 / ADAPTER_BYTES for traffic in part["traffic"][1:] for size in traffic.values()]
    yield Row("Its bytes to or from a site, in adapters", moved, "", at_most=1.1)
