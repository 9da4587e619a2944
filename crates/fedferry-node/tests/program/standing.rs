//! A standing server: submitting, watching, stopping, resuming and removing jobs. Other tests use its fixture too.

use std::ops::Deref;

use rustix::process::Signal;
use serde_json::{Value as Json, json};

use crate::faults::large_model;
use crate::federation::{assert_idle, give_a_gpu};
use crate::harness::{Place, Running, gpu_0, until};
use crate::relay::Relay;
use crate::studies::EVALUATE;

pub(crate) const ADD: &str = r#"exec "$ADD""#;
/// It notes the name of its job's folder, and trains only once the test has made the file `go`.
pub(crate) const HELD: &str = r#"echo "$FEDFERRY_JOB" >> "$PLACE/$FEDFERRY_SITE"; until [ -e "$PLACE/go" ]; do sleep 0.05; done; exec "$ADD""#;

/// A server with the researchers ana and ben, and the sites site-1 and site-3, which have a GPU each.
pub(crate) struct Standing {
    pub(crate) server: Running,
    pub(crate) sites: Vec<Running>,
    pub(crate) port: u16,
    place: Place,
}

impl Deref for Standing {
    type Target = Place;

    fn deref(&self) -> &Place {
        &self.place
    }
}

/// Also returns the port.
pub(crate) fn provision(scheme: &str) -> (Place, u16) {
    let (place, port) = (Place::new(), xtask::free_port());
    place.ok(&format!(
        "provision kits --server 127.0.0.1:{port} --sites site-1,site-3 --researchers ana,ben --authority ca --no-approval --scheme {scheme}"
    ));
    give_a_gpu(&place, "site-1");
    give_a_gpu(&place, "site-3");
    (place, port)
}

pub(crate) fn serve(place: &Place, flags: &str) -> Running {
    let mut server = place.start(format!("serve kits/server {flags}").trim());
    server.logs("listening");
    server
}

impl Standing {
    pub(crate) fn new(flags: &str) -> Self {
        Self::of(provision("tcp"), flags)
    }

    pub(crate) fn of((place, port): (Place, u16), flags: &str) -> Self {
        let server = serve(&place, flags);
        let sites = ["site-1", "site-3"].map(|site| place.start(&format!("site kits/{site}")));
        Self {
            server,
            sites: sites.into(),
            port,
            place,
        }
    }

    /// Returns the job's id.
    pub(crate) fn submit(&self, who: &str, flags: &str) -> String {
        let submitted = self.ok(format!("submit kits/{who} job.toml {flags}").trim());
        submitted["id"].as_str().unwrap().into()
    }

    /// The job, as `who` sees it in the list.
    pub(crate) fn listed(&self, who: &str, id: &str) -> Json {
        let jobs = self.ok(&format!("jobs kits/{who}"));
        let mut jobs = jobs["jobs"].as_array().unwrap().iter();
        jobs.find(|job| job["id"] == id)
            .cloned()
            .unwrap_or_default()
    }

    pub(crate) fn until_job(&self, id: &str, holds: impl Fn(&Json) -> bool) -> Json {
        let mut job = Json::Null;
        until(&format!("the job {id} is as expected"), || {
            job = self.listed("server", id);
            holds(&job)
        });
        job
    }

    pub(crate) fn until_state(&self, id: &str, state: &str) -> Json {
        self.until_job(id, |job| job["state"] == state)
    }

    pub(crate) fn until_waiting(&self, id: &str, words: &str) -> Json {
        self.until_job(id, |job| {
            job["waiting"].as_str().is_some_and(|it| it.contains(words))
        })
    }

    /// Waits for the job to finish, and returns its model's values.
    pub(crate) fn result(&self, id: &str) -> Vec<f32> {
        self.ok(&format!("watch kits/server {id}"));
        self.ok(&format!("fetch kits/server {id} --out {id}"));
        self.values(&format!("{id}/model.safetensors"))
    }

