//! `provision`, `serve`, `site` and `status`.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Place, Running, gpu_0, is_alive, until};
use crate::jobs::STUBBORN;

pub(crate) const ONE_GPU: &str = "[resources]\nnum_of_gpus = 1";
pub(crate) const SERVE: &str = "serve kits/server job.toml --out out";

pub(crate) fn give_a_gpu(place: &Place, site: &str) {
    let file = format!("kits/{site}/local/resources.json");
    place.edit(&file, r#""num_of_gpus": 0"#, r#""num_of_gpus": 1"#);
    place.edit(&file, r#""ignore_host": false"#, r#""ignore_host": true"#);
}

/// Two running sites with one GPU each.
pub(crate) fn federation(scheme: &str) -> (Place, [Running; 2]) {
    let place = Place::new();
    place.provision(scheme);
    let sites = ["site-1", "site-3"].map(|site| {
        give_a_gpu(&place, site);
        let mut running = place.start(&format!("site kits/{site}"));
        running.logs("the TCP connection failed");
        running
    });
    (place, sites)
}

pub(crate) fn assert_idle(place: &Place) {
    for site in ["site-1", "site-3"] {
        let status = place.ok(&format!("status kits/{site}"));
        assert_eq!(
            (&status["leases"], &status["free"]),
            (&json!([]), &gpu_0()),
            "{status}"
        );
        let scratch = place.list(&format!("kits/{site}/.fedferry/scratch"));
        assert_eq!(scratch, ["status.sock"]);
    }
}

#[test]
fn sites_that_start_first_run_one_job_after_another() {
    let (place, mut sites) = federation("tcp");
    assert_eq!(place.ok("status kits/site-1")["connected"], false);
    place.fails("site kits/site-1", &["another site is running"]);
    let script =
        r#"echo "[${CUDA_VISIBLE_DEVICES-unset}]" >> "$PLACE/$FEDFERRY_SITE"; exec "$ADD""#;
    for (out, resources) in [("with", ONE_GPU), ("without", "")] {
        place.job(2, script, resources);
        place.ok(&format!("serve kits/server job.toml --out {out}"));
        assert_eq!(
            place.values(&format!("{out}/model.safetensors")),
            [5.0, 6.0]
        );
        assert_idle(&place);
    }
    assert_eq!(place.read("site-1"), "[0]\n[]\n");
    sites[0].signal(Signal::TERM).ends_with(0);
    assert_eq!(
        sites[0].log.matches("registered").count(),
        1,
        "the token outlives a coordinator"
    );
    sites[1].signal(Signal::INT).ends_with(130);
    place.fails("status kits/site-1", &["no fedferry site is running"]);
}

#[test]
fn a_lease_lasts_exactly_as_long_as_the_job_s_processes() {
    let (place, _sites) = federation("tcp");
    place.job(1, STUBBORN, ONE_GPU);
    let mut serve = place.start(SERVE);
    let pids = place.pids(4);
    let status = place.ok("status kits/site-1");
    assert_eq!(
        (&status["connected"], &status["jobs"][0]["name"]),
        (&json!(true), &json!("test"))
    );
    assert_eq!(
        (&status["leases"][0]["resources"], &status["free"]),
        (&gpu_0(), &json!([]))
    );
    place.fails(
        "serve kits/server job.toml --out other",
        &["the port is in use"],
    );
    assert!(!place.path("other").exists());

    serve.signal(Signal::INT).ends_with(130);
    assert!(!pids.iter().step_by(2).any(is_alive));
    assert_idle(&place);
}

#[test]
fn every_way_of_not_starting_frees_the_gpus() {
    let (place, mut sites) = federation("tcp");
    place.job(1, "exit 1", ONE_GPU);
    place.fails(SERVE, &["the trainer exited with status 1"]);
    assert_idle(&place);
    place.edit("job.toml", r#"["sh","#, r#"["./gone","#);
    place.fails(SERVE, &["cannot start the trainer"]);
    assert_idle(&place);
    place.job(1, r#"exec "$ADD""#, "[resources]\nnum_of_gpus = 2");
    place.fails(
        SERVE,
        &["site-1: it is more than this site has", "free: gpu 0"],
    );

    sites[1].signal(Signal::TERM).ends_with(0);
    place.edit(
        "kits/site-3/local/authorization.json",
        r#""byoc": "any""#,
        r#""byoc": "none""#,
    );
    sites[1] = place.start("site kits/site-3");
    place.job(1, r#"exec "$ADD""#, ONE_GPU);
    place.fails(SERVE, &["site-3", "lacks the right byoc"]);
    assert_idle(&place);
}

#[test]
fn a_killed_coordinator_goes_on_from_its_last_round() {
    let (place, _sites) = federation("tcp");
    place.job(60, r#"exec "$ADD""#, ONE_GPU);
    let mut serve = place.start(SERVE);
    serve.logs("round 2 ");
    serve.signal(Signal::KILL);
    drop(serve);
    let mut serve = place.start(SERVE);
    serve.logs("finished rounds; going on from there");
    assert_eq!(serve.ends_with(0)["rounds"].as_array().unwrap().len(), 60);
    assert_eq!(place.values("out/model.safetensors"), [150.0, 151.0]);
    assert_eq!(place.read("out/metrics.jsonl").lines().count(), 120);
    until("both attempts are reported", || {
        place.ok("status kits/site-1")["jobs"] == json!([])
    });
    assert_idle(&place);
}

#[test]
fn kits_are_private_and_a_wrong_one_is_named() {
    let place = Place::new();
    place.provision("tcp");
    place.job(1, "true", "");
    assert_eq!(place.list("kits"), ["server", "site-1", "site-3"]);
    assert_eq!(
        place.list("kits/site-1/startup"),
        ["client.crt", "client.key", "fed_client.json", "rootCA.pem"]
    );
    assert_eq!(
        place
            .path("kits/site-1/startup/client.key")
            .metadata()
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );

    place.fails(
        "provision kits --server a:1 --sites new",
        &["kits/server exists already"],
    );
    place.fails(
        "provision more --server a:1 --sites b,a",
        &["could pose as the server"],
    );
    place.fails(
        "provision more --server a:1 --sites server",
        &["no site can be named server"],
    );
    place
        .start("provision more --server a --sites b")
        .ends_with(2);
    assert!(!place.path("more").exists());

    place.fails("site kits", &["fed_client.json"]);
    place.fails("site gone", &["gone", "no such folder"]);
    place.fails("site kits/server", &["server's kit"]);
    place.fails("serve kits/site-1 job.toml", &["kit of the site site-1"]);
    place.edit(
        "kits/site-1/local/resources.json",
        "GPUResourceManager",
        "Other",
    );
    place.fails(
        "site kits/site-1",
        &["resources.json", "cannot run the component", "Other"],
    );
    place.write(
        "kits/site-1/startup/client.key",
        place.read("kits/site-3/startup/client.key"),
    );
    place.fails(
        "site kits/site-1",
        &["client.key", "does not belong to the certificate"],
    );
}

#[test]
fn a_site_of_another_project_or_job_is_told_why_it_cannot_join() {
    let place = Place::new();
    place.provision("tcp");
    place.job(1, "true", "");
    place.edit("job.toml", "site-3", "site-2");
    place.edit(
        "kits/site-1/startup/fed_client.json",
        r#""name": "fedferry""#,
        r#""name": "other""#,
    );
    let mut serve = place.start(SERVE);
    serve.logs("listening");
    assert!(
        place
            .start("site kits/site-3")
            .logs("site-3 is not among this job's sites")
            .contains("next attempt")
    );
    assert!(
        place
            .start("site kits/site-1")
            .logs(r#"for the project "other""#)
            .contains("next attempt")
    );
}

/// Only the settings are golden: certificates expire, and keys do not belong in a repository.
#[test]
fn kits_of_format_2_still_work() {
    let place = Place::new();
    let port = place.provision("tcp");
    assert_eq!(
        place.list("kits/server/startup"),
        [
            "fed_server.json",
            "rootCA.pem",
            "server.crt",
            "server.key",
            "submitter.crt",
            "submitter.key"
        ]
    );
    place.copy_golden("kit-v2", "kits");
    for config in [
        "server/startup/fed_server.json",
        "site-1/startup/fed_client.json",
    ] {
        place.edit(&format!("kits/{config}"), ":8002", &format!(":{port}"));
    }
    place.job(1, r#"exec "$ADD""#, "");
    let _sites = ["site-1", "site-3"].map(|site| place.start(&format!("site kits/{site}")));
    place.ok(SERVE);
    assert_eq!(place.values("out/model.safetensors"), [2.5, 3.5]);
}

#[test]
fn a_job_runs_on_every_scheme_and_security() {
    for (scheme, security) in [
        ("http", "mtls"),
        ("grpc", "mtls"),
        ("grpc", "tls"),
        ("http", "clear"),
    ] {
        let place = Place::new();
        place.provision(scheme);
        for config in [
            "server/startup/fed_server",
            "site-1/startup/fed_client",
            "site-3/startup/fed_client",
        ] {
            place.edit(&format!("kits/{config}.json"), "mtls", security);
        }
        place.job(1, r#"exec "$ADD""#, "");
        let mut serve = place.start(SERVE);
        assert!(serve.logs("listening on ").starts_with(scheme));
        let _sites = ["site-1", "site-3"].map(|site| place.start(&format!("site kits/{site}")));
        serve.ends_with(0);
        assert_eq!(place.values("out/model.safetensors"), [2.5, 3.5]);
    }
}

#[test]
fn what_a_site_cannot_apply_is_refused_by_name() {
    let place = Place::new();
    place.provision("tcp");
    let relay =
        r#"{"relay_config": {"scheme": "pigeon", "address": "a:1", "fqcn": "r", "identity": "r"}}"#;
    for (file, content, words) in [
        (
            "local/cc__p_resources.json",
            r#"{"components": [{"path": "a.Attestor"}]}"#,
            "a.Attestor",
        ),
        (
            "local/more__resources.json",
            r#"{"app_validator": {"path": "a.Checker"}}"#,
            "a.Checker",
        ),
        ("local/relay__resources.json", relay, "pigeon"),
        (
            "local/comm_config.json",
            r#"{"internal": {"resources": {"host": "0.0.0.0"}}}"#,
            "loopback",
        ),
        (
            "local/comm_config.json",
            r#"{"internal": {"resources": {"ports": ["9-1"]}}}"#,
            "LOW-HIGH",
        ),
        (
            "startup/signature.json",
            "{}",
            "is not what signature.json says",
        ),
    ] {
        place.write(&format!("kits/site-1/{file}"), content);
        place.fails(
            "site kits/site-1",
            &[file.split_once('/').unwrap().1, words],
        );
        std::fs::remove_file(place.path(&format!("kits/site-1/{file}"))).unwrap();
    }
}

#[test]
fn a_proxy_is_for_sites_and_not_for_a_run_on_one_machine() {
    let place = Place::new();
    place.provision("http");
    place.job(1, r#"exec "$ADD""#, "");
    let proxy = format!("127.0.0.1:{}", xtask::free_port());
    let start = |arguments, exceptions| {
        Running::start(
            place
                .command(arguments)
                .env("HTTPS_PROXY", &proxy)
                .env("NO_PROXY", exceptions),
        )
    };
    assert!(
        start("site kits/site-1", "example.org")
            .logs("the proxy failed: ")
            .starts_with(&proxy)
    );
    start("site kits/site-1", "example.org,127.0.0.1").logs("the TCP connection failed");
    start("run job.toml", "example.org").ends_with(0);
}

#[test]
fn the_kit_s_gpus_are_checked_against_what_the_driver_says() {
    let place = Place::new();
    place.provision("tcp");
    place.compile("nvml.c", "libnvidia-ml.so.1");
    let kit = place.read("kits/site-1/local/resources.json");
    let site = |count: u32, gib: u32, visible: &str| {
        let kit = kit
            .replace(r#"gpus": 0"#, &format!(r#"gpus": {count}"#))
            .replace("0.0", &gib.to_string());
        place.write("kits/site-1/local/resources.json", kit);
        let mut command = place.command("site kits/site-1");
        command
            .env("LD_LIBRARY_PATH", place.path(""))
            .env("CUDA_VISIBLE_DEVICES", visible);
        command
    };
    let gpu = |unit| json!({"kind": "gpu", "unit": unit, "bytes": 10_u64 << 30});
    let free = |command: &mut Command| {
        let mut site = Running::start(command);
        site.logs("dials");
        place.ok("status kits/site-1")["free"].clone()
    };
    Running::start(&mut site(2, 0, "2,0")).fails(&[
        "resources.json",
        "only 1 GPU is visible",
        "ignore_host",
    ]);
    Running::start(&mut site(2, 16, "0,1")).fails(&["GPU MIG-1 has only 10.0 GiB"]);
    assert_eq!(
        free(&mut site(2, 10, "MIG-1,GPU-0")),
        json!([gpu("MIG-1"), gpu("0")])
    );
    Running::start(site(1, 10, "0").env("LOST", "")).fails(&["a GPU has failed", "by UUID"]);
    assert_eq!(
        free(site(1, 10, "GPU-0").env("LOST", "")),
        json!([gpu("GPU-0")])
    );
}

#[test]
fn what_a_trainer_printed_leaves_its_site_only_if_the_kit_allows() {
    let (place, mut sites) = federation("tcp");
    place.job(
        1,
        r#"[ $FEDFERRY_SITE = site-3 ] && exec "$ADD"; echo patient 7; exit 3"#,
        "",
    );
    let error = || place.start(SERVE).ends_with(1)["error"].to_string();
    let private = error();
    assert!(
        private.contains("site-1: the trainer exited with status 3")
            && !private.contains("patient"),
        "{private}"
    );
    sites[0].logs("patient 7");

    sites[0].signal(Signal::TERM).ends_with(0);
    place.edit(
        "kits/site-1/local/resources.json",
        r#"streaming": false"#,
        r#"streaming": true"#,
    );
    sites[0] = place.start("site kits/site-1");
    assert!(error().contains("patient 7"));
}
