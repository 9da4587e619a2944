//! Every two features in one job. It must end with the model that is worked out here, or be refused before it starts.
//! `cargo xtask pairs` runs them all, and CI a sample.

use std::env;
use std::path::Path;
use std::sync::{Mutex, OnceLock};
use std::thread;

use serde_json::{Value as Json, json};

use crate::cluster::Cluster;
use crate::federation::SERVE;
use crate::harness::{Place, Running};

const SITES: [&str; 4] = ["site-1", "site-3", "site-4", "site-5"];
const ROUNDS: u32 = 3;
/// Enough for `bits` to round them.
const VALUES: usize = 10_000;
const AT_ONCE: usize = 3;

/// Where a feature's text goes.
#[derive(Clone, Copy, PartialEq)]
enum Text {
    JobKey,
    JobTable,
    PolicyKey,
    PolicyTable,
}

#[derive(Clone)]
struct Feature {
    /// Two of one kind exclude each other.
    kind: &'static str,
    name: &'static str,
    place: Text,
    text: String,
}

fn features() -> Vec<Feature> {
    use Text::*;
    let feature = |kind, name, place, text: &str| Feature {
        kind,
        name,
        place,
        text: text.into(),
    };
    let strategy = |name| {
        feature(
            "strategy",
            name,
            JobTable,
            &format!("[strategy]\nname = '{name}'"),
        )
    };
    let examples = Path::new(env!("CARGO_BIN_EXE_fedferry")).with_file_name("examples");
    let sandbox = format!(
        "[launcher]\nkind = 'sandbox'\nread = [{}]\nenv = ['STUDY']",
        json!(examples)
    );
    vec![
        strategy("fedavgm"),
        strategy("fedadam"),
        strategy("fedyogi"),
        strategy("fedadagrad"),
        strategy("median"),
        feature(
            "strategy",
            "trimmed_mean",
            JobTable,
            "[strategy]\nname = 'trimmed_mean'\ntrim = 0.25",
        ),
        feature("tensors", "train", JobTable, "[tensors]\ntrain = ['w']"),
        feature(
            "tensors",
            "local",
            JobTable,
            "[tensors]\nfrozen = ['body']\nlocal = ['head']",
        ),
        feature("evaluate", "evaluate", JobTable, crate::studies::EVALUATE),
        feature("sampling", "sampling", JobKey, "sites_per_round = 3"),
        feature("bits", "bits", JobTable, "[transfer]\nbits = 8"),
        feature("bits", "bits", JobTable, "[transfer]\nbits = 4"),
        feature("bits", "keep", JobTable, "[transfer]\nkeep = 0.5"),
        feature(
            "secure",
            "secure_aggregation",
            JobTable,
            "[secure_aggregation]",
        ),
        feature("launcher", "sandbox", PolicyTable, &sandbox),
        feature(
            "launcher",
            "slurm",
            PolicyTable,
            "[launcher]\nkind = 'slurm'",
        ),
        feature("approve", "approve", PolicyKey, "approve = true"),
        feature("metrics", "metrics", PolicyKey, "metrics = ['distance']"),
    ]
}

struct Pair([Feature; 2]);

fn pairs() -> Vec<Pair> {
    let all = features();
    let with_later = |(index, first): (usize, &Feature)| {
        let later = all[index..]
            .iter()
            .filter(|second| second.kind != first.kind);
        later
            .map(|second| Pair([first.clone(), second.clone()]))
            .collect::<Vec<_>>()
    };
    all.iter().enumerate().flat_map(with_later).collect()
}

impl Pair {
    fn has(&self, name: &str) -> bool {
        self.0.iter().any(|feature| feature.name == name)
    }

    fn text(&self, place: Text) -> String {
        let there = self.0.iter().filter(|feature| feature.place == place);
        there.map(|feature| format!("{}\n", feature.text)).collect()
    }

    fn strategy(&self) -> &str {
        let chosen = self.0.iter().find(|feature| feature.kind == "strategy");
        chosen.map_or("fedavg", |feature| feature.name)
    }

    /// With `keep`, every other value is too large to change, so that all changes are among the half that is sent.
    fn odd_value(&self) -> f32 {
        if self.has("keep") { 1e30 } else { 0.0 }
    }

    /// Returns whether it has run. Site-1 has the policy.
    fn check(&self, cluster: &OnceLock<Cluster>) -> bool {
        let place = Place::new();
        place.ok(&format!(
            "provision kits --server 127.0.0.1:{} --sites {} --no-approval",
            xtask::free_port(),
            SITES.join(",")
        ));
        place.study(
            ROUNDS,
            &self.text(Text::JobKey),
            &(self.text(Text::JobTable) + "[site_config.site-4]\nadd = 2"),
        );
        place.edit(
            "job.toml",
            "['site-1', 'site-3']",
            &json!(SITES).to_string(),
        );
        let mut values = [0.0; VALUES];
        values
            .iter_mut()
            .skip(1)
            .step_by(2)
            .for_each(|it| *it = self.odd_value());
        place.tensors(
            "start.safetensors",
            &[("body", &[1.0]), ("head", &[2.0]), ("w", &values)],
        );
        let mut policy = self.text(Text::PolicyKey) + &self.text(Text::PolicyTable);
        if !policy.contains("approve") {
            policy.insert_str(0, "approve = false\n");
        }
        place.write(crate::policy::POLICY, policy);
        let _sites = SITES.map(|site| {
            let mut command = place.command(&format!("site kits/{site}"));
            if self.has("slurm") {
                cluster.get_or_init(Cluster::start).give_to(&mut command);
            }
            Running::start(&mut command)
        });
        let mut serve = place.start(SERVE);
        if self.has("approve") {
            serve.logs("site-1 is waiting for approval");
            let waiting = place.ok("review kits/site-1")["waiting"].take();
            place.ok(&format!(
                "approve kits/site-1 {}",
                waiting[0]["hash"].as_str().unwrap()
            ));
        }
        crate::harness::until("the job ends", || serve.has_ended());
        if !place.path("out").exists() {
            serve.fails(&self.0.each_ref().map(|feature| feature.name));
            return false;
        }
        let result = serve.ends_with(0);
        self.check_model(&place, result["rounds"].as_array().unwrap());
        assert_eq!(result["best"].is_object(), self.has("evaluate"));
        true
    }