    /// One through which the researcher's kit now leads to the server.
    pub(crate) fn relay_for(&self, who: &str) -> Relay {
        let relay = Relay::to(self.port);
        self.edit(
            &format!("kits/{who}/startup/fed_researcher.json"),
            &format!(":{}", self.port),
            &format!(":{}", relay.port),
        );
        relay
    }
}

#[test]
fn a_job_is_submitted_watched_fetched_and_removed_on_every_transport() {
    for scheme in ["tcp", "http", "grpc"] {
        let mut it = Standing::of(provision(scheme), "");
        it.study(2, "", EVALUATE);
        let id = it.submit("ana", "--set rounds=3");
        let watched = it.says(&format!("watch kits/ana {id}"), &["round 2 (3 of 3)"]);
        assert_eq!(
            (&watched["rounds_done"], &watched["sites"][1]["name"]),
            (&json!(3), &json!("site-3"))
        );
        assert_eq!(
            it.listed("ben", &id),
            json!({"id": id, "name": "test", "owner": "ana", "state": "finished", "rounds_done": 3, "rounds": 3, "waiting": null, "error": null})
        );
        let fetched = it.ok(&format!("fetch kits/ana {id} --out out"));
        assert_eq!(it.values("out/model.safetensors"), [7.5, 8.5]);
        assert_eq!(it.values("out/best_model.safetensors"), [5.0, 6.0]);
        assert_eq!(fetched["best"]["round"], 1);
        assert!(it.study_id("out").starts_with(&id));
        it.ok("report out");
        assert!(it.read("out/report.html").contains("Submitted by ana."));
        assert_eq!(it.ok("audit kits/site-1")["jobs"][0]["submitter"], "ana");

        it.fails(&format!("remove kits/ana {id}"), &["--yes"]);
        assert_eq!(it.ok(&format!("remove kits/ana {id} --yes"))["id"], id);
        assert_eq!(it.ok("jobs kits/ana")["jobs"], json!([]));
        assert_eq!(it.list("kits/server/jobs/.files"), [""; 0]);
        let record = it.ok(&format!("audit kits/server --job {id}"));
        let events = record["events"].as_array().unwrap().iter();
        let events: Vec<_> = events.map(|it| json!([it["event"], it["by"]])).collect();
        assert_eq!(
            json!(events),
            json!([
                ["submit", "ana"],
                ["end", null],
                ["fetch", "ana"],
                ["remove", "ana"]
            ])
        );
        it.server.signal(Signal::TERM).ends_with(0);
    }
}

#[test]
fn submit_with_out_gives_what_run_gives() {
    let it = Standing::new("");
    it.study(2, "", EVALUATE);
    let (local, remote) = (
        it.ok("run job.toml --out local"),
        it.ok("submit kits/ben job.toml --out remote"),
    );
    for name in [
        "model.safetensors",
        "best_model.safetensors",
        "evaluation.jsonl",
    ] {
        let [local, remote] =
            ["local", "remote"].map(|out| std::fs::read(it.path(out).join(name)).unwrap());
        assert_eq!(local, remote, "{name}");
    }
    assert!(
        local
            .as_object()
            .unwrap()
            .keys()
            .all(|key| remote.get(key).is_some())
    );
    it.fails(
        "submit kits/ben job.toml --out remote",
        &["another job", "another --out"],
    );
    it.fails("run job.toml --out remote", &["fetched", "fedferry resume"]);

    let scored = it.ok("submit kits/ben job.toml --evaluate remote --out scored");
    assert_eq!(
        scored["scores"],
        it.ok("run job.toml --evaluate local")["scores"]
    );
    assert_eq!(
        scored["model"],
        json!(it.path("remote/best_model.safetensors"))
    );

    it.job(1, "exit 3", "");
    it.fails(
        "submit kits/ben job.toml --out failed",
        &["exited with status 3"],
    );
    assert!(it.read("failed/report.html").contains("Did not finish"));
}

