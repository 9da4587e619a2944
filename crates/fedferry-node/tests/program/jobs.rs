//! `demo` and `run`.

use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use serde_json::{Value as Json, json};

use crate::harness::{Place, Running, is_alive, started_by, until};

/// Starts a grandchild that ignores SIGTERM, notes its id and the site's, and never answers.
pub(crate) const STUBBORN: &str =
    r#"trap '' TERM; sleep 1000 & printf '%s\n%s\n' $! $PPID >> "$PLACE/pids"; wait"#;

fn metrics(place: &Place, site: &str) -> Vec<Json> {
    let lines = place.read("out/metrics.jsonl");
    let all = lines
        .lines()
        .map(|line| serde_json::from_str::<Json>(line).unwrap());
    let own = all.filter(|line| line["site"] == site && line["time"].as_f64().unwrap() > 1e9);
    own.map(|line| json!([line["tag"], line["value"], line["step"], line["round"]]))
        .collect()
}

#[test]
fn the_demo_learns_together_what_no_site_can_alone() {
    let place = Place::new();
    let mut demo = place.start("demo");
    let result = demo.ends_with(0);
    assert!(result["accuracy"].as_f64().unwrap() >= 0.93, "{result}");
    let alone = result["alone"].as_object().unwrap();
    assert!(
        alone.len() == 3
            && alone
                .values()
                .all(|accuracy| (0.25..0.41).contains(&accuracy.as_f64().unwrap())),
        "{result}"
    );
    assert_eq!(
        result["rounds"][39]["sites"],
        json!(["site-1", "site-2", "site-3"])
    );
    assert!(
        [
            "with a lease on cpu = 1",
            "(40 of 40)",
            "evaluated at 3 sites: accuracy 0.9",
            "freed its lease"
        ]
        .iter()
        .all(|words| demo.log.contains(words))
    );
    assert_eq!(
        place.list("runs/digits"),
        [
            "best_model.safetensors",
            "checkpoint",
            "evaluation.jsonl",
            "logs",
            "metrics.jsonl",
            "model.safetensors",
            "report.html",
            "tb_events"
        ]
    );
    assert!(
        place.ok("demo --rounds 1")["model"]
            .as_str()
            .unwrap()
            .ends_with("runs/digits-2/model.safetensors")
    );
}

#[test]
fn a_job_gives_the_known_answer_and_goes_on_where_it_ended() {
    let place = Place::new();
    place.write(
        "app/bin/train",
        "#!/bin/sh\necho \"GPUs: $CUDA_VISIBLE_DEVICES\"\nexec \"$ADD\"\n",
    );
    std::fs::set_permissions(
        place.path("app/bin/train"),
        PermissionsExt::from_mode(0o755),
    )
    .unwrap();
    place.job(
        3,
        "exec bin/train",
        "app = 'app'\n[resources]\nnum_of_gpus = 2\nmem_per_gpu_in_GiB = 1.5",
    );
    let first = place.ok("run job.toml --out out");
    assert_eq!(place.values("out/model.safetensors"), [7.5, 8.5]);
    assert_eq!(
        (&first["ok"], &first["rounds"][2]["round"]),
        (&json!(true), &json!(2))
    );
    assert_eq!(place.read("out/logs/site-3.trainer.log"), "GPUs: 0,1\n");
    assert_eq!(place.ok("run job.toml --out out"), first);

    place.edit("job.toml", "rounds = 3", "rounds = 4");
    assert_eq!(
        place.ok("run job.toml --out out")["rounds"]
            .as_array()
            .unwrap()[..3],
        first["rounds"].as_array().unwrap()[..]
    );
    assert_eq!(place.values("out/model.safetensors"), [10.0, 11.0]);
    let loss = |round: u32| json!(["loss", 3.0 / f64::from(round + 1), round, round]);
    assert_eq!(metrics(&place, "site-3"), [0, 1, 2, 3].map(loss));

    place.model("start.safetensors", &[5.0, 5.0]);
    place.fails(
        "run job.toml --out out",
        &["started from another model", "--out"],
    );
    assert_eq!(place.values("out/model.safetensors"), [10.0, 11.0]);
}

