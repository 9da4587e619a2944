"""Analyses under `run`, beside statsmodels, lifelines and pandas on the pooled rows."""

import json
import os
import subprocess

import lifelines
import lifelines.datasets
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from pytest import approx

SITES = ["lyon", "oslo", "porto"]
MASKS = "[secure_aggregation]"
TERMS = {"columns": ["age", "stamp"], "categories": ["stage"]}


def analyse(folder, tables, more="", **keys):
    lines = ["name = 'paper'", f"sites = {list(tables)}", "[analysis]", "dataset = 'cohort'"]
    lines += [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
    for site, table in tables.items():
        table.to_csv(folder / f"{site}.csv", index=False)
        lines += [f"[site_datasets.{site}]", f"cohort = '{site}.csv'"]
    (folder / "job.toml").write_text("\n".join([*lines, more]))
    command = [os.environ["FEDFERRY"], "run", "job.toml", "--out", "out", "--json"]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=240)
    assert ended.returncode == 0 and "warning" not in ended.stderr, ended.stderr
    result = json.loads(ended.stdout)["result"]
    assert result == json.loads((folder / "out/result.json").read_text())
    assert any(site in json.dumps(result) for site in tables) == (MASKS not in more)
    return result


@pytest.fixture(scope="module")
def cohort():
    """`stamp` is near 1e9, times are tied, `age` is sometimes missing, and Porto has no stage 10."""
    random, rows = np.random.default_rng(5), 3000
    table = pd.DataFrame({"site": random.choice(SITES, rows), "arm": random.choice(["drug", "placebo"], rows)})
    table["stage"] = np.where(table.site == "porto", random.choice([1, 2], rows), random.choice([1, 2, 10], rows))
    table["age"] = (random.normal(60, 10, rows) + 4 * (table.site == "oslo")).round()
    table["stamp"] = 1e9 + random.normal(0, 1, rows)
    table["exposure"] = random.normal(0, 0.3, rows)
    risk = 0.03 * (table.age - 60) + 0.3 * (table.stamp - 1e9) + 0.4 * (table.stage == 10) + (table.site == "lyon") / 2
    table["gaussian"] = risk + table.exposure + random.normal(0, 1, rows)
    table["binomial"] = (random.random(rows) < 1 / (1 + np.exp(-risk))).astype(int)
    table["poisson"] = random.poisson(np.exp(risk + table.exposure))
    life, followed = random.exponential(20 * np.exp(-risk - (table.arm == "drug") / 8)), random.uniform(0, 60, rows)
    table["months"], table["died"] = np.ceil(np.minimum(life, followed)), (life < followed).astype(int)
    table.loc[random.random(rows) < 0.05, "age"] = np.nan
    return table


def by_site(table):
    return dict(list(table.groupby("site")))


def assert_same(result, estimates, errors, intervals=None, p=None):
    ours = pd.DataFrame(result["coefficients"]).set_index("name").loc[estimates.index]
    assert len(ours) == len(result["coefficients"])
    assert ours.estimate.to_numpy() == approx(estimates.to_numpy(), rel=1e-7)
    assert ours.se.to_numpy() == approx(errors.to_numpy(), rel=1e-7)
    if p is not None:
        assert ours[["low", "high"]].to_numpy() == approx(intervals.to_numpy(), rel=1e-6)
        assert ours.p.to_numpy() == approx(p.to_numpy(), rel=1e-5, abs=1e-300)


def design(table):
    """Its `stamp` is centred, since the peers lose their digits otherwise."""
    terms = {"age": table.age, "stamp": table.stamp - 1e9, "stage=2": table.stage == 2, "stage=10": table.stage == 10}
    return pd.DataFrame(terms).astype(float)


@pytest.mark.parametrize(("family", "more"), [("gaussian", ""), ("binomial", MASKS), ("poisson", "")])
def test_a_generalised_linear_model_is_that_of_the_pooled_rows(tmp_path, cohort, family, more):
    keys = {"kind": "glm", "family": family, "outcome": family, "offset": "exposure", "site_effects": not more}
    result = analyse(tmp_path, by_site(cohort), more, **keys, **TERMS)
    whole = cohort.dropna()
    terms = design(whole).assign(intercept=1.0)
    for site in [] if more else SITES[1:]:
        terms[f"site={site}"] = 1.0 * (whole.site == site)
    model = sm.GLM(whole[family], terms, getattr(sm.families, family.title())(), offset=whole.exposure)
    fit = model.fit(tol=1e-13, use_t=family == "gaussian")
    assert (result["n"], result["rows"]["left_out"]) == (len(whole), cohort.age.isna().sum())
    assert result["log_likelihood"] == approx(fit.llf, rel=1e-9)

    intercept = result["coefficients"].pop(0)
    uncentred = fit.t_test(1.0 * (terms.columns == "intercept") - 1e9 * (terms.columns == "stamp"))
    assert (intercept["estimate"], intercept["se"]) == approx((uncentred.effect[0], uncentred.sd[0, 0]), rel=1e-7)
    assert_same(result, *(it.drop("intercept") for it in (fit.params, fit.bse, fit.conf_int(), fit.pvalues)))


