"""A site's part in k-means. Only each cluster's count and sum leave it."""

import fedferry.client as flare
import numpy as np

from points import load

flare.init()
points = load(flare.get_site_name())

while task := flare.receive():
    centres = task.params["centres"]
    distances = ((points[:, None] - centres) ** 2).sum(axis=2)
    members = np.eye(len(centres))[distances.argmin(axis=1)]
    totals = {"counts": members.sum(axis=0), "sums": members.T @ points}
    answer = flare.FLModel(metrics={"inertia": distances.min(axis=1).mean()})
    flare.send(answer, weight=len(points), models={"totals": totals})
