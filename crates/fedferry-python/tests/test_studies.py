"""Strategies against NumPy, and a Python trainer's side of settings, evaluation and parts of a model."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

# What a site makes of a tensor. The trainers and the expectation both run it.
TRAIN = """
def trained(x, site, round):
    change = np.random.default_rng([site, round]).normal(site / 10, 1, x.shape)
    return (x + (change if x.dtype.kind == "f" else site * site)).astype(x.dtype)
"""
TRAINER = """
flare.init()
site = int(flare.get_site_name()[-1])
while model := flare.receive():
    params = {name: trained(x, site, model.current_round) for name, x in model.params.items()}
    flare.send(flare.FLModel(params=params, meta={"NUM_STEPS_CURRENT_ROUND": site}))
"""
SITES = [1, 2, 3, 4, 5]
ROUNDS = 3


def expected(start, name, is_plain, learning_rate=None, momentum=0.9, beta1=None, beta2=0.99, tau=0.001, trim=0.2):
    """The table of the manual, in float64."""
    scope = {"np": np}
    exec(TRAIN, scope)
    learning_rate = learning_rate or (1 if name == "fedavgm" else 0.01)
    beta1 = beta1 or (0 if name == "fedadagrad" else 0.9)
    x, exact, m, v = start, start.astype("f8"), 0, 0
    for round in range(ROUNDS):
        results = np.array([scope["trained"](x, site, round) for site in SITES], "f8")
        mean, dropped = np.average(results, 0, SITES), int(trim * len(SITES))
        d = mean - x
        if name == "median":
            exact = exact - x + np.median(results, 0)
        elif name == "trimmed_mean":
            exact = exact - x + np.sort(results, 0)[dropped : len(SITES) - dropped].mean(0)
        elif name == "fedavg" or is_plain:
            exact = exact + d
        elif name == "fedavgm":
            m = momentum * m + d
            exact = exact + learning_rate * m
        else:
            m = beta1 * m + (1 - beta1) * d
            v = {
                "fedadam": beta2 * v + (1 - beta2) * d**2,
                "fedyogi": v - (1 - beta2) * d**2 * np.sign(v - d**2),
                "fedadagrad": v + d**2,
            }[name]
            exact = exact + learning_rate * m / (np.sqrt(v) + tau)
        x = (exact if start.dtype.kind == "f" else exact.round()).astype(start.dtype)
        exact = (exact.astype("f4") if start.dtype == "f2" else x).astype("f8")
    return x


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("fedavg", {}),
        ("fedavgm", {}),
        ("fedadam", {}),
        ("fedyogi", {"learning_rate": 0.5, "beta1": 0.5, "beta2": 0.6, "tau": 0.1}),
        ("fedadagrad", {}),
        ("median", {}),
        ("trimmed_mean", {}),
    ],
)
def test_each_strategy_matches_numpy(place, name, keys):
    values = np.random.default_rng(0).normal(size=20_000)
    start = {kind: values.astype(kind) for kind in ["f2", "f4", "f8"]}
    start |= {"count": np.arange(3), "bn.running_var": np.ones(3, "f4")}
    mask = np.full(2, -np.inf, "f4")
    save_file(start | {"mask": mask}, place.path / "start.safetensors")
    tables = "\n".join(["[strategy]", *(f"{key} = {value!r}" for key, value in (keys | {"name": name}).items())])
    result = place.run(TRAIN + TRAINER, tables=tables, rounds=ROUNDS, sites=[f"site-{site}" for site in SITES])

    final = load_file(result["model"])
    assert (final["mask"] == mask).all()
    for key, tensor in start.items():
        wanted = expected(tensor, name, key in ["count", "bn.running_var"], **keys)
        tolerance = {"f2": 4e-3, "f8": 1e-12}.get(key, 3e-6)
        np.testing.assert_allclose(final[key], wanted, rtol=tolerance, atol=tolerance, err_msg=key, strict=True)
    assert (final["f2"] == expected(start["f2"], name, False, **keys)).mean() > 0.99


def test_settings_reach_the_trainer_and_scores_are_weighted(place):
    script = """
    flare.init()
    config = flare.job_config()
    is_first = flare.get_site_name() == "site-1"
    optimizer = {"name": "adam", "betas": [0.9, 0.5] if is_first else [0]}
    assert config == {"lr": 0.25, "limit": float("inf"), "day": "2024-02-29", "optimizer": optimizer}, config
    while model := flare.receive():
        score = float("nan") if model.current_round == 0 else 0.9 if is_first else 0.1
        metrics = {"dice": {"liver": np.float64(score)}, "note": "text"}
        meta = {"NUM_STEPS_CURRENT_ROUND": 990 if is_first else 10}
        flare.send(flare.FLModel(params=model.params if flare.is_train() else None, metrics=metrics, meta=meta))
    """
    tables = """
    [config]
    lr = 1
    limit = inf
    day = 2024-02-29
    optimizer = {name = "adam", betas = [0]}
    [site_config.site-1]
    optimizer.betas = [0.9, 0.5]
    [evaluate]
    metric = "dice/liver"
    mode = "max"
    """
    place.job(script, tables, rounds=2, sites=["site-1", "site-2"])
    result = place.fedferry("run", "job.toml", "--set", "config.lr=0.25")
    assert "in, dice/liver 0.892; evaluated at 2 sites: dice/liver 0.892 (the best" in place.log, place.log
    assert (result["best"]["round"], result["best"]["value"]) == (1, pytest.approx(0.892))
    lines = [json.loads(line) for line in Path(result["evaluation"]).read_text().splitlines()]
    assert [line["metrics"] for line in lines[2:4]] == [{"dice/liver": None}, {"dice/liver": 0.9, "note": "text"}]


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ("params=model.params, metrics={'acc': 1}", 'no number "accuracy" for the task validate; it sent'),
        ("metrics={'acc': 1}", "no weights for the task train; it sent"),
    ],
)
def test_a_trainer_that_does_not_tell_its_tasks_apart_is_shown_how(place, answer, words):
    script = f"""
    flare.init()
    while model := flare.receive():
        flare.send(flare.FLModel({answer}))
    """
    error = place.run(script, ok=False, tables="[evaluate]\nmetric = 'accuracy'\nmode = 'max'")["error"]
    assert f'{words} the metrics "acc"' in error and "if flare.is_evaluate():" in error


def test_the_offered_line_freezes_what_a_result_lacks_and_no_local_tensor_leaves(place):
    names = ["h.0.attn.bias", "h.0.attn.c_attn.bias", "h.1.attn.bias", "h.1.bn", "wte"]
    (place.path / "model").mkdir()
    (place.path / "model/config.json").write_text("{}")
    save_file({name: np.zeros(4, "f4") for name in names}, place.path / "model/adapter_model.safetensors")
    script = f"""
    flare.init()
    while model := flare.receive():
        assert list(model.params) == {names} and model.params["h.1.bn"][0] == model.current_round
        params = {{name: x + 1 for name, x in model.params.items() if not name.endswith(".attn.bias")}}
        # Copies, which are tied by their values alone.
        flare.send(flare.FLModel(params=params | {{"head": params["wte"] + 0, "alias": params["h.1.bn"] + 0}}))
    """
    error = place.run(script, ok=False, model="model")["error"]
    offered = error[error.index("[tensors]") :]
    assert offered == '[tensors]\nfrozen = ["*.attn.bias"]'

    result = place.run(script, model="model", rounds=2, tables=offered + "\nlocal = ['*.bn']")
    out = Path(result["model"]).parent
    final = load_file(out / "model/adapter_model.safetensors")
    assert [final[name][0] for name in names] == [0, 2, 0, 0, 2] and (out / "model/config.json").exists()
    assert load_file(out / "sites/site-1/model.safetensors")["h.1.bn"][0] == 2
    assert "32 B in" in place.log, place.log


def test_a_trainer_that_keeps_its_local_tensors_back_is_told_to_send_them(place):
    save_file({"w": np.zeros(1, "f4"), "head": np.zeros(1, "f4")}, place.path / "start.safetensors")
    script = """
    flare.init()
    while model := flare.receive():
        flare.send(flare.FLModel(params={"w": model.params["w"]}))
    """
    place.job(script, "[tensors]\nlocal = ['head']")
    assert "it has none of the local tensors" in place.fedferry("run", "job.toml", ok=False)["error"]


@pytest.mark.parametrize("added", [0, 1])
def test_scores_that_come_with_a_changed_model_are_refused(place, added):
    script = f"""
    flare.init()
    while model := flare.receive():
        flare.send(flare.FLModel(params={{"w": model.params["w"] + {added}}}, metrics={{"loss": 1}}))
    """
    result = place.run(script, ok=not added, tables="[evaluate]")
    assert ("a changed model for the task validate" in result.get("error", "")) == bool(added)


HEAD_TRAINER = """
flare.init()
while model := flare.receive():
    params = {name: x.astype(WIDTH) for name, x in model.params.items()}
    for name in ["lora_a"] + ["head.weight"] * (model.current_round >= FROM_ROUND):
        params[name] += 1
    flare.send(flare.FLModel(params=params))
