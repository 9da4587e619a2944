"""Jobs that a fedferry site runs itself for an NVFlare server."""

import json
import os
import sys
from pathlib import Path

import pytest
from answers import check_metrics, check_model, curve

from federation import SERVER, until
from jobs import TRAIN_SCRIPT, App, fedavg, native, stock, write_job

HERE = Path(__file__).parent
LARGE = 3_000_000


def start(federate, *stock_sites):
    federation = federate()
    federation.start(SERVER, *stock_sites)
    federation.start_fedferry("site-1", python="/no/python")
    return federation


def assert_nothing_is_left(federation):
    assert [path.name for path in (federation.kit("site-1") / ".fedferry/scratch").iterdir()] == ["status.sock"]


@pytest.mark.parametrize(
    ("tensors", "size", "streamed"),
    [
        pytest.param("numpy", 4, False, marks=pytest.mark.long),
        pytest.param("pytorch", LARGE, False, marks=pytest.mark.long),
        ("pytorch", LARGE, True),
    ],
)
def test_the_known_answer_and_its_metrics(federate, tensors, size, streamed):
    federation = start(federate, "site-2")
    apps = [fedavg(tensors, size, tensorboard=True), native(tensors), stock(tensors)]
    result = federation.complete(
        write_job(federation.root, *[app.streaming(tensors) if streamed else app for app in apps])
    )
    check_model(result, size)
    check_metrics(result)
    assert_nothing_is_left(federation)
    assert ("consumed blobs from peer 'site-1'" in federation.log(SERVER)) == streamed


@pytest.mark.long
def test_an_nvflare_script_runs_natively_with_only_its_imports_changed(federate):
    federation = start(federate, "site-2")
    app = native(command=[f"{os.environ['FEDFERRY_VENV']}/bin/python", "train.py"])
    app.files["train.py"] = TRAIN_SCRIPT.replace("nvflare", "fedferry")
    result = federation.complete(write_job(federation.root, fedavg(tensorboard=True), app, stock()))
    check_model(result)
    check_metrics(result)


def errands(federation, tensors, streamed, tasks=("train", "validate", "submit_*"), inline=False, **args):
    workflow = {"id": "errands", "path": "errands.Errands", "args": {"tensors": tensors, "streamed": streamed, **args}}
    config = {"workflows": [workflow], "components": fedavg(tensorboard=True).config["components"][1:]}
    if inline:
        config |= {"np_download_chunk_size": 0, "tensor_download_chunk_size": 0}
    apps = [
        App(config, {"errands.py": (HERE / "errands.py").read_text()}),
        native(tensors, [sys.executable, str(HERE / "pipe_trainer.py")], tasks),
    ]
    return write_job(federation.root, *[app.streaming(tensors) if streamed else app for app in apps])


@pytest.mark.long
@pytest.mark.parametrize("tensors", ["numpy", "pytorch"])
def test_every_task_and_nesting_by_each_way(federate, tensors):
    federation = start(federate)
    for streamed, inline in [(False, False), (False, True), (True, False)]:
        result = federation.complete(errands(federation, tensors, streamed, inline=inline))
        assert curve(result, "site-1", "curve") == [(step, step) for step in range(500)]
    assert_nothing_is_left(federation)


@pytest.mark.long
def test_what_cannot_be_done_fails_the_job_by_name(federate):
    federation = start(federate)
    for job, words in [
        (errands(federation, "numpy", True, leave_out="small.7"), 'the model lacks the tensor "small.7"'),
        (
            errands(federation, "numpy", False, tasks=["fit"]),
            'the server sent the task "train", but the app lists only',
        ),
    ]:
        assert federation.finish(federation.submit(job))["status"] == "FINISHED:EXECUTION_EXCEPTION"
        assert words in federation.log("site-1")
    assert "consumed blobs" not in federation.log(SERVER)


WITH_ARRAYS = """\
import sys
import numpy as np
import fedferry.client as flare

flare.init()
while model := flare.receive():
    assert (model.start_round, model.meta["site_name"], sys.argv[1]) == (10, "site-1", "site-1")
    flare.log("slice", np.zeros((4, 5), "f4"), "IMAGE", global_step=0)
    flare.log("photo", b"an image file", "IMAGE", global_step=0)
    flare.send(flare.FLModel(params={"w": model.params["w"] + 1}, meta={"counts": np.eye(2, dtype="i2")}))
"""


def test_differences_and_arrays_arrive_as_from_nvflare_and_a_failed_trainer_costs_only_its_site(federate):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    federation = start(federate)
    federation.start_fedferry("site-2", python="/no/python")
    (federation.kit("site-1") / "local/policy.toml").write_text('metric_kinds = ["images"]')
    config = {"workflows": [{"id": "twice", "path": "twice.Twice"}]}
    config["components"] = fedavg(tensorboard=True).config["components"][1:]
    server = App(config, {"twice.py": (HERE / "twice.py").read_text()})
    apps = [native(command=[f"{os.environ['FEDFERRY_VENV']}/bin/python", "train.py", "{SITE_NAME}"]) for _ in range(2)]
    apps[0].files["train.py"] = WITH_ARRAYS
    apps[0].config["executors"][0]["executor"]["args"]["params_transfer_type"] = "DIFF"
    apps[1].files["train.py"] = "1 / 0"
    result = federation.complete(write_job(federation.root, server, *apps))

    assert json.loads(next(result.rglob("answers.json")).read_text()) == {
        "site-1": [{"code": "OK", "kind": "WEIGHT_DIFF", "w": [1, 1], "counts": ["int16", [2, 2]]}] * 2,
        "site-2": [{"code": "EXECUTION_EXCEPTION"}] * 2,
    }
    events = EventAccumulator(str(next(result.rglob("tb_events/site-1")))).Reload()
    assert (events.Images("slice")[0].width, events.Images("slice")[0].height) == (5, 4)
    assert 'the image "photo" is not delivered' in federation.log("site-1")
    assert federation.log("site-1").count("which are not tensors: gamma") == 1
    ended = until("the job has ended there", lambda: federation.status("site-2")["ended"])
    assert "ZeroDivisionError at train.py, line 1" in ended[0]["error"]
