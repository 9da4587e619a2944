//! A site whose trainers run in bubblewrap.

use std::net::TcpListener;
use std::path::Path;

use rustix::process::Signal;
use serde_json::json;

use crate::federation::{SERVE, assert_idle, give_a_gpu};
use crate::harness::{Place, Running, after, until};
use crate::policy::POLICY;

/// Notes each thing that it can do, and then trains.
const PRYING: &str = r#"
can() { what=$1; shift; "$@" >/dev/null 2>&1 && echo "$what" >> "$PLACE/notes/$FEDFERRY_SITE"; }
kit="$PLACE/kits/$FEDFERRY_SITE"
can key cat "$kit/startup/client.key"
can "key by a link" cat "$PLACE/link/$FEDFERRY_SITE/startup/client.key"
can "other job" ls "$kit/other-job"
can network bash -c "echo > /dev/tcp/127.0.0.1/$1"
can processes grep -a "serv[e].kits" /proc/[0-9]*/cmdline -q
can variable test -n "$STUDY"
can "write data" touch "$PLACE/data/new"
can "write kit" touch "$kit/new"
can "write models" touch "$FEDFERRY_CONFIG"
can "read data" cat "$PLACE/data/heart"
can "write app" touch new
can tmp mktemp
exec "$ADD"
"#;

pub(crate) fn sandbox(place: &Place, read: &[&str]) {
    let program = Path::new(env!("CARGO_BIN_EXE_fedferry"));
    let mut read: Vec<_> = read.iter().map(|name| place.path(name)).collect();
    read.push(program.with_file_name("examples"));
    std::fs::create_dir_all(place.path("notes")).unwrap();
    let write = json!([place.path("notes")]);
    place.write(
        POLICY,
        format!(
            "approve = false\n[launcher]\nkind = 'sandbox'\nread = {}\nwrite = {write}\nenv = ['PLACE', 'ADD']",
            json!(read)
        ),
    );
}

/// Only site-1 has the sandbox.
fn start_sites(place: &Place) -> [Running; 2] {
    ["site-1", "site-3"].map(|site| {
        give_a_gpu(place, site);
        place.write(&format!("kits/{site}/other-job/log.txt"), "private");
        place.start(&format!("site kits/{site}"))
    })
}

#[test]
fn a_trainer_can_pry_only_without_the_sandbox() {
    let place = Place::new();
    place.provision("tcp");
    place.write("data/heart", "private");
    std::os::unix::fs::symlink("kits", place.path("link")).unwrap();
    sandbox(&place, &["data", "kits", "link"]);
    let _sites = start_sites(&place);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    place.write("app/pry.sh", PRYING);
    place.job(2, &format!("exec sh pry.sh {port}"), "app = 'app'");
    place.ok(SERVE);
    assert_eq!(place.values("out/model.safetensors"), [5.0, 6.0]);
    assert_eq!(place.read("notes/site-1"), "read data\nwrite app\ntmp\n");
    assert_eq!(
        place.read("notes/site-3").lines().count(),
        PRYING.matches("\ncan ").count()
    );
    assert_idle(&place);
}

#[test]
fn a_sandboxed_trainer_s_end_is_told_and_nothing_outlives_it() {
    let place = Place::new();
    place.provision("tcp");
    sandbox(&place, &[]);
    let mut sites = start_sites(&place);
    place.job_at_site_1(1, "kill -9 $$", "");
    place.fails(SERVE, &["killed by signal 9"]);
    sites[0].logs("the trainer ran in a sandbox, which hid from it the network");

    place.job_at_site_1(
        1,
        r#"trap 'touch "$PLACE/notes/told"; exit' TERM; setsid sleep 600 & touch "$PLACE/notes/runs"; wait"#,
        "",
    );
    let mut serve = place.start(SERVE);
    until("it runs", || place.path("notes/runs").exists());
    serve.signal(Signal::INT).ends_with(130);
    until("all of it has gone", || place.trainers().is_empty());
    assert!(place.path("notes/told").exists());

    place.write(POLICY, "approve = false");
    place.fails(SERVE, &["[launcher]", "restart"]);
}

#[test]
fn a_sandbox_that_cannot_work_stops_the_site() {
    let place = Place::new();
    place.provision("tcp");
    for (read, words) in [
        ("gone", "No such file"),
        ("kits/site-1/local", "nothing of the kit"),
        ("/", "other processes"),
    ] {
        sandbox(&place, &[read]);
        for command in ["site", "doctor"] {
            place.fails(
                &format!("{command} kits/site-1"),
                &["sandbox launcher", words],
            );
        }
    }
    sandbox(&place, &[]);
    Running::start(&mut after(
        "PATH=/nowhere",
        &place.command("site kits/site-1"),
    ))
    .fails(&["install the package bubblewrap"]);
    place.edit(POLICY, "/notes", "/kits");
    place.fails("site kits/site-1", &["holds the kit"]);
}
