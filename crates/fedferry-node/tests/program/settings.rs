//! A study's keys, `--set`, a site's own settings, and going on with changed ones.

use crate::federation::{SERVE, federation};
use crate::harness::Place;
use crate::studies::RUN;

#[test]
fn a_wrong_key_or_value_is_refused_with_its_line_and_the_nearest_right_one() {
    let place = Place::new();
    for (text, words) in [
        (
            "site_per_round = 1",
            &["line 6", "the nearest is sites_per_round"][..],
        ),
        ("sites_per_round = 3", &["line 6", "from 1 to 2"]),
        (
            "sites_per_round = 1\nmin_sites = 2",
            &["line 7", "from 1 to 1, which is sites_per_round"],
        ),
        ("grace = nan", &["line 6", "or inf"]),
        ("deadline = 0", &["line 6", "above 0"]),
        ("restarts = -1", &["line 6", "restarts = -1"]),
        (
            "patience = 2",
            &["line 6", "write patience under [evaluate]"],
        ),
        ("strategy = 'fedadam'", &["line 6", "a table, [strategy]"]),
        ("[evaluation]", &["line 6", "the nearest is evaluate"]),
        (
            "[evaluate]\nmetrics = 'a'",
            &["line 7", "the nearest is metric"],
        ),
        ("[evaluate]\nmetric = 'a'", &["line 7", "needs a mode"]),
        (
            "[evaluate]\nmetric = 'a'\nmode = 'Max'",
            &["line 8", "the nearest is max"],
        ),
        (
            "[evaluate]\npatience = 1",
            &["line 7", "patience needs a metric"],
        ),
        ("[evaluate]\nevery = 0", &["line 7", "1 or more"]),
        ("[evaluate]\ngrace = 1", &["line 7", "move it above"]),
        (
            "[strategy]\nname = 'fed_adam'",
            &["line 7", "the nearest is fedadam"],
        ),
        (
            "[strategy]\nname = 'FedProx'",
            &["line 7", "the trainer's loss"],
        ),
        (
            "[strategy]\nlr = 1",
            &["line 7", "the nearest is learning_rate"],
        ),
        (
            "[strategy]\nname = 'fedadam'\nmomentum = 0.5",
            &["line 8", "fedadam takes no momentum"],
        ),
        (
            "[strategy]\nname = 'fedyogi'\nbeta2 = 1",
            &["line 8", "below 1"],
        ),
        (
            "[strategy]\nname = 'trimmed_mean'\ntrim = 0.5",
            &["line 8", "below 0.5"],
        ),
        (
            "[strategy]\nname = 'fedavgm'\nplain = ['x']",
            &["line 8", "matches no tensor"],
        ),
        (
            "[tensors]\ntrain = ['lora']",
            &[
                "line 7",
                r#""lora" in tensors.train matches no"#,
                r#"are "w""#,
            ],
        ),
        ("[tensors]\nlocal = 'w'", &["line 7", "write a list"]),
        ("[tensors]\nlocal = ['[w']", &["line 7", "is no pattern"]),
        ("[tensors]\nfrozen = ['*']", &["leaves no tensor"]),
        ("[site_config.site1]", &["line 6", "the nearest is site-1"]),
    ] {
        place.job(1, "true", text);
        place.fails(RUN, words);
        assert!(!place.path("out").exists());
    }
    place.job(1, "true", "");
    for (set, words) in [
        (
            "round=2",
            "--set round=2: \"round\" is not a key of a job; the nearest is rounds",
        ),
        ("rounds=0", "--set rounds=0: rounds must be 1 or more"),
        ("rounds=many", "--set rounds=many: invalid type"),
        (
            "strategy.name=medain",
            "--set strategy.name=medain: \"medain\" is not",
        ),
    ] {
        place.fails(
            &format!("{RUN} --set name=other --set {set} --set seed=1"),
            &[words],
        );
    }
}

#[test]
fn going_on_says_what_has_changed_and_is_refused_where_that_would_mislead() {
    let place = Place::new();
    place.study(1, "app = 'app'", "");
    place.write("app/net.py", "one");
    place.ok(RUN);
    place.fails(
        &format!("{RUN} --set config.add=5"),
        &["no round is left", "config.add was 1 and is 5"],
    );
    place.fails(
        &format!("{RUN} --set rounds=2 --set strategy.name=median"),
        &["cannot change after 1 round", "strategy.name was"],
    );
    place.write("app/net.py", "two");
    place.fails(RUN, &["no round is left", "the app's net.py has changed"]);
    assert_eq!(place.values("out/model.safetensors"), [2.5, 3.5]);

    let longer = format!("{RUN} --set rounds=2 --set config.add=5 --set config.adds=0");
    place.says(
        &longer,
        &[
            "from round 1 on",
            "net.py has changed",
            "config.add was 1 and is 5",
            "leaves the job file's add as it is",
        ],
    );
    assert_eq!(place.values("out/model.safetensors"), [6.0, 7.0]);
    place.ok(&longer);
    let history: serde_json::Value =
        serde_json::from_str(&place.read("out/checkpoint/settings.json")).unwrap();
    let [first, second] = &history["periods"].as_array().unwrap()[..] else {
        panic!("{history}")
    };
    assert!(
        first["settings"]["config.add"] == "1"
            && second["from_round"] == 1
            && first["app"] != second["app"]
    );
}

