"""Moving one model."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench import cases
from bench.common import (
    PROBE,
    TARGET,
    each,
    finish,
    folder,
    gpt2,
    interleaved,
    many_tensors,
    peer,
    provision,
    start,
    transfer,
)
from bench.table import Row
from federation import Json


def bare(model: Path) -> Json:
    with folder() as inbox:
        return {"mb_s": model.stat().st_size / 1e6 / finish(start(PROBE, "bare", model, inbox / "copy"))["seconds"]}


def large() -> Iterator[Row]:
    with folder() as root:
        provision(root)
        model, kits = gpt2(), root / "kits"
        runs = interleaved(
            {
                "NVFlare": partial(peer, cases.send_tensors, cases.receive_tensors, model, "stcp"),
                "its tensor stream": partial(
                    peer, cases.send_tensor_stream, cases.receive_tensor_stream, model, "stcp"
                ),
                "gloo": partial(peer, cases.send_gloo, cases.receive_gloo, model),
                "clear": partial(transfer, model, None),
                "a bare copy": partial(bare, model),
                **{scheme: partial(transfer, model, kits, scheme) for scheme in ["tcp", "http", "grpc"]},
                "disk": partial(transfer, model, kits, to=TARGET),
            }
        )
    rate = {name: each(figures, "mb_s") for name, figures in runs.items()}
    for name, target in [("NVFlare", 4), ("its tensor stream", None), ("a bare copy", 0.9)]:
        yield Row("GPT-2 under TLS", rate["tcp"], "MB/s", name, rate[name], target)
    for scheme in ["http", "grpc"]:
        yield Row(f"GPT-2 on {scheme}", rate[scheme], "MB/s", "our tcp", rate["tcp"], 0.7)
    yield Row("GPT-2 in clear", rate["clear"], "MB/s", "gloo", rate["gloo"])
    yield Row("GPT-2 to a disk, synced", rate["disk"], "MB/s")
    peaks = [peak for name in ["tcp", "http", "grpc", "clear", "disk"] for peak in each(runs[name], "peak")]
    yield Row("Peak memory of either end", peaks, "MiB", "NVFlare", each(runs["NVFlare"], "peak"), at_most=64)


def small() -> Iterator[Row]:
    with folder() as root:
        model = many_tensors(root / "model", 20_000)
        theirs = partial(peer, cases.send_tensors, cases.receive_tensors, model)
        runs = interleaved({"ours": partial(transfer, model, None), "theirs": theirs})
    yield Row(
        "20,000 tensors of 4 KiB", each(runs["ours"], "mb_s"), "MB/s", "NVFlare", each(runs["theirs"], "mb_s"), 10
    )


def huge() -> Iterator[Row]:
    """One tensor of ten times GPT-2's data, so that lengths and offsets are past 32 bits."""
    data = gpt2().read_bytes()
    header = json.dumps({"w": {"dtype": "U8", "shape": [10 * len(data)], "data_offsets": [0, 10 * len(data)]}}).encode()
    with folder() as root:
        provision(root)
        with (root / "model").open("wb") as file:
            file.writelines([len(header).to_bytes(8, "little"), header, *[data] * 10])
        sent = transfer(root / "model", root / "kits")
    yield Row("One tensor of 5.5 GB under TLS", [sent["mb_s"]], "MB/s")
    yield Row("Peak memory of either end, at 5.5 GB", [sent["peak"]], "MiB", at_most=64)
