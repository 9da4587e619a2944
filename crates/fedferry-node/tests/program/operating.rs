//! What an operator sees: status, doctor, metrics, logs and pruning.

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::{Duration, SystemTime};

use rustix::process::Signal;
use serde_json::{Value as Json, json};

use crate::faults::{SIZE, large_model};
use crate::federation::{ONE_GPU, SERVE, federation, give_a_gpu};
use crate::harness::{Place, Running, until};
use crate::relay::Relay;

const DOCTOR: &str = "doctor kits/site-1";

/// What a command prints without `--json`.
fn text(place: &Place, arguments: &str) -> String {
    let mut plain = Command::new(place.command(arguments).get_program());
    xtask::output(plain.args(arguments.split(' ')).current_dir(place.path(""))).unwrap()
}

#[test]
fn status_shows_a_transfer_and_a_lease_and_the_doctor_disturbs_neither() {
    let (place, mut running) = (Place::new(), None);
    let relay = Relay::for_site(&place, "site-1", place.provision("tcp"));
    give_a_gpu(&place, "site-1");
    place.job_at_site_1(
        1,
        r#"until [ -e "$PLACE/go" ]; do sleep 0.1; done; exec "$ADD""#,
        ONE_GPU,
    );
    large_model(&place, "start.safetensors");
    relay.hold_at(SIZE / 2, || {
        running = Some([place.start(SERVE), place.start("site kits/site-1")])
    });
    let [mut serve, mut site] = running.unwrap();
    let transfer = || place.ok("status kits/site-1")["jobs"][0]["transfer"].clone();
    until("some blocks are stored", || {
        transfer()["done"].as_u64() > Some(0)
    });
    assert_eq!(
        [&transfer()["direction"], &transfer()["total"]],
        [&json!("receiving"), &json!(SIZE)]
    );
    let shown = text(&place, "status kits/site-1");
    let parts = [
        "site-1 is connected to",
        "round 0, receiving",
        "of 83.89 MB",
        "gpu 0: allocated for",
        "until the job ends",
    ];
    assert!(parts.iter().all(|part| shown.contains(part)), "{shown}");

    relay.cut();
    site.logs("the trainer has the task");
    assert_eq!(transfer(), Json::Null);
    let checks = place.ok(DOCTOR)["checks"].as_array().unwrap().clone();
    let brief = checks.iter().map(|check| {
        format!(
            "{} {}",
            check["name"].as_str().unwrap(),
            check["state"].as_str().unwrap()
        )
    });
    assert_eq!(
        brief.collect::<Vec<_>>().join(", "),
        "files ok, permissions ok, certificate ok, lookup ok, tcp ok, proxy skipped, tls ok, identity ok, gpus ok, disk ok, python skipped"
    );
    place.write("go", "");
    serve.ends_with(0);
    site.signal(Signal::TERM).ends_with(0);
    assert!(
        !site
            .log
            .split("the trainer has the task")
            .nth(1)
            .unwrap()
            .contains("was lost"),
        "{}",
        site.log
    );
}

