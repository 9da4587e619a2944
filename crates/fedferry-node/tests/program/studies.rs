//! Evaluation, the best model, sampling, restarts, and parts of a model.

use std::fs;

use serde_json::json;

use crate::federation::{SERVE, federation};
use crate::harness::Place;

pub(crate) const RUN: &str = "run job.toml --out out";
pub(crate) const EVALUATE: &str = "[evaluate]\nmetric = 'distance'\nmode = 'min'\n";
pub(crate) const PARTS: &str = "[tensors]\ntrain = ['adapter']\nlocal = ['head']\n";

pub(crate) fn three_tensors(place: &Place) {
    place.tensors(
        "start.safetensors",
        &[("adapter", &[0.0]), ("body", &[10.0]), ("head", &[20.0])],
    );
}

#[test]
fn the_best_model_is_kept_ties_go_to_the_earlier_and_patience_ends_the_job() {
    let place = Place::new();
    place.study(9, "", &format!("{EVALUATE}patience = 2"));
    // The model's mean is 3, 5.5, 8 and 10.5 after each round, so rounds 1 and 2 are equally far from this.
    place.edit("job.toml", "5.5", "6.75");
    let result = place.says(
        RUN,
        &[
            "round 1 (2 of 9): 2 sites",
            "evaluated at 2 sites: distance 1.25 (the best so far)",
        ],
    );
    let best = place.path("out/best_model.safetensors");
    assert_eq!(
        result["best"],
        json!({"round": 1, "metric": "distance", "value": 1.25, "model": best})
    );
    assert_eq!(result["stopped_early"], true);
    assert_eq!(
        result["rounds"][3]["weights"],
        json!({"site-1": 1.0, "site-3": 3.0})
    );
    assert_eq!(place.values("out/best_model.safetensors"), [5.0, 6.0]);
    assert_eq!(place.values("out/model.safetensors"), [10.0, 11.0]);
    let lines = place.lines("out/evaluation.jsonl");
    let line = |site, weight| json!({"round": 3, "site": site, "metrics": {"distance": 3.75}, "weight": weight});
    assert_eq!(
        lines[9..],
        [
            line(Some("site-1"), 1.0),
            line(Some("site-3"), 3.0),
            line(None, 4.0)
        ]
    );
    assert!(
        place
            .read("out/report.html")
            .contains("after round 1, counting from 0. Its <strong>distance is 1.25<")
    );
    assert_eq!(place.list("out/tb_events"), ["server", "site-1", "site-3"]);
    // The model that was evaluated is not sent again.
    assert_eq!(
        place.lines("out/checkpoint/rounds.jsonl")[1]["traffic"]["sent"],
        0
    );

    fs::remove_file(best).unwrap();
    assert_eq!(place.ok(RUN), result);
    assert_eq!(place.values("out/best_model.safetensors"), [5.0, 6.0]);
    place.fails(
        &format!("{RUN} --set evaluate.mode=max"),
        &["its best model was chosen by", r#"mode = "min""#],
    );
}

#[test]
fn a_model_is_scored_without_training_and_in_a_folder_of_its_own() {
    let place = Place::new();
    place.study(3, "", "");
    place.edit("job.toml", "weight = 3", "weight = 3\ntarget = 1.5");
    place.model("other.safetensors", &[1.0, 2.0]);
    let result = place.ok(&format!("{RUN} --evaluate other.safetensors"));
    assert_eq!(
        result["scores"][2],
        json!({"round": 0, "site": null, "metrics": {"distance": 1.0}, "weight": 4.0})
    );
    assert_eq!(result["scores"], json!(place.lines("out/evaluation.jsonl")));
    assert!(result["rounds"] == json!([]) && !place.path("out/model.safetensors").exists());
    for arguments in [RUN.into(), format!("{RUN} --evaluate start.safetensors")] {
        place.fails(&arguments, &["scores of an earlier --evaluate"]);
    }
    let at_another_site = r#"--evaluate other.safetensors --set sites=["site-3"]"#;
    place.fails(
        &format!("{RUN} {at_another_site}"),
        &["sites was", "Use another --out"],
    );
}

#[test]
fn a_sample_of_the_sites_trains_and_all_of_them_evaluate_when_that_is_due() {
    let place = Place::new();
    place.study(5, "sites_per_round = 1\nseed = 7", "[evaluate]\nevery = 2");
    let result = place.ok(RUN);
    let rounds = result["rounds"].as_array().unwrap();
    let of_site_3 = rounds
        .iter()
        .filter(|round| round["sites"] == json!(["site-3"]))
        .count() as f32;
    assert!((1.0..5.0).contains(&of_site_3), "{result}");
    assert_eq!(
        place.values("out/model.safetensors")[0],
        5.0 + 2.0 * of_site_3
    );
    let evaluated: Vec<_> = place
        .lines("out/evaluation.jsonl")
        .iter()
        .map(|line| line["round"].clone())
        .collect();
    assert_eq!(evaluated, [1, 1, 1, 3, 3, 3, 4, 4, 4]);
    assert!(result["best"].is_null());
}

#[test]
fn a_failed_trainer_is_restarted_and_its_log_is_kept() {
    let (place, _sites) = federation("tcp");
    let fails_once =
        r#"mkdir "$PLACE/$FEDFERRY_SITE" 2>/dev/null && { echo first try; exit 3; }; exec "$ADD""#;
    place.job(2, fails_once, "restarts = 1");
    place.says(SERVE, &["the trainer of site-3 is started again (1 of 1), since the trainer exited with status 3"]);
    assert_eq!(place.values("out/model.safetensors"), [5.0, 6.0]);
    assert_eq!(
        place.read(&format!("{}/log.txt", place.job_folder("site-1"))),
        "first try\n"
    );
}

#[test]
fn a_deadline_names_the_site_that_hangs() {
    let place = Place::new();
    place.job(
        1,
        r#"[ $FEDFERRY_SITE = site-1 ] && exec "$ADD"; exec sleep 1000"#,
        "deadline = 0.5",
    );
    place.fails(
        RUN,
        &[
            "round 0 failed: its deadline of 500ms has passed",
            "site-3: its result is late",
        ],
    );
}

#[test]
fn frozen_tensors_stay_and_each_site_keeps_its_local_ones_from_run_to_run() {
    // The first trainer takes the frozen tensors apart, and the second gets, changes and returns whole models.
    for (trainer, frozen) in [("$STUDY", ""), ("$ADD", "frozen = ['body']")] {
        let place = Place::new();
        place.study(2, "", &format!("{PARTS}{frozen}"));
        place.edit("job.toml", "$STUDY", trainer);
        three_tensors(&place);
        place.ok(RUN);
        place.ok(&format!("{RUN} --set rounds=3"));
        assert_eq!(place.values("out/model.safetensors"), [7.5, 10.0, 20.0]);
        assert_eq!(
            place.values("out/sites/site-1/model.safetensors"),
            [7.5, 10.0, 23.0]
        );
        assert_eq!(
            place.values("out/sites/site-3/model.safetensors"),
            [7.5, 10.0, 29.0]
        );
        assert_eq!(
            place.values("out/sites/site-3/model-after-2.safetensors"),
            [5.0, 10.0, 26.0]
        );
        assert_eq!(place.values("out/checkpoint/after-3.safetensors"), [7.5]);
        assert_eq!(
            place.lines("out/checkpoint/rounds.jsonl")[1]["traffic"],
            json!({"sent": 8, "received": 8})
        );

        fs::remove_dir_all(place.path("out/checkpoint/local/site-3")).unwrap();
        place.fails(
            &format!("{RUN} --set rounds=4"),
            &["site-3: the site has lost its local tensors"],
        );
        assert_eq!(
            place.values("out/latest_model.safetensors"),
            [7.5, 10.0, 20.0]
        );
    }
}

#[test]
fn an_output_folder_of_format_3_goes_on_with_its_optimiser_best_model_and_local_tensors() {
    let [stored, fresh] = [Place::new(), Place::new()].map(|place| {
        place.copy_golden("study-v3", "");
        place
    });
    fs::remove_dir_all(fresh.path("out")).unwrap();
    for place in [&stored, &fresh] {
        assert_eq!(
            place.ok(&format!("{RUN} --set rounds=4"))["best"]["round"],
            0
        );
    }
    for name in [
        "model.safetensors",
        "best_model.safetensors",
        "evaluation.jsonl",
        "sites/site-3/model.safetensors",
    ] {
        let [stored, fresh] =
            [&stored, &fresh].map(|place| fs::read(place.path("out").join(name)).unwrap());
        assert_eq!(stored, fresh, "{name}");
    }
}

#[test]
fn a_file_of_the_user_s_is_not_replaced_by_a_study_s() {
    let place = Place::new();
    place.study(1, "", EVALUATE);
    place.write("out/best_model.safetensors", "mine");
    place.fails(RUN, &["best_model.safetensors that this job did not write"]);
    assert_eq!(place.read("out/best_model.safetensors"), "mine");

    place.study(1, "", PARTS);
    three_tensors(&place);
    for name in ["sites/site-1/model.safetensors", "report.html"] {
        place.write(&format!("out/{name}"), "mine");
    }
    place.says(RUN, &["report.html was not written by fedferry"]);
    assert_eq!(
        place.read("out/sites/site-1/model-after-0.safetensors"),
        "mine"
    );
    assert_eq!(place.read("out/report.html"), "mine");
}

#[test]
fn a_model_s_folder_keeps_its_edits_and_its_failure_does_not_cost_the_model() {
    let place = Place::new();
    place.study(1, "", EVALUATE);
    place.write("start/config.json", "{}");
    place.model("start/model.safetensors", &[0.0, 1.0]);
    place.edit("job.toml", "start.safetensors", "start");
    place.ok(RUN);
    assert_eq!(place.values("out/best_model"), [2.5, 3.5]);
    place.write("out/model/config.json", "edited");
    place.ok(RUN);
    assert_eq!(place.read("out/model/config.json"), "edited");

    place.edit(
        "job.toml",
        "exec ",
        "echo [ > \\\"$PLACE/start/modules.json\\\"; exec ",
    );
    place.says(
        &format!("{RUN} --set rounds=2"),
        &["model is not written", "modules.json"],
    );
    assert_eq!(place.values("out/model.safetensors"), [5.0, 6.0]);
    assert_eq!(place.read("out/model-after-1/config.json"), "edited");
    assert!(
        !place.path("out/best_model/model.safetensors").exists(),
        "it would be round 0's"
    );
}

#[test]
fn a_site_that_misses_the_end_is_named_and_a_later_run_gives_it_its_model() {
    let place = Place::new();
    place.study(1, "min_sites = 1\ngrace = 0", &format!("{EVALUATE}{PARTS}"));
    three_tensors(&place);
    place.edit(
        "job.toml",
        "exec ",
        "[ $FEDFERRY_SITE = site-3 ] && sleep 1000; exec ",
    );
    place.says(
        RUN,
        &[
            "site-3 has no final model of its own",
            "the mean of only 1 of the 2 sites",
            "site-3 was left out of 1 of its 1 round",
        ],
    );
    assert!(!place.path("out/sites/site-3").exists());
    place.ok(&format!("{RUN} --set min_sites=2"));
    assert_eq!(
        place.values("out/sites/site-3/model.safetensors"),
        [1.0, 10.0, 20.0]
    );
    assert_eq!(
        place.list("out/sites/site-1"),
        ["best_model.safetensors", "model.safetensors"]
    );
}

#[test]
fn models_are_combined_by_their_median_or_trimmed_mean() {
    let place = Place::new();
    for (name, value) in [("a", 1.0), ("b", 2.0), ("c", 3.0), ("d", 7.0), ("e", 100.0)] {
        place.model(name, &[value]);
    }
    for (strategy, expected) in [
        ("median", 3.0),
        ("trimmed_mean", 4.0),
        ("trimmed_mean --trim 0.1", 4.0),
        ("trimmed_mean --trim 0", 22.6),
    ] {
        place.ok(&format!(
            "average a b c d e --out mean --strategy {strategy}"
        ));
        assert_eq!(place.values("mean"), [expected]);
    }
    place.fails(
        "average a b --out mean --strategy trimmed_mean --trim 0.5",
        &["below 0.5"],
    );
    place.fails(
        "average a b --out mean --strategy trimmed_mean",
        &["at least 3 models"],
    );
    for wrong in [
        "--strategy median --weights 1,2",
        "--trim 0.1",
        "--strategy fedadam",
    ] {
        place
            .start(&format!("average a b --out mean {wrong}"))
            .ends_with(2);
    }
}

#[test]
fn a_trimmed_mean_drops_one_bad_site_of_four_and_a_new_job_needs_three() {
    let place = Place::new();
    place.study(1, "", "[strategy]\nname = 'trimmed_mean'");
    place.fails(RUN, &["at least 3 sites in each round", "allows 2"]);
    assert!(!place.path("out").exists());
    place.edit("job.toml", "'site-3']", "'site-3', 'site-4', 'site-5']");
    place.ok(&format!("{RUN} --set site_config.site-3.add=1e6"));
    assert_eq!(place.values("out/model.safetensors"), [1.0, 2.0]);
    place.fails(
        &format!("{RUN} --set rounds=2 --set min_sites=2"),
        &["allows 2"],
    );
}

#[test]
fn a_stored_study_with_too_few_sites_to_trim_goes_on() {
    let place = Place::new();
    place.copy_golden("trimmed-v3", "");
    place.says(&format!("{RUN} --set rounds=2"), &["is their plain mean"]);
    assert_eq!(place.values("out/model.safetensors"), [4.0, 5.0]);
}

#[test]
fn a_trainer_that_changes_a_tensor_which_no_pattern_names_is_stopped() {
    let place = Place::new();
    place.study(1, "", PARTS);
    three_tensors(&place);
    place.fails(
        &format!("{RUN} --set config.trains_frozen=true"),
        &[r#"it has changed "body""#, r#"frozen = ["body"]"#],
    );
}

#[test]
fn each_site_gets_the_best_model_with_its_own_tensors_and_that_can_be_scored_again() {
    for has_kits in [false, true] {
        let (place, _sites) = federation("tcp");
        place.study(3, "", &format!("{EVALUATE}{PARTS}"));
        // The mean of a site's tensors is 12.33 at site-1 and 13.67 at site-3 after round 1.
        place.edit("job.toml", "5.5", "13");
        three_tensors(&place);
        let command = if has_kits { SERVE } else { RUN };
        place.ok(command);
        let result = place.ok(&format!("{command} --set rounds=4"));
        assert_eq!(result["best"]["round"], 1);
        assert_eq!(result["best"]["needs_local_tensors"], true);
        let folder = match has_kits {
            true => format!("kits/site-3/models/{}", place.study_id("out")),
            false => "out/sites/site-3".into(),
        };
        assert_eq!(
            place.values(&format!("{folder}/best_model.safetensors")),
            [5.0, 10.0, 26.0]
        );
        assert_eq!(
            place.values(&format!("{folder}/model.safetensors")),
            [10.0, 10.0, 32.0]
        );
        assert_eq!(
            place.list(&folder).len(),
            3,
            "the earlier final model is kept too"
        );

        let scored = place.ok(&format!("{command}-scores --evaluate out"));
        assert_eq!(
            scored["scores"][2]["metrics"]["distance"],
            result["best"]["value"]
        );
        place.ok(&format!("{command} --set rounds=5"));
    }
}

#[test]
fn an_output_folder_of_format_4_goes_on_with_its_copies_and_its_best_local_tensors() {
    let [stored, fresh] = [Place::new(), Place::new()].map(|place| {
        place.copy_golden("study-v4", "");
        place
    });
    fs::remove_dir_all(fresh.path("out")).unwrap();
    let [of_stored, of_fresh] =
        [&stored, &fresh].map(|place| place.ok(&format!("{RUN} --set rounds=9")));
    assert_eq!(of_stored["rounds"].as_array().unwrap().len(), 4);
    assert_eq!(of_stored["best"]["round"], of_fresh["best"]["round"]);
    for name in [
        "model.safetensors",
        "evaluation.jsonl",
        "checkpoint/optimizer-after-4.safetensors",
        "sites/site-3/best_model.safetensors",
    ] {
        let [stored, fresh] =
            [&stored, &fresh].map(|place| fs::read(place.path("out").join(name)).unwrap());
        assert_eq!(stored, fresh, "{name}");
    }
}
