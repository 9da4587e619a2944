"""NVFlare jobs with a known answer.

The model starts as 0, 1, 2, ... On each `train` task, site-N adds N to every value, logs `loss` = N / (round + 1),
and returns the model with the weight N. With site-1 and site-2, each round therefore adds 5/3; a lost site or an
ignored weight gives another number.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from federation import Json, write_json

ROUNDS = 2

TRAIN_SCRIPT = """\
import nvflare.client as flare
from nvflare.client.tracking import SummaryWriter

flare.init()
n, writer = int(flare.get_site_name().rsplit("-", 1)[1]), SummaryWriter()
while flare.is_running() and (model := flare.receive()):
    writer.add_scalar("loss", n / (model.current_round + 1), global_step=model.current_round)
    params = {name: value + n for name, value in model.params.items()}
    flare.send(flare.FLModel(params=params, meta={"NUM_STEPS_CURRENT_ROUND": n}))
"""

TORCH_MODEL = """\
import torch


class Net(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = size
        self.weight = torch.nn.Parameter(torch.arange(size, dtype=torch.float32))
        self.bias = torch.nn.Parameter(torch.arange(2, dtype=torch.float32))
"""


def component(path: str, **args: Any) -> Json:
    return {"id": path.rsplit(".", 1)[1], "path": f"nvflare.{path}", "args": args}


@dataclass
class App:
    """The config of one app, and the files of its `custom` folder."""

    config: Json
    files: dict[str, str] = field(default_factory=dict)

    def streaming(self, tensors: str) -> App:
        """This app with the tensor stream switched on."""
        end = "server.TensorServerStreamer" if "workflows" in self.config else "client.TensorClientStreamer"
        components = [*self.config["components"], component(f"app_opt.tensor_stream.{end}", format=tensors)]
        return App({**self.config, "components": components}, self.files)


def fedavg(tensors: str = "numpy", size: int = 4, sites: int = 2, tensorboard: bool = False) -> App:
    if tensors == "pytorch":
        model = {"path": "net.Net", "args": {"size": size}}
        path = "app_opt.pt.file_model_persistor.PTFileModelPersistor"
        persistor = component(path, model=model, allow_numpy_conversion=False)
    else:
        persistor = component("app_common.np.np_model_persistor.NPModelPersistor", model=list(range(size)))
    components = [{**persistor, "id": "persistor"}]
    if tensorboard:
        path = "app_opt.tracking.tb.tb_receiver.TBAnalyticsReceiver"
        components.append(component(path, events=["fed.analytix_log_stats"]))
    workflow = component("app_common.workflows.fedavg.FedAvg", num_clients=sites, num_rounds=ROUNDS)
    return App({"workflows": [workflow], "components": components}, {"net.py": TORCH_MODEL})


def site_app(executor: Json, files: dict[str, str], tasks: Sequence[str] = ("train",)) -> App:
    path = "app_common.widgets.convert_to_fed_event.ConvertToFedEvent"
    components = [component(path, events_to_convert=["analytix_log_stats"])]
    return App({"executors": [{"tasks": tasks, "executor": executor}], "components": components}, files)


def stock(tensors: str = "numpy", script: str = TRAIN_SCRIPT, external: bool = False) -> App:
    mode: Json = {"execution_mode": "in_process", "task_script_path": "train.py"}
    if external:
        mode = {"execution_mode": "external_process", "command": ["python3", "-u", "custom/train.py"]}
    path = "app_common.executors.client_api_executor.ClientAPIExecutor"
    executor = component(path, params_exchange_format=tensors, server_expected_format=tensors, **mode)
    return site_app(executor, {"train.py": script})


def native(tensors: str = "numpy", command: Sequence[str] = (), tasks: Sequence[str] = ("train",)) -> App:
    """An app for fedferry alone. Its default trainer is the example that adds the site's number."""
    example = str(Path(os.environ["FEDFERRY"]).parent / "examples/add_trainer")
    return site_app(
        {"path": "fedferry.Trainer", "args": {"command": command or [example], "format": tensors}}, {}, tasks
    )


def write_job(root: Path, server: App, *sites: App, **meta: Any) -> Path:
    """A job in a new folder, for as many of site-1 and site-2 as there are apps."""
    job, names = Path(tempfile.mkdtemp(prefix="job", dir=root)), [f"site-{n + 1}" for n in range(len(sites))]
    for name, app in [("server", server), *zip(names, sites, strict=True)]:
        role = "server" if name == "server" else "client"
        write_json(job / f"app_{name}/config/config_fed_{role}.json", {"format_version": 2, **app.config})
        for file, text in app.files.items():
            (job / f"app_{name}/custom").mkdir(exist_ok=True)
            (job / f"app_{name}/custom" / file).write_text(text)
    deploy_map = {f"app_{name}": [name] for name in ["server", *names]}
    common = {"name": "known-answer", "min_clients": len(names), "mandatory_clients": names, "deploy_map": deploy_map}
    write_json(job / "meta.json", common | meta)
    return job
