//! Commands as a server sends them.

use std::collections::HashMap;
use std::sync::Mutex;

use fedferry_admin::{AdminMessage, Dispatcher, Engine, Person, Policy, header, topic};
use fedferry_core::{Limits, Map, Shareable, Value, fobs};
use fedferry_resource::{Allocation, GpuPool, Manager};

struct Site {
    resources: Manager,
    running: Mutex<HashMap<String, Allocation>>,
    dispatcher: Dispatcher<Site>,
}

impl Engine for Site {
    fn resources(&self) -> &Manager {
        &self.resources
    }

    fn start_job(&self, job: &str, _: &Map, allocation: Allocation) -> Result<(), String> {
        if job == "undeployed" {
            return Err("the app is not deployed".into());
        }
        assert!(self.running.lock().unwrap().insert(job.into(), allocation).is_none(), "started twice");
        Ok(())
    }

    fn abort_job(&self, job: &str) -> bool {
        self.running.lock().unwrap().remove(job).is_some()
    }
}

const POLICY: &str = r#"{"format_version": "1.0", "permissions": {
    "project_admin": "any",
    "Lead": {"manage_job": "n:submitter", "operate": "o:site", "restart": "none", "byoc": ["not o:rival"]},
    "member": {"view": ["o:a", "o:b", "not n:eve"]}}}"#;

impl Site {
    fn new() -> Self {
        let dispatcher = Dispatcher::standard().with_policy(Policy::parse(POLICY, "A").unwrap());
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
        let reply = self.ask(AdminMessage::new(topic::CHECK_RESOURCE, wanted).with_header(header::JOB_ID, job));
        assert!(reply.headers.is_empty(), "a return code would break NVFlare's scheduler");
        Shareable::try_from(reply.body).unwrap().headers
    }

    fn with_token(&self, topic: &str, job: &str, held: &Map) -> AdminMessage {
        let request = AdminMessage::new(topic, gpu(10)).with_header(header::JOB_ID, job);
        self.ask(request.with_header(header::TOKEN, held.str(header::TOKEN)))
    }

    fn report(&self) -> serde_json::Value {
        serde_json::from_str(self.ask(AdminMessage::new(topic::REPORT_RESOURCES, ())).body.as_str().unwrap()).unwrap()
    }
}

fn gpu(gib: i32) -> Value {
    Map::new().with("num_of_gpus", 1).with("mem_per_gpu_in_GiB", gib).into()
}

#[test]
fn a_job_is_checked_started_and_aborted_and_every_repeat_is_harmless() {
    let site = Site::new();
    let held = site.check("a", gpu(10));
    assert!(held.is_set(header::ENOUGH));
    assert_eq!(site.check("a", gpu(10)), held);
    assert_eq!(site.report()["reserved_resources"]["a"][0]["0"], 10.0);
    for _ in 0..2 {
        assert_eq!(site.with_token(topic::START_JOB, "a", &held).failure(), None);
    }
    assert_eq!(site.report()["resources"], serde_json::json!([{"gpu_id": 0, "memory": 6.0}]));
    assert_eq!(site.report()["allocated_resources"]["a"]["0"], 10.0);
    for expected in ["the job is being aborted", "the job is not running"] {
        assert_eq!(site.with_token(topic::ABORT, "a", &held).body.as_str(), Some(expected));
    }
    assert_eq!(site.report(), Site::new().report());
}

#[test]
fn a_failed_start_and_a_cancel_both_give_the_gpu_back() {
    let site = Site::new();
    let reply = site.with_token(topic::START_JOB, "undeployed", &site.check("undeployed", gpu(10)));
    assert_eq!((reply.body.as_str(), reply.headers.len()), (Some("NVFLARE_ERROR: the app is not deployed"), 0));

    let held = site.check("b", gpu(10));
    assert_eq!(site.with_token(topic::CANCEL_RESOURCE, "b", &held).body, Shareable::new().into());
    assert_ne!(site.with_token(topic::CANCEL_RESOURCE, "b", &held).body, Shareable::new().into());
    assert!(site.with_token(topic::START_JOB, "b", &held).failure().unwrap().contains("expired or ended"));
    assert_eq!(site.report(), Site::new().report());
}

#[test]
fn busy_too_big_and_malformed_read_differently() {
    let site = Site::new();
    site.check("first", gpu(10));
    for (job, wanted, words) in [
        ("b", gpu(10), "job first holds gpu 0 (10 GiB)"),
        ("b", gpu(17), "more than this site has"),
        ("b", Map::new().with("num_of_gpus", "two").into(), "num_of_gpus must be a number"),
        ("", gpu(1), "lacks the header job_id"),
    ] {
        let refusal = site.check(job, wanted);
        assert!(!refusal.is_set(header::ENOUGH) && refusal.str(header::TOKEN).unwrap().contains(words), "{refusal:?}");
        assert_eq!(refusal.is_set(header::BUSY), words.contains("holds"));
    }
    assert!(site.ask(AdminMessage::new("sys.dance", ())).failure().unwrap().contains("invalid_request"));
}

#[test]
fn the_policy_means_what_it_means_to_nvflare() {
    let (policy, ann) = (Policy::parse(POLICY, "A").unwrap(), Person::new("ann", "a", "lead"));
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
            policy.check(right, &Person::new(name, org, role), &ann).is_ok(),
            allowed,
            "{right} {name} {org} {role}"
        );
    }
    let abort = AdminMessage::new(topic::ABORT, ()).authorized_as("abort_job", &Person::new("eve", "a", "member"));
    assert!(Site::new().ask(abort).failure().unwrap().contains("lacks the right abort_job"));
    let error = Policy::parse(&POLICY.replace("o:site", "site"), "a").unwrap_err().to_string();
    assert!(error.starts_with(r#"in the role Lead: "site" is not a condition"#), "{error}");
}
