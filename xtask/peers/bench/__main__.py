"""Prints the table of the named sections, or of the usual ones, with the profile of each missed target.

It draws its chart into the target folder.
"""

import contextlib
import os
import sys

from bench import (
    analyses,
    finetune,
    reports,
    rounds,
    sites,
    slow,
    small,
    soak,
    standing,
    studies,
    table,
    tenfold,
    transfers,
    workflows,
)
from bench.common import TARGET
from bench.profiles import explain_miss

USUAL = {
    "large": transfers.large,
    "small": transfers.small,
    "huge": transfers.huge,
    "rounds": rounds.rounds,
    "flower": rounds.beside_flower,
    "ram": rounds.in_memory,
    "native": rounds.native,
    "sites": sites.sites,
    "secure": sites.secure,
    "sandbox": sites.sandbox,
    "studies": studies.studies,
    "workflows": workflows.workflows,
    "analyses": analyses.analyses,
    "standing": standing.standing,
    "reports": reports.reports,
    "averaging": small.averaging,
    "requests": small.requests,
    "metrics": small.metrics,
    "leases": small.leases,
    "idle": small.idle,
    "slow": slow.slow,
    "bits": slow.bits,
    "finetune": finetune.finetune,
    "sparse": finetune.sparse,
}
SECTIONS = USUAL | {"soak": soak.soak, "tenfold": tenfold.tenfold}


def main() -> None:
    names, rows, out = sys.argv[1:] or list(USUAL), [], sys.stdout
    if not set(names) <= set(SECTIONS):
        raise SystemExit(f"the sections are {', '.join(SECTIONS)}")
    os.environ["PYTHONPATH"] = os.getcwd()  # for the processes of the peers' cases
    print(table.HEAD)
    missed = []
    with contextlib.redirect_stdout(sys.stderr):  # NVFlare prints its progress
        for name in names:
            for row in SECTIONS[name]():
                rows.append(row)
                print(row, file=out, flush=True)
                if row.is_met is False and name not in missed:
                    missed.append(name)
    for name in missed:
        print(f"\n{explain_miss(name)}")
    (TARGET / "performance.svg").write_text(table.chart(rows))


if __name__ == "__main__":
    main()
