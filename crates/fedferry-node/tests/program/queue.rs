//! Several jobs on a standing server: their order, what they cannot do to each other, and their limits.

use serde_json::json;

use crate::faults::large_model;
use crate::federation::ONE_GPU;
use crate::harness::until;
use crate::policy::POLICY;
use crate::standing::{ADD, HELD, Standing, serve};

/// The jobs whose trainers have started at a site, in that order.
fn started_at(it: &Standing, site: &str) -> Vec<String> {
    let lines = std::fs::read_to_string(it.path(site)).unwrap_or_default();
    lines.lines().map(|job| job[..8].to_owned()).collect()
}

#[test]
fn jobs_of_one_name_run_at_once_as_far_as_resources_go_and_otherwise_in_order() {
    let it = Standing::new("");
    it.job(2, HELD, ONE_GPU);
    let first = it.submit("ana", "");
    it.until_state(&first, "running");
    let second = it.submit("ben", r#"--set rounds=3 --set sites=["site-3","site-1"]"#);
    let third = it.submit("ana", "--set rounds=4");
    let frugal = it.submit("ben", "--set rounds=5 --set resources.num_of_gpus=0");
    until("two jobs run", || started_at(&it, "site-3").len() == 2);
    it.until_waiting(&second, "waiting for resources");
    assert_eq!(
        it.until_waiting(&third, &format!("after the job {second}"))["state"],
        "queued"
    );
    assert_eq!(it.ok("sites kits/ana")["sites"][0]["free"], json!([]));

    // One that could never start does not wait for its turn to hear that.
    let greedy = it.submit("ana", "--set resources.num_of_gpus=2");
    it.fails(&format!("watch kits/ana {greedy}"), &["too few sites have"]);

    it.write("go", "");
    for (id, rounds) in [(&first, 2.0), (&second, 3.0), (&third, 4.0), (&frugal, 5.0)] {
        assert_eq!(it.result(id), [2.5 * rounds, 2.5 * rounds + 1.0]);
    }
    for site in ["site-1", "site-3"] {
        assert_eq!(started_at(&it, site), [&*first, &frugal, &second, &third]);
    }
    let record = it.read("kits/site-1/audit.jsonl");
    let refusals = record
        .lines()
        .filter(|it| it.contains(&second) && it.contains("refused"));
    assert!(refusals.count() <= 3, "{record}");
}

#[test]
fn a_job_that_waits_for_approval_or_for_a_site_holds_nobody_up() {
    let it = Standing::new("");
    it.write(POLICY, "approve = true");
    it.study(1, "", ONE_GPU);
    let absent = it.submit("ana", r#"--set sites=["site-1","site-4"]"#);
    let unapproved = it.submit("ana", "--set config.secret=7");
    it.until_waiting(&absent, "site-4 (away");
    it.until_waiting(&unapproved, "fedferry approve");
    assert_eq!(
        it.listed("ben", &unapproved)["waiting"],
        "site-1 (waiting for approval)"
    );

    let last = it.submit("ben", "");
    it.until_waiting(&last, "site-1 (waiting for approval");
    let waiting = it.ok("review kits/site-1")["waiting"].take();
    let mut waiting = waiting.as_array().unwrap().iter();
    let app = waiting.find(|app| app["submitter"] == "ben").unwrap();
    it.ok(&format!(
        "approve kits/site-1 {}",
        app["hash"].as_str().unwrap()
    ));
    assert_eq!(it.result(&last), [2.5, 3.5]);
    for id in [absent, unapproved] {
        assert_eq!(it.listed("ana", &id)["state"], "queued");
        assert_eq!(it.ok(&format!("stop kits/ana {id}"))["state"], "stopped");
    }
}

#[test]
fn a_job_in_line_can_be_approved_before_its_turn() {
    let it = Standing::new("");
    it.job(1, HELD, ONE_GPU);
    let first = it.submit("ana", "");
    it.until_state(&first, "running");
    let second = it.submit("ana", r#"--set sites=["site-3"]"#);
    it.until_waiting(&second, "waiting for resources");
    until("the first job has started", || {
        started_at(&it, "site-1").len() == 1
    });
    it.write(POLICY, "approve = true");
    let third = it.submit("ana", "--set rounds=2");
    it.until_waiting(&third, "site-1 (waiting for approval");
    let app = it.ok("review kits/site-1")["waiting"][0]["hash"].take();
    it.ok(&format!("approve kits/site-1 {}", app.as_str().unwrap()));
    it.until_waiting(&third, &format!("after the job {second}"));
    it.write("go", "");
    assert_eq!(it.result(&third), [5.0, 6.0]);
}

#[test]
fn a_job_that_fails_or_cannot_write_ends_no_other() {
    let it = Standing::new("");
    it.job(2, HELD, "");
    let [good, blocked] = ["ana", "ben"].map(|who| it.submit(who, ""));
    it.until_state(&blocked, "running");
    std::os::unix::fs::symlink(
        "/dev/full",
        it.path(&format!(
            "kits/server/jobs/{blocked}/out/checkpoint/rounds.jsonl"
        )),
    )
    .unwrap();
    it.job(2, "exit 3", "");
    let crashed = it.submit("ben", "");
    it.fails(&format!("watch kits/ben {crashed}"), &["status 3"]);
    it.write("go", "");
    it.fails(&format!("watch kits/ben {blocked}"), &["No space left"]);
    assert_eq!(it.result(&good), [5.0, 6.0]);
    assert!(
        it.listed("ben", &crashed)["error"]
            .as_str()
            .unwrap()
            .contains("status 3")
    );
    assert_eq!(
        it.listed("ana", &crashed)["error"],
        "only its owner can see the cause"
    );
}

#[test]
fn each_researcher_has_limits_on_jobs_and_on_disk() {
    let mut it = Standing::new("--limit jobs=2 --limit disk=200KiB --limit running=1");
    it.job(1, HELD, "");
    let [first, second] = ["ana", "ana"].map(|who| it.submit(who, ""));
    it.until_waiting(&second, "--limit running=1");
    it.fails(
        "submit kits/ana job.toml",
        &["ana has reached the limit of 2 jobs", "--limit jobs"],
    );
    it.write("go", "");
    it.result(&first);
    it.ok(&format!("remove kits/ana {first} --yes"));
    let small = it.submit("ana", "");

    large_model(&it, "large.safetensors");
    it.fails(
        "submit kits/ben job.toml --set model=large.safetensors",
        &["the jobs of ben need", "--limit disk"],
    );
    it.job(100_000, ADD, "");
    it.model("start.safetensors", &[1.0; 30_000]);
    let growing = it.submit("ben", "");
    it.fails(
        &format!("watch kits/ben {growing}"),
        &["the jobs of ben need"],
    );
    assert_eq!(it.result(&small), [2.5, 3.5]);

    // A job whose record is damaged costs no other.
    it.server.kill();
    it.write(&format!("kits/server/jobs/{growing}/job.json"), "{");
    it.server = serve(&it, "");
    assert!(
        it.server
            .log
            .contains(&format!("the job {growing} is passed over"))
    );
    assert_eq!(it.listed("ana", &small)["state"], "finished");
}

#[test]
fn a_job_that_outgrows_its_owner_s_limit_leaves_her_others_running() {
    let it = Standing::new("--limit disk=2MiB");
    it.job(100_000, ADD, "");
    let small = it.submit("ana", "");
    it.model("start.safetensors", &[1.0; 300_000]);
    let large = it.submit("ana", "");
    it.fails(
        &format!("watch kits/ana {large}"),
        &["the jobs of ana need"],
    );
    let done = it.listed("ana", &small)["rounds_done"].as_u64().unwrap();
    let later = it.until_job(&small, |job| {
        job["state"] == "failed" || job["rounds_done"].as_u64() > Some(done + 50)
    });
    assert_eq!(later["state"], "running");
}

#[test]
fn a_job_with_a_quorum_waits_for_a_site_that_is_only_busy() {
    let it = Standing::new("");
    it.job(1, HELD, ONE_GPU);
    let first = it.submit("ana", r#"--set sites=["site-1"]"#);
    it.until_state(&first, "running");
    let second = it.submit("ben", "--set min_sites=1");
    it.until_waiting(&second, "site-1 (waiting for resources");
    it.write("go", "");
    assert_eq!(it.result(&second), [2.5, 3.5]);
}

#[test]
fn a_running_job_keeps_its_resources_through_a_restart() {
    let mut it = Standing::new("");
    it.job(1, HELD, ONE_GPU);
    let running = it.submit("ana", "");
    until("it has started", || started_at(&it, "site-1").len() == 1);
    it.until_state(&running, "running");
    let queued = it.submit("ben", r#"--set sites=["site-1"]"#);
    it.server.kill();
    it.sites[1].kill();
    it.server = serve(&it, "");
    it.until_waiting(&queued, &format!("after the job {running}"));
    it.sites[1] = it.start("site kits/site-3");
    it.write("go", "");
    it.result(&queued);
    assert_eq!(started_at(&it, "site-1"), [&*running, &running, &queued]);
}
