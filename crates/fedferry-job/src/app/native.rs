//! An app that a site runs itself, with no NVFlare worker.

use std::collections::BTreeMap;

use fedferry_stats::Analysis;
use glob::Pattern;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use super::client_api::ClientApi;
use crate::software::Package;
use crate::spec::{Format, Outputs, SecureAggregation, TensorRules, Transfer};

pub(super) const NATIVE_EXECUTOR: &str = "fedferry.Trainer";

/// An app whose tasks the site fetches itself, and hands to a command.
///
/// Its JSON is a file of the app, and so part of the hash that approvals and sums are stored by. A field must therefore
/// be left out while it is unset.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Native {
    pub command: Vec<String>,
    #[serde(default)]
    pub format: Format,
    #[serde(default, skip_serializing_if = "TransferType::is_full")]
    pub params_transfer_type: TransferType,
    #[serde(default, skip_serializing_if = "TensorRules::is_whole_model")]
    pub tensors: TensorRules,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secure_aggregation: Option<SecureAggregation>,
    #[serde(default, skip_serializing_if = "Transfer::is_exact")]
    pub transfer: Transfer,
    #[serde(default, skip_serializing_if = "Outputs::is_empty")]
    pub outputs: Outputs,
    /// The names of those that it may read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub datasets: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requires: Vec<Package>,
    /// The name that the site's policy gives the container which it runs in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// With this it has no command, and the site's own program does its tasks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub analysis: Option<Analysis>,
    /// Whether the model that a site has trained alone goes to the server, and to the other sites to be scored.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub baselines: bool,
    /// The names of the tasks that it takes. A `*` stands for any text.
    #[serde(skip)]
    pub tasks: Vec<String>,
    /// What more there is to an app that was written for NVFlare's Client API.
    #[serde(skip)]
    pub client_api: Option<ClientApi>,
}

/// What the server expects of a trainer that sends whole weights.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum TransferType {
    #[default]
    #[serde(rename = "FULL")]
    Full,
    /// Their difference from the task's model.
    #[serde(rename = "DIFF")]
    Difference,
}

impl TransferType {
    fn is_full(&self) -> bool {
        *self == Self::Full
    }
}

pub(super) fn native_config(native: &Native) -> Json {
    let executor = json!({"path": NATIVE_EXECUTOR, "args": native});
    json!({"format_version": 2, "executors": [{"tasks": native.tasks, "executor": executor}]})
}

impl Native {
    /// The name of any setting that works only with fedferry's coordinator.
    pub fn needs_coordinator(&self) -> Option<&'static str> {
        let outputs = (!self.outputs.is_empty()).then_some("outputs");
        self.secure_aggregation
            .map(|_| "secure aggregation")
            .or(self.transfer.key())
            .or(outputs)
            .or(self.analysis.as_ref().map(|_| "an analysis"))
    }

    /// Masking and quantising take the difference themselves, from the result as the trainer has written it.
    pub fn transfer_type(&self) -> TransferType {
        match self.needs_coordinator() {
            Some(_) => TransferType::Full,
            None => self.params_transfer_type,
        }
    }

    /// What decides which data it reads, what leaves a site and in what form, each in words by its name.
    pub fn protections(&self) -> BTreeMap<&'static str, String> {
        let masks = if self.secure_aggregation.is_some() {
            "on"
        } else {
            "off"
        };
        let tensors = if self.tensors.is_whole_model() {
            "all sent".into()
        } else {
            json!(self.tensors).to_string()
        };
        let mut all = BTreeMap::from([("secure aggregation", masks.into())]);
        match &self.analysis {
            Some(analysis) => all.extend([
                ("analysis", analysis.to_string()),
                ("what leaves", analysis.what_leaves().into()),
            ]),
            None => all.extend([("[tensors]", tensors)]),
        }
        if !self.datasets.is_empty() {
            all.insert("datasets", self.datasets.join(", "));
        }
        if let Some(image) = &self.image {
            all.insert("image", image.clone());
        }
        if !self.requires.is_empty() {
            all.insert("requires", self.requires.iter().join(", "));
        }
        if self.baselines {
            let words = "this site also trains a model alone, which goes to the server and to every other site";
            all.insert("baselines", words.into());
        }
        if !self.outputs.is_empty() {
            all.insert("further outputs", self.outputs.to_string());
        }
        all
    }

    pub fn takes(&self, task: &str) -> bool {
        self.tasks.iter().any(|pattern| matches(pattern, task))
    }
}

/// As in NVFlare: a name with a `*` is a pattern of Python's `fnmatch`.
fn matches(pattern: &str, task: &str) -> bool {
    if pattern == task || !pattern.contains('*') {
        return pattern == task;
    }
    // To `glob`, two stars mean folders, and a bracket that is never closed is a mistake.
    let mut letters: Vec<_> = pattern.chars().collect();
    letters.dedup_by(|a, b| (*a, *b) == ('*', '*'));
    let pattern = String::from_iter(letters);
    let (closed, rest) = pattern.split_at(pattern.rfind(']').map_or(0, |end| end + 1));
    let pattern = Pattern::new(&format!("{closed}{}", rest.replace('[', "[[]")));
    pattern.is_ok_and(|pattern| pattern.matches(task))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_is_matched_as_by_fnmatch() {
        for (pattern, task, is_taken) in [
            ("*train*", "train", true),
            ("*train*", "pre_training", true),
            ("*train*", "validate", false),
            ("a*b*c", "a/xbyc", true),
            ("tr**", "train", true),
            ("tr?in_*", "train_1", true),
            ("step_[0-4]*", "step_5", false),
            ("step_[!0-4]*", "step_5", true),
            ("odd[*", "odd[1", true),
            ("tr?in", "train", false),
            ("train*rain", "train", false),
        ] {
            assert_eq!(matches(pattern, task), is_taken, "{pattern} {task}");
        }
    }
}
