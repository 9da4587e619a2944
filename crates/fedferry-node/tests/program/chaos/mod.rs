//! A job whose coordinator, workflow, sites, trainers and links are killed at seeded moments. `cargo xtask chaos` runs more seeds.

mod experiments;
mod lost;
mod standing;

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rustix::process::{Signal, kill_process};
use serde_json::{Value as Json, json};

use crate::federation::{ONE_GPU, SERVE, give_a_gpu};
use crate::harness::{LONG, Place, Running, examples, gpu_0, until};
use crate::policy::{POLICY, approve_all};
use crate::relay::Relay;
use crate::studies::EVALUATE;
use crate::workflows::scaffold;

const SITES: [&str; 4] = ["site-1", "site-3", "site-4", "site-5"];
const ROUNDS: u32 = 10;
const AT_ONCE: usize = 4;
const SCHEMES: [&str; 3] = ["tcp", "http", "grpc"];

/// Made once for each scheme, since making the keys costs as much as a run.
#[derive(Default)]
struct Kits([OnceLock<Place>; SCHEMES.len()]);

impl Kits {
    /// Returns the port that the copies have.
    fn copy_into(&self, place: &Place, scheme: usize) -> u16 {
        let made = self.0[scheme].get_or_init(|| {
            let made = Place::new();
            made.ok(&format!(
                "provision kits --server 127.0.0.1:8002 --sites {} --scheme {} --no-approval",
                SITES.join(","),
                SCHEMES[scheme]
            ));
            made
        });
        let mut copy = Command::new("cp");
        xtask::run(copy.arg("-a").args([made.path("kits"), place.path("kits")])).unwrap();
        let port = xtask::free_port();
        let of_sites = SITES.map(|site| format!("kits/{site}/startup/fed_client.json"));
        let of_server = "kits/server/startup/fed_server.json".to_owned();
        for file in of_sites.into_iter().chain([of_server]) {
            place.edit(&file, ":8002", &format!(":{port}"));
        }
        port
    }
}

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

/// The bits of a job's features.
const OPTIMIZER: u64 = 1;
const PARTS: u64 = 2;
const EVALUATION: u64 = 4;
const SAMPLING: u64 = 8;
const SECURE: u64 = 16;
const CONFINED: u64 = 32;
const BITS: u64 = 64;
const MEDIAN: u64 = 128;
const KEEP: u64 = 256;
const ALL_FEATURES: u64 = 511;
/// It takes the place of the built-in rounds, and goes with only a few features.
const WORKFLOW: u64 = 512;
const STATE: u64 = 1024;
/// Site-1 has a privacy budget.
const LEDGER: u64 = 2048;
/// Site-1's trainer runs in an image.
const CONTAINER: u64 = 4096;

/// Seed 0 has no feature, and the next go through every other choice, those with the most features first.
fn features_of(seed: u64) -> u64 {
    let excluded = [
        SECURE | BITS,
        SECURE | MEDIAN,
        OPTIMIZER | MEDIAN,
        KEEP | BITS,
        KEEP | SECURE,
        KEEP | MEDIAN,
    ];
    let is_possible = |features: &u64| excluded.iter().all(|pair| features & pair != *pair);
    let mut choices: Vec<_> = (0..=ALL_FEATURES).filter(is_possible).collect();
    choices[1..].sort_by_key(|features| std::cmp::Reverse(features.count_ones()));
    choices[seed as usize % choices.len()]
}

/// Seed 0 has all that a workflow can have.
fn features_of_workflow(seed: u64) -> u64 {
    let choices = [SAMPLING, SECURE, CONFINED].into_iter().enumerate();
    let chosen = choices.filter(|(bit, _)| seed >> bit & 1 == 0);
    WORKFLOW + EVALUATION + chosen.map(|(_, feature)| feature).sum::<u64>()
}

/// Writes the job with these features, and the sites' policies.
fn write_job(place: &Place, features: u64, sites: &[&str]) {
    let with = |feature: u64, text: &str| {
        if features & feature != 0 {
            format!("{text}\n")
        } else {
            String::new()
        }
    };
    let keys = with(SAMPLING, &format!("sites_per_round = {}", sites.len() - 1))
        + &with(LEDGER, "datasets = ['heart']")
        + "restarts = 1";
    let tables = [
        // The best round is one in the middle.
        with(OPTIMIZER, "[strategy]\nname = 'fedadam'\nlearning_rate = 1"),
        with(PARTS, "[tensors]\nfrozen = ['body']\nlocal = ['head']"),
        with(EVALUATION, EVALUATE),
        with(SECURE, "[secure_aggregation]"),
        with(BITS, "[transfer]\nbits = 4"),
        with(KEEP, "[transfer]\nkeep = 0.03"),
        with(MEDIAN, "[strategy]\nname = 'median'"),
    ];
    let write = match features & WORKFLOW {
        0 => Place::study,
        _ => scaffold,
    };
    write(place, ROUNDS, &keys, &(tables.concat() + ONE_GPU));
    place.edit(
        "job.toml",
        "['site-1', 'site-3']",
        &json!(sites).to_string(),
    );
    let sandbox = format!(
        "[launcher]\nkind = 'sandbox'\nread = [{}]\nenv = ['PLACE', 'STUDY']",
        json!(examples())
    );
    place.write(
        POLICY,
        "approve = false\n".to_owned() + &with(CONFINED, &format!("metrics = ['*']\n{sandbox}")),
    );
    if features & CONTAINER != 0 {
        let launcher = crate::containers::launcher_for_examples();
        place.write(POLICY, format!("approve = false\n{launcher}"));
    }
    let counting = with(STATE, "counts_rounds = true");
    place.edit("job.toml", "[config]\n", &format!("[config]\n{counting}"));
    if features & LEDGER != 0 {
        place.write("records/heart.csv", "");
        let entry = format!(
            "[heart]\npath = {}\n",
            json!(place.path("records/heart.csv"))
        );
        let budget = "epsilon = 100\ndelta = 1e-5\nscores = true";
        for site in sites {
            let budget = if *site == SITES[0] { budget } else { "" };
            place.write(
                &format!("kits/{site}/local/datasets.toml"),
                entry.clone() + budget,
            );
        }
    }
}

