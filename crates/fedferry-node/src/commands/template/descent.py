"""Gradient descent. Every site runs this on its own data, and only the model and its scores leave the site."""

import fedferry.client as flare

from regression import Site

flare.init()
config = flare.job_config()
site = Site(flare.get_site_name())

while task := flare.receive():
    params = task.params
    if flare.is_evaluate():
        flare.send(flare.FLModel(metrics={"test_loss": site.test_loss(params)}), weight=len(site.test_y))
        continue

    for _ in range(config["steps"]):
        gradient = site.gradient(params)
        params = {name: params[name] - config["lr"] * gradient[name] for name in params}
    flare.send(flare.FLModel(params=params), weight=len(site.y))
