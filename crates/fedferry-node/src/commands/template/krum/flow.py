"""Krum (Blanchard et al., 2017): each round takes the one model that lies closest to its neighbours."""

import fedferry.workflow
from fedferry.workflow import Model

job = fedferry.workflow.init()


def score(model: Model, models: list[Model]) -> float:
    distances = sorted((model - other).norm() ** 2 for other in models if other is not model)
    return sum(distances[: len(models) - job.config["faulty"] - 2])


x = job.model
for round in range(job.rounds):
    models = [result.model for result in job.ask("train", x, round=round)]
    if len(models) < 2 * job.config["faulty"] + 3:
        raise ValueError("Krum needs three more sites than twice the faulty ones")
    x = min(models, key=lambda model: score(model, models))
    job.evaluate(x, round=round)
job.save(x)
