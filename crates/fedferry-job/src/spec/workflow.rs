//! `workflow`, a program that takes the place of the built-in rounds, and the further outputs that it may ask sites for.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::keys::{FlatSettings, Setting};
use super::source::{Mistake, require};
use super::{JobSpec, Role};
use crate::support::{limits, names, size};

/// Of the further models that a task may bring, and of those that a result may have.
pub const MAX_MODELS: usize = 60;
const MODEL: &str = Role::Shared.name();
const EXAMPLE: &str = r#"["python3", "flow.py"]"#;

/// In bytes.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Size(pub u64);

impl TryFrom<toml::Value> for Size {
    type Error = String;

    fn try_from(written: toml::Value) -> Result<Self, String> {
        let text = written.as_str().map_or(written.to_string(), String::from);
        let bytes = limits::read_size(&text).filter(|bytes| (1..=1 << 50).contains(bytes));
        bytes.map(Self).ok_or(format!(
            r#"{written} is no size; write a whole number of KiB, MiB or GiB, such as "10MiB""#
        ))
    }
}

impl Setting for BTreeMap<String, Size> {
    fn store(&self, key: &str, into: &mut FlatSettings) {
        for (name, Size(bytes)) in self {
            bytes.store(&format!("{key}.{name}"), into);
        }
    }
}

/// What a result may have beside a model like its task's. It is a part of the app, and so of what is approved.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Outputs {
    /// Each tensor of these has the name and shape of one in the task's model.
    pub like_model: BTreeSet<String>,
    /// These may have any tensors, up to so many bytes. The main model may be among them.
    pub free: BTreeMap<String, u64>,
}

impl Outputs {
    pub fn is_empty(&self) -> bool {
        self.like_model.is_empty() && self.free.is_empty()
    }

    /// Without the main model's.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        let all = self.like_model.iter().chain(self.free.keys());
        all.filter(|name| *name != MODEL)
    }
}

impl fmt::Display for Outputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let like_model = self.like_model.iter();
        let like_model = like_model.map(|name| format!("{name:?}, shaped like the model"));
        let free = self.free.iter();
        let free =
            free.map(|(name, bytes)| format!("{name:?}, any tensors up to {}", size(*bytes)));
        f.write_str(&like_model.chain(free).join("; "))
    }
}

/// Checks the name of a further model, which becomes a part of files' names.
pub fn check_model_name(name: &str) -> Result<()> {
    names::check_segment("a model's name", name)?;
    ensure!(
        Role::ALL
            .iter()
            .all(|role| !role.name().eq_ignore_ascii_case(name)),
        "{name:?} is the name of a part of the main model; choose another"
    );
    Ok(())
}

impl JobSpec {
    /// A job that only evaluates keeps its `workflow`, so that it has the same app.
    pub fn runs_workflow(&self) -> bool {
        self.workflow.is_some() && !self.only_evaluates()
    }

    pub fn outputs(&self) -> Outputs {
        let free = self.free_outputs.iter();
        Outputs {
            like_model: self.outputs.iter().cloned().collect(),
            free: free.map(|(name, size)| (name.clone(), size.0)).collect(),
        }
    }

    /// The workflow's own file, by its path within the app: the first that its command names. A program elsewhere on
    /// this machine has none.
    pub fn script(&self) -> Result<Option<PathBuf>> {
        let Some(command) = &self.workflow else {
            return Ok(None);
        };
        let app = self.app.as_deref();
        let Some(script) = app.and_then(|app| files_named_by(command, app).next()) else {
            ensure!(
                command
                    .first()
                    .is_some_and(|it| Path::new(it).is_absolute()),
                "workflow = {command:?} names no file in the app's folder; set app, put the script there, and write its path from there, as in {EXAMPLE}"
            );
            return Ok(None);
        };
        ensure!(
            !app.is_some_and(|app| files_named_by(&self.trainer, app).contains(&script)),
            "both workflow and trainer name {}, and a workflow's script is not sent to the sites; give each a file of its own",
            script.display()
        );
        Ok(Some(script))
    }

    pub(super) fn check_workflow(&self, written: &dyn Fn(&str) -> bool) -> Result<(), Mistake> {
        let Some(command) = &self.workflow else {
            return ["outputs", "free_outputs"].into_iter().try_for_each(|key| {
                let message = format!(
                    "{key} needs a workflow, since the built-in rounds use only the model; add one, as in workflow = {EXAMPLE}"
                );
                require(!written(key), key, message)
            });
        };
        require(
            command.first().is_some_and(|program| !program.is_empty()),
            "workflow",
            format!("workflow must be a command, such as {EXAMPLE}"),
        )?;
        let evaluate = self.evaluate.clone().unwrap_or_default();
        let conflicts = [
            (
                "strategy",
                written("strategy"),
                "the workflow combines the results itself",
            ),
            (
                self.transfer.full_key(),
                !self.transfer.is_exact(),
                "a workflow's models travel exactly",
            ),
            (
                "tensors.local",
                self.tensors.has_local(),
                "a workflow's trainers keep their own tensors in state_dir()",
            ),
            (
                "evaluate.every",
                evaluate.every.is_some(),
                "the workflow calls job.evaluate when it wants",
            ),
            (
                "evaluate.patience",
                evaluate.patience.is_some(),
                "the workflow decides when to stop, from what job.evaluate returns",
            ),
        ];
        for (key, is_set, why) in conflicts {
            let message = format!("{key} cannot be used with a workflow, since {why}; remove it");
            require(!is_set, key, message)?;
        }
        require(
            written("model") || self.tensors.is_whole_model(),
            "tensors",
            "[tensors] needs a model; name one, or remove that table",
        )?;
        require(
            !self.free_outputs.contains_key(MODEL) || self.tensors.is_whole_model(),
            "free_outputs",
            "with [tensors], the main model cannot be a free output; give that output another name",
        )?;
        self.check_outputs()
    }

    fn check_outputs(&self) -> Result<(), Mistake> {
        let free = self.free_outputs.keys().filter(|name| *name != MODEL);
        let like_model = self.outputs.iter().map(|name| ("outputs", name));
        let mut seen = BTreeSet::new();
        for (key, name) in like_model.chain(free.map(|name| ("free_outputs", name))) {
            check_model_name(name).map_err(|error| Mistake::new(key, error))?;
            // Case is folded because some file systems fold it.
            let is_new = seen.insert(name.to_lowercase());
            require(is_new, key, format!("the output {name} is listed twice"))?;
            require(
                seen.len() <= MAX_MODELS,
                key,
                format!(
                    "the job is past the limit of {MAX_MODELS} outputs; put several tensors into one"
                ),
            )?;
        }
        Ok(())
    }
}

/// By their paths within `app`. Python's `-m NAME` names one too.
fn files_named_by<'a>(command: &'a [String], app: &'a Path) -> impl Iterator<Item = PathBuf> {
    command.iter().enumerate().filter_map(move |(place, word)| {
        let is_module = place > 0 && command[place - 1] == "-m";
        let path = match is_module {
            true => app.join(word.replace('.', "/") + ".py"),
            false => app.join(word),
        };
        let folder = path.parent()?.canonicalize().ok()?;
        let within = folder.strip_prefix(app.canonicalize().ok()?).ok()?;
        path.is_file()
            .then(|| Some(within.join(path.file_name()?)))?
    })
}
