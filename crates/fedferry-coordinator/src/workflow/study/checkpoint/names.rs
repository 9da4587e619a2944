//! The names of the files in an output folder.

use std::path::{Path, PathBuf};

use fedferry_job::support::files;

pub(super) use fedferry_job::support::names::{BEST_MODEL as BEST, MODEL};

pub(super) const MODEL_FOLDER: &str = "model";
pub(super) const BEST_FOLDER: &str = "best_model";
/// The whole model of a job that has stopped, if its checkpoint holds only a small part.
pub(super) const LATEST: &str = "latest_model.safetensors";
pub(super) const EVALUATION: &str = "evaluation.jsonl";
/// Those of an analysis.
pub(super) const RESULT: &str = "result.json";
pub(super) const RESULT_TABLE: &str = "result.csv";
pub(super) const CHECKPOINT: &str = "checkpoint";
/// Among baselines, the name of the model that the sites have trained together.
pub(crate) const FEDERATED: &str = "federated";
/// An empty file in the folder that holds a sweep's runs.
pub(crate) const SWEEP_MARK: &str = ".fedferry-sweep";

// These are in `checkpoint`.
pub(super) const STATE: &str = "state.json";
pub(super) const HISTORY: &str = "settings.json";
pub(super) const ROUNDS: &str = "rounds.jsonl";
pub(super) const EVALUATIONS: &str = "evaluations.jsonl";
pub(super) const SENT_AHEAD: &str = "sent-ahead.json";
const MODEL_AFTER: &str = "after-";
const OPTIMIZER_AFTER: &str = "optimizer-after-";
const ROUNDING_AFTER: &str = "rounding-after-";
const UNROUNDED: &str = "unrounded.safetensors";

#[derive(Clone)]
pub(crate) struct OutputFiles(PathBuf);

impl OutputFiles {
    pub(crate) fn at(folder: &Path) -> std::io::Result<Self> {
        std::path::absolute(folder).map(Self)
    }

    /// Only a folder that was fetched from a server has it.
    pub(crate) fn fetch_record(&self) -> PathBuf {
        self.private("fetched.json")
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.0
    }

    pub(super) fn public(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub(crate) fn own_folder(&self) -> PathBuf {
        self.0.join(CHECKPOINT)
    }

    pub(super) fn private(&self, name: &str) -> PathBuf {
        self.0.join(CHECKPOINT).join(name)
    }

    /// The finished job's model.
    pub(crate) fn model(&self) -> PathBuf {
        self.public(MODEL)
    }

    pub(crate) fn best_model(&self) -> PathBuf {
        self.public(BEST)
    }

    pub(crate) fn latest_model(&self) -> PathBuf {
        self.public(LATEST)
    }

    pub(crate) fn report(&self) -> PathBuf {
        self.public("report.html")
    }

    pub(crate) fn evaluation(&self) -> PathBuf {
        self.public(EVALUATION)
    }

    pub(crate) fn result(&self) -> PathBuf {
        self.public(RESULT)
    }

    pub(crate) fn result_table(&self) -> PathBuf {
        self.public(RESULT_TABLE)
    }

    /// The output folder of the job in which `site` trains alone.
    pub(crate) fn baseline(&self, site: &str) -> PathBuf {
        self.public("baselines").join(site)
    }

    /// That of the job in which every site scores that one's model.
    pub(crate) fn baseline_scores(&self, site: &str, rounds: u64) -> PathBuf {
        self.baseline(site).join(format!("scored-after-{rounds}"))
    }

    /// A model that a workflow has saved.
    pub(crate) fn saved(&self, name: &str) -> PathBuf {
        self.public(&format!("{name}.safetensors"))
    }

    pub(crate) fn journal(&self) -> PathBuf {
        self.private("journal.jsonl")
    }

    /// The folder of the models that a workflow holds.
    pub(crate) fn held_models(&self) -> PathBuf {
        self.private("held")
    }

    /// And of those that it has read into its own memory.
    pub(crate) fn read_models(&self) -> PathBuf {
        self.private("read")
    }

    /// Where a submitted workflow's app is while that runs.
    pub(crate) fn app_copy(&self) -> PathBuf {
        self.private("app")
    }

    /// The shared tensors after `rounds` rounds.
    pub(crate) fn model_after(&self, rounds: u64) -> PathBuf {
        self.private(&format!("{MODEL_AFTER}{rounds}.safetensors"))
    }

    pub(crate) fn optimizer_after(&self, rounds: u64) -> PathBuf {
        self.private(&format!("{OPTIMIZER_AFTER}{rounds}.safetensors"))
    }

    pub(crate) fn rounding_error_after(&self, rounds: u64) -> PathBuf {
        self.private(&format!("{ROUNDING_AFTER}{rounds}.safetensors"))
    }

    /// A round's model before its change is quantised.
    pub(crate) fn unrounded(&self) -> PathBuf {
        self.private(UNROUNDED)
    }
}

/// Whether `path` is some job's output folder.
pub(crate) fn is_output(path: &Path) -> bool {
    path.join(CHECKPOINT).join(STATE).exists()
}

/// Whether `path` is the folder of a job or a sweep.
pub(crate) fn holds_results(path: &Path) -> bool {
    is_output(path) || is_sweep(path)
}

pub(crate) fn is_sweep(path: &Path) -> bool {
    path.join(SWEEP_MARK).exists()
}

/// Whether a file in `checkpoint` has the name of a model or a draft that a job writes there.
pub(super) fn is_our_model_or_draft(name: &str) -> bool {
    let number = name
        .strip_prefix(MODEL_AFTER)
        .or(name.strip_prefix(OPTIMIZER_AFTER))
        .or(name.strip_prefix(ROUNDING_AFTER));
    let number = number.and_then(|rest| rest.strip_suffix(".safetensors"));
    let is_checkpoint = number.is_some_and(|text| {
        text.parse::<u64>()
            .is_ok_and(|rounds| rounds.to_string() == text)
    });
    is_checkpoint || name == MODEL || name == UNROUNDED || files::is_draft(name)
}
