"""Linear regression on made-up data that differ from site to site. Put your own data and model here."""

import numpy as np

Params = dict[str, np.ndarray]


class Site:
    def __init__(self, name: str) -> None:
        random = np.random.default_rng(list(name.encode()))
        inputs = random.normal(loc=random.normal(scale=0.5, size=8), size=(250, 8))
        targets = inputs @ np.arange(8) + 3 + random.normal(scale=0.1, size=250)
        self.x, self.test_x = inputs[:200], inputs[200:]
        self.y, self.test_y = targets[:200], targets[200:]

    def gradient(self, params: Params) -> Params:
        error = self.x @ params["weight"] + params["bias"] - self.y
        return {"weight": self.x.T @ error / len(error), "bias": error.mean(keepdims=True)}

    def test_loss(self, params: Params) -> float:
        error = self.test_x @ params["weight"] + params["bias"] - self.test_y
        return float((error**2).mean())
