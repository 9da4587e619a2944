"""A link of 200 Mbit/s, and a real fine-tune."""

from __future__ import annotations

import contextlib
import subprocess
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from bench.common import FEDFERRY, TARGET, Relay, finish, folder, provision, start, transfer
from bench.rounds import PEERS_ROUNDS, ROUNDS, intervals, on_nvflare, write_job
from bench.table import Row
from federation import Json

DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}

# It answers with the other of two models that are 20 steps apart, so that no training time is measured.
REPLAYER = """\
import sys, time
sys.path.append({tools!r})
import nvflare.client as flare
from safetensors.torch import load_file

flare.init()
while flare.is_running() and (model := flare.receive()):
    with open(sys.argv[1] + "/site-1.times", "a") as times:
        times.write(f"{{time.monotonic()}}\\n")
    flare.send(flare.FLModel(params=load_file({models!r}[(model.current_round + 1) % 2])))
"""


def checkpoints(dtype: str) -> list[Path]:
    """distilgpt2 before and after 20 AdamW steps on Python's own documentation. They are made once."""

    def path(dtype: str, steps: int) -> Path:
        return TARGET / f"distilgpt2-{dtype}-{steps}.safetensors"

    if not path("f32", 20).exists():
        from transformers import AutoModelForCausalLM, AutoTokenizer

        torch.manual_seed(0)
        net = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
        words = AutoTokenizer.from_pretrained("distilbert/distilgpt2")("".join(topics.values()), verbose=False)
        batches, optimizer = (
            torch.tensor(words.input_ids[: 20 * 256]).view(20, 2, 128),
            torch.optim.AdamW(net.parameters(), 5e-5),
        )
        for steps in (0, 20):
            for batch in batches[:steps]:
                net(batch, labels=batch).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            for name, kind in DTYPES.items():
                save_file({key: value.detach().to(kind) for key, value in net.named_parameters()}, path(name, steps))
    return [path(dtype, 0), path(dtype, 20)]


def replayer(models: list[Path]) -> str:
    return REPLAYER.format(tools=sysconfig.get_path("purelib"), models=[str(model) for model in models])


def check(final: Json, expected: Path, within: float = 0) -> None:
    torch.testing.assert_close(dict(final), load_file(expected), rtol=within, atol=within)


def ours(models: list[Path], setting: str | None = None, within: float = 0) -> Json:
    """Also, for each round but the first, its bytes on the wire as a percentage of two whole models, and the time that
    those of its slower direction take on the link."""
    with folder() as root, Relay(port := provision(root)) as relay, contextlib.ExitStack() as stack:
        config, times = root / "kits/site-1/startup/fed_client.json", root / "site-1.times"
        config.write_text(config.read_text().replace(f":{port}", f":{relay.port}"))
        job = write_job(root, models[0], replayer(models), 1, ROUNDS, format="pytorch")
        options = [f"--set=transfer.{setting}"] if setting else []
        serve = start(FEDFERRY, "--json", "serve", root / "kits/server", job, "--out", root / "out", *options)
        site = start(FEDFERRY, "site", root / "kits/site-1", stderr=subprocess.DEVNULL)
        stack.callback(site.communicate)
        stack.callback(site.terminate)
        marks: list[list[int]] = []
        while len(marks) < ROUNDS and serve.poll() is None:
            if times.exists() and times.read_text().count("\n") > len(marks):
                marks.append(relay.carried())
            time.sleep(0.005)
        check(load_file(finish(serve)["model"]), models[ROUNDS % 2], within)
        carried = np.diff(np.array(marks), axis=0)
        return {
            "seconds": intervals(root),
            "percent": list(50 * carried.sum(axis=1) / models[0].stat().st_size),
            "slower": list(8 * carried.max(axis=1) / (Relay.MBIT * 1e6)),
        }


def slow() -> Iterator[Row]:
    halves = checkpoints("bf16")
    runs, theirs = ours(halves), on_nvflare(halves[0], script=replayer(halves), sites=1, slow=True)
    check(theirs["model"], halves[PEERS_ROUNDS % 2])
    yield Row("A bf16 round of distilgpt2 at 200 Mbit/s", runs["seconds"], "s", "NVFlare", theirs["seconds"], 3)
    yield Row("Its share of the raw bytes", runs["percent"], "%", at_most=30)
    exact = ours(checkpoints("f32"))
    yield Row("The same in f32", exact["percent"], "%", at_most=65)
    yield Row("That f32 round", exact["seconds"], "s", "its slower direction alone", exact["slower"], 1 / 1.2)
    with folder() as root:
        provision(root)
        sent = [transfer(checkpoints("f32")[0], root / "kits", delay_ms=100) for _ in range(2)]
    yield Row("A first f32 model's share, by planes alone", [100 * run["wire"] / run["bytes"] for run in sent], "%")
    filled = [100 * 8 * run["wire"] / run["seconds"] / (Relay.MBIT * 1e6) for run in sent]
    yield Row("The link's use, with 100 ms of round trip", filled, "%", at_least=90)


def bits() -> Iterator[Row]:
    models = checkpoints("f32")
    runs = {count: ours(models, f"bits={count}", 0.01 / 2**count) for count in (8, 4)}
    # A sparse job is still far from each answer, so this catches only gross faults. `sparse` checks what it learns.
    sparse = ours(models, "keep=0.03", 0.01)
    for count, most in [(8, 25), (4, 13)]:
        yield Row(f"An f32 round's share of the raw bytes, bits = {count}", runs[count]["percent"], "%", at_most=most)
    yield Row("An f32 round's share of the raw bytes, keep = 0.03", sparse["percent"], "%")
    yield Row("That round at 200 Mbit/s, bits = 8", runs[8]["seconds"], "s")
    # Its filters of 8 and 4 bits need a GPU.
    for peer, quantization, target in [("NVFlare", None, 10), ("its float16 filters", "float16", None)]:
        theirs = on_nvflare(models[0], script=replayer(models), sites=1, slow=True, quantization=quantization)
        check(theirs["model"], models[PEERS_ROUNDS % 2], 1e-3 if quantization else 0)
        yield Row("That round at 200 Mbit/s, bits = 4", runs[4]["seconds"], "s", peer, theirs["seconds"], target)
        if not quantization:
            yield Row("That round at 200 Mbit/s, keep = 0.03", sparse["seconds"], "s", peer, theirs["seconds"], 20)
