//! Cut links, killed processes and failed writes, one at a time.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;
use std::time::{Duration, SystemTime};

use fedferry_pipe::{Pipe, UnixPipe};
use rustix::process::{Signal, kill_process};
use serde_json::{Value as Json, json};

use crate::federation::{ONE_GPU, SERVE, assert_idle, federation};
use crate::harness::{LONG, Place, Running, after, until};
use crate::jobs::STUBBORN;
use crate::relay::Relay;

const MIB: u64 = 1 << 20;
pub(crate) const SIZE: u64 = 80 * MIB;

/// No two of its blocks are alike.
pub(crate) fn large_model(place: &Place, name: &str) {
    let mut values = vec![1.0; SIZE as usize / 4];
    values
        .iter_mut()
        .step_by(1 << 10)
        .enumerate()
        .for_each(|(index, value)| *value += index as f32);
    place.model(name, &values);
}

#[test]
fn a_transfer_goes_on_after_a_cut_or_the_death_of_either_end() {
    let (place, port) = (Place::new(), xtask::free_port());
    large_model(&place, "model");
    for (name, days) in [
        (".fedferry-old.partial", 8),
        (".fedferry-recent.partial", 1),
    ] {
        let written = SystemTime::now() - Duration::from_secs(days * 24 * 3600);
        File::create(place.path(name))
            .unwrap()
            .set_modified(written)
            .unwrap();
    }
    for victim in ["link", "sender", "receiver", "Ctrl-C"] {
        let (relay, mut send) = (Relay::to(port), None);
        let start_receive = || {
            let mut receive = place.start(&format!("receive tcp://127.0.0.1:{port} --out copy"));
            receive.logs("listening");
            receive
        };
        let (start_send, mut receive) = (
            || place.start(&format!("send model tcp://127.0.0.1:{}", relay.port)),
            start_receive(),
        );
        relay.hold_at(SIZE * 6 / 10, || send = Some(start_send()));
        let mut send = send.unwrap();
        match victim {
            "sender" => send.kill(),
            "receiver" => receive.kill(),
            "Ctrl-C" => {
                let ended = receive.signal(Signal::INT).ends_with(130);
                assert!(ended["error"].as_str().unwrap().contains("again to go on"));
            }
            _ => {}
        }
        relay.cut();
        assert!(!place.path("copy").exists());
        match victim {
            "sender" => (_, send) = (receive.logs("for a sender to go on"), start_send()),
            "receiver" | "Ctrl-C" => receive = start_receive(),
            _ => {}
        }
        _ = (send.ends_with(0), receive.ends_with(0));
        assert!(
            relay.carried() < SIZE + 16 * MIB,
            "{victim}: {}",
            relay.carried()
        );
        assert!(fs::read(place.path("copy")).unwrap() == fs::read(place.path("model")).unwrap());
        assert_eq!(
            place.list(""),
            [".fedferry-recent.partial", "copy", "model"]
        );
        fs::remove_file(place.path("copy")).unwrap();
    }
}

