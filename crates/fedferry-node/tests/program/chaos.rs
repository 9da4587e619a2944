//! A job whose coordinator, sites, trainers and links are killed at seeded moments. `cargo xtask chaos` runs more seeds.

use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rustix::process::{Signal, kill_process};
use serde_json::Value as Json;

use crate::federation::{ONE_GPU, SERVE, give_a_gpu};
use crate::harness::{LONG, Place, Running, gpu_0, until};
use crate::relay::Relay;
use crate::studies::EVALUATE;

const SITES: [&str; 2] = ["site-1", "site-3"];
const ROUNDS: u32 = 10;
/// The best round is one in the middle.
const STUDY: &str = "[strategy]\nname = 'fedadam'\nlearning_rate = 1\n[tensors]\nfrozen = ['body']\nlocal = ['head']";
const AT_ONCE: usize = 4;

/// Whether a site has ended, which it may do only by one of the test's signals.
fn has_stopped(site: &mut Running) -> bool {
    let Some(exit) = site.exit() else {
        return false;
    };
    assert!(
        exit.success() || matches!(exit.signal(), Some(9 | 15)),
        "{exit}"
    );
    true
}

/// Every other seed runs a study, with an optimiser, evaluation, and frozen and local tensors.
fn is_study(seed: u64) -> bool {
    seed % 2 == 1
}

/// Returns the files that the job ends with, and how many faults struck before it did.
fn run(seed: u64, mut faults: u32) -> (Vec<Vec<u8>>, u64) {
    let (place, mut dice, mut struck) = (Place::new(), fastrand::Rng::with_seed(seed), 0);
    let port = place.provision(["tcp", "http", "grpc"][dice.usize(..3)]);
    let values: Vec<_> = (0..300_000)
        .map(|index| (index % 9973) as f32 / 7001.0)
        .collect();
    if is_study(seed) {
        place.study(
            ROUNDS,
            "restarts = 1",
            &format!("{ONE_GPU}\n{EVALUATE}{STUDY}"),
        );
        place.tensors(
            "start.safetensors",
            &[("body", &[1.0]), ("head", &[2.0]), ("w", &values)],
        );
    } else {
        place.job(ROUNDS, r#"exec "$ADD""#, ONE_GPU);
        place.model("start.safetensors", &values);
    }
    let relays = SITES.map(|site| {
        give_a_gpu(&place, site);
        Relay::for_site(&place, site, port)
    });
    let start_site = |index: usize| place.start(&format!("site kits/{}", SITES[index]));
    let (mut serve, mut sites, began) =
        (place.start(SERVE), [0, 1].map(start_site), Instant::now());
    // Measured in traffic, so that faults fall anywhere in the job whatever the machine's speed.
    let (traffic, mut due) = (|| relays.iter().map(Relay::carried).sum::<u64>(), 0);
    loop {
        assert!(began.elapsed() < LONG, "the job does not finish");
        match serve.exit() {
            Some(exit) if exit.success() => break,
            Some(exit) => {
                // Of all the faults, only a killed trainer may fail the job.
                let is_trainer = exit.code() == Some(1)
                    && serve.log.contains("the trainer was killed by signal 9");
                assert!(exit.signal() == Some(9) || is_trainer, "{exit}");
                serve = place.start(SERVE);
            }
            None => {}
        }
        for (index, site) in sites.iter_mut().enumerate() {
            if has_stopped(site) {
                *site = start_site(index);
            }
        }
        if due == 0 {
            due = traffic()
                + [
                    dice.u64(1..30_000),
                    dice.u64(1..20_000_000),
                    dice.u64(1..20_000_000),
                ][dice.usize(..3)];
        }
        if faults > 0 && traffic() >= due {
            let which = dice.usize(..2);
            match dice.u32(..5) {
                0 => serve.kill(),
                1 => sites[which].kill(),
                2 => _ = sites[which].signal(Signal::TERM),
                3 => {
                    _ = place
                        .trainers()
                        .get(which)
                        .map(|pid| kill_process(*pid, Signal::KILL))
                }
                _ => relays[which].cut(),
            }
            (faults, struck, due) = (faults - 1, struck + 1, 0);
        }
        thread::sleep(Duration::from_millis(2));
    }

    for (index, site) in SITES.iter().enumerate() {
        until("the site runs and its GPU is free", || {
            if has_stopped(&mut sites[index]) {
                sites[index] = start_site(index);
            }
            let status = place
                .command(&format!("status kits/{site}"))
                .output()
                .unwrap()
                .stdout;
            serde_json::from_slice::<Json>(&status).unwrap()["free"] == gpu_0()
        });
    }
    assert_eq!(place.trainers(), []);
    for site in &mut sites {
        site.kill();
        assert!(has_stopped(site));
    }
    check_metrics(
        &place,
        if is_study(seed) {
            &["train", "validate"]
        } else {
            &["loss"]
        },
    );
    let mut names = vec!["out/model.safetensors".to_owned()];
    if is_study(seed) {
        names.extend(["out/best_model.safetensors", "out/evaluation.jsonl"].map(String::from));
        names.push(format!(
            "out/checkpoint/optimizer-after-{ROUNDS}.safetensors"
        ));
        names.extend(SITES.map(|site| place.job_folder(site) + "/model.safetensors"));
    }
    (
        names
            .iter()
            .map(|name| fs::read(place.path(name)).expect(name))
            .collect(),
        struck,
    )
}

/// Each site has logged each tag once for each round.
fn check_metrics(place: &Place, tags: &[&str]) {
    let point = |line: &Json| format!("{} {} {}", line["site"], line["tag"], line["step"]);
    let mut points: Vec<_> = place.lines("out/metrics.jsonl").iter().map(point).collect();
    points.sort();
    let mut expected = Vec::new();
    for site in SITES {
        for tag in tags {
            expected.extend((0..ROUNDS).map(|step| format!("{site:?} {tag:?} {step}")));
        }
    }
    assert_eq!(points, expected);
}

#[test]
fn every_disturbed_run_ends_as_the_undisturbed_one() {
    let number = |name, usual| env::var(name).map_or(usual, |text| text.parse().unwrap());
    let (runs, first) = (
        number("FEDFERRY_CHAOS_RUNS", 2),
        number("FEDFERRY_CHAOS_SEED", 0),
    );
    let expected = [0, 1].map(|seed| run(seed, 0).0);
    let next = AtomicU64::new(first);
    let struck = AtomicU64::new(0);
    let work = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
            .take_while(|seed| *seed < first + runs);
        let fails = |seed: &u64| {
            let outcome = thread::scope(|scope| scope.spawn(|| run(*seed, 6)).join());
            !outcome.is_ok_and(|(files, faults)| {
                struck.fetch_add(faults, Ordering::Relaxed);
                files == expected[usize::from(is_study(*seed))]
            })
        };
        seeds.filter(fails).collect::<Vec<_>>()
    };
    let failed = thread::scope(|scope| {
        [(); AT_ONCE]
            .map(|()| scope.spawn(work))
            .map(|worker| worker.join().unwrap())
    });
    assert_eq!(
        failed.concat(),
        [0; 0],
        "these seeds fail; repeat one with `cargo xtask chaos 1 SEED`"
    );
    assert!(struck.load(Ordering::Relaxed) >= runs);
    println!("{runs} runs with {struck:?} faults in all gave the undisturbed files");
}
