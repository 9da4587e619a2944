//! A job with `[tensors]`, at a site: the parts of a task's model, and the local tensors that the site keeps.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fedferry_tensor::{Average, Model, Optimizer};

use super::studies::TaskFiles;
use crate::job::{Role, TensorRules};
use crate::proto::task::Task;
use crate::support::{a_few, files};

/// The kinds of file that a task leaves: its local tensors, and the `f32` copies of those that have 16 bits.
const LOCAL: &str = "local";
const COPIES: &str = "copies";

/// The starting model's tensors that come once, and where the site keeps its own.
#[derive(Clone)]
pub(super) struct FixedParts {
    pub(super) rules: TensorRules,
    pub(super) frozen_file: PathBuf,
    pub(super) local_file: PathBuf,
    pub(super) store: TaskFiles,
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
    /// Those of `local`, if it has any.
    copies: Option<Model>,
    task_id: String,
    store: TaskFiles,
}

impl FixedParts {
    /// The model of `task`, which has brought `shared` and names the local tensors that go with that.
    pub(super) fn for_task(&self, task: &Task, shared: &Path) -> Result<TaskModel> {
        let first_local = Model::open(&self.local_file)?;
        let mut local = first_local.clone();
        let mut copies = None;
        if let Some(earlier) = task.local_from.as_ref().filter(|_| self.rules.has_local()) {
            local = Model::open(&self.store.earlier_file(LOCAL, earlier)?).context(
                "the site has lost its local tensors of the last finished round; restore them, or start the job afresh with another --out",
            )?;
            let file = self.store.earlier_file(COPIES, earlier)?;
            copies = files::is_there(&file)?
                .then(|| Model::open(&file))
                .transpose()?;
        }
        let needed = task.local_from.iter().chain(&task.local_kept);
        let needed: Vec<_> = needed.map(String::as_str).collect();
        for kind in [LOCAL, COPIES] {
            self.store.keep_only(kind, &needed, usize::MAX)?;
        }
        Ok(TaskModel {
            rules: self.rules.clone(),
            shared: Model::open(shared)?,
            // The server names the file, and could name that of a job which keeps other tensors.
            local: self.rules.select(&local, Role::Local)?,
            frozen: Model::open(&self.frozen_file)?,
            first_local,
            copies,
            task_id: task.id.clone(),
            store: self.store.clone(),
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

    /// Fails if the trainer has changed a tensor that no pattern names, since that training would be dropped.
    pub(super) fn check_unnamed(&self, result: &Model, is_difference: bool) -> Result<()> {
        let unnamed = result.select(|tensor| self.rules.is_unnamed(&tensor.name))?;
        let changed = if is_difference {
            unnamed.changes_to(&self.frozen)?
        } else {
            unnamed.changed_from(&self.frozen)?
        };
        ensure!(
            changed.is_empty(),
            "it has changed {}, which no pattern under [tensors] names, so that training would be lost. Put one of these lines there:\n{}",
            a_few(changed.iter().map(|name| format!("{name:?}"))),
            self.rules.lines_for(&changed, self.whole()?.layout())
        );
        Ok(())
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
        average.set_positive(self.first_local.positive_tensors()?);
        let add = if is_difference {
            Average::add_difference
        } else {
            Average::add
        };
        add(&mut average, "what it has of the local tensors", sent, 1.0);
        let file = self.store.new_file(LOCAL, &self.task_id)?;
        let changed = match Optimizer::plain_if_needed(self.local.layout()) {
            Some(plain) => {
                let copies_file = self.store.new_file(COPIES, &self.task_id)?;
                let copies = self.copies.as_ref();
                let stepped = average.write_step(&plain, copies, &file, &copies_file, |_| true)?;
                if let Some(copies) = copies {
                    complete(&stepped.state, copies, &copies_file)?;
                }
                stepped.model
            }
            None => average.write(&file, |_| true)?,
        };
        complete(&changed, &self.local, &file)
    }
}

/// Adds to `file`, which holds `changed`, the tensors of `before` that it lacks.
fn complete(changed: &Model, before: &Model, file: &Path) -> Result<()> {
    let whole = before.overlay(changed)?;
    if whole.layout().tensors().len() > changed.layout().tensors().len() {
        whole.save(file)?;
    }
    Ok(())
}