@pytest.mark.parametrize("more", ["", MASKS])
def test_longley_s_rows_keep_their_digits(tmp_path, more):
    twice = pd.concat([sm.datasets.longley.load_pandas().data] * 2)
    columns = list(twice.columns[1:])
    keys = {"kind": "glm", "family": "gaussian", "outcome": "TOTEMP", "columns": columns}
    result = analyse(tmp_path, dict.fromkeys(SITES, twice), more, **keys)
    fit = smf.ols(f"TOTEMP ~ {' + '.join(columns)}", pd.concat([twice] * 3)).fit(method="qr")
    figures = (fit.params, fit.bse, fit.conf_int(), fit.pvalues)
    assert_same(result, *(it.rename({"Intercept": "intercept"}) for it in figures))
    assert result["coefficients"][0]["estimate"] == approx(-3482258.63459582, rel=1e-9)  # as NIST has certified it


def test_cox_s_regression_has_a_stratum_for_each_site(tmp_path, cohort):
    result = analyse(tmp_path, by_site(cohort), kind="cox", time="months", event="died", **TERMS)
    whole = cohort.dropna()
    fitter = lifelines.CoxPHFitter()
    table = design(whole).join(whole[["months", "died", "site"]])
    fitter.fit(table, "months", "died", strata="site", fit_options={"precision": 1e-12, "r_precision": 1e-16})
    assert_same(result, fitter.params_, fitter.standard_errors_, fitter.confidence_intervals_, fitter.summary.p)
    assert (result["log_likelihood"], result["events"]) == (approx(fitter.log_likelihood_, rel=1e-9), whole.died.sum())
    assert 'id="forest"' in (tmp_path / "out/report.html").read_text()


def test_rossi_s_prisoners_give_what_r_does(tmp_path):
    rossi = lifelines.datasets.load_rossi()
    keys = {"kind": "cox", "time": "week", "event": "arrest", "columns": list(rossi.columns[2:])}
    fin, age, *_ = analyse(tmp_path, {"prison": rossi}, **keys)["coefficients"]
    assert (fin["estimate"], age["estimate"]) == approx((-0.3794222, -0.0574377), abs=5e-8)


@pytest.mark.parametrize("more", ["", MASKS])
def test_curves_are_those_of_the_pooled_times_on_their_grid(tmp_path, cohort, more):
    keys = {"kind": "kaplan_meier", "time": "months", "event": "died", "by": "arm", "interval": 2}
    result = analyse(tmp_path, by_site(cohort), more, **keys)
    width = result["interval"]
    assert width % 2 == 0 and [curve["group"] for curve in result["curves"]] == ["drug", "placebo"]
    for curve in result["curves"]:
        rows, times = cohort[cohort.arm == curve["group"]], curve["times"]
        fit = lifelines.KaplanMeierFitter().fit(np.ceil(rows.months / width) * width, rows.died)
        assert len(times) > 4 and curve["median"] == fit.median_survival_time_
        assert curve["at_risk"] == list(fit.event_table.at_risk[times])
        assert curve["events"] == list(fit.event_table.observed[times])
        assert curve["survival"] == approx(list(fit.predict(times)))
        assert np.c_[curve["low"], curve["high"]] == approx(fit.confidence_interval_.loc[times].to_numpy())
    _, p = sm.duration.survdiff(cohort.months, cohort.died, cohort.arm, strata=cohort.site)
    assert result["log_rank_p"] == approx(p, rel=1e-7)


@pytest.mark.parametrize("more", ["", MASKS])
def test_table_1_is_that_of_the_pooled_rows(tmp_path, cohort, more):
    result = analyse(tmp_path, by_site(cohort), more, kind="describe", by="arm", **TERMS)
    compared = []
    for tables, rows in [(result, cohort), *((result["groups"][arm], it) for arm, it in cohort.groupby("arm"))]:
        compared += [
            (tables["pooled"], rows),
            *((it, rows[rows.site == s]) for s, it in tables.get("sites", {}).items()),
        ]
    assert len(compared) == (3 if more else 12)
    for table, rows in compared:
        assert table["stage"]["counts"] == {str(stage): (rows.stage == stage).sum() for stage in (1, 2, 10)}
        for name, origin in [("age", 0), ("stamp", 1e9)]:
            ours, values = table[name], rows[name].dropna() - origin
            assert (ours["n"], ours["missing"], ours["held_back"]) == (len(values), len(rows) - len(values), False)
            assert (ours["mean"] - origin, ours["sd"]) == approx((values.mean(), values.std()), abs=5e-7)
            for quartile, true in zip(ours["quartiles"], values.quantile([0.25, 0.5, 0.75]) + origin, strict=True):
                assert quartile["low"] <= true <= quartile["high"] <= quartile["low"] + values.std() / 3
                assert quartile["estimate"] == approx(true, abs=values.std() / 8)
    table = pd.read_csv(tmp_path / "out/result.csv").set_index(["group", "site", "column"])
    assert table.n["arm=drug", "all sites", "stage=10"] == ((cohort.arm == "drug") & (cohort.stage == 10)).sum()
    assert table["mean"]["all rows", "all sites", "age"] == approx(cohort.age.mean())
