//! A job with `[tensors]`, at a site: the parts of a task's model, and the local tensors that the site keeps.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fedferry_tensor::{Average, Model};

use super::workspace::file_for;
use crate::job::{Role, TensorRules};
use crate::support::files;

/// The starting model's tensors that come once, and where the site keeps its own.
#[derive(Clone)]
pub(super) struct FixedParts {
    pub(super) rules: TensorRules,
    pub(super) frozen_file: PathBuf,
    pub(super) local_file: PathBuf,
    /// It has a file of local tensors for the latest task that has counted, and one for any task since. It outlives
    /// the job, since a later attempt goes on from it.
    pub(super) store: PathBuf,
}

/// The model of one task.
#[derive(Clone)]
pub(super) struct TaskModel {
    pub(super) rules: TensorRules,
    pub(super) shared: Model,
    pub(super) local: Model,
    pub(super) frozen: Model,
    /// The local tensors as the starting model has them.
    first_local: Model,
    /// Where the local tensors of the task's result go.
    next_local: PathBuf,
}

impl FixedParts {
    /// The model of the task `task_id`, which has brought `shared` and names the local tensors that go with that.
    pub(super) fn for_task(
        &self,
        task_id: &str,
        shared: &Path,
        local_from: Option<&str>,
    ) -> Result<TaskModel> {
        let kept = local_from.map(|task| file_for(&self.store, "local", task));
        let first_local = Model::open(&self.local_file)?;
        let local = match &kept {
            Some(file) => Model::open(file).context(
                "the site has lost its local tensors of the last finished round; restore them, or start the job afresh with another --out",
            )?,
            None => first_local.clone(),
        };
        // The server names the file, and could name that of a job which keeps other tensors.
        let local = self.rules.select(&local, Role::Local)?;
        // The others are older, or are of rounds in which this site's result has not counted.
        for entry in files::entries(&self.store).filter(|entry| Some(entry.path()) != kept) {
            files::discard(&entry.path());
        }
        Ok(TaskModel {
            rules: self.rules.clone(),
            shared: Model::open(shared)?,
            local,
            frozen: Model::open(&self.frozen_file)?,
            first_local,
            next_local: file_for(&self.store, "local", task_id),
        })
    }
}

impl TaskModel {
    /// All that has come once, and so is the same in every task.
    pub(super) fn fixed(&self) -> Result<Model> {
        Ok(self.frozen.overlay(&self.first_local)?)
    }

    /// All that the site trains.
    pub(super) fn trained(&self) -> Result<Model> {
        Ok(self.shared.overlay(&self.local)?)
    }

    pub(super) fn whole(&self) -> Result<Model> {
        Ok(self.trained()?.overlay(&self.frozen)?)
    }

    /// Whether the job has local tensors, and `result` has none of them.
    pub(super) fn lacks_local(&self, result: &Model) -> bool {
        let mut tensors = self.local.layout().tensors().iter();
        self.rules.has_local()
            && tensors.all(|tensor| result.layout().tensor(&tensor.name).is_none())
    }

    /// Stores the local tensors of the trainer's `result`, durably. Those that it lacks stay as they were.
    pub(super) fn keep_local(&self, result: &Model, is_difference: bool) -> Result<()> {
        if !self.rules.has_local() {
            return Ok(());
        }
        let sent = self.rules.select(result, Role::Local)?;
        let before = self
            .local
            .select(|tensor| sent.layout().tensor(&tensor.name).is_some())?;
        // An average of one checks dtypes, shapes and NaNs as the coordinator does for the other tensors.
        let mut average = Average::starting_from(before);
        let add = if is_difference {
            Average::add_difference
        } else {
            Average::add
        };
        add(&mut average, "what it has of the local tensors", sent, 1.0);
        if let Some(store) = self.next_local.parent() {
            files::create_durable_folder(store)?;
        }
        let changed = average.write(&self.next_local, |_| true)?;
        if changed.layout().tensors().len() < self.local.layout().tensors().len() {
            self.local.overlay(&changed)?.save(&self.next_local)?;
        }
        Ok(())
    }
}
