//! A sweep and an analysis on a standing server, whose submitter, server, sites and links are killed at seeded moments.

use std::os::unix::process::ExitStatusExt;
use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;

use super::for_each_seed;
use crate::harness::{LONG, Place, Running};
use crate::relay::Relay;
use crate::standing::serve;
use crate::studies::EVALUATE;

const SITES: [&str; 3] = ["site-1", "site-3", "site-4"];
const SWEEP: &str = "submit kits/ana job.toml --out sweep --sweep config.seed=0,1 --baselines";
/// Its two runs are alike. As a sweep, it goes on when its command is run again.
const ANALYSIS: &str = "submit kits/ana risk.toml --out risk --sweep deadline=600,900";
const REGRESSION: &str = "[analysis]\nkind = 'glm'\ndataset = 'heart'\nfamily = 'binomial'\noutcome = 'ill'\ncolumns = ['age']";

struct Federation {
    server: Running,
    sites: [Running; SITES.len()],
    relays: [Relay; SITES.len()],
    dice: fastrand::Rng,
    struck: u64,
    place: Place,
}

impl Federation {
    fn start(seed: u64) -> Self {
        let (place, port) = (Place::new(), xtask::free_port());
        place.ok(&format!(
            "provision kits --server 127.0.0.1:{port} --sites {} --researchers ana --no-approval",
            SITES.join(",")
        ));
        place.study(3, "", EVALUATE);
        place.edit("job.toml", "['site-1', 'site-3']", &format!("{SITES:?}"));
        let masks = ["", "[secure_aggregation]"][seed as usize % 2];
        let risk = format!("name = 'risk'\nsites = {SITES:?}\n{REGRESSION}\n{masks}");
        place.write("risk.toml", risk);
        for (index, site) in SITES.into_iter().enumerate() {
            let row = |row: usize| format!("{},{}\n", 30 + index + row % 50, row % 7 / 4);
            let rows: String = (0..200).map(row).collect();
            let table = format!("{site}.csv");
            place.write(&table, format!("age,ill\n{rows}"));
            let entry = format!("heart.path = {}", json!(place.path(&table)));
            place.write(&format!("kits/{site}/local/datasets.toml"), entry);
        }
        Self {
            relays: SITES.map(|site| Relay::for_site(&place, site, port)),
            server: serve(&place, ""),
            sites: SITES.map(|site| place.start(&format!("site kits/{site}"))),
            dice: fastrand::Rng::with_seed(seed),
            struck: 0,
            place,
        }
    }

    fn traffic(&self) -> u64 {
        self.relays.iter().map(Relay::carried).sum()
    }

    /// Runs `command` to its end. Each fault comes within `most` bytes of the one before.
    fn finish(&mut self, command: &str, mut faults: u32, most: u64) {
        let (began, mut submitter) = (Instant::now(), self.place.start(command));
        let mut due = self.traffic() + self.dice.u64(1..most);
        loop {
            assert!(began.elapsed() < 3 * LONG, "the jobs do not finish");
            match submitter.exit() {
                Some(exit) if exit.success() => return,
                Some(exit) => {
                    // A command that finds no server at its start says so at once.
                    let found_no_server = submitter.log.contains("error: cannot connect to");
                    assert!(exit.signal() == Some(9) || found_no_server, "{exit}");
                    submitter = self.place.start(command);
                }
                None => {}
            }
            if faults > 0 && self.traffic() >= due {
                self.strike(&mut submitter);
                faults -= 1;
                due = self.traffic() + self.dice.u64(1..most);
            }
            thread::sleep(Duration::from_millis(2));
        }
    }

    fn strike(&mut self, submitter: &mut Running) {
        let which = self.dice.usize(..SITES.len());
        match self.dice.u32(..4) {
            0 => submitter.kill(),
            1 => {
                self.server.kill();
                self.server = serve(&self.place, "");
            }
            2 => {
                self.sites[which].kill();
                self.sites[which] = self.place.start(&format!("site kits/{}", SITES[which]));
            }
            _ => self.relays[which].cut(),
        }
        self.struck += 1;
    }
}

/// Returns what its last commands print once nothing is missing, and how many faults have struck.
fn run(seed: u64, faults: u32) -> (Vec<serde_json::Value>, u64) {
    let mut federation = Federation::start(seed);
    federation.finish(SWEEP, faults, 150_000);
    federation.finish(ANALYSIS, faults, 60_000);
    let mut results = Vec::new();
    for (command, field) in [(SWEEP, "best"), (SWEEP, "cross_site"), (ANALYSIS, "result")] {
        let mut printed = federation.place.ok(command);
        for run in printed["runs"].as_array_mut().unwrap() {
            // Its path differs from run to run.
            run[field].as_object_mut().unwrap().remove("model");
            results.push(run[field].take());
        }
    }
    (results, federation.struck)
}

#[test]
fn a_disturbed_sweep_and_analysis_give_the_undisturbed_figures() {
    let undisturbed = [OnceLock::new(), OnceLock::new()];
    for_each_seed(1, 10, |seed| {
        let (results, struck) = run(seed, 4);
        let undisturbed = undisturbed[seed as usize % 2].get_or_init(|| run(seed, 0).0);
        assert_eq!(results, *undisturbed);
        struck
    });
}
