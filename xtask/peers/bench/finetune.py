"""What `bits` and `keep` cost a real fine-tune: distilgpt2 on Python's own documentation, at two sites."""

from __future__ import annotations

import json
import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from pydoc_data.topics import topics
from statistics import mean

import torch
from safetensors.torch import load_file

from bench.common import FEDFERRY, TARGET, finish, folder, start
from bench.rounds import write_job
from bench.slow import checkpoints
from bench.table import Row
from federation import Json

NAME = "distilbert/distilgpt2"
ROUNDS, STEPS, LENGTH = 20, 2, 128
HELD_OUT = 16
MOST_SPARSE_ROUNDS = 32

TRAINER = """\
import sys
sys.path.append({tools!r})
import torch, transformers
import nvflare.client as flare
from nvflare.client.tracking import SummaryWriter

flare.init()
torch.set_num_threads(1)
site = int(flare.get_site_name()[-1]) - 1
texts = torch.load(sys.argv[1] + "/texts.pt")
net = transformers.AutoModelForCausalLM.from_pretrained({name!r}).eval()  # without dropout, so that the jobs are alike
optimizer = torch.optim.AdamW(net.parameters(), 5e-5, fused=True)
writer = SummaryWriter()
while flare.is_running() and (model := flare.receive()):
    net.load_state_dict(model.params, strict=False)
    with torch.no_grad():
        loss = net(texts["held_out"][site, None], labels=texts["held_out"][site, None]).loss.item()
    writer.add_scalar("loss", loss, model.current_round)
    if model.current_round >= {scored_from}:
        half = texts["held_out"].chunk(2)[site]
        with torch.no_grad():
            writer.add_scalar("whole loss", net(half, labels=half).loss.item(), model.current_round)
    for batch in texts["train"][site, model.current_round]:
        net(batch[None], labels=batch[None]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    flare.send(flare.FLModel(params=dict(net.named_parameters())))
"""


def split_texts(rounds: int = ROUNDS) -> dict[str, torch.Tensor]:
    from transformers import AutoTokenizer

    words = AutoTokenizer.from_pretrained(NAME)("".join(topics.values()), verbose=False).input_ids
    passages = torch.tensor(words[: len(words) // LENGTH * LENGTH]).view(-1, LENGTH).unique(dim=0)
    passages = passages[torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))]
    train = passages[HELD_OUT:][: 2 * rounds * STEPS]
    return {"held_out": passages[:HELD_OUT], "train": train.view(2, rounds, STEPS, LENGTH)}


def held_out_loss(weights: Json, passages: torch.Tensor) -> float:
    from transformers import AutoModelForCausalLM

    net = AutoModelForCausalLM.from_pretrained(NAME).eval()
    net.load_state_dict(weights, strict=False)
    with torch.no_grad():
        return float(net(passages, labels=passages).loss)


def tune(texts: dict[str, torch.Tensor], setting: str | None, rounds: int = ROUNDS) -> Json:
    model = checkpoints("f32")[0]
    with folder() as root:
        torch.save(texts, root / "texts.pt")
        script = TRAINER.format(tools=sysconfig.get_path("purelib"), name=NAME, scored_from=ROUNDS + 4)
        job = write_job(root, model, script, 2, rounds, format="pytorch")
        options = [f"--set=transfer.{setting}"] if setting else []
        result = finish(start(FEDFERRY, "--json", "run", job, "--out", root / "out", *options))
        records = [json.loads(line) for line in (root / "out/checkpoint/rounds.jsonl").read_text().splitlines()]
        logged = [json.loads(line) for line in (root / "out/metrics.jsonl").read_text().splitlines()]
        values = defaultdict(list)
        for it in logged:
            values[it["tag"], it["step"]].append(it["value"])
        return {
            "curve": [mean(values["loss", step]) for step in range(rounds)],
            "later losses": {step: mean(both) for (tag, step), both in values.items() if tag == "whole loss"},
            "percent": [25 * sum(record["traffic"].values()) / model.stat().st_size for record in records[1:]],
            "loss": held_out_loss(load_file(result["model"]), texts["held_out"]),
        }


