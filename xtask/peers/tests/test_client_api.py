"""Apps of NVFlare's Client API at a site that has no NVFlare."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from answers import check_model

from federation import ADMIN, SERVER, write_json
from jobs import App, component, fedavg, stock, write_job

SCRIPT = """\
import sys, time
import nvflare.client as flare

assert sys.argv[1:] == ["site-1", "hush"] and ("shadow" not in __file__ or __import__("statistics").mean)
time.sleep(600 * ("slow" in __file__))
flare.init()
while flare.is_running():
    model = flare.receive()
    assert flare.is_train() and list(model.params) == ["z", "trees", "a"] and model.current_round is None
    assert model.meta["number"] != 1, "the second task fails"
    time.sleep(600 * (model.meta["number"] == 2))
    model.params["z"] += 1
    model.params["trees"] += 1
    flare.send(flare.FLModel(params=model.params, meta={"control": {"z": model.meta["control"]["z"] + 1}}))
    assert model.params is None
"""
FAILED = "EXECUTION_EXCEPTION"


def probe(codes):
    workflow = {"id": "probe", "path": "client_api_workflow.Probe", "args": {"codes": codes}}
    file = Path(__file__).with_name("client_api_workflow.py")
    return App({"workflows": [workflow], "components": []}, {file.name: file.read_text()})


def app(**args):
    common = {"params_transfer_type": "DIFF", "train_task_name": "fit"}
    executor = component("app_common.executors.client_api_executor.ClientAPIExecutor", **common, **args)
    config = {"executors": [{"tasks": ["*"], "executor": executor}], "extra": "{SITE_NAME} ${secret:WORD}"}
    return App(config, {"train.py": SCRIPT, "slow.py": SCRIPT, "shadow.py": SCRIPT, "statistics.py": ""})


@pytest.mark.long
def test_values_keep_their_form_and_failures_and_limits_answer_as_nvflare_s(federate):
    federation = federate()
    federation.start(SERVER)
    federation.start_fedferry("site-1", python=f"{os.environ['FEDFERRY_VENV']}/bin/python", WORD="hush")
    inside = {"execution_mode": "in_process", "task_script_path": "shadow.py", "task_script_args": "{extra}"}
    outside = {"execution_mode": "external_process", "launch_once": False}
    for site, codes in [
        (app(**inside), ["OK", "TASK_ABORTED", FAILED]),
        (
            app(**outside, command="python3 custom/train.py {extra}", result_wait_timeout=4),
            ["OK", FAILED, FAILED, "OK"],
        ),
        (app(**outside, command="python3 custom/slow.py {extra}", launch_timeout=0.5), [FAILED]),
    ]:
        federation.complete(write_job(federation.root, probe(codes), site))
    log = federation.log("site-1")
    for words in [
        "runs natively: the site has no NVFlare",
        "AssertionError at custom/train.py, line 10",
        "the app's result_wait_timeout",
        "the app's launch_timeout",
    ]:
        assert words in log
    assert "hush" not in log

    filtered = app(**inside)
    filtered.config["task_result_filters"] = [{"tasks": ["*"], "filters": [{"path": "own.Noise"}]}]
    refusal = str(
        federation.finish(federation.submit(write_job(federation.root, probe([]), filtered)))["job_deploy_detail"]
    )
    assert "cannot apply the filter own.Noise" in refusal and "NVFlare is not installed" in refusal


def test_nvflare_s_job_waits_for_approval_and_then_runs_natively_under_a_policy(federate):
    federation = federate()
    kit = federation.kit("site-1")
    (kit / "local/policy.toml").write_text('approve = true\nmetrics = ["accuracy"]')
    federation.start(SERVER)
    federation.start_fedferry("site-1", python=f"{os.environ['FEDFERRY_VENV']}/bin/python")
    job = write_job(federation.root, fedavg(sites=1), stock())
    assert "submit the job again once it is approved" in str(federation.finish(federation.submit(job)))
    assert federation.status("site-1")["leases"] == []

    [waiting] = fedferry("review", kit)["waiting"]
    assert waiting["submitter"] == ADMIN and fedferry("approve", kit, waiting["hash"])["ok"]
    check_model(federation.complete(job), gain=1)
    ran = fedferry("audit", kit)["jobs"][1]
    assert (ran["way"], ran["results_taken"], ran["tags"], ran["withheld"] >= 2) == ("native", 2, {}, True)


def fedferry(*arguments):
    return json.loads(subprocess.run([os.environ["FEDFERRY"], "--json", *arguments], capture_output=True).stdout)


def inspect(folder):
    return fedferry("inspect", folder)


@pytest.mark.parametrize(
    ("change", "way", "words"),
    [
        ({}, "either", "all of its config"),
        ({"args": {"execution_mode": "attach"}}, "stock", '"attach"'),
        ({"args": {"params_exchange_format": "keras_layer_weights"}}, "stock", "keras_layer_weights"),
        ({"args": {"new_idea": 1}}, "stock", "new_idea"),
        ({"args": {"task_script_path": "gone.py"}}, "stock", 'no script "gone.py"'),
        ({"args": {"result_wait_timeout": -1}}, "stock", "result_wait_timeout"),
        ({"args": {"task_script_args": "'${secret:A}'"}}, "stock", "quotes and a secret"),
        ({"path": "own.Learner"}, "stock", "own.Learner"),
        (
            {"path": "nvflare.app_opt.pt.in_process_client_api_executor.PTInProcessClientAPIExecutor"},
            "none",
            "export the job again",
        ),
    ],
)
def test_inspect_says_which_way_an_app_runs(tmp_path, change, way, words):
    site = stock()
    executor = site.config["executors"][0]["executor"]
    executor |= change | {"args": executor["args"] | change.get("args", {})}
    said = inspect(write_job(tmp_path, probe([]), site))
    [verdict] = said["apps"]
    assert (said["ok"], verdict["app"], verdict["way"]) == (way != "none", "app_site-1", way)
    assert words in verdict["why"]


HOCON = """\
{
  # as NVFlare's templates are written
  app_script = "train.py"
  executors = [{ tasks = ["train"]
    executor { path = "nvflare.app_common.executors.client_api_executor.ClientAPIExecutor"
      args { execution_mode = "external_process", command = "python3 custom/{app_script}", launch_once = true } } }]
  MORE
}
"""


@pytest.mark.parametrize(("more", "way"), [("", "either"), ('include "other.conf"', "stock"), ("a = ${HOME}", "stock")])
def test_hocon_is_read_unless_it_reaches_beyond_the_app(tmp_path, more, way):
    write_json(tmp_path / "app/config/other.conf", {})
    (tmp_path / "app/config/config_fed_client.conf").write_text(HOCON.replace("MORE", more))
    assert [verdict["way"] for verdict in inspect(tmp_path)["apps"]] == [way]
