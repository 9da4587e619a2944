"""Cyclic training: the model goes from one site to the next, and nothing is averaged."""

import fedferry.workflow

job = fedferry.workflow.init()
x = job.model
for round in range(job.rounds):
    for site in job.sites:
        x = job.ask("train", x, sites=[site], round=round)[0].model
    job.evaluate(x, round=round)
job.save(x)
