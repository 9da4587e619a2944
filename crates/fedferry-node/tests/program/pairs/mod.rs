//! Every two features in one job. It must end with the result that is worked out here, or be refused before it starts.
//! `cargo xtask pairs` runs them all, and CI a sample.

mod features;
mod server;

use std::sync::{Mutex, OnceLock};
use std::{env, fs, thread};

use serde_json::{Value as Json, json};

use crate::cluster::Cluster;
use crate::federation::SERVE;
use crate::harness::{Place, Running, examples, until};
use crate::policy::{POLICY, approve_all};
use crate::standing::serve;
use features::{Feature, Pair, Text};
use server::Server;

const SITES: [&str; 4] = ["site-1", "site-3", "site-4", "site-5"];
const ROUNDS: u32 = 3;
/// Enough for `bits` to round them.
const VALUES: usize = 10_000;
const AT_ONCE: usize = 3;

impl Pair {
    /// With `keep`, every other value is too large to change, so that all changes are among the half that is sent.
    fn odd_value(&self) -> f32 {
        if self.has("keep") { 1e30 } else { 0.0 }
    }

    fn write_job(&self, place: &Place) {
        let keys = self.text(Text::JobKey);
        let tables = self.text(Text::JobTable);
        let config = self.text(Text::Config);
        if self.has("analysis") {
            let config = match config.is_empty() {
                true => config,
                false => format!("[config]\n{config}"),
            };
            // Its app would be refused first.
            let keys = keys.replace("app = 'app'\n", "");
            let head = format!("name = 'test'\nsites = {SITES:?}\n");
            return place.write("job.toml", head + &keys + &tables + &config);
        }
        place.study(ROUNDS, &keys, &(tables + "[site_config.site-4]\nadd = 2"));
        place.edit("job.toml", "['site-1', 'site-3']", &format!("{SITES:?}"));
        place.edit("job.toml", "[config]\n", &format!("[config]\n{config}"));
        let values = Vec::from_iter([0.0, self.odd_value()].into_iter().cycle().take(VALUES));
        place.tensors(
            "start.safetensors",
            &[("body", &[1.0]), ("head", &[2.0]), ("w", &values)],
        );
        if self.has("workflow") {
            fs::create_dir(place.path("app")).unwrap();
            let program = examples().join("study_trainer");
            fs::copy(program, place.path("app/study_trainer")).unwrap();
        }
    }

    /// Site-1 has the policy and the budget. Each site's mean age is ten years above that of the one before.
    fn write_kits(&self, place: &Place) {
        place.ok(&format!(
            "provision kits --server 127.0.0.1:{} --sites {} --researchers ana --no-approval",
            xtask::free_port(),
            SITES.join(",")
        ));
        let mut policy = self.text(Text::PolicyKey) + &self.text(Text::PolicyTable);
        if !self.has("approve") {
            policy.insert_str(0, "approve = false\n");
        }
        place.write(POLICY, policy);
        place.write("kits/server/local/policy.toml", "workflows = ['ana']");
        for (index, site) in SITES.into_iter().enumerate() {
            let ages: String = (0..41)
                .map(|row| format!("{}\n", 10 * index + row))
                .collect();
            let table = format!("records/{site}.csv");
            place.write(&table, format!("age\n{ages}"));
            let mut entry = format!("[heart]\npath = {}\n", json!(place.path(&table)));
            if index == 0 && self.has("ledger") {
                entry += "epsilon = 8\ndelta = 1e-5";
            }
            place.write(&format!("kits/{site}/local/datasets.toml"), entry);
        }
    }

    /// The arguments of `submit`, if the job is for a standing server.
    fn submission(&self) -> Option<String> {
        let mut flags = self.text(Text::Flag);
        if self.has("analysis") {
            flags = flags.replace("config.seed=0,1", "deadline=600,900");
        }
        let command = format!("submit kits/ana job.toml --out out {flags}");
        (!flags.is_empty()).then(|| Vec::from_iter(command.split_whitespace()).join(" "))
    }

    /// Returns whether it has run.
    fn check(&self, cluster: &OnceLock<Cluster>) -> bool {
        let place = Place::new();
        self.write_kits(&place);
        self.write_job(&place);
        let submission = self.submission();
        let _server = submission.as_ref().map(|_| serve(&place, ""));
        let _sites = SITES.map(|site| {
            let mut command = place.command(&format!("site kits/{site}"));
            if self.has("slurm") {
                cluster.get_or_init(Cluster::start).give_to(&mut command);
            }
            Running::start(&mut command)
        });
        let mut job = place.start(submission.as_deref().unwrap_or(SERVE));
        until("the job ends", || {
            if self.has("approve") || self.has("ledger") {
                approve_all(&place, "site-1");
            }
            job.has_ended()
        });
        if !place.path("out").exists() {
            self.check_refusal(&place, &job.ends_with(1));
            return false;
        }
        let result = job.ends_with(0);
        if self.has("sweep") {
            let runs = result["runs"].as_array().unwrap();
            assert_eq!(runs.len(), 2);
            for (seed, run) in runs.iter().enumerate() {
                let id = run["id"].as_str().unwrap();
                let fetched = place.ok(&format!("fetch kits/ana {id} --out {id}"));
                self.check_result(&place, &fetched, seed as f64);
                assert_eq!(run["cross_site"].is_object(), self.has("baselines"));
            }
        } else {
            self.check_result(&place, &result, 0.0);
            assert_eq!(result["cross_site"].is_object(), self.has("baselines"));
        }
        true
    }

