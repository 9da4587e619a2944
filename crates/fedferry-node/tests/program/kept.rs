//! What outlasts a job: a trainer's files, a site's own models, and what a study goes on from.

use std::fs::{self, File};
use std::process::Command;
use std::time::{Duration, SystemTime};

use rustix::process::Signal;
use serde_json::json;

use crate::federation::{SERVE, federation};
use crate::harness::{Place, Running, until};
use crate::studies::{EVALUATE, PARTS, RUN, three_tensors};

fn copy(place: &Place, from: &str, to: &str) {
    xtask::run(
        Command::new("cp")
            .arg("-r")
            .args([place.path(from), place.path(to)]),
    )
    .unwrap();
}

/// Restarts site-1 with all of its kit a year older, and returns once it has pruned the job folder `job`.
fn let_a_year_pass(place: &Place, site: &mut Running, job: &str) {
    site.signal(Signal::TERM).ends_with(0);
    let found = xtask::output(Command::new("find").arg(place.path("kits/site-1"))).unwrap();
    let a_year_ago = SystemTime::now() - Duration::from_hours(24 * 365);
    for path in found.lines() {
        File::open(path).unwrap().set_modified(a_year_ago).unwrap();
    }
    *site = place.start("site kits/site-1");
    until("it has pruned", || !place.path(job).exists());
}