#[test]
fn a_stopped_job_keeps_its_rounds_and_goes_on_by_the_rules_of_an_output_folder() {
    let it = Standing::new("");
    it.study(100_000, "", "");
    let id = it.submit("ana", "");
    it.until_job(&id, |job| job["rounds_done"].as_u64() > Some(1));
    it.fails(
        &format!("remove kits/ana {id} --yes"),
        &["is running", "stop it"],
    );
    it.fails(&format!("resume kits/ana {id}"), &["is running"]);
    let mut watch = it.start(&format!("watch kits/ana {id}"));
    watch.logs("round 1 ");
    assert_eq!(
        it.ok(&format!("stop kits/ana {id}")),
        json!({"ok": true, "id": id, "state": "stopped"})
    );
    watch.fails(&["was stopped", "fedferry resume"]);
    assert_idle(&it);

    let before = it.listed("ana", &id);
    let done = before["rounds_done"].as_u64().unwrap();
    let resume = |flags: &str| format!("resume kits/ana {id} {flags}");
    it.fails(
        &resume("--set strategy.name=median"),
        &["cannot change", "stays as it was"],
    );
    it.fails(&resume("--set model=other"), &["give its job file"]);
    let record = it.path(&format!("kits/server/jobs/{id}/job.json"));
    let written = || record.metadata().unwrap().modified().unwrap();
    let before_refusal = written();
    it.model("other.safetensors", &[7.0, 7.0]);
    it.fails(
        &resume("job.toml --set model=other.safetensors"),
        &["started from another model"],
    );
    assert_eq!(
        written(),
        before_refusal,
        "a kill must not find other inputs on record"
    );
    assert_eq!(it.listed("ana", &id), before);

    // The trainer is a part of the app, so this packs that anew.
    let more = format!(
        r#"--set rounds={} --set config.add=5 --set trainer=["sh","-c","$STUDY"]"#,
        done + 2
    );
    it.says(&resume(&more), &["config.add was 1 and is 5"]);
    let first = 2.5 * done as f32 + 2.0 * 3.5;
    assert_eq!(it.result(&id), [first, first + 1.0]);

    it.edit("job.toml", "100000", &(done + 3).to_string());
    it.ok(&resume("job.toml"));
    assert_eq!(it.result(&id), [first + 2.5, first + 3.5]);
    assert_eq!(
        it.list(&format!("kits/server/jobs/{id}"))
            .iter()
            .filter(|it| it.starts_with("inputs"))
            .count(),
        1
    );
}

#[test]
fn a_watcher_that_leaves_or_loses_its_server_changes_nothing() {
    let mut it = Standing::new("--jobs queue");
    it.job(2, HELD, "");
    let id = it.submit("ana", "");
    let mut watch = it.start(&format!("watch kits/ana {id}"));
    watch.logs("has started its trainer");
    let left = watch.signal(Signal::INT).ends_with(130);
    assert!(left["error"].as_str().unwrap().contains("the job goes on"));

    let mut watch = it.start(&format!("watch kits/ana {id} --monitor 0"));
    let address = watch.logs("page on http://");
    until("the page is there", || {
        get(&address, "/").contains("site-3")
    });
    it.server.signal(Signal::TERM).ends_with(0);
    watch.logs("is shown again");
    it.write("go", "");
    it.server = serve(&it, "--jobs queue");
    assert_eq!(watch.ends_with(0)["state"], "finished");
    assert_eq!(
        it.values(&format!("queue/{id}/out/model.safetensors")),
        [5.0, 6.0]
    );
}

fn get(address: &str, path: &str) -> String {
    let mut curl = std::process::Command::new("curl");
    xtask::output(curl.args([
        "--silent",
        "--noproxy",
        "*",
        &format!("http://{address}{path}"),
    ]))
    .unwrap()
}