"""


def adapter_and_head(place):
    start = {"lora_a": np.zeros(2, "f4"), "head.weight": np.zeros(2, "f4"), "body": np.array([0.1, np.nan], "f4")}
    save_file(start, place.path / "start.safetensors")


@pytest.mark.parametrize(("width", "from_round"), [("f4", 0), ("f2", 0), ("f8", 2)])
def test_a_trained_tensor_that_no_pattern_names_stops_the_job_with_the_lines_that_would(place, width, from_round):
    adapter_and_head(place)
    script = HEAD_TRAINER.replace("WIDTH", repr(width)).replace("FROM_ROUND", str(from_round))
    place.job(script, "[tensors]\ntrain = ['lora_*']", rounds=3)
    error = place.fedferry("run", "job.toml", "--out", "out", ok=False)["error"]
    assert f"round {from_round} failed" in error and 'changed "head.weight", which' in error, error
    for line in ['train = ["lora_*", "head.*"]', 'local = ["head.*"]', 'frozen = ["head.*"]']:
        assert line in error

    result = place.fedferry("run", "job.toml", "--out", "out", "--set", 'tensors.frozen=["head.*"]')
    final = load_file(result["model"])
    assert (final["lora_a"][0], final["head.weight"][0]) == (3, 0)
    again = place.fedferry(
        "run", "job.toml", "--out", "out", "--set", 'tensors.frozen=["body"]', "--set", "rounds=4", ok=False
    )
    assert "head.weight" in again["error"]


def test_renamed_tensors_are_recognised_and_freezing_them_is_not_offered(place):
    start = {"vit.encoder.layer.0.key.weight": np.zeros(2, "f4"), "classifier.weight": np.ones(3, "f4")}
    save_file(start, place.path / "start.safetensors")
    script = """
    flare.init()
    while model := flare.receive():
        params = {"vit.layers.0.k_proj.weight": np.ones(2, "f4"), "classifier.weight": np.ones(3, "f4")}
        flare.send(flare.FLModel(params=params))
    """
    error = place.run(script, ok=False)["error"]
    for words in [
        "renamed",
        "vit.encoder.layer.0.key.weight",
        "vit.layers.0.k_proj.weight",
        "save_original_format=False",
    ]:
        assert words in error
    assert "frozen" not in error
