"""Jobs from NVFlare's recipes, each run with stock sites and with native ones. `cargo xtask conformance` runs all."""

import json
import os
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from federation import SERVER, SITES, Federation, until

SCRIPTS = Path(__file__).parent / "conformance"
PACKAGES = Path(sysconfig.get_path("purelib"))
USUAL = {"name": "job", "min_clients": 2, "num_rounds": 3}
EXTERNAL = {"launch_external_process": True}
MOMENTUM = {"path": "torch.optim.SGD", "args": {"lr": 0.8, "momentum": 0.6}}
TORCHRUN = "python3 -m torch.distributed.run --standalone --nproc_per_node=2 --local-addr=127.0.0.1"


def with_numpy(arguments="", **more):
    from nvflare.app_common.np.recipes.fedavg import NumpyFedAvgRecipe

    script = {"train_script": "numpy_client.py", "train_args": f"--name {{SITE_NAME}} {arguments}"}
    return NumpyFedAvgRecipe(model=[[1, 2, 3], [4, 5, 6]], **USUAL | script | more)


def with_torch(kind="FedAvg", **more):
    from importlib import import_module

    recipe = getattr(import_module(f"nvflare.app_opt.pt.recipes.{kind.lower()}"), f"{kind}Recipe")
    return recipe(**USUAL | {"model": import_module("net").Net(), "train_script": "torch_client.py"} | more)


def cross_site():
    from nvflare.recipe.utils import add_cross_site_evaluation

    recipe = with_torch()
    add_cross_site_evaluation(recipe)
    return recipe


def streamed():
    # A stream does not keep the order of its tensors, under NVFlare either.
    recipe = with_torch(server_expected_format="pytorch", train_args="--by-name")
    recipe.enable_tensor_streaming()
    return recipe


def hugging_face():
    from tiny_gpt import TinyGpt

    return with_torch(model=TinyGpt(), train_script="hf_client.py", server_expected_format="pytorch", **EXTERNAL)


CASES = {
    "numpy": with_numpy,
    "numpy-difference": lambda: with_numpy(params_transfer_type="DIFF"),
    "external": lambda: with_numpy(**EXTERNAL),
    "external-for-each-task": lambda: with_numpy(launch_once=False, **EXTERNAL),
    "failing": lambda: with_numpy("--fail raise"),
    "failing-external": lambda: with_numpy("--fail exit", **EXTERNAL),
    "torch": with_torch,
    "torch-difference": lambda: with_torch(params_transfer_type="DIFF", server_expected_format="pytorch"),
    "torch-streamed": streamed,
    "fedopt": lambda: with_torch("FedOpt", optimizer_args=MOMENTUM),
    "cyclic": lambda: with_torch("Cyclic"),
    "cross-site": cross_site,
    "torchrun": lambda: with_torch(train_script="torchrun_client.py", command=TORCHRUN, **EXTERNAL),
    "scaffold": lambda: with_torch("Scaffold", train_args="--scaffold"),
    "lightning": lambda: with_torch(train_script="lightning_client.py"),
    "hugging-face": hugging_face,
}
# The others run at sites whose Python has no NVFlare.
NEED_NVFLARE = ["scaffold", "lightning", "hugging-face"]
IN_CI = ["numpy-difference"]


def start(root, kind):
    federation = Federation(root)
    federation.start(SERVER)
    packages = PACKAGES
    if kind == "without-nvflare":
        packages = root / "packages"
        packages.mkdir()
        for entry in PACKAGES.iterdir():
            if not entry.name.startswith("nvflare"):
                (packages / entry.name).symlink_to(entry)
    for site in SITES:
        if kind == "stock":
            federation.start(site)
        else:
            flags = ["--prefer-native"] * (kind == "with-nvflare")
            python = f"{os.environ['FEDFERRY_VENV']}/bin/python"
            federation.start_fedferry(site, *flags, python=python, PYTHONPATH=str(packages))
        federation.wait_for_sites()  # a cycle goes through the sites in the order in which they came
    return federation


@pytest.fixture(scope="module")
def federation_of(tmp_path_factory):
    running = {}

    def get(kind):
        if kind not in running:
            running[kind] = start(tmp_path_factory.mktemp(kind), kind)
        return running[kind]

    yield get
    for federation in running.values():
        federation.stop()


def models(result):
    found = {path.name: np.load(path) for path in result.rglob("server.npy")}
    for path in result.rglob("app_server/*global_model.pt"):
        import torch

        found |= {
            f"{path.name}: {name}": it.numpy() for name, it in torch.load(path, weights_only=False)["model"].items()
        }
    return found


def numbers_in(value, path=""):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from numbers_in(item, f"{path}/{key}")
    elif isinstance(value, int | float):
        yield path, value


def scores(result):
    found = {}
    for path in result.rglob("cross_val_results.json"):
        found |= dict(numbers_in(json.loads(path.read_text()), "cross-site"))
    for path in result.rglob("round_metrics.jsonl"):
        for line in map(json.loads, path.read_text().splitlines()):
            for site in line["sites"]:
                # Hugging Face's scores include how long they took.
                metrics = [it for it in site["metrics"] if not it["name"].endswith(("runtime", "second", "_time"))]
                found |= {f"{it['name']} in round {line['round']} at {site['name']}": it["value"] for it in metrics}
    return found


def logged(result):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    found = {}
    for folder in result.rglob("tb_events/site-*"):
        events = EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
        for tag in events.Tags()["scalars"]:
            found[f"{folder.name}: {tag}"] = sorted((point.step, point.value) for point in events.Scalars(tag))
    return found


@pytest.mark.conformance
@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[] if case in IN_CI else pytest.mark.long) for case in CASES]
)
def test_native_sites_give_what_stock_ones_do(case, federation_of, tmp_path, monkeypatch):
    from nvflare.recipe.utils import add_experiment_tracking

    monkeypatch.chdir(SCRIPTS)
    monkeypatch.syspath_prepend(SCRIPTS)
    recipe = CASES[case]()
    add_experiment_tracking(recipe, "tensorboard")
    recipe.export(str(tmp_path))
    stock, native = federation_of("stock"), federation_of("with-nvflare" if case in NEED_NVFLARE else "without-nvflare")
    jobs = {federation: federation.submit(tmp_path / "job") for federation in (stock, native)}
    statuses = [federation.finish(job)["status"] for federation, job in jobs.items()]
    assert statuses == ["FINISHED:EXECUTION_EXCEPTION" if "failing" in case else "FINISHED:COMPLETED"] * 2

    for site in SITES:
        until("the job has ended at the site", lambda site=site: not native.status(site)["jobs"])
        ended = native.status(site)["ended"][0]
        assert (ended["id"], ended["way"]) == (jobs[native], "native")
        assert "failing" in case or ended["error"] is None
        # NVFlare's worker writes this log, and a fedferry site keeps what a worker prints in the second file.
        assert (stock.kit(site) / jobs[stock] / "log.json").exists()
        assert not any((native.kit(site) / jobs[native] / name).exists() for name in ("log.json", "console.txt"))

    results = [Path(federation.admin.download_job_result(job)) for federation, job in jobs.items()]
    # A cycle keeps no scores, and its in-process scripts' metrics stay at their sites.
    for read in (models, scores, logged):
        expected, got = map(read, results)
        assert expected or (case == "cyclic" and read is not models), read.__name__
        assert got.keys() == expected.keys()
        for name in expected:
            np.testing.assert_allclose(got[name], expected[name], rtol=1e-5, atol=1e-7, err_msg=name, strict=True)
    assert (case == "cross-site") == any(name.startswith("cross-site") for name in scores(results[1]))
