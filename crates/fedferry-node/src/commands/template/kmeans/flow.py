"""k-means. Each site adds up its points around each centre, and so the centres move as if all points were here."""

import fedferry.workflow
import numpy as np

job = fedferry.workflow.init()
random = np.random.default_rng(job.seed)
centres = random.normal(size=(job.config["clusters"], job.config["features"]))
for round in range(job.rounds):
    results = job.ask("assign", job.from_numpy({"centres": centres}), round=round)
    totals = results.sum("totals").to_numpy()
    counts = totals["counts"][:, None]
    moved = np.where(counts > 0, totals["sums"] / np.maximum(counts, 1), centres)
    shift, centres = float(np.linalg.norm(moved - centres)), moved
    job.log("shift", shift, round=round)
    if shift < 1e-9:
        break
job.save(job.from_numpy({"centres": centres}))