    fn check_refusal(&self, place: &Place, result: &Json) {
        let error = result["error"].as_str().unwrap();
        let is_named = |it: &Feature| error.contains(it.name) || error.contains(it.kind);
        assert!(self.0.iter().all(is_named), "{error}");
        let record = fs::read_to_string(place.path("kits/site-3/audit.jsonl"));
        assert!(!record.unwrap_or_default().contains("start_job"));
    }

    fn check_result(&self, place: &Place, result: &Json, seed: f64) {
        if self.has("analysis") {
            assert_eq!(result["result"]["pooled"]["age"]["mean"], 35.0);
            return;
        }
        let rounds = result["rounds"].as_array().unwrap();
        assert_eq!(rounds.len(), ROUNDS as usize);
        let mut server = Server::default();
        for round in rounds {
            let sites = round["sites"].as_array().unwrap();
            assert_eq!(sites.len(), if self.has("sampling") { 3 } else { 4 });
            server.step(self, seed, sites.iter().map(|it| it.as_str().unwrap()));
        }
        self.check_model(place, result["model"].as_str().unwrap(), server.value);
        assert_eq!(result["best"].is_object(), self.has("evaluate"));
        if self.has("ledger") {
            let spent = &place.ok("privacy kits/site-1")["datasets"][0]["spent"];
            assert!(spent.as_f64().unwrap() > 0.0);
        }
    }

    fn check_model(&self, place: &Place, file: &str, gain: f64) {
        // With `bits`, what is still carried is at most a 256th of a round's change, as all values change alike.
        let is_rounded = self.has("bits") || self.has("keep");
        let share = if is_rounded { 0.01 } else { 1e-5 };
        let starts = [0.0, f64::from(self.odd_value())].into_iter().cycle();
        for (value, start) in place.values(file).into_iter().zip(starts) {
            let expected = start + gain;
            assert!(
                (f64::from(value) / expected - 1.0).abs() < share,
                "{value} is not {expected}"
            );
        }
        let model = fedferry_tensor::Model::open(&place.path(file)).unwrap();
        for (name, first) in [("body", 1f32), ("head", 2.0)] {
            let is_kept = model.read(name).unwrap() == first.to_le_bytes();
            assert_eq!(is_kept, self.has("train") || self.has("local"), "{name}");
        }
    }
}

fn check_each(pairs: Vec<Pair>) {
    let every = env::var("FEDFERRY_PAIRS_EVERY").map_or(43, |text| text.parse().unwrap());
    let waiting = Mutex::new(pairs.into_iter().step_by(every));
    let (cluster, outcomes) = (OnceLock::new(), Mutex::new(Vec::new()));
    let next = || waiting.lock().unwrap().next();
    let work = || {
        while let Some(pair) = next() {
            let names = format!("{} with {}", pair.0[0].name, pair.0[1].name);
            let outcome = thread::scope(|scope| {
                let named = thread::Builder::new().name(names.clone());
                named
                    .spawn_scoped(scope, || pair.check(&cluster))
                    .unwrap()
                    .join()
            });
            outcomes.lock().unwrap().push((outcome.ok(), names));
        }
    };
    thread::scope(|scope| (0..AT_ONCE).for_each(|_| drop(scope.spawn(work))));
    let outcomes = outcomes.into_inner().unwrap();
    let with = |wanted: Option<bool>| {
        let those = outcomes.iter().filter(|(outcome, _)| *outcome == wanted);
        those.map(|(_, pair)| pair).collect::<Vec<_>>()
    };
    let refused = with(Some(false));
    println!(
        "{} pairs work, and {} are refused: {refused:?}",
        with(Some(true)).len(),
        refused.len()
    );
    assert!(with(None).is_empty(), "these pairs fail: {:?}", with(None));
}

#[test]
fn each_pair_of_features_works_or_is_refused_before_the_job_starts() {
    check_each(features::pairs());
}

#[test]
#[ignore = "it needs Apptainer; run `cargo xtask pairs`"]
fn each_feature_works_in_a_container() {
    check_each(features::pairs_with_container());
}
