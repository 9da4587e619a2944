//! Commands as a server sends them.

use std::collections::HashMap;
use std::sync::Mutex;

use fedferry_admin::{
    AdminMessage, Code, Consumer, Dispatcher, Engine, Environment, GpuConsumer, Person, Policy,
    Start, header, topic,
};
use fedferry_core::{Limits, Map, Shareable, Value, fobs};
use fedferry_resource::{Allocation, GpuPool, Manager, Share};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

struct Site {
    resources: Manager,
    running: Mutex<HashMap<String, Allocation>>,
    dispatcher: Dispatcher<Site>,
}

impl Engine for Site {
    fn resources(&self) -> &Manager {
        &self.resources
    }

    fn start_job(
        &self,
        Start {
            job_id,
            allocation,
            environment,
            ..
        }: Start<'_>,
    ) -> Result<(), String> {
        assert_eq!(environment, [("JOB".into(), job_id.into())]);
        assert!(
            self.running
                .lock()
                .unwrap()
                .insert(job_id.into(), allocation)
                .is_none(),
            "started twice"
        );
        // These fail although they have stored their allocation.
        assert_ne!(job_id, "engine-panics");
        if job_id == "undeployed" {
            Err("the app is not deployed".into())
        } else {
            Ok(())
        }
    }

    fn abort_job(&self, job: &str) -> bool {
        self.running.lock().unwrap().remove(job).is_some()
    }
}

struct Naming;

impl Consumer for Naming {
    fn consume(&self, job: &str, shares: &[Share]) -> Result<Environment, String> {
        assert!(job != "consumer-panics" && shares.len() == 1);
        if job == "consumer-fails" {
            Err("no driver".into())
        } else {
            Ok(vec![("JOB".into(), job.into())])
        }
    }
}

const POLICY: &str = r#"{"format_version": "1.0", "permissions": {
    "project_admin": "any",
    "Lead": {"manage_job": "n:submitter", "operate": "o:site", "restart": "none", "byoc": ["not o:rival"]},
    "member": {"view": ["o:a", "o:b", "not n:eve"]}}}"#;

impl Site {
    fn new() -> Self {
        let dispatcher = Dispatcher::standard()
            .with_consumer(Naming)
            .with_policy(Policy::parse(POLICY, "A").unwrap());
        Self {
            resources: Manager::new(GpuPool::new([("0", 16 << 30)]).unwrap()),
            running: Mutex::default(),
            dispatcher,
        }
    }

    fn ask(&self, request: AdminMessage) -> AdminMessage {
        let wire = fobs::decode(fobs::encode(&request.into()).unwrap(), Limits::default()).unwrap();
        let request = AdminMessage::try_from(&wire.value).unwrap();
        let reply = self.dispatcher.dispatch(self, &request);
        assert_eq!(reply.topic, format!("reply_{}", request.topic));
        reply
    }

    fn check(&self, job: &str, wanted: Value) -> Map {
        let reply = self
            .ask(AdminMessage::new(topic::CHECK_RESOURCE, wanted).with_header(header::JOB_ID, job));
        assert!(
            reply.headers.get("_rtnCode").is_none(),
            "a return code would break NVFlare's scheduler"
        );
        Shareable::try_from(reply.body).unwrap().headers
    }

    fn with_token(&self, topic: &str, job: &str, held: &Map) -> AdminMessage {
        let request = AdminMessage::new(topic, gpu(10)).with_header(header::JOB_ID, job);
        self.ask(request.with_header(header::TOKEN, held.str(header::TOKEN)))
    }

    fn report(&self) -> serde_json::Value {
        serde_json::from_str(
            self.ask(AdminMessage::new(topic::REPORT_RESOURCES, ()))
                .body
                .as_str()
                .unwrap(),
        )
        .unwrap()
    }
}

fn gpu(gib: i32) -> Value {
    Map::new()
        .with("num_of_gpus", 1)
        .with("mem_per_gpu_in_GiB", gib)
        .into()
}