#[test]
fn between_jobs_the_server_says_who_is_up() {
    let (place, _) = provision("tcp");
    let mut server = place.start("serve kits/server --monitor 0");
    let address = server.logs("/health on http://");
    server.logs("listening");
    let mut site = place.start("site kits/site-1");
    let sites = || place.ok("sites kits/ana")["sites"].take();
    until("the site is up", || sites()[0]["connected"] == true);
    let version = env!("CARGO_PKG_VERSION");
    assert_eq!(
        sites(),
        json!([
            {"name": "site-1", "connected": true, "version": version, "free": gpu_0()},
            {"name": "site-3", "connected": false, "version": null, "free": null},
        ])
    );
    assert_eq!(place.ok("status kits/server")["sites"], sites());
    assert_eq!(get(&address, "/health"), "listening\n");
    let metrics = get(&address, "/metrics");
    assert!(
        metrics.contains("fedferry_sites_connected 1\n"),
        "{metrics}"
    );
    assert!(
        metrics.contains("fedferry_jobs{state=\"queued\"} 0\n"),
        "{metrics}"
    );
    for kit in ["site-1", "site-3", "ana"] {
        place.ok(&format!("doctor kits/{kit}"));
    }
    place.fails(
        "serve kits/server --listen 127.0.0.1:0",
        &["another server has the jobs"],
    );
    place.start("serve kits/server --out out").ends_with(2);
    site.signal(Signal::TERM).ends_with(0);
    until("the site is down", || sites()[0]["connected"] == false);

    place.job(1, ADD, "");
    place.says(
        r#"submit kits/ana job.toml --set sites=["site-1","site-2"]"#,
        &["knows no site site-2,"],
    );
}

#[test]
fn an_upload_goes_on_after_a_cut_leaves_no_half_job_and_is_made_once() {
    let mut it = Standing::new("");
    let relay = it.relay_for("ana");
    it.job(1, HELD, "");
    large_model(&it, "start.safetensors");
    let size = it.path("start.safetensors").metadata().unwrap().len();
    let mut submit = None;
    relay.hold_at(size * 3 / 4, || {
        submit = Some(it.start("submit kits/ana job.toml"))
    });
    until("half has arrived", || {
        let mut files = std::fs::read_dir(it.path("kits/server/jobs/.uploads/ana"))
            .unwrap()
            .flatten();
        files.any(|file| file.metadata().unwrap().len() > size / 2)
    });
    submit.unwrap().kill();
    it.server.kill();
    relay.cut();
    it.server = serve(&it, "");
    assert_eq!(it.ok("jobs kits/ana")["jobs"], json!([]));

    let sent_by = |who| {
        let before = relay.carried();
        it.submit(who, "");
        relay.carried() - before
    };
    assert!(sent_by("ana") < size * 6 / 10);
    assert!(sent_by("ana") < 100_000);
    let relay = it.relay_for("ben");
    it.submit("ben", "");
    assert!(relay.carried() < 100_000);
    assert_eq!(it.list("kits/server/jobs/.uploads/ana"), [""; 0]);
}

#[test]
fn the_golden_jobs_folder_is_listed_fetched_and_gone_on_with() {
    let (place, port) = provision("tcp");
    place.copy_golden("jobs-v1", "kits/server");
    let it = Standing::of((place, port), "");
    let job = it.ok("jobs kits/ana")["jobs"][0].take();
    let id = job["id"].as_str().unwrap();
    assert_eq!([&job["owner"], &job["state"]], ["ana", "finished"]);
    assert_eq!(
        it.ok(&format!("watch kits/ana {id}"))["sites"][0]["name"],
        "site-1"
    );
    assert_eq!(it.ok("sites kits/ana")["sites"][2]["name"], "site-9");
    assert_eq!(it.ok("audit kits/server")["events"][1]["event"], "submit");
    it.copy_golden("fetched-v1", id);
    assert_eq!(it.result(id), [2.5, 3.5]);
    // It was signed under another root.
    it.fails(&format!("resume kits/ana {id}"), &["give its job file"]);
    it.job(2, ADD, "");
    it.ok(&format!("resume kits/ana {id} job.toml"));
    assert_eq!(it.result(id), [5.0, 6.0]);
}
