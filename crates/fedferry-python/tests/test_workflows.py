"""What a workflow can ask for, and work out."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors.numpy import load_file, save_file

SITES = ["a", "b", "c"]
# Site a adds 1 at the weight 1, b 2 and c 4. With `fails` in its meta a site sends what cannot count.
ADD = """
flare.init()
number = {"a": 1, "b": 2, "c": 4}[flare.get_site_name()]
while task := flare.receive():
    if flare.is_evaluate():
        flare.send(flare.FLModel(metrics={"top": task.params["w"].max()}), weight=number)
        continue
    added = np.nan if task.meta.get("fails") else number + task.meta.get("more", 0)
    params = {name: it + np.float32(added) for name, it in (task.params or {}).items()}
    models = {"d": {name: np.full_like(it, number) for name, it in params.items()}} if params else {}
    if "given" in task.models:
        models["free"] = {"twice": task.models["given"]["v"] * 2}
    answer = flare.FLModel(params=params or None, metrics={"n": number}, meta={"task": flare.get_task_name()})
    flare.send(answer, weight=number, models=models)
"""
OUTPUTS = 'outputs = ["d"]\nfree_outputs = {free = "1KiB"}\n'
FEDAVG = """
x = job.model
for round in range(job.rounds):
    x = job.ask("train", x, round=round).mean()