#[test]
fn a_job_is_checked_started_and_aborted_and_every_repeat_is_harmless() {
    let site = Site::new();
    let held = site.check("a", gpu(10));
    assert!(held.is_set(header::ENOUGH));
    assert_eq!(site.check("a", gpu(10)), held);
    assert_eq!(site.report()["reserved_resources"]["a"][0]["0"], 10.0);
    for _ in 0..2 {
        assert_eq!(
            site.with_token(topic::START_JOB, "a", &held).failure(),
            None
        );
    }
    assert_eq!(
        site.report()["resources"],
        serde_json::json!([{"gpu_id": 0, "memory": 6.0}])
    );
    assert_eq!(site.report()["allocated_resources"]["a"]["0"], 10.0);
    for expected in ["the job is being aborted", "the job is not running"] {
        assert_eq!(
            site.with_token(topic::ABORT, "a", &held).body.as_str(),
            Some(expected)
        );
    }
    assert_eq!(site.report(), Site::new().report());
}

#[test]
fn a_failed_start_and_a_cancel_both_give_the_gpu_back() {
    let site = Site::new();
    let reply = site.with_token(
        topic::START_JOB,
        "undeployed",
        &site.check("undeployed", gpu(10)),
    );
    assert_eq!(
        (reply.body.as_str(), reply.headers.get("_rtnCode")),
        (Some("NVFLARE_ERROR: the app is not deployed"), None)
    );

    let held = site.check("b", gpu(10));
    assert_eq!(
        site.with_token(topic::CANCEL_RESOURCE, "b", &held).body,
        Shareable::new().into()
    );
    assert_ne!(
        site.with_token(topic::CANCEL_RESOURCE, "b", &held).body,
        Shareable::new().into()
    );
    assert!(
        site.with_token(topic::START_JOB, "b", &held)
            .failure()
            .unwrap()
            .contains("expired or ended")
    );
    assert_eq!(site.report(), Site::new().report());
}

#[test]
fn busy_too_big_and_malformed_read_differently() {
    let site = Site::new();
    site.check("first", gpu(10));
    for (job, wanted, words, code) in [
        ("b", gpu(10), "job first holds gpu 0 (10 GiB)", Code::Busy),
        ("b", gpu(17), "more than this site has", Code::NoResources),
        (
            "b",
            Map::new().with("num_of_gpus", "two").into(),
            "num_of_gpus must be a number",
            Code::Other,
        ),
        ("", gpu(1), "lacks the header job_id", Code::Other),
    ] {
        let refusal = site.check(job, wanted.clone());
        assert!(
            !refusal.is_set(header::ENOUGH) && refusal.str(header::TOKEN).unwrap().contains(words),
            "{refusal:?}"
        );
        let check =
            AdminMessage::new(topic::CHECK_RESOURCE, wanted).with_header(header::JOB_ID, job);
        assert_eq!(site.ask(check).refusal().unwrap().code, code);
    }
    assert!(
        site.ask(AdminMessage::new("sys.dance", ()))
            .failure()
            .unwrap()
            .contains("invalid_request")
    );
}

