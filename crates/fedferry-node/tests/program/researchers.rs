//! Who may do what on a standing server, and whose jobs a site takes.

use std::time::Duration;

use fedferry_core::{Map, Protocol, Shareable};
use fedferry_net::{Cell, Message, Roots, Security, Trust};
use serde_json::json;

use crate::deploy::identity;
use crate::harness::{Place, until};
use crate::policy::POLICY;
use crate::standing::{ADD, HELD, Standing, provision};
use crate::strangers::credentials;

#[test]
fn only_the_owner_and_the_server_s_kit_can_read_or_change_a_job() {
    let it = Standing::new("");
    it.job(1, HELD, "");
    let id = it.submit("ana", "");
    for (command, flags) in [
        ("watch", ""),
        ("stop", ""),
        ("resume", ""),
        ("fetch", " --out out"),
        ("remove", " --yes"),
    ] {
        it.fails(
            &format!("{command} kits/ben {id}{flags}"),
            &["belongs to ana"],
        );
        it.fails(
            &format!("{command} kits/site-1 {id}{flags}"),
            &["kit of the site site-1"],
        );
    }
    assert!(!it.path("out").exists());
    assert!(
        it.read("kits/server/audit.jsonl")
            .contains(r#""event":"refused""#)
    );
    it.fails("watch kits/ana 00000000", &["there is no job 00000000"]);

    it.ok(&format!("stop kits/server {id}"));
    it.write("go", "");
    it.ok(&format!("resume kits/server {id}"));
    assert_eq!(it.result(&id), [2.5, 3.5]);
    assert!(
        it.read(&format!("{id}/report.html"))
            .contains("Submitted by ana.")
    );

    // What the server's kit has changed is no longer in her name, and she does not sign it unseen.
    it.ok(&format!("resume kits/server {id} --set rounds=2"));
    assert_eq!(it.result(&id), [5.0, 6.0]);
    assert!(
        it.read(&format!("{id}/report.html"))
            .contains("and later by submitter@fedferry")
    );
    it.fails(
        &format!("resume kits/ana {id} --set rounds=3"),
        &["last signed by submitter@fedferry"],
    );

    let own = it.submit("server", "");
    assert_eq!(
        it.until_state(&own, "finished")["owner"],
        "submitter@fedferry"
    );
}

#[test]
fn a_job_that_was_altered_on_the_server_neither_runs_nor_is_signed_again() {
    let it = Standing::new("");
    it.study(1, "", "");
    let id = it.submit("ana", "");
    it.result(&id);
    it.edit(
        &format!("kits/server/jobs/{id}/inputs-1/submission.json"),
        "add = 1",
        "add = 9",
    );
    it.fails(
        &format!("resume kits/ana {id} --set rounds=2"),
        &["not what ana has signed"],
    );

    // A site checks the app itself.
    it.ok(&format!(
        "resume kits/ana {id} job.toml --set rounds=100000"
    ));
    it.ok(&format!("stop kits/ana {id}"));
    std::fs::remove_file(it.path(&format!("kits/server/jobs/{id}/inputs-2/app.zip"))).unwrap();
    it.write(
        &format!("kits/server/jobs/{id}/inputs-2/app.zip"),
        "another",
    );
    it.ok(&format!("resume kits/server {id}"));
    it.fails(
        &format!("watch kits/ana {id}"),
        &["the app is not the one that was signed"],
    );
}

async fn dial(place: &Place, port: u16, kit: &str, name: &str) -> Result<Cell, String> {
    let roots = Roots::from_pem(place.read("ca/rootCA.pem").as_bytes()).unwrap();
    let trust = Trust::new(identity(place, &format!("{kit}/startup/client")), roots);
    let security = Security::Mutual(trust.with_common_name("server", "127.0.0.1"));
    let cell = Cell::builder(name).build().unwrap();
    let url = format!("tcp://127.0.0.1:{port}").parse().unwrap();
    let dialed = cell.connect(&url, &security, Some("server")).await;
    dialed.map(|_| cell).map_err(|error| error.to_string())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_server_itself_keeps_sites_and_researchers_apart() {
    let it = Standing::new("");
    it.job_at_site_1(1, HELD, "");
    let id = it.submit("ana", "");
    it.until_state(&id, "running");
    let job_cell = format!(
        "server.{}-1",
        it.study_id(&format!("kits/server/jobs/{id}/out"))
    );
    let refusal = async |cell: &Cell, to: &str, channel: &str, topic: &str, message: Message| {
        let message = message.with_header(Protocol::KEY, Protocol::OURS.number());
        let reply = cell
            .request(to, channel, topic, message, Duration::from_secs(60))
            .await;
        reply.err().unwrap().to_string()
    };
    let empty = || Message::new(Shareable::new());

    assert!(
        dial(&it, it.port, "ben", "ben")
            .await
            .err()
            .unwrap()
            .contains("not a site's")
    );
    assert!(dial(&it, it.port, "ben", "submitter~.ask~1").await.is_err());
    let ben = dial(&it, it.port, "ben", "ben.ask~1").await.unwrap();
    assert!(
        refusal(&ben, "server", "task", "heart_beat", empty())
            .await
            .contains("only a site")
    );
    assert!(
        refusal(&ben, &job_cell, "server_command", "get_task", empty())
            .await
            .contains("only the job's sites")
    );

    until("site-3 has its token", || {
        it.ok("status kits/site-3")["connected"] == true
    });
    let site = dial(&it, it.port, "site-3", "site-3.ask~1").await.unwrap();
    site.set_credentials(credentials(&it, "site-3"));
    let jobs = Message::new(Map::new().with("json", r#""Jobs""#));
    assert!(
        refusal(&site, "server", "fedferry_jobs", "fedferry_jobs", jobs)
            .await
            .contains("site-3 is a site")
    );
    assert!(
        refusal(&site, &job_cell, "server_command", "get_task", empty())
            .await
            .contains("only the job's sites")
    );
    it.fails("site kits/ben", &["a researcher's kit"]);
}

#[test]
fn a_researcher_joins_with_her_own_key_renews_and_is_revoked() {
    let it = Standing::new("");
    let certify = |flags: &str| {
        it.ok("kit request kits/cleo --name cleo");
        let signed = it.ok(&format!(
            "kit sign ca kits/cleo/request.pem --out cleo.pem {flags}"
        ));
        it.ok(&format!(
            "kit accept kits/cleo cleo.pem --root {}",
            signed["root_fingerprint"].as_str().unwrap()
        ));
    };
    certify("--researcher");
    it.job(1, HELD, "");
    let id = it.submit("cleo", "");
    it.until_state(&id, "running");
    certify("--renew");
    assert_eq!(it.listed("cleo", &id)["owner"], "cleo");
    let listed = it.ok("kit list ca")["certificates"].take();
    let of_cleo = listed
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["name"] == "cleo");
    assert_eq!(
        Vec::from_iter(of_cleo.map(|it| &it["kind"])),
        ["researcher"; 2]
    );

    it.ok("kit request other --name site-1");
    it.fails(
        "kit sign ca other/request.pem --out x.pem --researcher --renew",
        &["is that of a site"],
    );
    it.fails(
        "provision more --server h:1 --sites a --researchers A",
        &["a site and of a researcher"],
    );

    let mut watch = it.start(&format!("watch kits/cleo {id}"));
    watch.logs("has started its trainer");
    it.ok("kit revoke ca cleo");
    it.write("kits/server/startup/revoked.pem", it.read("ca/revoked.pem"));
    assert!(
        it.until_state(&id, "failed")["error"]
            .as_str()
            .unwrap()
            .contains("revoked")
    );
    watch.fails(&["revoked"]);
    it.fails("jobs kits/cleo", &["revoked"]);
    it.fails(&format!("resume kits/server {id}"), &["revoked"]);
}

#[test]
fn the_server_s_policy_bars_names_and_fails_closed() {
    let mut it = Standing::new("");
    let policy = "kits/server/local/policy.toml";
    it.job(1, HELD, "");
    let id = it.submit("ben", "");
    it.write(policy, r#"barred = ["Ben ", "bem"]"#);
    it.server.logs(r#""bem", who has never connected"#);
    assert!(
        it.until_state(&id, "failed")["error"]
            .as_str()
            .unwrap()
            .contains("ben is barred")
    );
    it.fails("jobs kits/ben", &["ben is barred"]);
    it.ok("jobs kits/ana");

    it.write(policy, r#"barred = ["ana, ben"]"#);
    it.server.logs("not one whole name");
    it.fails("jobs kits/ana", &["cannot read its local/policy.toml"]);
    it.fails("serve kits/server --jobs other", &["not one whole name"]);
}

#[test]
fn a_site_takes_a_researcher_s_jobs_only_if_its_operator_has_let_her_in() {
    let (place, port) = provision("tcp");
    place.copy_golden("kit-v2/site-1/local", "earlier");
    place.write(
        "kits/site-3/local/authorization.json",
        place.read("earlier/authorization.json"),
    );
    place.write(POLICY, "approve = false\nresearchers = ['ana']");
    let mut it = Standing::of((place, port), "");
    it.job(1, ADD, "");
    let refused = it
        .start("submit kits/ana job.toml --out first")
        .ends_with(1);
    let (_, step) = refused["error"]
        .as_str()
        .unwrap()
        .split_once("its operator adds ")
        .unwrap();
    let (line, _) = step.split_once(" under ").unwrap();
    it.edit(
        "kits/site-3/local/authorization.json",
        r#""lead": {"#,
        &format!(r#"{line}, "lead": {{"#),
    );
    it.sites[1].kill();
    it.sites[1] = it.start("site kits/site-3");
    it.ok("submit kits/ana job.toml --out second");
    for (who, name) in [("ben", "ben"), ("server", "submitter@fedferry")] {
        it.fails(
            &format!("submit kits/{who} job.toml --out {who}"),
            &[&format!("{name:?} is not under researchers")],
        );
    }
}

#[test]
fn a_server_with_one_job_tells_a_researcher_so() {
    let (place, _) = provision("tcp");
    place.job(1, ADD, "");
    place.fails("jobs kits/ana", &["Connection refused", "fedferry doctor"]);
    let mut server = place.start("serve kits/server job.toml");
    server.logs("listening");
    place.fails("submit kits/ana job.toml", &["runs one job"]);
}

#[test]
fn the_golden_authority_knows_its_researcher_and_her_kit_is_taken_for_one() {
    let (place, _) = provision("tcp");
    place.copy_golden("authority-v2", "golden");
    place.ok("kit revoke golden ana");
    let ana = place.ok("kit list golden")["certificates"][0].take();
    assert_eq!(
        json!([ana["name"], ana["kind"], ana["state"]]),
        json!(["ana", "researcher", "revoked"])
    );
    place.copy_golden("researcher-v2", "kits/ana");
    let checks = place.start("doctor kits/ana").ends_with(1)["checks"].take();
    assert_eq!(checks[0]["detail"], "the kit of the researcher ana");
}
