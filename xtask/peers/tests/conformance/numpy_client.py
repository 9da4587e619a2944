import argparse
import os

import numpy as np
import nvflare.client as flare
from nvflare.app_common.np.constants import NPConstants
from nvflare.client.tracking import SummaryWriter

parser = argparse.ArgumentParser()
parser.add_argument("--name")
parser.add_argument("--fail", choices=["raise", "exit"])
arguments = parser.parse_args()

flare.init()
assert arguments.name == flare.get_site_name()
n, writer, tasks = int(arguments.name[-1]), SummaryWriter(), 0
while flare.is_running():
    model = flare.receive()
    if arguments.fail and model.current_round == 1:
        raise SystemExit(3) if arguments.fail == "exit" else ValueError("no data")
    tasks += 1
    weights = model.params[NPConstants.NUMPY_KEY]
    writer.add_scalar("mean", weights.mean(), model.current_round)
    writer.add_scalar("tasks of this process", tasks, model.current_round)
    writer.add_scalar("runs in the kit", float(os.path.isdir("startup")), model.current_round)
    params = {NPConstants.NUMPY_KEY: weights * np.float32(1.5) + n * tasks}
    flare.send(
        flare.FLModel(params=params, metrics={"accuracy": float(weights.sum())}, meta={"NUM_STEPS_CURRENT_ROUND": n})
    )
