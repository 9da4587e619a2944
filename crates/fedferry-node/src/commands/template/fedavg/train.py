"""Linear regression. Every site runs this on its own data, and only the model and its scores leave the site."""

import fedferry.client as flare
import numpy as np
from fedferry.client.tracking import SummaryWriter

flare.init()
config = flare.job_config()
writer = SummaryWriter()

# Load the site's own data here. These are made up, and differ from site to site.
random = np.random.default_rng(list(flare.get_site_name().encode()))
inputs = random.normal(size=(250, 8))
targets = inputs @ np.arange(8) + 3 + random.normal(scale=0.1, size=250)
x, test_x = inputs[:200], inputs[200:]
y, test_y = targets[:200], targets[200:]

while model := flare.receive():  # None once the job is over
    weight, bias = model.params["weight"], model.params["bias"]

    # An answer's weight is how much it counts in the mean over the sites.
    if flare.is_evaluate():
        loss = ((test_x @ weight + bias - test_y) ** 2).mean()
        flare.send(flare.FLModel(metrics={"test_loss": loss}), weight=len(test_y))
        continue

    for _ in range(config["steps"]):
        error = x @ weight + bias - y
        weight -= config["lr"] * x.T @ error / len(y)
        bias -= config["lr"] * error.mean()
    writer.add_scalar("loss", (error**2).mean(), global_step=model.current_round)
    flare.send(flare.FLModel(params={"weight": weight, "bias": bias}), weight=len(y))