#[test]
fn a_job_s_transfer_goes_on_after_either_end_is_killed_and_frozen_layers_stay_home() {
    let (place, mut running) = (Place::new(), None);
    let relay = Relay::for_site(&place, "site-1", place.provision("tcp"));
    // Adding so little changes nothing, so after the first model no block has to move.
    place.job_at_site_1(2, r#"exec "$ADD" 1e-30"#, "");
    large_model(&place, "start.safetensors");
    relay.hold_at(SIZE / 3, || {
        running = Some([place.start(SERVE), place.start("site kits/site-1")])
    });
    let [mut serve, mut site] = running.unwrap();
    serve.kill();
    relay.cut();
    relay.hold_at(SIZE * 4 / 5, || serve = place.start(SERVE));
    site.kill();
    relay.cut();
    let _site = place.start("site kits/site-1");
    serve.ends_with(0);
    assert!(relay.carried() < SIZE + 2 * 16 * MIB, "{}", relay.carried());
}

#[test]
fn a_cut_between_a_task_and_its_model_is_not_waited_out() {
    let (place, mut running) = (Place::new(), None);
    let relay = Relay::for_site(&place, "site-1", place.provision("tcp"));
    place.job_at_site_1(1, r#"exec "$ADD""#, "");
    place.model("start.safetensors", &vec![1.0; 300_000]);
    relay.hold_at(1, || {
        running = Some([
            place.start(SERVE),
            place.start("site kits/site-1 --limit idle=1000"),
        ])
    });
    while place.ok("status kits/site-1")["jobs"][0]["round"].is_null() {
        relay.hold_at(relay.carried() + 1, || {});
    }
    relay.cut();
    let [mut serve, mut site] = running.unwrap();
    site.logs("receiving the model failed");
    serve.ends_with(0);
}

#[test]
fn a_trainer_hears_from_its_site_while_its_first_model_is_on_its_way() {
    let (place, mut running) = (Place::new(), None);
    let relay = Relay::for_site(&place, "site-1", place.provision("tcp"));
    place.job_at_site_1(
        1,
        r#"printf %s "$FEDFERRY_PIPE" > "$PLACE/pipe"; echo $$ > "$PLACE/pids"; exec sleep 1000"#,
        "",
    );
    large_model(&place, "start.safetensors");
    relay.hold_at(MIB, || {
        running = Some([place.start(SERVE), place.start("site kits/site-1")])
    });
    place.pids(1);
    let pipe = UnixPipe::connect(place.read("pipe").as_ref()).unwrap();
    assert_eq!(pipe.receive(LONG).unwrap().topic, "_HEARTBEAT_");
    relay.cut();
}

#[test]
fn a_killed_site_ends_what_it_had_started_and_only_then_frees_the_gpu() {
    let (place, mut sites) = federation("tcp");
    // One of the processes has neither the site's mark nor a parent.
    place.job(
        1,
        &format!(r#"(env -i sleep 1000 & echo $! > "$PLACE/bare-$FEDFERRY_SITE"); {STUBBORN}"#),
        ONE_GPU,
    );
    let mut serve = place.start(SERVE);
    serve.logs("site-1 has started");
    place.pids(4);
    let bare = format!("/proc/{}/cmdline", place.read("bare-site-1").trim());
    sites[0].kill();
    assert_eq!(place.trainers().len(), 4);
    sites[0] = place.start("site kits/site-1");
    sites[0].logs("ran when this site was killed");
    serve.logs("round 0 lacks site-1");
    assert!(fs::read(bare).unwrap_or_default().is_empty());
    serve.signal(Signal::INT).ends_with(130);
    assert_eq!(place.trainers(), []);
    until("its lease has ended", || {
        place.ok("status kits/site-1")["leases"] == json!([])
    });
    assert_idle(&place);

    let mode = |name: &str| {
        place
            .path(&format!("kits/site-1/.fedferry/{name}"))
            .metadata()
            .unwrap()
            .permissions()
            .mode()
            & 0o777
    };
    assert_eq!(
        ["", "site.json", "leases", "scratch/status.sock"].map(mode),
        [0o700, 0o600, 0o600, 0o600]
    );
    let memory: Json =
        serde_json::from_str(&place.read("kits/site-1/.fedferry/site.json")).unwrap();
    sites[0].signal(Signal::TERM).ends_with(0);
    let (token, log) = (
        memory["credentials"]["__token__"].as_str().unwrap(),
        sites[0].log.clone() + &serve.log,
    );
    assert!(!log.contains("registered") && !log.contains(token), "{log}");
}

#[test]
fn a_site_s_golden_memory_opens_and_outlives_a_restart() {
    let place = Place::new();
    place.provision("tcp");
    place.write(
        "kits/site-1/.fedferry/site.json",
        include_str!("../golden/site-v1.json"),
    );
    let mut site = place.start("site kits/site-1");
    site.logs("dials");
    // Neither end has been reported, and that must not keep the site from a restart.
    place.write("kits/site-1/restart.fl", "");
    site.logs("dials");
    let jobs = place.ok("status kits/site-1")["jobs"].clone();
    assert_eq!([&jobs[0]["name"], &jobs[1]["name"]], ["ended", "ran"]);
    site.signal(Signal::TERM).ends_with(0);
    assert!(
        site.log.contains("a-1 has ended: the trainer exited")
            && site.log.contains("b-1 has ended: the site was killed")
    );
}

#[test]
fn a_process_with_the_golden_journal_s_mark_is_ended() {
    let place = Place::new();
    place.provision("tcp");
    crate::federation::give_a_gpu(&place, "site-1");
    let journal = xtask::root().join("crates/fedferry-resource/tests/golden/journal-v1");
    place.write("kits/site-1/.fedferry/leases", fs::read(journal).unwrap());
    let mut left = Command::new("sleep");
    let mut left = left
        .arg("100")
        .env("FEDFERRY_GROUP", "e1374f189484f0918afb5c20ab3db7c2")
        .process_group(0)
        .spawn()
        .unwrap();
    let _site = place.start("site kits/site-1");
    assert_eq!(left.wait().unwrap().signal(), Some(15));
}

#[test]
fn run_ends_the_trainers_of_a_site_that_is_killed() {
    let place = Place::new();
    place.job(1, STUBBORN, "");
    let mut run = place.start("run job.toml --limit idle=1");
    kill_process(place.pids(4)[1], Signal::KILL).unwrap();
    run.fails(&["has died"]);
    assert_eq!(place.trainers(), []);
}

#[test]
fn a_site_gives_up_a_job_whose_coordinator_stays_away() {
    let (place, mut sites) = federation("tcp");
    sites[0].signal(Signal::TERM).ends_with(0);
    sites[0] = place.start("site kits/site-1 --limit idle=1");
    place.job(1, r#"echo $$ >> "$PLACE/pids"; exec sleep 1000"#, ONE_GPU);
    let mut serve = place.start(&format!("{SERVE} --limit idle=1"));
    place.pids(2);
    serve.kill();
    sites[0].logs("it had no link to its server for 10s");
    assert_eq!(place.ok("status kits/site-1")["leases"], json!([]));
}

#[test]
fn with_min_sites_rounds_go_on_without_a_site_and_take_it_back() {
    let (place, mut sites) = federation("tcp");
    place.job(
        1_000_000,
        r#"exec "$ADD""#,
        &format!("min_sites = 1\n{ONE_GPU}"),
    );
    let mut serve = place.start(SERVE);
    for signal in [Signal::KILL, Signal::TERM] {
        serve.logs(": 2 sites");
        sites[1].signal(signal);
        serve.logs("left out site-3");
        until("it has ended", || sites[1].has_ended());
        sites[1] = place.start("site kits/site-3");
    }
    serve.logs(": 2 sites");
    serve.signal(Signal::INT).ends_with(130);
    assert_idle(&place);

    // Each round with both sites has each one's metric, although their batches were numbered afresh.
    let metrics = place.lines("out/metrics.jsonl");
    let rounds = place.lines("out/checkpoint/rounds.jsonl");
    let of_site_3 = metrics.iter().filter(|line| line["site"] == "site-3");
    let with_both = rounds
        .iter()
        .filter(|round| round["sites"] == json!(["site-1", "site-3"]));
    assert!(of_site_3.count() >= with_both.count().max(3));
}

#[test]
fn with_min_sites_a_refused_update_is_left_out_and_named() {
    let place = Place::new();
    place.job(
        1,
        r#"[ $FEDFERRY_SITE = site-1 ] && exec "$ADD"; exec "$ADD" 3e38"#,
        "min_sites = 1",
    );
    place.model("start.safetensors", &[0.0, 3e38]);
    let mut run = place.start("run job.toml --out out");
    assert_eq!(run.ends_with(0)["rounds"][0]["sites"], json!(["site-1"]));
    assert!(
        run.log
            .contains(r#"left out site-3: its update is refused: value 1 of "w" is inf"#),
        "{}",
        run.log
    );
    assert_eq!(place.values("out/model.safetensors"), [1.0, 3e38]);
}

#[test]
fn a_quick_bad_update_does_not_close_the_round_on_a_slow_good_one() {
    let place = Place::new();
    let slow = r#"until [ -e "$PLACE/go" ]; do sleep 0.1; done; exec "$ADD""#;
    place.job(
        1,
        &format!(r#"[ $FEDFERRY_SITE = site-3 ] && exec "$ADD" inf; {slow}"#),
        "min_sites = 1",
    );
    let mut run = place.start("run job.toml --out out");
    run.logs("the update of site-3 is refused; waiting");
    place.write("go", "");
    assert_eq!(run.ends_with(0)["rounds"][0]["sites"], json!(["site-1"]));
}

#[test]
fn a_result_s_upload_outlives_its_trainer_and_a_cut() {
    let (place, mut running) = (Place::new(), None);
    let relay = Relay::for_site(&place, "site-1", place.provision("tcp"));
    place.job_at_site_1(1, r#"echo $$ > "$PLACE/pids"; exec "$ADD""#, "");
    large_model(&place, "start.safetensors");
    relay.hold_at(SIZE * 16 / 10, || {
        running = Some([place.start(SERVE), place.start("site kits/site-1")])
    });
    kill_process(place.pids(1)[0], Signal::KILL).unwrap();
    until("the trainer is gone", || place.trainers().is_empty());
    relay.cut();
    running.unwrap()[0].ends_with(0);
    assert!(relay.carried() < 2 * SIZE + 16 * MIB, "{}", relay.carried());
    assert_eq!(place.values("out/model.safetensors")[..2], [2.0, 2.0]);
}

#[test]
fn what_was_logged_in_a_finished_round_outlives_a_crash_and_nothing_else_does() {
    let place = Place::new();
    place.job(1, r#"exec "$ADD""#, "");
    place.ok("run job.toml --out out");
    let line = |tag, round| {
        format!(
            r#"{{"site":"site-1","tag":"{tag}","value":1.0,"step":0,"round":{round},"time":1.0}}"#
        )
    };
    let tail = format!(
        "{}\n{}\n{}",
        line("redone", 1),
        line("afterwards", 0),
        &line("torn", 0)[..30]
    );
    place.write("out/metrics.jsonl", place.read("out/metrics.jsonl") + &tail);
    place.job(2, r#"exec "$ADD""#, "");
    place.ok("run job.toml --out out");
    let tag = |line: &str| serde_json::from_str::<Json>(line).unwrap()["tag"].clone();
    assert_eq!(
        place
            .read("out/metrics.jsonl")
            .lines()
            .map(tag)
            .collect::<Json>(),
        json!(["loss", "loss", "afterwards", "loss", "loss"])
    );
}

#[test]
fn a_failed_write_is_named_and_leaves_the_last_good_model() {
    let (place, _sites) = federation("tcp");
    let with_small_files =
        |arguments: &str| Running::start(&mut after("ulimit -f 1000", &place.command(arguments)));
    for rounds in [1, 2] {
        place.job(rounds, r#"exec "$ADD""#, "");
        place.model("start.safetensors", &[0.0; 400_000]);
        match rounds {
            1 => drop(place.ok(SERVE)),
            _ => with_small_files(SERVE).fails(&[
                "cannot write",
                "File too large",
                "after 1 round is kept",
            ]),
        }
    }
    with_small_files("average start.safetensors --out out/model-after-1.safetensors")
        .fails(&["cannot write", "File too large"]);
    let mut receive =
        with_small_files("receive tcp://127.0.0.1:0 --out out/model-after-1.safetensors");
    place.fails(
        &format!("send start.safetensors {}", receive.logs("listening on ")),
        &["File too large"],
    );
    receive.fails(&["cannot write out/model-after-1.safetensors"]);
    assert_eq!(
        place.values("out/model-after-1.safetensors"),
        [2.5; 400_000]
    );
    assert!(!place.path("out/model.safetensors").exists());
    place.ok(SERVE);
    assert_eq!(place.values("out/model.safetensors"), [5.0; 400_000]);
}

#[test]
fn limits_can_be_set_and_refuse_by_name() {
    let place = Place::new();
    place.job(1, r#"exec "$ADD""#, "");
    for (limit, words) in [
        ("app=100", "--limit app"),
        ("header=10", "10 bytes of header"),
        ("unclaimed=7", "limit of 7"),
    ] {
        place.fails(&format!("run job.toml --limit {limit}"), &[words]);
    }
    for limit in ["frame=1", "idle=1KiB", "frame=1MB", "fram=3MiB", "idle"] {
        place
            .start(&format!("run job.toml --limit {limit}"))
            .ends_with(2);
    }
}