job.save(x)
"""


def run(place, *flags, ok=True):
    return place.fedferry("run", "job.toml", "--out", "out", *flags, ok=ok)


def test_results_and_arithmetic_give_what_numpy_does(place):
    flow = """
    def check(model, wanted):
        np.testing.assert_allclose(model.to_numpy()["w"], np.broadcast_to(wanted, (2, 3)), rtol=1e-6)
    assert (job.sites, job.rounds, job.config, job.seed) == (["a", "b", "c"], None, {"lr": 0.5}, 7)
    x, w = job.model, np.arange(6).reshape(2, 3)
    given = job.from_numpy({"v": np.arange(5), "other": np.ones(1)}).select(["v"])
    results = job.ask("fit", x, models={"given": given}, each={"b": {"meta": {"more": 10}}})
    assert [(it.site, it.weight, it.metrics, it.meta) for it in results] == [
        (site, number, {"n": number}, {"task": "fit"}) for site, number in zip("abc", (1, 2, 4))
    ]
    check(results[1].model, w + 12)
    check(results.mean(), w + 41 / 7)
    check(results.mean(weighted=False), w + 17 / 3)
    check(results.sum(), 3 * w + 17)
    check(results.median(), w + 4)
    check(results.mean("d"), 3)
    assert results[0].models["free"].to_numpy()["twice"].tolist() == [0, 2, 4, 6, 8]
    y = results[0].model
    check((2 - x * y / 3).zeros_like() + 1 / y - (np.float32(4) * x).sqrt(), 1 / (w + 1) - 2 * w**0.5)
    assert (x.dot(y), y.norm()) == (70, 91**0.5)
    long = x
    for _ in range(200):
        long = long + y
    check(long, w + 200 * (w + 1))

    [one] = job.ask("fit", each={"c": {"model": y}})
    check(one.model, w + 5)
    with refused("v"):
        x + given
    with refused("matches no tensor"):
        x.select(["nothing"])
    with refused('no output "other" has come'):
        results.mean("other")
    with refused('no site "z"'):
        job.ask("fit", x, sites=["z"])
    with refused("not a ndarray", TypeError):
        x + w
    with refused("choose another"):
        job.ask("fit", x, models={"frozen": x})
    with refused("64 bits", ValueError):
        job.ask("fit", x, meta={"seed": 2**64})
    with refused("name"):
        job.save(x, "../outside")

    assert job.evaluate(y, round=3) == {"top": 6}
    job.log("size", 1.5, round=3)
    job.save(y)
    job.save(given, "given")
    """
    tables = OUTPUTS + '[config]\nlr = 0.5\n[evaluate]\nmetric = "top"\nmode = "max"'
    place.workflow(flow, ADD, tables, sites=["c", "a", "b"], rounds=None, seed=7)
    result = run(place)
    assert load_file(result["saved"]["given"])["v"].tolist() == [0, 1, 2, 3, 4]
    assert result["best"]["round"] == 3
    assert Path(result["model"]).read_bytes() == Path(result["best"]["model"]).read_bytes()
    assert [(it["value"], it["round"]) for it in place.metrics(result) if it["tag"] == "size"] == [(1.5, 3)]
    assert place.fedferry("inspect", "job.toml")["files"] == ["train.py"]


def test_fedavg_gives_the_bytes_of_the_built_in_rounds(place):
    trainer = """
    flare.init()
    site = flare.get_site_name()
    while task := flare.receive():
        dice = np.random.default_rng([ord(site), task.current_round])
        change = {"w": dice.normal(size=300_000).astype("f4"), "count": np.array(ord(site))}
        whole = {name: task.params[name] + it for name, it in change.items()}
        answer = flare.FLModel(params=change, params_type="DIFF") if site == "b" else flare.FLModel(params=whole)
        flare.send(answer, weight=dice.integers(1, 99))
    """
    start = {"w": np.ones(300_000, "f4"), "count": np.array(0), "body": np.ones(3, "f4")}
    save_file(start, place.path / "start.safetensors", {"format": "pt"})
    job = {"tables": '[tensors]\nfrozen = ["body"]', "sites": SITES, "rounds": 8, "sites_per_round": 2}
    place.job(trainer, **job)
    built_in = place.fedferry("run", "job.toml")
    place.workflow(FEDAVG, trainer, **job)
    assert Path(run(place)["model"]).read_bytes() == Path(built_in["model"]).read_bytes()
    held = list((place.path / "out/checkpoint").rglob("*.safetensors"))
    assert sum(file.stat().st_size for file in held) < 4 * 1_200_000


def test_small_steps_add_up_though_the_model_travels_in_its_own_type(place):
    flow = """
    x = job.model
    for round in range(job.rounds):
        x = job.ask("train", x).mean() + 2**-12
    job.save(x)
    """
    trainer = """
    flare.init()
    while task := flare.receive():
        assert task.params["w"].dtype == "f2"
        flare.send(flare.FLModel(params=task.params))
    """
    save_file({"w": np.ones(2, "f2")}, place.path / "start.safetensors")
    place.workflow(flow, trainer, rounds=8)
    saved = safetensors.torch.load_file(run(place)["model"])["w"]
    assert saved.dtype == torch.float16 and saved.tolist() == [1 + 2**-9] * 2


def test_too_few_answers_can_be_caught_and_are_met_again(place):
    flow = """
    bad = {"b": {"meta": {"fails": True}}}
    try:
        job.ask("train", job.model, each=bad)
    except fedferry.workflow.TooFewAnswers as error:
        assert list(error.failures) == ["b"], error.failures
        results = job.ask("train", job.model, each=bad, min_sites=2)
    assert [it.site for it in results] == ["a", "c"] and list(results.failures) == ["b"]
    if job.rounds == 2:
        job.ask("train", job.model, each=bad)
    job.save(results.mean("d"))
    """
    place.workflow(
        flow, ADD.replace("np.full_like(it, number)", "np.full(it.shape, number, 'f4')"), OUTPUTS, sites=SITES
    )
    assert load_file(run(place)["model"])["w"][0, 0] == pytest.approx(17 / 5)
    error = run(place, "--set", "rounds=2", ok=False)["error"]
    assert "NaN" in error and "flow.py" in error


def test_a_script_goes_on_only_if_it_asks_for_the_same(place):
    flow = """
    import random
    x = job.model
    for round in range(job.rounds):
        results = job.ask("train", x, meta={"more": random.random()})
        x = results.mean() * 0.5 + results[0].model.to_numpy()["w"].mean() / results.mean().norm()
        job.log("size", x.norm())
    job.save(x)
    """
    place.workflow(flow, ADD, OUTPUTS, sites=["a", "b"], rounds=5)
    straight = place.fedferry("run", "job.toml")
    run(place, "--set", "rounds=4")
    script = place.path / "app/flow.py"
    text = script.read_text()
    for old, new, words in [("0.5", "0.25", ["step 1", "its model"]), ("random.random()", "1", ["step 0", '"more"'])]:
        script.write_text(text.replace(old, new))
        error = run(place, ok=False)["error"]
        assert all(word in error for word in [*words, "flow.py"]), error
    more = text.replace("    job.log(", '    job.log("new", (x * 2).norm() ** 2)\n    job.log(')
    script.write_text(more.replace('job.log("new", ', "print(1 < "))
    assert "step 1" in run(place, ok=False)["error"]
    script.write_text(more + "1 / 0\n")
    error = run(place, ok=False)["error"]
    assert "ZeroDivisionError" in error and f"line {more.count(chr(10)) + 1}" in error and "flow.py" in error
    script.write_text(more)
    result = run(place)
    assert Path(result["model"]).read_bytes() == Path(straight["model"]).read_bytes()
    sizes = [[it["value"] for it in place.metrics(each) if it["tag"] == "size"] for each in (result, straight)]
    assert sizes[0] == sizes[1] and len(sizes[0]) == 5
    assert [it["round"] for it in place.metrics(result) if it["tag"] == "new"] == [3, 4]


def test_a_changed_save_is_written_and_the_last_failures_are_asked_again(place):
    flow = """
    x = job.ask("train", job.model).mean()
    with refused('lacks "v"'):
        job.save(x.select("w"))
    job.save(x * 2)
    job.ask("train", x)
    with contextlib.suppress(fedferry.workflow.TooFewAnswers):
        job.save(job.ask("train", x, meta={"fails": not os.path.exists("../mended")}).mean(), "last")
    """
    save_file({"v": np.zeros(1, "f4"), "w": np.zeros(1, "f4")}, place.path / "start.safetensors")
    place.workflow(flow, ADD, OUTPUTS, sites=["a"])
    assert list(run(place)["saved"]) == ["model"]
    (place.path / "mended").touch()
    place.workflow(flow.replace("x * 2", "x * 3"), ADD, OUTPUTS, sites=["a"])
    assert {name: load_file(file)["w"][0] for name, file in run(place)["saved"].items()} == {"model": 3, "last": 2}


def test_a_site_is_not_sent_what_it_holds(place):
    flow = """
    x, c = job.model, job.model * 3
    for models in ({"c": c}, {"c": c}, {"c": c + 0}):
        job.ask("train", x, models=models)
    """
    save_file({"w": np.random.default_rng(0).normal(size=9000).astype("f4")}, place.path / "start.safetensors")
    place.workflow(flow, ADD, OUTPUTS, sites=["a"])
    run(place)
    lines = (place.path / "out/checkpoint/rounds.jsonl").read_text().splitlines()
    sent = [json.loads(line)["traffic"]["sent"] for line in lines]
    assert sent[0] > 50_000 and sent[1:] == [0, 0]


@pytest.mark.parametrize(
    ("outputs", "words"),
    [
        ('outputs = ["d"]', "does not list"),
        ('outputs = ["d", "free"]', "not shaped like"),
        (OUTPUTS, "that free_outputs allows"),
    ],
)
def test_only_what_the_job_file_names_leaves_a_site(place, outputs, words):
    flow = 'job.ask("train", job.model, models={"given": job.from_numpy({"v": np.ones(500)})})'
    place.workflow(flow, ADD, outputs, sites=["a"])
    assert words in run(place, ok=False)["error"]


def test_under_masks_each_output_has_one_mean_and_its_sum(place):
    flow = """
    def check(model, wanted, name="w"):
        got = model.to_numpy()[name]
        np.testing.assert_allclose(got, np.broadcast_to(wanted, got.shape), atol=1e-5)
    w = np.arange(6).reshape(2, 3)
    results = job.ask("train", job.model, models={"given": job.from_numpy({"v": np.arange(3.0)})})
    check(results.mean(), w + 3)
    check(results.mean("d", weighted=False), 7 / 3)
    check(results.sum("d"), 7)
    check(results.sum("free"), [0, 6, 12], "twice")
    for hidden in (lambda: results.mean(weighted=False), lambda: results.mean("d")):
        with refused("two weightings"):
            hidden()
    for hidden in (lambda: results[0].model, lambda: results[0].models, results.median):
        with refused("cannot be had"):
            hidden()
    with refused("each cannot"):
        job.ask("train", job.model, each={"a": {"meta": {"more": 1}}})
    with refused("at least 3"):
        job.ask("train", job.model, sites=["a", "b"])
    results = job.ask("train", results.mean(), weighted={"d": True, "model": False})
    check(results.mean("d"), 3)
    check(results.mean(weighted=False), w + 3 + 7 / 3)
    """
    place.workflow(flow, ADD, OUTPUTS + "[secure_aggregation]", sites=SITES)
    run(place)
    run(place)


def test_a_free_output_keeps_one_array_under_both_of_its_names(place):
    trainer = ADD.replace(
        "    answer = ", '    models["free"] = {"w": params["w"], "copy": params["w"]}\n    answer = '
    )
    flow = 'assert set(job.ask("train", job.model)[0].models["free"].to_numpy()) == {"w", "copy"}\njob.save(job.model)'
    place.workflow(flow, trainer, OUTPUTS, sites=["a"])
    assert run(place)["ok"]


def test_the_researcher_learns_that_the_job_lacks_a_dataset(place):
    place.workflow(FEDAVG, ADD.replace("while task", 'flare.dataset("heart")\nwhile task'), OUTPUTS, sites=["a"])
    assert "DatasetNotListedInJobError at " in run(place, ok=False)["error"]