#[test]
fn a_last_evaluation_that_has_failed_may_have_its_code_mended_but_not_its_settings_changed() {
    let place = Place::new();
    place.study(1, "", "[evaluate]");
    place.edit("job.toml", "$STUDY", "$ADD");
    place.fails(
        RUN,
        &[
            "the evaluation of round 0 failed",
            "it sent params and no metrics",
        ],
    );
    place.edit("job.toml", "$ADD", "$STUDY");
    place.fails(&format!("{RUN} --set config.add=5"), &["no round is left"]);
    place.says(
        RUN,
        &[
            "no round is trained with this change",
            "trainer was",
            "round 0 evaluated at 2 sites",
        ],
    );
}

#[test]
fn an_evaluation_that_was_added_to_a_finished_job_may_have_its_code_mended_too() {
    let place = Place::new();
    place.study(1, "", "");
    place.edit("job.toml", "$STUDY", "$ADD");
    place.ok(RUN);
    let evaluating = format!("{RUN} --set evaluate.every=1");
    place.fails(&evaluating, &["the evaluation of round 0 failed"]);
    place.edit("job.toml", "$ADD", "$STUDY");
    place.says(&evaluating, &["round 0 evaluated at 2 sites"]);
}

#[test]
fn a_job_file_within_the_app_does_not_take_one_site_s_settings_to_another() {
    let place = Place::new();
    place.study(1, "app = '.'", "");
    place.edit(
        "job.toml",
        "exec ",
        "[ -e start.safetensors -a ! -e job.toml ] && exec ",
    );
    place.ok(RUN);
    assert_eq!(place.values("out/model.safetensors"), [2.5, 3.5]);
}

#[test]
fn a_folder_from_before_settings_were_recorded_takes_no_other_strategy() {
    let place = Place::new();
    place.copy_golden("job-v1", "");
    place.fails(
        &format!("{RUN} --set strategy.name=fedavgm"),
        &[r#"strategy.name was "fedavg""#],
    );
    place.fails(
        &format!("{RUN} --set rounds=2 --set config.lr=1"),
        &["config.lr was not set and is 1"],
    );
}

#[test]
fn a_site_s_own_settings_win_over_config_but_not_site_config_and_stay_at_the_site() {
    let (place, _sites) = federation("tcp");
    place.study(1, "", "note = 'for the third'");
    place.write("kits/site-3/local/config.toml", "secret = 'ward 7\n");
    let mut serve = place.start(SERVE);
    serve.fails(&["site-3: the site cannot use its local/config.toml"]);
    assert!(!serve.log.contains("ward"));
    place.fails("doctor kits/site-3", &["config.toml", "ward 7"]);

    place.write("kits/site-3/local/config.toml", "add = 7777\nweight = 3");
    let mut serve = place.start(SERVE);
    serve.fails(&["site-3: the job's [site_config] and the site's local/config.toml give different values to add;"]);
    assert!(!serve.log.contains("7777"));

    place.write("kits/site-3/local/config.toml", "add = 3\ntarget = 5.5");
    place.write(
        "kits/site-1/local/config.toml",
        "\u{feff}add = 7771\r\nown = 1\r\n",
    );
    place.ok(SERVE);
    assert_eq!(place.values("out/model.safetensors"), [1945.0, 1946.0]);
    let report = place.read("out/report.html");
    let overridden = report
        .split("have overridden")
        .nth(1)
        .unwrap()
        .split("</table>")
        .next()
        .unwrap();
    assert!(
        overridden.contains("site-1</th><td class=\"words\"><code>config.add<")
            && !overridden.contains("site-3")
    );
    assert!(!place.read("out/checkpoint/state.json").contains("7771"));
    let knows = |site| {
        place
            .read(&format!("{}/meta.json", place.job_folder(site)))
            .contains("for the third")
    };
    assert_eq!(["site-1", "site-3"].map(knows), [false, true]);
}

#[test]
fn a_job_runs_at_some_of_its_sites_and_with_resources_that_sound_like_gpus() {
    let place = Place::new();
    place.study(
        1,
        "",
        "[resources]\nnum_of_cpus = 2\nmem_per_cpu_in_GiB = 1",
    );
    place.ok(r#"run job.toml --out out --set sites=["site-1"]"#);
    assert_eq!(place.values("out/model.safetensors"), [1.0, 2.0]);
    place.fails(
        "run job.toml --set site_config.site-2.add=1",
        &["is for no site of the job"],
    );
    place.fails(
        "run job.toml --set resources.num_of_gups=1",
        &["the nearest is num_of_gpus"],
    );
}