#[test]
fn the_policy_means_what_it_means_to_nvflare() {
    let (policy, ann) = (
        Policy::parse(POLICY, "A").unwrap(),
        Person::new("ann", "a", "lead"),
    );
    for (right, name, org, role, allowed) in [
        ("anything", "x", "x", "project_admin", true),
        ("anything", "x", "x", "super", true),
        ("check_status", "x", "a", "stranger", false),
        ("abort_job", "Ann", "x", "LEAD", true),
        ("abort_job", "bob", "a", "lead", false),
        ("sys_info", "bob", "a", "lead", true),
        ("sys_info", "bob", "b", "lead", false),
        ("restart", "bob", "a", "lead", false),
        ("byoc", "bob", "b", "lead", true),
        ("byoc", "bob", "rival", "lead", false),
        ("submit_job", "ann", "a", "lead", false),
        ("check_status", "bob", "b", "member", true),
        ("check_status", "eve", "b", "member", false),
    ] {
        assert_eq!(
            policy
                .check(right, &Person::new(name, org, role), &ann)
                .is_ok(),
            allowed,
            "{right} {name} {org} {role}"
        );
    }
    let abort = AdminMessage::new(topic::ABORT, ())
        .authorized_as("abort_job", &Person::new("eve", "a", "member"));
    assert!(
        Site::new()
            .ask(abort)
            .failure()
            .unwrap()
            .contains("lacks the right abort_job")
    );
    let error = Policy::parse(&POLICY.replace("o:site", "site"), "a")
        .unwrap_err()
        .to_string();
    assert!(
        error.starts_with(r#"in the role Lead: "site" is not a condition"#),
        "{error}"
    );
}

#[test]
fn a_start_frees_on_every_kind_of_failure_and_a_repeat_hears_the_same() {
    let site = Site::new();
    for (job, wanted, words) in [
        ("undeployed", gpu(10), "not deployed"),
        ("engine-panics", gpu(10), "panicked"),
        ("consumer-fails", gpu(10), "no driver"),
        ("consumer-panics", gpu(10), "panicked"),
        ("greedy", gpu(16), "the token was given for"),
        ("garbled", "ten".into(), "malformed"),
    ] {
        let start = AdminMessage::new(topic::START_JOB, wanted).with_header(header::JOB_ID, job);
        let start = start.with_header(header::TOKEN, site.check(job, gpu(10)).str(header::TOKEN));
        for _ in 0..2 {
            assert!(
                site.ask(start.clone()).failure().unwrap().contains(words),
                "{job}"
            );
            assert_eq!(site.report(), Site::new().report(), "{job}");
        }
    }
    let held = site.check("owner", gpu(10));
    assert!(
        site.with_token(topic::START_JOB, "thief", &held)
            .failure()
            .unwrap()
            .contains("belongs to job owner")
    );
    assert!(
        site.with_token(topic::START_JOB, "", &held)
            .failure()
            .unwrap()
            .contains("lacks the header job_id")
    );
    assert_eq!(
        site.with_token(topic::START_JOB, "owner", &held).failure(),
        None
    );
}

#[test]
fn hooks_see_the_job_and_the_peer_and_users_add_processors() {
    let mut site = Site::new();
    site.dispatcher = Dispatcher::standard()
        .before_check(|_, _| Ok(()))
        .before_check(|_, check| {
            let (name, peer) = (
                check.job_meta.str("name").unwrap(),
                check.peer.str("__identity_name__").unwrap(),
            );
            Err(format!(
                "{} {name} {} {peer}",
                check.job_id, check.requirement
            ))
        })
        .with("sys.ping", |_, request| request.reply("pong"));
    let peer = Map::new().with(
        "__identity_name__",
        Map::new().with("value", "server").with("mask", 0),
    );
    let check = (AdminMessage::new(topic::CHECK_RESOURCE, Map::new().with("num_of_gpus", 1)))
        .with_header(header::JOB_ID, "a")
        .with_header(header::JOB_META, Map::new().with("name", "lungs"))
        .with_header(
            "__peer_ctx__",
            Value::object("FLContext", "any", vec![Value::Nil, peer.into()]),
        );
    let blocked = Shareable::try_from(site.ask(check).body).unwrap().headers;
    assert_eq!(
        (blocked.is_set(header::ENOUGH), blocked.str(header::TOKEN)),
        (false, Some("a lungs num_of_gpus = 1 server"))
    );
    assert!(
        site.check("no-meta", gpu(1))
            .str(header::TOKEN)
            .unwrap()
            .contains("panicked")
    );
    assert_eq!(site.report(), Site::new().report());
    assert_eq!(
        site.ask(AdminMessage::new("sys.ping", ())).body.as_str(),
        Some("pong")
    );
}

#[test]
fn a_job_with_no_gpu_is_shown_none() {
    let shown = |shares: &[Share]| GpuConsumer.consume("job", shares).unwrap().remove(0);
    let shares =
        [("gpu", "3"), ("cpu", "0"), ("gpu", "1")].map(|(kind, unit)| Share::new(kind, unit, None));
    assert_eq!(
        [shown(&shares), shown(&[])],
        ["3,1", ""].map(|list| ("CUDA_VISIBLE_DEVICES".into(), list.into()))
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn after_any_commands_exactly_the_running_jobs_have_allocations(
        steps in prop::collection::vec((0..4usize, 0..3usize, 0..3usize), 0..40),
    ) {
        let (site, jobs, mut held) = (Site::new(), ["a", "b", "consumer-fails"], [(); 3].map(|()| Map::new()));
        for (command, job, token) in steps {
            match [topic::START_JOB, topic::CANCEL_RESOURCE, topic::ABORT].get(command) {
                Some(topic) => _ = site.with_token(topic, jobs[job], &held[token]),
                None => held[job] = site.check(jobs[job], gpu(10)),
            }
            let (report, running) = (site.report(), site.running.lock().unwrap());
            prop_assert!(report["allocated_resources"].as_object().unwrap().keys().eq(running.keys()));
        }
    }
}