/// What a job has ended with.
struct Outcome {
    /// By name.
    files: BTreeMap<String, Vec<u8>>,
    /// The site, tag and step of each metric, sorted.
    points: Vec<String>,
    /// Of site-1's privacy budget.
    spent: Option<f64>,
    /// How many faults struck before the end.
    struck: u64,
    /// Of every process that it had.
    logs: String,
}

impl Outcome {
    fn assert_same_as(&self, undisturbed: &Self) {
        let other_files: Vec<_> = self
            .files
            .keys()
            .filter(|name| self.files[*name] != undisturbed.files[*name])
            .collect();
        assert!(
            other_files.is_empty(),
            "{other_files:?} differ\n{}",
            self.logs
        );
        assert_eq!(self.points, undisturbed.points, "{}", self.logs);
        // A round that is done again is charged again, and none may go uncharged.
        assert!(self.spent >= undisturbed.spent, "{}", self.logs);
    }
}

fn run(kits: &Kits, seed: u64, features: u64, mut faults: u32) -> Outcome {
    let (place, mut dice, mut struck) = (Place::new(), fastrand::Rng::with_seed(seed), 0);
    let has = |feature: u64| features & feature != 0;
    let names = &SITES[..2 + usize::from(has(SECURE)) + usize::from(has(SAMPLING))];
    let port = kits.copy_into(&place, dice.usize(..SCHEMES.len()));
    let values: Vec<_> = (0..300_000)
        .map(|index| (index % 9973) as f32 / 7001.0)
        .collect();
    write_job(&place, features, names);
    let tensors = [("body", &[1.0][..]), ("head", &[2.0]), ("w", &values)];
    let unused = if has(WORKFLOW) { 2 } else { 0 };
    place.tensors("start.safetensors", &tensors[unused..]);
    let relay_for = |site: &&str| {
        give_a_gpu(&place, site);
        Relay::for_site(&place, site, port)
    };
    let relays: Vec<_> = names.iter().map(relay_for).collect();
    let start_site = |index: usize| place.start(&format!("site kits/{}", names[index]));
    let mut serve = place.start(SERVE);
    let mut sites: Vec<_> = (0..names.len()).map(start_site).collect();
    if has(LEDGER) {
        until("the app is approved", || approve_all(&place, SITES[0]) > 0);
    }
    let (began, mut logs) = (Instant::now(), String::new());
    let mut keep_log =
        |whose: &str, ended: &Running| logs += &format!("--- {whose}\n{}", ended.log);
    // Measured in traffic, so that faults fall anywhere in the job whatever the machine's speed.
    let (traffic, mut due) = (|| relays.iter().map(Relay::carried).sum::<u64>(), 0);
    loop {
        assert!(began.elapsed() < LONG, "the job does not finish");
        match serve.exit() {
            Some(exit) if exit.success() => break,
            Some(exit) => {
                // Of all the faults, only a killed trainer or workflow may fail the job.
                let was_killed = |it| {
                    serve
                        .log
                        .contains(&format!("the {it} was killed by signal 9"))
                };
                let is_due =
                    exit.code() == Some(1) && ["trainer", "workflow"].into_iter().any(was_killed);
                assert!(exit.signal() == Some(9) || is_due, "{exit}");
                keep_log("the coordinator", &serve);
                serve = place.start(SERVE);
            }
            None => {}
        }
        for (index, site) in sites.iter_mut().enumerate() {
            if has_stopped(site) {
                keep_log(names[index], site);
                *site = start_site(index);
            }
        }
        if due == 0 {
            // With `[transfer]`, next to nothing travels after the first model.
            let most = match features & (BITS | KEEP) {
                KEEP => 200_000,
                BITS => 1_000_000,
                _ => 20_000_000,
            };
            due = traffic()
                + [dice.u64(1..30_000), dice.u64(1..most), dice.u64(1..most)][dice.usize(..3)];
        }
        if faults > 0 && traffic() >= due {
            let which = dice.usize(..names.len());
            match dice.u32(..5) {
                0 => serve.kill(),
                1 => sites[which].kill(),
                2 => _ = sites[which].signal(Signal::TERM),
                3 => {
                    // A workflow is among them.
                    let chosen = dice.fork().choice(place.trainers());
                    _ = chosen.map(|pid| kill_process(pid, Signal::KILL));
                }
                _ => relays[which].cut(),
            }
            (faults, struck, due) = (faults - 1, struck + 1, 0);
        }
        thread::sleep(Duration::from_millis(2));
    }

    keep_log("the coordinator", &serve);
    for (index, site) in names.iter().enumerate() {
        until("the site runs and its GPU is free", || {
            if has_stopped(&mut sites[index]) {
                keep_log(site, &sites[index]);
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
    for (name, site) in names.iter().zip(&mut sites) {
        site.kill();
        assert!(has_stopped(site));
        keep_log(name, site);
    }
    let mut files = vec!["out/model.safetensors".to_owned()];
    if has(EVALUATION) {
        files.extend(["out/best_model.safetensors", "out/evaluation.jsonl"].map(String::from));
    }
    if has(OPTIMIZER) {
        files.push(format!(
            "out/checkpoint/optimizer-after-{ROUNDS}.safetensors"
        ));
    }
    if has(BITS | KEEP) {
        files.push(format!(
            "out/checkpoint/rounding-after-{ROUNDS}.safetensors"
        ));
    }
    let read = |name: &str| fs::read(place.path(name)).expect(name);
    let mut contents: BTreeMap<_, _> = files
        .iter()
        .map(|name| (name.clone(), read(name)))
        .collect();
    if has(PARTS) {
        for site in names {
            let folder = format!("kits/{site}/models/{}", place.study_id("out"));
            assert_eq!(place.list(&folder).len(), 1 + usize::from(has(EVALUATION)));
            for name in place.list(&folder) {
                contents.insert(
                    format!("{name} of {site}"),
                    read(&format!("{folder}/{name}")),
                );
            }
        }
    }
    let spent = place.ok("privacy kits/site-1")["datasets"][0]["spent"].as_f64();
    assert_eq!(spent > Some(0.0), has(LEDGER));
    Outcome {
        files: contents,
        spent,
        points: logged_points(&place, "out"),
        struck,
        logs,
    }
}

fn logged_points(place: &Place, out: &str) -> Vec<String> {
    let point = |line: &Json| format!("{} {} {}", line["site"], line["tag"], line["step"]);
    let mut points: Vec<_> = place
        .lines(&format!("{out}/metrics.jsonl"))
        .iter()
        .map(point)
        .collect();
    points.sort();
    assert!(
        points.len() >= 2 * ROUNDS as usize && points.is_sorted_by(|a, b| a < b),
        "{points:?}"
    );
    points
}

/// Runs `check` for the `usual` number of seeds, or for one in each `share` of those that the environment asks for.
/// It returns how many faults have struck.
fn for_each_seed(usual: u64, share: u64, check: impl Fn(u64) -> u64 + Sync) {
    let number = |name| env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let runs = number("FEDFERRY_CHAOS_RUNS").map_or(usual, |all| all.div_ceil(share));
    let first = number("FEDFERRY_CHAOS_SEED").unwrap_or(0);
    let next = AtomicU64::new(first);
    let struck = AtomicU64::new(0);
    let work = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
            .take_while(|seed| *seed < first + runs);
        let fails = |seed: &u64| {
            let check = || struck.fetch_add(check(*seed), Ordering::Relaxed);
            let is_same = thread::scope(|scope| scope.spawn(check).join()).is_ok();
            println!("seed {seed} {}", if is_same { "passes" } else { "fails" });
            !is_same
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

fn disturb(usual: u64, share: u64, features_of: fn(u64) -> u64) {
    let kits = Kits::default();
    let by_features = Mutex::new(BTreeMap::<u64, Arc<OnceLock<Outcome>>>::new());
    for_each_seed(usual, share, |seed| {
        let features = features_of(seed);
        let outcome = run(&kits, seed, features, 6);
        let undisturbed = Arc::clone(by_features.lock().unwrap().entry(features).or_default());
        outcome.assert_same_as(undisturbed.get_or_init(|| run(&kits, seed, features, 0)));
        outcome.struck
    });
}

#[test]
fn every_disturbed_run_ends_as_the_undisturbed_one() {
    disturb(2, 1, features_of);
}

#[test]
fn every_disturbed_workflow_ends_as_the_undisturbed_one() {
    disturb(1, 4, features_of_workflow);
}

#[test]
fn a_disturbed_run_keeps_its_trainers_states_and_charges_every_round() {
    disturb(1, 4, |seed| features_of(seed) | STATE | LEDGER);
}

#[test]
#[ignore = "it needs Apptainer; run `cargo xtask chaos`"]
fn every_disturbed_run_in_a_container_ends_as_the_undisturbed_one() {
    disturb(1, 10, |seed| {
        features_of(seed) & !CONFINED | STATE | CONTAINER
    });
}
