"""Boosted trees. In each round every site grows one tree on the forest so far, and all of those join the forest.

To use the result: xgboost.Booster(model_file=bytearray(safetensors.numpy.load_file(FILE)["json"]))
"""

import json
from typing import Any

import fedferry.workflow
import numpy as np

job = fedferry.workflow.init()


def joined(forest: Any, new: Any) -> Any:
    """Both are models in XGBoost's JSON."""
    if forest is None:
        return new
    model = forest["learner"]["gradient_booster"]["model"]
    added = new["learner"]["gradient_booster"]["model"]
    for tree in added["trees"]:
        model["trees"].append(tree | {"id": len(model["trees"])})
    model["tree_info"] += added["tree_info"]
    model["iteration_indptr"].append(len(model["trees"]))
    model["gbtree_model_param"]["num_trees"] = str(len(model["trees"]))
    return forest


forest, x = None, None
for round in range(job.rounds):
    for result in job.ask("train", x, round=round):
        forest = joined(forest, json.loads(result.models["trees"].to_numpy()["json"].tobytes()))
    x = job.from_numpy({"json": np.frombuffer(json.dumps(forest).encode(), np.uint8)})
    job.evaluate(x, round=round)
    job.save(x)
