"""Checks of what a known-answer job leaves in the server's workspace."""

import numpy as np

from federation import SITES
from jobs import ROUNDS


def check_model(result, size=4, gain=5 / 3):
    if saved := next(result.rglob("FL_global_model.pt"), None):
        import torch

        model = torch.load(saved, weights_only=True)["model"]
        got, start = np.concatenate([model["weight"], model["bias"]]), np.concatenate([np.arange(size), np.arange(2)])
    else:
        got, start = np.load(next(result.rglob("server.npy"))), np.arange(size)
    np.testing.assert_allclose(got, start + ROUNDS * gain, rtol=2e-6)


def curve(result, site, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(next(result.rglob(f"tb_events/{site}"))), {"scalars": 0}).Reload()
    return [(point.step, point.value) for point in events.Scalars(tag)]


def check_metrics(result):
    for n, site in enumerate(SITES, start=1):
        assert sorted(curve(result, site, "loss")) == [(step, n / (step + 1)) for step in range(ROUNDS)]
