"""Each job of `fedferry new --from`, against the same algorithm on one machine."""

import runpy
import sysconfig

import numpy as np
from safetensors.numpy import load_file

ROUNDS, STEPS, RATE = 4, 5, 0.05


def run(place, name, rounds=ROUNDS):
    if not (place.path / name).exists():
        place.fedferry("new", name, "--from", name)
    return place.fedferry("run", f"{name}/job.toml", "--out", "out", "--set", f"rounds={rounds}")


def sites_of(place, name, count):
    site = runpy.run_path(place.path / name / "app/regression.py")["Site"]
    return {f"site-{number}": site(f"site-{number}") for number in range(1, count + 1)}


def descend(site, x, rate=RATE, correction=0):
    inputs = np.column_stack([site.x, np.ones(len(site.y))])
    for _ in range(STEPS):
        x = x - rate * (inputs.T @ (inputs @ x - site.y) / len(site.y) + correction)
    return x


def assert_model(result, x):
    model = load_file(result["model"])
    assert model["weight"].dtype == "f4"
    np.testing.assert_allclose(np.append(model["weight"], model["bias"]), x, atol=2e-5)


def test_scaffold_with_sampled_sites_and_a_stop(place):
    run(place, "scaffold", rounds=3)
    result = run(place, "scaffold", rounds=6)
    sites = sites_of(place, "scaffold", 4)
    drawn = [round["sites"] for round in result["rounds"]]
    assert {len(names) for names in drawn} == {2} and set(sum(drawn[:3], [])) & set(sum(drawn[3:], []))
    x, c, own = np.zeros(9), np.zeros(9), dict.fromkeys(sites, np.zeros(9))
    for names in drawn:
        trained = {name: descend(sites[name], x, correction=c - own[name]) for name in names}
        own |= {name: own[name] - c + (x - y) / (STEPS * RATE) for name, y in trained.items()}
        x, c = np.mean(list(trained.values()), axis=0), np.mean(list(own.values()), axis=0)
    assert_model(result, x)


def test_cyclic(place):
    result, x = run(place, "cyclic"), np.zeros(9)
    for site in list(sites_of(place, "cyclic", 3).values()) * ROUNDS:
        x = descend(site, x)
    assert_model(result, x)


def test_krum(place):
    result, x = run(place, "krum"), np.zeros(9)
    sites = sites_of(place, "krum", 5)
    for _ in range(ROUNDS):
        models = np.array([descend(site, x, -0.5 if name == "site-5" else RATE) for name, site in sites.items()])
        distances = np.sort(((models[:, None] - models) ** 2).sum(axis=2))
        x = models[distances[:, 1:3].sum(axis=1).argmin()]
    assert_model(result, x)


def test_kmeans(place):
    result = run(place, "kmeans", rounds=20)
    load = runpy.run_path(place.path / "kmeans/app/points.py")["load"]
    points = np.concatenate([load(f"site-{number}") for number in (1, 2, 3)])
    centres = np.random.default_rng(0).normal(size=(3, 2))
    for _ in range(20):
        nearest = np.linalg.norm(points[:, None] - centres, axis=2).argmin(axis=1)
        centres = np.array([points[nearest == cluster].mean(axis=0) for cluster in range(3)])
    np.testing.assert_allclose(load_file(result["model"])["centres"], centres, rtol=1e-12)
    assert len(result["rounds"]) < 20


def test_xgboost(place):
    import xgboost

    place.env["PYTHONPATH"] = sysconfig.get_path("purelib")
    result = run(place, "xgboost")
    sites = list(sites_of(place, "xgboost", 3).values())
    settings = {"base_score": 0.0, "eta": 0.15, "max_depth": 4, "nthread": 1}
    trees = []

    def predict(x):
        return sum((tree.predict(xgboost.DMatrix(x)) for tree in trees), np.zeros(len(x), "f4"))

    for _ in range(ROUNDS):
        data = [xgboost.DMatrix(site.x, site.y, base_margin=predict(site.x)) for site in sites]
        trees += [xgboost.train(settings, each, num_boost_round=1) for each in data]
    forest = xgboost.Booster(model_file=bytearray(load_file(result["model"])["json"]))
    x = sites[0].test_x
    np.testing.assert_allclose(forest.predict(xgboost.DMatrix(x)), predict(x), atol=1e-4)