#[test]
fn run_keeps_what_trainers_have_saved_and_loses_nothing_of_an_earlier_run() {
    let place = Place::new();
    place.write("app/unchanged.txt", "as it was");
    place.write("app/notes.txt", "old, ");
    let script = r#"mkdir -p ckpt __pycache__; touch __pycache__/x; echo $FEDFERRY_JOB | tee ckpt/last ckpt/$FEDFERRY_JOB model.safetensors
        echo new >> notes.txt; ln -s "$PLACE/app" link; exec "$STUDY""#;
    place.study(1, "app = 'app'", PARTS);
    place.edit(
        "job.toml",
        &json!(r#"exec "$STUDY""#).to_string(),
        &json!(script).to_string(),
    );
    three_tensors(&place);
    place.ok(RUN);
    assert_eq!(
        place.list("out/sites/site-1"),
        ["ckpt", "link", "model.safetensors", "notes.txt", "trainer"]
    );
    assert_eq!(place.read("out/sites/site-1/notes.txt"), "old, new\n");
    assert_eq!(
        place.values("out/sites/site-1/model.safetensors"),
        [2.5, 10.0, 21.0]
    );

    place.ok(&format!("{RUN} --set rounds=2"));
    assert_eq!(place.list("out/sites/site-1/ckpt").len(), 3);
    assert!(place.read("out/sites/site-1/ckpt/last").ends_with("-2\n"));
    assert!(
        place
            .read("out/sites/site-1/earlier-1/ckpt/last")
            .ends_with("-1\n")
    );
    assert!(
        place
            .read("out/sites/site-1/trainer/model.safetensors")
            .ends_with("-2\n")
    );
    assert_eq!(place.list("app"), ["notes.txt", "unchanged.txt"]);
}

#[test]
fn what_a_trainer_has_saved_outlasts_a_killed_run() {
    let place = Place::new();
    let script = r#"[ -e "$PLACE/pids" ] && exec "$ADD"; echo hours > work; echo $$ > "$PLACE/pids"; exec sleep 600"#;
    place.job_at_site_1(1, script, "");
    let mut run = place.start(RUN);
    place.pids(1);
    run.kill();
    place.ok(RUN);
    assert_eq!(place.read("out/sites/site-1/work"), "hours\n");
}

#[test]
fn a_restarted_trainer_s_files_stay_in_its_job_s_folder() {
    let (place, _sites) = federation("tcp");
    let script = r#"ls; echo $$ > work; echo $$ >> "$PLACE/pids"; [ $(wc -l < "$PLACE/pids") = 3 ] && exec "$ADD"; exit 3"#;
    place.job_at_site_1(1, script, "restarts = 2");
    place.ok(SERVE);
    let job = place.job_folder("site-1");
    let kept = ["saved/earlier-1", "saved", "app_site-1/custom"];
    let kept = kept.map(|folder| place.read(&format!("{job}/{folder}/work")));
    assert_eq!(kept.concat(), place.read("pids"));
    assert_eq!(
        place.read(&format!("{job}/log.txt")),
        "",
        "each has had a fresh app"
    );
}

#[test]
fn a_site_keeps_its_models_and_a_study_s_state_until_its_operator_discards_them() {
    let (place, mut sites) = federation("tcp");
    place.study(2, "", &format!("{EVALUATE}{PARTS}[transfer]\nbits = 8"));
    three_tensors(&place);
    place.ok(SERVE);
    let_a_year_pass(&place, &mut sites[0], &place.job_folder("site-1"));
    let study = place.study_id("out");
    let model = format!("kits/site-1/models/{study}/model.safetensors");
    assert_eq!(place.values(&model), [5.0, 10.0, 22.0]);
    place.ok(&format!("{SERVE} --set rounds=3"));
    assert_eq!(place.values(&model), [7.5, 10.0, 23.0]);
    assert!(!sites[0].log.contains("has lost"));

    let kept = place.ok("status kits/site-1")["kept"].take();
    assert_eq!(
        (&kept[0]["study"], &kept[0]["name"]),
        (&json!(study), &json!("test"))
    );
    assert!(kept[0]["bytes"].as_u64().unwrap() > 3 * place.path(&model).metadata().unwrap().len());
    assert_eq!(place.ok("discard kits/site-1")["kept"], kept);
    place.fails("discard kits/site-1 00000000", &["0 studies"]);
    place.ok(&format!("discard kits/site-1 {}", &study[..8]));
    assert_eq!(place.ok("status kits/site-1")["kept"], json!([]));
    assert_eq!(place.list("kits/site-1/.fedferry/local"), [""; 0]);
    assert!(!place.path(&model).exists());
}

#[test]
fn the_study_of_a_running_job_is_not_discarded() {
    let (place, _sites) = federation("tcp");
    place.study(1, "", PARTS);
    three_tensors(&place);
    place.ok(SERVE);
    place.edit("job.toml", "exec ", "exec sleep 600; ");
    let mut serve = place.start(&format!("{SERVE} --set rounds=2"));
    serve.logs("site-1 has started");
    place.fails(
        &format!("discard kits/site-1 {}", place.study_id("out")),
        &["is running"],
    );
}

#[test]
fn models_in_the_folders_of_jobs_are_moved_out_before_those_are_pruned() {
    let (place, mut sites) = federation("tcp");
    for attempt in [2, 10] {
        let job = format!("kits/site-1/a-study-{attempt}");
        place.write(&format!("{job}/fl_app.txt"), "heart");
        place.write(&format!("{job}/.fedferry-prune"), "");
        place.model(&format!("{job}/model.safetensors"), &[attempt as f32]);
    }
    let_a_year_pass(&place, &mut sites[0], "kits/site-1/a-study-10");
    assert_eq!(
        place.values("kits/site-1/models/a-study/model.safetensors"),
        [10.0]
    );
    assert_eq!(
        place.values("kits/site-1/models/a-study/model-earlier.safetensors"),
        [2.0]
    );
    assert_eq!(place.ok("discard kits/site-1")["kept"][0]["name"], "heart");

    fs::remove_dir_all(place.path("kits/site-1/.fedferry/studies")).unwrap();
    place.copy_golden("study-labels-v1", "kits/site-1/.fedferry/studies");
    assert_eq!(place.ok("discard kits/site-1")["kept"][0]["name"], "golden");
}

#[test]
fn an_output_folder_and_its_copy_both_go_on_in_any_order() {
    let (place, _sites) = federation("tcp");
    place.study(2, "", &format!("{PARTS}[transfer]\nbits = 8"));
    three_tensors(&place);
    place.ok(SERVE);
    copy(&place, "out", "out-before");
    copy(&place, "out", "out-after");
    let steps = [
        ("-before", 2, 5),
        ("", 1, 5),
        ("-after", 4, 5),
        ("-before", 2, 6),
    ];
    for (name, add, rounds) in steps {
        place.ok(&format!(
            "{SERVE}{name} --set config.add={add} --set rounds={rounds}"
        ));
    }
    let head_at_site_1 = |out: &str| {
        place.values(&format!(
            "kits/site-1/models/{}/model.safetensors",
            place.study_id(out)
        ))[2]
    };
    assert_eq!(
        ["out-before", "out", "out-after"].map(head_at_site_1),
        [30.0, 25.0, 34.0]
    );

    let study = place.study_id("out");
    fs::rename(place.path("out"), place.path("out-moved")).unwrap();
    place.ok(&format!("{SERVE}-moved --set rounds=6"));
    assert_eq!(place.study_id("out-moved"), study);
}

#[test]
fn of_two_copies_that_have_no_record_of_their_place_the_second_becomes_a_study_of_its_own() {
    let (place, _sites) = federation("tcp");
    place.copy_golden("trimmed-v3", "");
    let study = place.study_id("out");
    copy(&place, "out", "out-second");
    copy(&place, "out", "out-third");
    place.ok(&format!("{SERVE} --set rounds=2"));
    place.ok(&format!("{SERVE}-second --set rounds=2"));
    assert_eq!(place.study_id("out"), study);
    assert_ne!(place.study_id("out-second"), study);

    place.copy_golden("homes-v1", "kits/server/.fedferry/homes");
    place.says(
        &format!("{SERVE}-third --set rounds=2"),
        &["the folder is a copy"],
    );
}

#[test]
fn a_link_in_place_of_the_app_s_folder_is_not_followed() {
    let place = Place::new();
    place.write("elsewhere/custom/data.csv", "rows");
    place.write("elsewhere/__pycache__/module", "");
    let script =
        r#"cd ../..; mv app_site-1 moved; ln -s "$PLACE/elsewhere" app_site-1; exec "$ADD""#;
    place.job_at_site_1(1, script, "");
    place.ok(RUN);
    assert_eq!(place.list("elsewhere"), ["__pycache__", "custom"]);
    assert_eq!(place.read("elsewhere/custom/data.csv"), "rows");
}
