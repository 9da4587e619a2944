"""A site's part in SCAFFOLD. Its own variate stays here, and is kept from one of its rounds to the next."""

import fedferry.client as flare
import numpy as np

from regression import Site

flare.init()
config = flare.job_config()
lr, steps = config["lr"], config["steps"]
site = Site(flare.get_site_name())

while task := flare.receive():
    x = task.params
    if flare.is_evaluate():
        flare.send(flare.FLModel(metrics={"test_loss": site.test_loss(x)}), weight=len(site.test_y))
        continue

    c = task.models["c"]
    previous = flare.previous_state_dir()
    own = dict(np.load(previous / "own.npz")) if previous else {name: np.zeros(x[name].shape) for name in x}

    y = x
    for _ in range(steps):
        gradient = site.gradient(y)
        y = {name: y[name] - lr * (gradient[name] - own[name] + c[name]) for name in x}

    dc = {name: (x[name] - y[name]) / (steps * lr) - c[name] for name in x}
    np.savez(flare.state_dir() / "own.npz", **{name: own[name] + dc[name] for name in x})
    flare.send(flare.FLModel(params=y), weight=len(site.y), models={"dc": dc})