def chart(curves: dict[str, list[float]]) -> str:
    values = [value for curve in curves.values() for value in curve]
    least, most = min(values), max(values)

    def x(round_: int) -> float:
        return round(60 + 560 * round_ / (ROUNDS - 1), 1)

    def y(loss: float) -> float:
        return round(270 - 230 * (loss - least) / (most - least), 1)

    parts = ['<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 300" font-family="sans-serif" font-size="11">']
    parts.append('<rect width="640" height="300" fill="white"/>')
    parts.append('<text x="10" y="16" font-weight="bold">Held-out loss of distilgpt2 at the start of each round</text>')
    for loss in (least, (least + most) / 2, most):
        parts.append(f'<path d="M60 {y(loss)}H620" stroke="#ddd"/><text x="25" y="{y(loss) + 4:.1f}">{loss:.2f}</text>')
    parts += [f'<text x="{x(round_)}" y="290" text-anchor="middle">{round_}</text>' for round_ in range(ROUNDS)]
    strokes = [
        'stroke="#bbb" stroke-width="7"',
        'stroke="#3a7ca5" stroke-width="3"',
        'stroke="#d9822b" stroke-dasharray="5 3"',
    ]
    for index, ((name, curve), stroke) in enumerate(zip(curves.items(), strokes, strict=True)):
        points = " ".join(f"{x(round_)},{y(loss)}" for round_, loss in enumerate(curve))
        parts.append(f'<polyline points="{points}" fill="none" {stroke}/>')
        parts.append(f'<path d="M500 {60 + 16 * index}h30" {stroke}/><text x="538" y="{64 + 16 * index}">{name}</text>')
    return "\n".join([*parts, "</svg>\n"])


def finetune() -> Iterator[Row]:
    texts = split_texts()
    exact, runs = tune(texts, None), {bits: tune(texts, f"bits={bits}") for bits in (8, 4)}
    curves = {"exact": exact["curve"]} | {f"bits = {bits}": run["curve"] for bits, run in runs.items()}
    (TARGET / "finetune.svg").write_text(chart(curves))
    yield Row("distilgpt2's held-out loss at the start", [held_out_loss({}, texts["held_out"])], "")
    yield Row(f"That loss after {ROUNDS} exact rounds", [exact["loss"]], "")
    for bits, most in [(8, 1), (4, 2)]:
        gap = 100 * abs(runs[bits]["loss"] / exact["loss"] - 1)
        yield Row(f"How far it is from that with bits = {bits}", [gap], "%", at_most=most)
        yield Row("The share of the raw bytes in that job", runs[bits]["percent"], "%")


def sparse() -> Iterator[Row]:
    texts = split_texts(MOST_SPARSE_ROUNDS)
    exact, run = tune(texts, None), tune(texts, "keep=0.03", MOST_SPARSE_ROUNDS)
    losses = run["later losses"] | {MOST_SPARSE_ROUNDS: run["loss"]}
    needed = min((rounds for rounds, loss in losses.items() if loss <= exact["loss"]), default=None)
    work = f"The loss after {MOST_SPARSE_ROUNDS} rounds with keep = 0.03"
    yield Row(work, [run["loss"]], "", f"{ROUNDS} exact rounds", [exact["loss"]], 1)
    if needed:
        yield Row("The rounds in which it reaches that loss", [needed], "", at_most=MOST_SPARSE_ROUNDS)
        # Round 0 has the first model. So its result is counted as a later one, and so is the model that it makes.
        sent = sum(run["percent"][: needed - 1]) * needed / (needed - 1)
        yield Row("Their bytes, as a share of the exact job's raw bytes", [sent / ROUNDS], "%", at_most=2.5)
