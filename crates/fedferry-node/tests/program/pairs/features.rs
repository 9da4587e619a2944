//! The features, and each two of them.

use serde_json::json;

use crate::harness::examples;
use crate::studies::EVALUATE;

/// Where a feature's text goes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Text {
    JobKey,
    JobTable,
    Config,
    PolicyKey,
    PolicyTable,
    /// After `submit`, so the job runs on a standing server.
    Flag,
}

#[derive(Clone)]
pub(super) struct Feature {
    /// Two of one kind exclude each other.
    pub(super) kind: &'static str,
    pub(super) name: &'static str,
    place: Text,
    text: String,
}

fn feature(kind: &'static str, name: &'static str, place: Text, text: &str) -> Feature {
    Feature {
        kind,
        name,
        place,
        text: text.into(),
    }
}

#[rustfmt::skip]
fn features() -> Vec<Feature> {
    use Text::*;
    let strategy = |name, more| feature("strategy", name, JobTable, &format!("[strategy]\nname = '{name}'\n{more}"));
    let sandbox = format!("[launcher]\nkind = 'sandbox'\nread = [{}]\nenv = ['STUDY']", json!(examples()));
    let workflow = "app = 'app'\nworkflow = ['/bin/sh', '-c', 'exec ./study_trainer workflow']";
    vec![
        strategy("fedavgm", ""),
        strategy("fedadam", ""),
        strategy("fedyogi", ""),
        strategy("fedadagrad", ""),
        strategy("median", ""),
        strategy("trimmed_mean", "trim = 0.25"),
        feature("tensors", "train", JobTable, "[tensors]\ntrain = ['w']"),
        feature("tensors", "local", JobTable, "[tensors]\nfrozen = ['body']\nlocal = ['head']"),
        feature("evaluate", "evaluate", JobTable, EVALUATE),
        feature("sites_per_round", "sampling", JobKey, "sites_per_round = 3"),
        feature("transfer", "bits", JobTable, "[transfer]\nbits = 8"),
        feature("transfer", "bits", JobTable, "[transfer]\nbits = 4"),
        feature("transfer", "keep", JobTable, "[transfer]\nkeep = 0.5"),
        feature("secure", "secure", JobTable, "[secure_aggregation]"),
        feature("launcher", "sandbox", PolicyTable, &sandbox),
        feature("launcher", "slurm", PolicyTable, "[launcher]\nkind = 'slurm'"),
        feature("approve", "approve", PolicyKey, "approve = true"),
        feature("metrics", "metrics", PolicyKey, "metrics = ['distance']"),
        feature("server", "standing", Flag, ""),
        feature("server", "sweep", Flag, "--sweep config.seed=0,1"),
        feature("baselines", "baselines", Flag, "--baselines"),
        feature("workflow", "workflow", JobKey, workflow),
        feature("config", "state", Config, "counts_rounds = true"),
        feature("datasets", "ledger", JobKey, "datasets = ['heart']"),
        feature("analysis", "analysis", JobTable, "[analysis]\nkind = 'describe'\ndataset = 'heart'\ncolumns = ['age']"),
    ]
}

pub(super) struct Pair(pub(super) [Feature; 2]);

fn pairs_of<'a>(first: &'a Feature, others: &'a [Feature]) -> impl Iterator<Item = Pair> + 'a {
    let seconds = others.iter().filter(|second| second.kind != first.kind);
    seconds.map(|second| Pair([first.clone(), second.clone()]))
}

pub(super) fn pairs() -> Vec<Pair> {
    let all = features();
    let with_later = |index: usize| pairs_of(&all[index], &all[index..]);
    (0..all.len()).flat_map(with_later).collect()
}

pub(super) fn pairs_with_container() -> Vec<Pair> {
    let launcher = crate::containers::launcher_for_examples();
    let container = feature("launcher", "apptainer", Text::PolicyTable, &launcher);
    pairs_of(&container, &features()).collect()
}

impl Pair {
    pub(super) fn has(&self, name: &str) -> bool {
        self.0.iter().any(|feature| feature.name == name)
    }

    pub(super) fn text(&self, place: Text) -> String {
        let there = self.0.iter().filter(|feature| feature.place == place);
        there.map(|feature| format!("{}\n", feature.text)).collect()
    }

    pub(super) fn strategy(&self) -> &str {
        let chosen = self.0.iter().find(|feature| feature.kind == "strategy");
        chosen.map_or("fedavg", |feature| feature.name)
    }
}
