"""The report of a very large job, and what an open page costs a round."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np

from bench.common import FEDFERRY, TARGET, finish, folder, interleaved, many_tensors, start
from bench.rounds import ADDER, intervals, write_job
from bench.table import Row
from federation import free_port

ROUNDS, SITES, TAGS = 10_000, 100, 10
LOGGER = ADDER.replace(
    "    for name in", "    for step in range(2000):\n        flare.log('loss', step)\n    for name in"
)


def grow(out: Path) -> None:
    """Makes the folder of a small job into that of a large one, with a metric line for each round, site and tag."""
    names, random = [f"site-{number}" for number in range(SITES)], np.random.default_rng(0)
    record = json.loads((out / "checkpoint/rounds.jsonl").read_text().splitlines()[0])
    paths = [out / name for name in ["checkpoint/rounds.jsonl", "evaluation.jsonl", "metrics.jsonl"]]
    with paths[0].open("w") as rounds, paths[1].open("w") as scores, paths[2].open("w") as metrics:
        for round in range(ROUNDS):
            sites = [name for name in names if random.random() < 0.8]
            weights = dict.fromkeys(sites, 1.0)
            print(json.dumps(record | {"round": round, "sites": sites, "weights": weights}), file=rounds)
            for site in [*names, None]:
                line = {"round": round, "site": site, "metrics": {"accuracy": random.random()}, "weight": 1.0}
                print(json.dumps(line), file=scores)
            ending = f'"step":{round},"round":{round},"time":1798283723.088021}}\n'
            for site, values in zip(names, random.random((SITES, TAGS)).tolist(), strict=True):
                metrics.writelines(
                    f'{{"site":"{site}","tag":"tag-{n}","value":{y},{ending}' for n, y in enumerate(values)
                )
    state = json.loads((out / "checkpoint/state.json").read_text())
    state |= {"rounds_done": ROUNDS, "rounds_bytes": paths[0].stat().st_size}
    state["evaluations"]["lines_bytes"] = paths[1].stat().st_size
    (out / "checkpoint/state.json").write_text(json.dumps(state))


def rounds_beside_a_page(model: Path, is_open: bool) -> list[float]:
    """The page is fetched as often as its own script does."""
    port, ended, pages = free_port(), threading.Event(), []

    def keep_fetching() -> None:
        while is_open and not ended.wait(1):
            with suppress(OSError):  # before the coordinator listens, and after
                pages.append(build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/").read())

    with folder() as root:
        browser = threading.Thread(target=keep_fetching)
        browser.start()
        job = write_job(root, model, LOGGER, 2, 60)
        finish(start(FEDFERRY, "--json", "run", job, "--out", root / "out", "--monitor", port))
        ended.set()
        browser.join()
        if is_open and not any(b"Logged metrics" in page for page in pages):
            raise RuntimeError("the page has shown no curves")
        return [float(np.mean(intervals(root)))]


def reports() -> Iterator[Row]:
    with folder(TARGET) as root:
        model = many_tensors(root / "model", 2560)
        finish(start(FEDFERRY, "--json", "run", write_job(root, model, ADDER, 1, 1), "--out", root / "out"))
        grow(root / "out")
        began = time.monotonic()
        result = finish(start(FEDFERRY, "--json", "report", root / "out"))
        yield Row("A report of 10,000 rounds, 100 sites and ten million metrics", [time.monotonic() - began], "s")
        yield Row("Its size", [Path(result["report"]).stat().st_size / 1e6], "MB", at_most=5)
        yield Row("Peak memory in writing it", [result["mib"]], "MiB")
        sides = {"open": lambda: rounds_beside_a_page(model, True), "none": lambda: rounds_beside_a_page(model, False)}
        with_page, without = (sum(runs, []) for runs in interleaved(sides).values())
    yield Row("A round of 10 MB with its page open", with_page, "s", "no page open", without, 0.95)
