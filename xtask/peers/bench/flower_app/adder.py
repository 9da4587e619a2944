"""The benchmark's job as a Flower app: its own FedAvg, and trainers that add their site's number."""

import time
from pathlib import Path
from typing import Any

from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from safetensors.numpy import load_file, save_file


def coordinate(grid: Any, context: Any) -> None:
    settings = context.run_config
    first = ArrayRecord({name: Array(value) for name, value in load_file(settings["model"]).items()})
    strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes=2, min_available_nodes=2)
    last = strategy.start(grid, first, num_rounds=settings["rounds"]).arrays
    save_file({name: value.numpy() for name, value in last.items()}, Path(settings["root"], "final"))


def train(message: Any, context: Any) -> Any:
    number = context.node_config["number"]
    with Path(context.run_config["root"], f"site-{number}.times").open("a") as times:
        times.write(f"{time.monotonic()}\n")
    arrays = message.content.array_records["arrays"]
    for name in list(arrays):
        arrays[name] = Array(arrays[name].numpy() + number)
    weight = MetricRecord({"num-examples": number})
    return Message(RecordDict({"arrays": arrays, "metrics": weight}), reply_to=message)


server = ServerApp()
server.main()(coordinate)
client = ClientApp()
client.train()(train)
