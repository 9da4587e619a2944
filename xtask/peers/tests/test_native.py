"""Jobs that a fedferry site runs itself for an NVFlare server."""

import os
import sys
from pathlib import Path

import pytest
from answers import check_metrics, check_model, curve

from federation import SERVER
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
    ("tensors", "size", "streamed"), [("numpy", 4, False), ("pytorch", LARGE, False), ("pytorch", LARGE, True)]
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


@pytest.mark.parametrize("tensors", ["numpy", "pytorch"])
def test_every_task_and_nesting_by_each_way(federate, tensors):
    federation = start(federate)
    for streamed, inline in [(False, False), (False, True), (True, False)]:
        result = federation.complete(errands(federation, tensors, streamed, inline=inline))
        assert curve(result, "site-1", "curve") == [(step, step) for step in range(500)]
    assert_nothing_is_left(federation)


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
