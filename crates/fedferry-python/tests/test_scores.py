"""Weights, and the means of scores that some site lacks."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

SITES = ["site-1", "site-2", "site-3"]
EVALUATE = "[evaluate]\nmetric = 'auc'\nmode = 'max'\n"


def trainer(scores, train_weight="10 * site", score_weight="10 * site"):
    """Each round adds 1. The arguments are expressions of `site` and `round`, and a weight of None is not sent."""
    return f"""
    flare.init()
    site, nan = int(flare.get_site_name()[-1]), float("nan")
    def meta(weight):
        return {{}} if weight is None else {{"NUM_STEPS_CURRENT_ROUND": weight}}
    while model := flare.receive():
        round = model.current_round
        if flare.is_evaluate():
            flare.send(flare.FLModel(metrics={scores}, meta=meta({score_weight})))
        else:
            flare.send(flare.FLModel(params={{"w": model.params["w"] + 1}}, meta=meta({train_weight})))
    """


def run(place, script, tables=EVALUATE, ok=True, **keys):
    place.job(script, tables, **({"sites": SITES} | keys))
    return place.fedferry("run", "job.toml", ok=ok)


def means(result):
    lines = map(json.loads, Path(result["evaluation"]).read_text().splitlines())
    return [line for line in lines if line["site"] is None]


def page(result):
    return re.sub("<[^>]*>", "", Path(result["report"]).read_text())


@pytest.mark.parametrize("tables", ["", "[secure_aggregation]"])
def test_a_result_without_a_weight_is_refused_beside_one_that_has_one(place, tables):
    error = run(place, trainer({}, train_weight="None if site == 2 else 5000"), tables, ok=False)["error"]
    assert "site-2: its update is refused: it has no weight" in error and "weight=" in error


def test_without_any_weight_all_count_alike_and_that_is_said_once(place):
    result = run(place, trainer("{'auc': site}", "None", "None"), rounds=2)
    assert place.log.count("all count alike") == 1 and result["best"]["value"] == 2


def test_a_score_without_a_weight_takes_that_of_its_site_s_latest_result(place):
    script = trainer("{'auc': float(site == 3 - 2 * round)}", score_weight="None")
    result = run(place, script, rounds=2)
    assert [(it["metrics"]["auc"], it["weight"]) for it in means(result)] == [(0.5, 60), (pytest.approx(1 / 6), 60)]
    scored = place.fedferry("run", "job.toml", "--evaluate", Path(result["model"]).parent)
    assert scored["scores"][-1]["metrics"] == {"auc": 0.5}

    # A site that no round has drawn yet has no weight to take.
    first = means(run(place, script, sites_per_round=2))[0]
    assert len(first["partial"]["auc"]["sites"]) == 2 and "until it has trained" in place.log


def test_send_takes_a_weight(place):
    script = """
    flare.init()
    site = int(flare.get_site_name()[-1])
    while model := flare.receive():
        try:
            flare.send(flare.FLModel(params=model.params, meta={"NUM_STEPS_CURRENT_ROUND": 7}), weight=site)
            sys.exit("it took two weights")
        except ValueError:
            flare.send(flare.FLModel(params={"w": model.params["w"] + 6 * (site == 1)}), weight=np.int64(site))
    """
    result = place.run(script, sites=SITES)
    assert result["rounds"][0]["weights"]["site-3"] == 3 and load_file(result["model"])["w"][0, 0] == 1


def test_a_nan_or_a_missing_score_leaves_its_site_out_of_that_mean_and_is_named(place):
    scores = "{'auc': nan if site == 2 else round / 10} | ({} if site == 3 else {'acc': site})"
    result = run(place, trainer(scores), EVALUATE + "patience = 2", rounds=4)
    assert not result["stopped_early"] and (result["best"]["round"], result["best"]["value"]) == (3, 0.3)
    assert means(result)[0]["partial"] == {
        "acc": {"sites": ["site-1", "site-2"], "weight": 30},
        "auc": {"sites": ["site-1", "site-3"], "weight": 40},
    }
    assert "auc 0.3 (only 2 sites, weight 40, without site-2)" in place.log
    assert place.log.count('site-2 has no score for "auc"') == 1
    assert "only 2 sites, with the weight 40. site-2 had no score" in page(result)
    place.fedferry("report", Path(result["report"]).parent, "--csv", "table.csv")
    assert "auc is of site-1 site-3 at weight 40" in (place.path / "table.csv").read_text()


def test_an_evaluation_with_no_number_does_not_count_towards_patience_and_an_infinity_does(place):
    scores = "{'auc': [0.5, nan, nan, nan, 0.6, 0.9 if site > 1 else float('-inf'), 0.5, 1][round]}"
    result = run(place, trainer(scores), EVALUATE + "patience = 2", rounds=8)
    assert (len(result["rounds"]), result["best"]["round"]) == (7, 4)


def test_a_site_of_weight_0_may_send_no_scores(place):
    result = run(place, trainer("None if site == 1 else {'auc': 0.5}", "site - 1", "site - 1"))
    assert means(result) == [{"round": 0, "site": None, "metrics": {"auc": 0.5}, "weight": 3}]
    assert "evaluated at 2 sites: auc 0.5 (the best" in place.log


def test_an_improvement_below_min_delta_makes_the_best_model_and_counts_towards_patience(place):
    scores = "{'auc': [0.1, 0.16, 0.22, 0.23, 0.24, 0.9][round]}"
    result = run(place, trainer(scores), EVALUATE + "patience = 2\nmin_delta = 0.1", rounds=6, sites=["site-1"])
    assert result["stopped_early"] and (len(result["rounds"]), result["best"]["round"]) == (5, 4)


def test_the_coordinator_learns_how_many_values_a_site_has_withheld(place):
    result = run(
        place, trainer("{'auc': 0.5, 'rows': [1, 2], 'note': 'x'}"), EVALUATE + "[secure_aggregation]", rounds=2
    )
    assert result["scores"][0]["withheld"] == 2 and "site-1 has withheld 2 values" in place.log
    assert "site-1 has withheld 4 values" in page(result)
    kept = (Path(result["report"]).parent / "sites/site-1/withheld.jsonl").read_text()
    assert [json.loads(line)["tag"] for line in kept.splitlines()] == ["rows", "note"] * 2


def test_a_score_s_name_is_limited_with_all_that_it_expands_to(place):
    script = trainer("{'x' * 2**20: dict.fromkeys(map(str, range(50)), 1)}")
    assert "past the limit of 1024 bytes" in run(place, script, "[evaluate]", ok=False, sites=["site-1"])["error"]


def test_pooled_scores_are_those_of_all_rows_even_where_a_site_has_one_class(place):
    rows = """
    from fedferry.metrics import Auc, Max, Ratio, Sum
    def rows(site):
        labels = (np.arange(200) % 3 < site).astype(int)
        return labels, np.random.default_rng(site).normal(labels + site)
    """
    scores = "{'auc': Auc(*rows(site)), 'n': Sum(4115), 'top': Max(site), 'recall': Ratio(site, 10 * site**2)}"
    result = run(place, rows + trainer(scores))
    labels = np.concatenate([(np.arange(200) % 3 < site).astype(int) for site in (1, 2, 3)])
    values = [np.random.default_rng(site).normal(labels[200 * site - 200 :][:200] + site) for site in (1, 2, 3)]
    values = np.concatenate(values)
    exact = (values[labels == 1][:, None] > values[labels == 0]).mean()
    assert means(result)[0]["metrics"] == {
        "auc": pytest.approx(exact, abs=0.005),
        "n": 12345,
        "top": 3,
        "recall": 6 / 140,
    }
    assert result["best"]["value"] == means(result)[0]["metrics"]["auc"]
    assert result["scores"][2]["metrics"] == {"auc": None, "n": 4115, "top": 3, "recall": 3 / 90}
    assert "The pooled ROC curve" in page(result) and "12345" in page(result)
    assert "The pooled auc is an estimate" in page(result)
    place.fedferry("report", Path(result["report"]).parent, "--csv", "scores.csv")
    assert ",all sites," in (place.path / "scores.csv").read_text().splitlines()[-1]