    fn check_model(&self, place: &Place, rounds: &[Json]) {
        assert_eq!(rounds.len(), ROUNDS as usize);
        let mut server = Server::default();
        for round in rounds {
            let sites = round["sites"].as_array().unwrap();
            assert_eq!(sites.len(), if self.has("sampling") { 3 } else { 4 });
            server.step(
                self.strategy(),
                sites.iter().map(|site| site.as_str().unwrap()),
            );
        }
        // With `bits`, what is still carried is at most a 256th of a round's change, as all values change alike.
        let is_rounded = self.has("bits") || self.has("keep");
        let share = if is_rounded { 0.01 } else { 1e-5 };
        let starts = [0.0, f64::from(self.odd_value())].into_iter().cycle();
        for (value, start) in place
            .values("out/model.safetensors")
            .into_iter()
            .zip(starts)
        {
            let expected = start + server.value;
            assert!(
                (f64::from(value) / expected - 1.0).abs() < share,
                "{value} is not {expected}"
            );
        }
        let model = fedferry_tensor::Model::open(&place.path("out/model.safetensors")).unwrap();
        for (name, first) in [("body", 1f32), ("head", 2.0)] {
            let is_kept = model.read(name).unwrap() == first.to_le_bytes();
            assert_eq!(is_kept, self.has("train") || self.has("local"), "{name}");
        }
    }
}

/// The manual's formulas, for one value.
#[derive(Default)]
struct Server {
    value: f64,
    momentum: f64,
    variance: f64,
}

impl Server {
    fn step<'a>(&mut self, strategy: &str, sites: impl Iterator<Item = &'a str>) {
        let change_and_weight = |site| match site {
            "site-3" => (3.0, 3.0),
            "site-4" => (2.0, 1.0),
            _ => (1.0, 1.0),
        };
        let mut results: Vec<(f64, f64)> = sites.map(change_and_weight).collect();
        results.sort_by(|a, b| a.0.total_cmp(&b.0));
        let total: f64 = results.iter().map(|(_, weight)| weight).sum();
        let mean = results
            .iter()
            .map(|(change, weight)| change * weight)
            .sum::<f64>()
            / total;
        let middle = |dropped: usize| {
            let kept = &results[dropped..results.len() - dropped];
            kept.iter().map(|(change, _)| change).sum::<f64>() / kept.len() as f64
        };
        let square = mean * mean;
        self.value += match strategy {
            "median" | "trimmed_mean" => middle(1),
            "fedavgm" => {
                self.momentum = 0.9 * self.momentum + mean;
                self.momentum
            }
            "fedadam" => self.adapt(0.9, mean, 0.99 * self.variance + 0.01 * square),
            "fedyogi" => self.adapt(
                0.9,
                mean,
                self.variance - 0.01 * square * (self.variance - square).signum(),
            ),
            "fedadagrad" => self.adapt(0.0, mean, self.variance + square),
            _ => mean,
        };
    }

    fn adapt(&mut self, beta1: f64, mean: f64, variance: f64) -> f64 {
        self.momentum = beta1 * self.momentum + (1.0 - beta1) * mean;
        self.variance = variance;
        0.01 * self.momentum / (variance.sqrt() + 0.001)
    }
}

#[test]
fn each_pair_of_features_works_or_is_refused_before_the_job_starts() {
    let every = env::var("FEDFERRY_PAIRS_EVERY").map_or(31, |text| text.parse().unwrap());
    let waiting = Mutex::new(pairs().into_iter().step_by(every));
    let (cluster, outcomes) = (OnceLock::new(), Mutex::new(Vec::new()));
    let next = || waiting.lock().unwrap().next();
    let work = || {
        while let Some(pair) = next() {
            let outcome = thread::scope(|scope| scope.spawn(|| pair.check(&cluster)).join());
            outcomes
                .lock()
                .unwrap()
                .push((outcome.ok(), pair.0.map(|feature| feature.text)));
        }
    };
    thread::scope(|scope| (0..AT_ONCE).for_each(|_| drop(scope.spawn(work))));
    let outcomes = outcomes.into_inner().unwrap();
    let with = |wanted: Option<bool>| {
        let those = outcomes.iter().filter(|(outcome, _)| *outcome == wanted);
        those.map(|(_, pair)| pair).collect::<Vec<_>>()
    };
    assert!(with(None).is_empty(), "these pairs fail: {:#?}", with(None));
    println!(
        "{} pairs work, and these are refused: {:#?}",
        with(Some(true)).len(),
        with(Some(false))
    );
}
