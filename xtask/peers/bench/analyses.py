"""Analyses: a regression beside pandas and statsmodels on the pooled file, and a site with many rows."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from bench.common import FEDFERRY, MIB, TARGET, Peak, each, finish, folder, interleaved, start
from bench.table import Row
from federation import Json

COLUMNS = [f"x{number}" for number in range(19)]
MILLION = 1_000_000
# Its own clock leaves out the imports.
POOLED = """\
import json, sys, time
import pandas, statsmodels.api as sm

began = time.monotonic()
table = pandas.read_csv(sys.argv[1])
fit = sm.Logit(table.y, sm.add_constant(table.drop(columns="y"))).fit(disp=False)
print(json.dumps({"estimates": list(fit.params), "se": list(fit.bse), "seconds": time.monotonic() - began}))
"""


class SitePeak(Peak):
    """The highest peak among the sites of a run."""

    def _watch(self) -> None:
        while not self._done.wait(0.05):
            with contextlib.suppress(psutil.Error, OSError, IndexError):
                for site in self._process.children():
                    status = Path(f"/proc/{site.pid}/status").read_text()
                    self.mib = max(self.mib, 1024 * int(status.split("VmHWM:")[1].split()[0]) / MIB)


def write_table(path: Path, parts: list[Path]) -> None:
    with path.open("wb") as table:
        table.write(",".join([*COLUMNS, "y"]).encode() + b"\n")
        table.writelines(part.read_bytes() for part in parts)


def write_rows(path: Path, seed: int) -> Path:
    """A quarter of a million, with no header."""
    random = np.random.default_rng(seed)
    terms = random.normal(50, 10, (MILLION // 4, len(COLUMNS)))
    risk = (terms - 50) @ np.linspace(-0.03, 0.03, len(COLUMNS))
    outcome = random.random(len(risk)) < 1 / (1 + np.exp(-risk))
    np.savetxt(path, np.c_[terms, outcome], ["%.2f"] * len(COLUMNS) + ["%d"], ",")
    return path


def regression(root: Path, sites: list[str]) -> Json:
    """Each site's table is the file with its name."""
    lines = ["name = 'risk'", f"sites = {sites}", "[analysis]", "kind = 'glm'", "dataset = 'rows'"]
    lines += ["family = 'binomial'", "outcome = 'y'", f"columns = {COLUMNS}", "[site_datasets]"]
    lines += [f"{site}.rows = '{site}.csv'" for site in sites]
    (root / "job.toml").write_text("\n".join(lines))
    with folder(root) as out:
        began = time.monotonic()
        process = start(FEDFERRY, "--json", "run", root / "job.toml", "--out", out)
        with SitePeak(process) as peak:
            terms = finish(process)["result"]["coefficients"]
        seconds = time.monotonic() - began
    return {"seconds": seconds, "mib": peak.mib, "estimates": each(terms, "estimate"), "se": each(terms, "se")}


def pooled(table: Path) -> Json:
    return finish(start(sys.executable, "-c", POOLED, table))


def analyses() -> Iterator[Row]:
    with folder(TARGET) as root:
        sites = [f"site-{number}" for number in range(4)]
        parts = [write_rows(root / f"{site}.rows", seed) for seed, site in enumerate(sites)]
        for site, part in zip(sites, parts, strict=True):
            write_table(root / f"{site}.csv", [part])
        write_table(root / "one.csv", parts)
        ours, theirs = interleaved(
            {"ours": partial(regression, root, sites), "pooled": partial(pooled, root / "one.csv")}
        ).values()
        for figure in ("estimates", "se"):
            np.testing.assert_allclose(ours[0][figure], theirs[0][figure], rtol=1e-6)
        work = "A logistic regression on a million rows at four sites"
        yield Row(work, each(ours, "seconds"), "s", "pandas and statsmodels", each(theirs, "seconds"), 1)

        write_table(root / "ten.csv", 10 * parts)
        one, ten = interleaved({name: partial(regression, root, [name]) for name in ("one", "ten")}, 3).values()
        linear = [10 * seconds for seconds in each(one, "seconds")]
        yield Row("The same on ten million rows at one site", each(ten, "seconds"), "s", "ten times a million", linear)
        yield Row("That site's peak memory", each(ten, "mib"), "MiB", at_most=128)
