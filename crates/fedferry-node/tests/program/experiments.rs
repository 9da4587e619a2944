//! `--sweep` and `--baselines`, on this machine and on a standing server.

use serde_json::{Value as Json, json};

use crate::harness::Place;
use crate::reports::has_all;
use crate::standing::Standing;
use crate::studies::{EVALUATE, PARTS};

fn each(list: &Json, field: &str) -> Json {
    let items = list.as_array().unwrap().iter();
    items.map(|item| item[field].clone()).collect()
}

#[test]
fn a_sweep_groups_its_seeds_outlives_a_failed_run_and_then_does_only_what_is_missing() {
    let place = Place::new();
    let script = r#"echo >> "$PLACE/.starts"; exec "$STUDY""#;
    place.job_at_site_1(
        1,
        script,
        &format!("app = '.'\n[config]\nadd = 1\ntarget = 10.5\n{EVALUATE}"),
    );
    let sweep = "run job.toml --out all --sweep config.add=1,x,5 --sweep config.seed=0,2";
    let result = place.start(sweep).ends_with(1);
    let runs = &result["runs"];
    assert_eq!(
        runs[1]["settings"],
        json!({"config.add": 1, "config.seed": 2})
    );
    assert_eq!(
        runs[1]["out"],
        json!(place.path("all/config.add=1,config.seed=2"))
    );
    assert_eq!(
        each(&each(runs, "best"), "value"),
        json!([9.0, 7.0, null, null, 5.0, 3.0])
    );
    assert!(runs[2]["error"].as_str().unwrap().contains("status 1") && runs[4]["error"].is_null());
    let groups = &result["groups"];
    assert_eq!(
        each(&each(groups, "settings"), "config.add"),
        json!([5, 1, "x"])
    );
    assert_eq!(each(groups, "mean"), json!([4.0, 8.0, null]));
    assert_eq!(groups[0]["sd"], 2_f64.sqrt());
    has_all(
        &place.read("all/comparison.html"),
        &["lower is better", "The winner is config.add = 5.", "0 of 2"],
    );

    assert_eq!(
        place.read("all/summary.csv").lines().nth(2).unwrap(),
        format!("config.add = 1,best,distance,2,8,{}", 2_f64.sqrt())
    );
    let again = place.ok("report all --figures all/figures");
    assert_eq!(each(&again["groups"], "mean"), each(groups, "mean"));

    let starts = place.read(".starts").len();
    let result = place.ok(&sweep.replace("1,x,5", "1,2"));
    assert_eq!(place.read(".starts").len(), starts + 2);
    assert_eq!(each(&result["groups"], "mean"), json!([7.0, 8.0]));
    has_all(
        &place.read("all/comparison.html"),
        &["within each other's spread"],
    );
}

#[test]
fn a_seed_that_changes_nothing_is_said_to() {
    let place = Place::new();
    place.study(1, "", EVALUATE);
    let result = place.ok("run job.toml --out all --sweep seed=1,2");
    assert_eq!(each(&result["groups"], "sd"), json!([0.0]));
    has_all(
        &place.read("all/comparison.html"),
        &["The seed had no effect"],
    );
    place.fails("run job.toml --out none --sweep ronds=1,2", &["rounds"]);
    assert!(!place.path("none").exists());
}

/// After two rounds, the model's mean is 2.5 at site-1 alone, 6.5 at site-3 alone, and 5.5 together.
fn cross_site() -> Json {
    let scores =
        |one: f64, three: f64| json!({"site-1": {"distance": one}, "site-3": {"distance": three}});
    json!({"federated": scores(0.0, 4.5), "site-1": scores(3.0, 7.5), "site-3": scores(1.0, 3.5)})
}

#[test]
fn every_site_scores_the_federated_model_and_each_site_s_own() {
    let place = Place::new();
    place.study(2, "min_sites = 2", "target = 10");
    let result = place.ok("run job.toml --out out --baselines");
    assert_eq!(result["cross_site"], cross_site());
    has_all(
        &place.read("out/report.html"),
        &["site-1 alone</th><td>6.375</td><td>3</td><td>7.5</td>"],
    );
    // Those of fewer rounds would be no fair comparison.
    assert!(
        place.ok("run job.toml --out out --set rounds=3 --set evaluate={}")["cross_site"].is_null()
    );

    for (tables, cause) in [
        ("[secure_aggregation]", "secure aggregation"),
        (PARTS, "local tensors"),
    ] {
        place.study(2, "", tables);
        place.edit("job.toml", "'site-3']", "'site-3', 'site-4']");
        place.fails("run job.toml --out other --baselines", &[cause]);
    }
}

#[test]
fn a_standing_server_runs_a_sweep_with_baselines_once() {
    let standing = Standing::new("");
    standing.study(2, "", &format!("target = 10\n{EVALUATE}"));
    standing.fails("submit kits/ana job.toml --baselines", &["--out"]);
    let sweep = "submit kits/ana job.toml --out all --sweep config.seed=0 --baselines";
    let first = standing.ok(sweep);
    assert_eq!(first["runs"][0]["cross_site"], cross_site());
    let summary = standing.read("all/summary.csv");
    assert!(
        summary.contains(r#""final, site-1 alone",distance,1,6.375,"#),
        "{summary}"
    );
    assert_eq!(standing.ok(sweep), first);
    assert_eq!(
        standing.ok("jobs kits/ana")["jobs"]
            .as_array()
            .unwrap()
            .len(),
        5
    );

    let plain = sweep.replace(" --baselines", "");
    standing.fails(
        &format!("{plain} --set config.add=2"),
        &["1 of 1 runs failed"],
    );
    let longer = standing.ok(&format!("{plain} --set rounds=3"));
    assert_eq!(longer["runs"][0]["best"]["round"], 2);
    let id = longer["runs"][0]["id"].as_str().unwrap();
    standing.ok(&format!("remove kits/ana {id} --yes"));
    assert_eq!(
        standing.ok(&format!("{plain} --set rounds=3"))["groups"],
        longer["groups"]
    );
}
