"""SCAFFOLD (Karimireddy et al., 2020). The variate `c` tells each site how its gradients differ from everyone's."""

import fedferry.workflow

job = fedferry.workflow.init()
x = job.model
c = x.zeros_like()
for round in range(job.rounds):
    results = job.ask("train", x, models={"c": c}, round=round)
    x = results.mean()
    c = c + results.mean("dc", weighted=False) * (len(results) / len(job.sites))
    job.log("size of c", c.norm(), round=round)
    job.evaluate(x, round=round)
job.save(x)
