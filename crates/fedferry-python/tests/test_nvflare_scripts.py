"""Scripts that were written for NVFlare, under our own coordinator, in a Python that has no NVFlare."""

import subprocess

import numpy as np
from safetensors.numpy import load_file

DECORATED = """
import warnings
import nvflare.client as flare
from nvflare.apis.fl_constant import FLMetaKey
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.client.tracking import MLflowWriter, WandBWriter

@flare.evaluate
def score(model=None):
    return {"sum": model.params["w"].sum()}

@flare.train
def fit(model=None, add=0):
    assert model.params_type == ParamsType.FULL and model.meta[FLMetaKey.SITE_NAME] == "site-1"
    MLflowWriter().log_metric("by mlflow", 1.0, model.current_round)
    WandBWriter().log({"by wandb": 2.0}, model.current_round)
    with warnings.catch_warnings(record=True) as caught:
        MLflowWriter().log_metric("no number", None)
    assert "is not logged" in str(caught[0].message)
    return FLModel(params={"w": model.params["w"] + add})

with flare.init() as context:
    assert flare.get_config(context)["TASK_EXCHANGE"]["eval_task_name"] == "validate"
    while flare.is_running(ctx=context):
        score()
        if flare.is_train():
            fit(add=2)
"""


def test_the_decorators_and_the_writers(place):
    result = place.run(DECORATED, rounds=2, tables="[evaluate]")
    np.testing.assert_array_equal(load_file(result["model"])["w"].ravel(), np.arange(6) + 4)
    first = [(line["tag"], line["value"]) for line in place.metrics(result) if line["round"] == 0]
    assert first == [("by mlflow", 1.0), ("metrics", {"by wandb": 2.0}), ("sum", 15.0)]


def test_a_model_stays_until_it_is_cleared_and_what_is_not_served_says_what_to_install(place):
    script = """
        import nvflare.client as flare
        for line in ["import nvflare.app_opt.pt", "import nvflare.client.lightning", "from nvflare import FedJob",
                     "from nvflare.apis.fl_constant import FLContextKey"]:
            try:
                exec(line)
                sys.exit(line)
            except ImportError as error:
                assert "pip install 'nvflare" in str(error), error
        flare.init()
        while model := flare.receive():
            flare.send(model, clear_cache=False)
            assert flare.receive() is model and model.params
            flare.clear()
    """
    assert len(place.run(script, rounds=2)["rounds"]) == 2
    outside = subprocess.run(
        [place.bin / "python", "-c", "import fedferry.client, nvflare"], env=place.env, capture_output=True
    )
    assert b"No module named 'nvflare'" in outside.stderr


def test_a_script_for_fedferry_keeps_its_params_and_needs_no_clear(place):
    script = """
        flare.init()
        while model := flare.receive():
            flare.send(model, clear_cache=model.current_round == 0)
            assert model.params
    """
    assert len(place.run(script, rounds=3)["rounds"]) == 3


def test_the_environment_s_own_sitecustomize_still_runs(place):
    (place.path / "own").mkdir()
    (place.path / "own/sitecustomize.py").write_text("import sys; sys.was_customized = True")
    place.env["PYTHONPATH"] = str(place.path / "own")
    assert len(place.run("flare.init(); assert sys.was_customized; flare.send(flare.receive())")["rounds"]) == 1


def test_the_names_of_writers_have_nvflare_s_values(place):
    from nvflare.apis.analytix import LogWriterName

    place.python(f"""
        from fedferry._nvflare.stand_ins import LogWriterName
        assert {{it.name: it.value for it in LogWriterName}} == { ({it.name: it.value for it in LogWriterName}) }
    """)