#[test]
fn a_job_file_and_an_output_folder_of_format_1_still_open() {
    let place = Place::new();
    place.copy_golden("job-v1", "");
    assert_eq!(
        place.ok("run job.toml --out out")["rounds"]
            .as_array()
            .unwrap()
            .len(),
        3
    );
    assert_eq!(place.values("out/model.safetensors"), [7.5, 8.5]);
    assert_eq!(metrics(&place, "site-1").len(), 3);
}

#[test]
fn a_trainer_that_is_missing_or_ends_early_fails_the_job_by_name() {
    let place = Place::new();
    let only_site_3 = |script| format!(r#"[ $FEDFERRY_SITE = site-1 ] && exec "$ADD"; {script}"#);
    for (script, words) in [
        (
            "echo no data here >&2; exit 3",
            &["site-3: the trainer exited with status 3", "no data here"][..],
        ),
        (
            "exit 0",
            &["site-3: the trainer exited with status 0 before it had answered round 0"],
        ),
        (
            "kill -9 $$",
            &["site-3: the trainer was killed by signal 9"],
        ),
        (
            r#"exec "$ADD" inf"#,
            &["site-3: its update is refused", "weight"],
        ),
    ] {
        place.job(2, &only_site_3(script), "");
        place.fails("run job.toml --out out", words);
        assert!(place.list("out").iter().all(|name| {
            [
                "checkpoint",
                "logs",
                "metrics.jsonl",
                "report.html",
                "tb_events",
            ]
            .contains(&&**name)
        }));
        assert_eq!(
            place.list("out/checkpoint"),
            ["lock", "results", "settings.json", "state.json"]
        );
    }
    place.edit("job.toml", r#"["sh","#, r#"["no-such-program","#);
    place.fails(
        "run job.toml --out out",
        &[
            "site-1",
            r#"cannot start the trainer "no-such-program""#,
            "PATH",
        ],
    );

    place.job(2, &only_site_3("exit 3"), "min_sites = 1");
    assert_eq!(
        place.ok("run job.toml --out out")["rounds"][1]["sites"],
        json!(["site-1"])
    );
    assert_eq!(place.values("out/model.safetensors"), [2.0, 3.0]);
}

#[test]
fn ctrl_c_leaves_no_process_and_no_model() {
    let place = Place::new();
    place.job(1, STUBBORN, "");
    let mut run = place.start("run job.toml --out out");
    let pids = place.pids(4);
    place.fails(
        "run job.toml --out out",
        &["another coordinator is using out"],
    );
    assert_eq!(run.signal(Signal::INT).ends_with(130)["ok"], false);
    assert!(!pids.iter().any(is_alive));
    assert_eq!(
        place.list("out"),
        ["checkpoint", "logs", "metrics.jsonl", "report.html"]
    );
}

#[test]
fn the_sites_of_a_killed_run_end_their_trainers() {
    let place = Place::new();
    place.job(1, r#"sleep 1000 & echo $! >> "$PLACE/pids"; wait"#, "");
    let mut run = place.start("run job.toml --out out");
    let pids = place.pids(2);
    run.signal(Signal::KILL);
    until("the trainers are gone", || !pids.iter().any(is_alive));
}

#[test]
fn a_wrong_job_file_is_named_and_nothing_is_written() {
    let place = Place::new();
    place.write("page.safetensors", "<!DOCTYPE html><html></html>");
    for (from, to, words) in [
        (
            "rounds",
            "round",
            &["job.toml", "line 4", "the nearest is rounds"][..],
        ),
        ("rounds", "num_rounds", &["line 4", "the nearest is rounds"]),
        ("rounds = 1", "", &["missing key `rounds`"]),
        ("name =", "[job]\nname =", &["line 1", "no table [job]"]),
        ("'test'", "“test”", &["line 1", "straight quotes"]),
        (
            "'start.safetensors'",
            r#""C:\Users""#,
            &["line 2", "write paths with /"],
        ),
        (
            r#"["sh","-c","true"]"#,
            "'python train.py'",
            &["line 5", "one word an item"],
        ),
        (
            "#",
            "num_of_gpus = 1",
            &["line 6", "write num_of_gpus under [resources]"],
        ),
        (
            "#",
            "[resources]\nnum_gpus = 1",
            &["line 7", "the nearest is num_of_gpus"],
        ),
        ("rounds = 1", "rounds = 0", &["rounds must be 1 or more"]),
        (
            "rounds = 1",
            "rounds = 1\nmin_sites = 3",
            &["min_sites must be from 1 to 2"],
        ),
        (
            "rounds = 1",
            "rounds = 1\napp = 'gone'",
            &["app must name a folder", "gone"],
        ),
        ("'site-3'", "'../x'", &["cannot be a site's name"]),
        ("'site-3'", "'Site-1'", &["listed twice"]),
        (
            "start.safetensors",
            "gone.safetensors",
            &["gone.safetensors", "missing"],
        ),
        (
            "start.safetensors",
            "page.safetensors",
            &["page.safetensors", "web page"],
        ),
        (
            "#",
            "[resources]\nmin_sites = 1",
            &["min_sites stands under [resources]"],
        ),
    ] {
        place.job(1, "true", "#");
        place.edit("job.toml", from, to);
        place.fails("run job.toml --out out", words);
        assert!(!place.path("out").exists());
    }
    place.fails("run none.toml", &["none.toml"]);
    place.job(
        1,
        r#"exec "$ADD""#,
        "[resources]\nnum_of_gpus = 1\nmem_per_gpu = 8",
    );
    place.fails("run job.toml --out out", &["unknown key mem_per_gpu"]);
    place.model("model.safetensors", &[1.0]);
    place.fails(
        "run job.toml --out .",
        &["model.safetensors that no fedferry job wrote"],
    );
}

#[test]
fn a_job_file_saved_on_windows_means_the_same() {
    let place = Place::new();
    place.job(1, r#"exec "$ADD""#, "");
    place.edit("job.toml", "'start", r"'.\start");
    let text = format!("\u{feff}{}", place.read("job.toml").replace('\n', "\r\n"));
    for (out, bytes) in [
        ("a", text.clone().into_bytes()),
        (
            "b",
            text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        ),
    ] {
        place.write("job.toml", bytes);
        place.ok(&format!("run job.toml --out {out}"));
        assert_eq!(
            place.values(&format!("{out}/model.safetensors")),
            [2.5, 3.5]
        );
    }
}

#[test]
fn an_app_that_holds_a_kit_is_refused_and_a_rehearsal_is_not_served() {
    let place = Place::new();
    place.job(1, r#"exec "$ADD""#, "");
    place.ok("run job.toml");
    place.provision("tcp");
    let mut serve = place.start("serve kits/server job.toml");
    let _sites = ["site-1", "site-3"].map(|site| place.start(&format!("site kits/{site}")));
    serve.logs("round 0");
    serve.ends_with(0);

    place.job(1, r#"exec "$ADD""#, "app = '.'");
    place.fails(
        "run job.toml",
        &["startup belongs to a kit", "outside the app"],
    );
}

#[test]
fn a_running_trainer_s_orphans_leave_no_zombies() {
    let place = Place::new();
    place.job(
        1,
        r#"(sleep 0.1 & echo $! >> "$PLACE/pids"); exec sleep 1000"#,
        "",
    );
    let _run = place.start("run job.toml");
    let orphans = place.pids(2);
    until("they are reaped", || !orphans.iter().any(is_alive));
    assert_eq!(place.trainers().len(), 2);
}

/// Its session and its group are those of a process outside, and so have no id there.
#[test]
fn a_site_in_a_container_reaps_a_daemon_and_tells_how_its_trainer_ended() {
    let place = Place::new();
    place.provision("tcp");
    let container = "--dev-bind / / --unshare-pid --proc /proc --die-with-parent";
    let container: Vec<_> = container.split(' ').collect();
    let site = place.command("site kits/site-1");
    let _site = Running::start(&mut started_by("bwrap", &container, &site));
    let fails_with = |script: &str, words: &str| {
        place.job_at_site_1(1, script, "");
        place.fails("serve kits/server job.toml", &[words]);
    };
    let leave_a_zombie = r#"
        daemon=$(setsid sleep 1000 >/dev/null & echo $!)
        echo "$daemon" > "$PLACE/daemon"
        until grep -qx sleep "/proc/$daemon/comm"; do :; done
        kill "$daemon"
        until grep -q zombie "/proc/$daemon/status"; do :; done
        exit 7"#;
    fails_with(leave_a_zombie, "status 7");
    fails_with(
        r#"test -e "/proc/$(cat "$PLACE/daemon")" || exit 8"#,
        "status 8",
    );
}
