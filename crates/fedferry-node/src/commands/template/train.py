"""Linear regression. Every site runs this on its own data, and only the model leaves the site."""

import fedferry.client as flare
import numpy as np
from fedferry.client.tracking import SummaryWriter

flare.init()
writer = SummaryWriter()

# Load the site's own data here. These are made up, and differ from site to site.
random = np.random.default_rng(list(flare.get_site_name().encode()))
x = random.normal(size=(200, 8))
y = x @ np.arange(8) + 3 + random.normal(scale=0.1, size=200)

while model := flare.receive():  # None once the job is over
    weight, bias = model.params["weight"], model.params["bias"]
    for _ in range(5):
        error = x @ weight + bias - y
        weight -= 0.1 * x.T @ error / len(y)
        bias -= 0.1 * error.mean()
    writer.add_scalar("loss", (error**2).mean(), global_step=model.current_round)

    # This result counts len(y) times in the average.
    flare.send(flare.FLModel(params={"weight": weight, "bias": bias}, meta={"NUM_STEPS_CURRENT_ROUND": len(y)}))