#[test]
fn the_doctor_names_all_that_is_wrong() {
    let (place, foreign) = (Place::new(), Place::new());
    let port = place.provision("http");
    let finds = |command: &mut Command, check: &str, words: &str| {
        let result = Running::start(command).ends_with(1);
        let mut checks = result["checks"].as_array().unwrap().iter();
        let first = checks.find(|it| it["state"] == "failed").unwrap();
        assert_eq!(first["name"], check, "{result}");
        assert!(
            result["error"].as_str().unwrap().contains(words),
            "{result}"
        );
    };
    let with_file = |name: &str, content: String, check, words| {
        let (name, before) = (
            format!("kits/site-1/{name}"),
            place.read(&format!("kits/site-1/{name}")),
        );
        place.write(&name, content);
        finds(&mut place.command(DOCTOR), check, words);
        place.write(&name, before);
    };
    with_file(
        "local/resources.json",
        "{".into(),
        "files",
        "resources.json",
    );
    foreign.provision("http");
    with_file(
        "startup/rootCA.pem",
        foreign.read("kits/site-1/startup/rootCA.pem"),
        "certificate",
        "provisioned together",
    );
    let set_mode = |mode| {
        fs::set_permissions(
            place.path("kits/site-1/startup/client.key"),
            Permissions::from_mode(mode),
        )
    };
    set_mode(0o644).unwrap();
    finds(&mut place.command(DOCTOR), "permissions", "chmod 600");
    place.fails(
        &format!("{DOCTOR} --python no-such-python"),
        &["chmod 600", "check that the server runs", "install nvflare"],
    );
    set_mode(0o600).unwrap();
    finds(
        &mut place.command(DOCTOR),
        "tcp",
        "check that the server runs",
    );
    finds(
        place
            .command(DOCTOR)
            .env("HTTPS_PROXY", format!("127.0.0.1:{port}"))
            .env("NO_PROXY", "")
            .env("no_proxy", ""),
        "proxy",
        "HTTPS_PROXY",
    );

    [&place, &foreign]
        .iter()
        .for_each(|place| place.job(1, "true", ""));
    let mut other = foreign.start(&format!("{SERVE} --listen 127.0.0.1:{port}"));
    other.logs("listening");
    finds(
        &mut place.command(DOCTOR),
        "tls",
        "the TLS handshake failed",
    );
    other.kill();
    let mut serve = place.start(SERVE);
    serve.logs("listening");
    let mut config: Json =
        serde_json::from_str(&place.read("kits/site-1/startup/fed_client.json")).unwrap();
    config["servers"][0]["identity"] = "other".into();
    with_file(
        "startup/fed_client.json",
        config.to_string(),
        "identity",
        "other",
    );
    let many = place
        .read("kits/site-1/local/resources.json")
        .replace(r#"gpus": 0"#, r#"gpus": 99"#);
    with_file("local/resources.json", many, "gpus", "ignore_host");
    finds(
        &mut place.command(&format!("{DOCTOR} --python no-such-python")),
        "python",
        "install nvflare",
    );
}

#[test]
fn the_monitor_serves_health_and_what_prometheus_reads_and_logs_can_be_json() {
    let (place, mut sites) = federation("tcp");
    sites[0].signal(Signal::TERM).ends_with(0);
    sites[0] = place.start("site kits/site-1 --monitor 0 --log-format json");
    let port: u16 = sites[0]
        .logs("on http://127.0.0.1:")
        .split('"')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    let get = |path: &str| {
        let (mut socket, mut answer) = (
            TcpStream::connect(("127.0.0.1", port)).unwrap(),
            String::new(),
        );
        write!(socket, "GET {path} HTTP/1.1\r\nHost: site\r\n\r\n").unwrap();
        socket.read_to_string(&mut answer).unwrap();
        (
            answer[9..12].to_owned(),
            answer.split_once("\r\n\r\n").unwrap().1.to_owned(),
        )
    };
    assert_eq!([get("/health").0, get("/").0], ["503", "404"]);
    place.job(
        2,
        r#"until [ -e "$PLACE/go" ]; do sleep 0.1; done; exec "$ADD""#,
        ONE_GPU,
    );
    let mut serve = place.start(SERVE);
    let samples = |names: &[&str]| {
        let parse =
            "import json, sys; from prometheus_client.openmetrics.parser import text_string_to_metric_families as parse
print(json.dumps({sample.name: sample.value for family in parse(sys.argv[1]) for sample in family.samples}))";
        let parsed = xtask::output(Command::new(xtask::python().unwrap()).args([
            "-c",
            parse,
            &get("/metrics").1,
        ]));
        let parsed: Json = serde_json::from_str(&parsed.unwrap()).unwrap();
        names
            .iter()
            .map(|name| parsed[format!("fedferry_{name}")].as_u64().unwrap())
            .collect::<Vec<_>>()
    };
    sites[0].logs("the trainer has the task");
    let names = [
        "jobs",
        "leases_allocated",
        "gpus_free",
        "tasks_total",
        "jobs_done_total",
        "jobs_failed_total",
    ];
    assert_eq!(
        (get("/health").0, samples(&names)),
        ("200".into(), vec![1, 1, 0, 0, 0, 0])
    );
    place.write("go", "");
    serve.ends_with(0);
    until("the job has left the site", || samples(&["jobs"]) == [0]);
    assert_eq!(samples(&names), [0, 0, 1, 2, 1, 0]);
    assert!(
        samples(&["sent_bytes_total", "received_bytes_total"])
            .iter()
            .all(|bytes| *bytes > 0)
    );

    sites[1].signal(Signal::TERM).ends_with(0);
    place.fails(
        &format!("site kits/site-3 --monitor {port}"),
        &["choose another --monitor"],
    );
    sites[0].signal(Signal::TERM).ends_with(0);
    let lines: Vec<Json> = sites[0]
        .log
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert!(
        lines
            .iter()
            .all(|line| line["time"].as_str().unwrap().len() == 24 && line["message"].is_string())
    );
    assert!(lines.iter().any(|line| line["level"] == "warning"));
    let mut quiet = place.start("run job.toml --log-level warning");
    quiet.ends_with(0);
    assert_eq!(quiet.log, "");
}

#[test]
fn only_our_own_old_job_folders_are_pruned() {
    let (place, mut sites) = federation("tcp");
    place.job(1, r#"exec "$ADD""#, "");
    place.ok(SERVE);
    let stamp = |job: &str| format!("kits/site-1/{job}/.fedferry-prune");
    let age = |name: &str, days: u64| {
        File::open(place.path(name))
            .unwrap()
            .set_modified(SystemTime::now() - Duration::from_hours(24 * days))
            .unwrap();
    };
    let ran = place
        .list("kits/site-1")
        .into_iter()
        .find(|name| name.ends_with("-1"))
        .unwrap();
    age(&stamp(&ran), 31);
    for job in ["recent", "nvflare-s"] {
        place.write(&format!("kits/site-1/{job}/fl_app.txt"), "app");
        age(&format!("kits/site-1/{job}"), 400);
    }
    place.write(&stamp("recent"), "");
    age(&stamp("recent"), 29);
    for (flag, left) in [
        (" --prune-after never", 3),
        ("", 2),
        (" --prune-after 28", 1),
    ] {
        sites[0].signal(Signal::TERM).ends_with(0);
        sites[0] = place.start(&format!("site kits/site-1{flag}"));
        sites[0].logs("next attempt in 500ms");
        until("it has pruned", || {
            place.list("kits/site-1").len() == 4 + left
        });
    }
    assert_eq!(
        place.list("kits/site-1"),
        [".fedferry", "audit.jsonl", "local", "nvflare-s", "startup"]
    );
}

#[test]
fn bash_completes_commands_and_the_version_is_the_package_s() {
    let place = Place::new();
    let script = text(&place, "completions bash")
        + "COMP_WORDS=(fedferry doc) COMP_CWORD=1; _fedferry fedferry doc; echo $COMPREPLY";
    place.write("complete.sh", script);
    assert_eq!(
        xtask::output(Command::new("bash").arg(place.path("complete.sh"))).unwrap(),
        "doctor\n"
    );
    assert_eq!(
        text(&place, "--version"),
        concat!("fedferry ", env!("CARGO_PKG_VERSION"), "\n")
    );
}
