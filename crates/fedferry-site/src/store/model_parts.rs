//! A job with `[tensors]`, at a site: the parts of a task's model, and the local tensors that the site keeps.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use fedferry_job::spec::{Role, TensorRules};
use fedferry_job::support::{a_few, files};
use fedferry_tensor::{Average, Model, Optimizer};

use super::tasks::{Carried, Entry};

/// The model of one task.
#[derive(Clone)]
pub(crate) struct ModelParts {
    pub(crate) rules: TensorRules,
    pub(crate) shared: Model,
    pub(crate) local: Model,
    pub(crate) frozen: Model,
    /// The local tensors as the starting model has them.
    first_local: Model,
    /// Those of `local`, if it has any.
    copies: Option<Model>,
    entry: Entry,
}

impl ModelParts {
    /// Those of the task that has brought these files. Its `entry` has the local tensors that go with them.
    pub(crate) fn open(
        rules: TensorRules,
        entry: Entry,
        [shared, frozen, first_local]: [&Path; 3],
    ) -> Result<Self> {
        let first_local = Model::open(first_local)?;
        let mut local = first_local.clone();
        let mut copies = None;
        if rules.has_local() {
            if let Some(file) = entry.carried(Carried::LocalTensors)? {
                local = Model::open(&file).context(
                    "the site has lost its local tensors of the last finished round; restore them, or start the job afresh, with another --out or as a new submission",
                )?;
            }
            if let Some(file) = entry.carried(Carried::LocalCopies)?
                && files::is_there(&file)?
            {
                copies = Some(Model::open(&file)?);
            }
        }
        Ok(Self {
            shared: Model::open(shared)?,
            // The server names the file, and could name that of a job which keeps other tensors.
            local: rules.select(&local, Role::Local)?,
            frozen: Model::open(frozen)?,
            rules,
            first_local,
            copies,
            entry,
        })
    }

    /// All that has come once, and so is the same in every task.
    pub(crate) fn fixed(&self) -> Result<Model> {
        Ok(self.frozen.overlay(&self.first_local)?)
    }

    /// All that the site trains.
    pub(crate) fn trained(&self) -> Result<Model> {
        Ok(self.shared.overlay(&self.local)?)
    }

    pub(crate) fn whole(&self) -> Result<Model> {
        Ok(self.trained()?.overlay(&self.frozen)?)
    }

    /// Fails if the trainer has changed a tensor that no pattern names, since that training would be dropped.
    pub(crate) fn check_unnamed(&self, result: &Model, is_difference: bool) -> Result<()> {
        let unnamed = result.select(|tensor| self.rules.is_unnamed(&tensor.name))?;
        let changed = if is_difference {
            unnamed.changed_by_difference(&self.frozen)?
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
    pub(crate) fn keep_local(&self, result: &Model, is_difference: bool) -> Result<()> {
        if !self.rules.has_local() {
            return Ok(());
        }
        let sent = self.rules.select(result, Role::Local)?;
        ensure!(
            !sent.layout().tensors().is_empty(),
            "it has none of the local tensors, so the site's own model would keep their starting values; send them with the others, and the site keeps them back"
        );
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
        let file = self.entry.new_file(Carried::LocalTensors)?;
        let changed = match Optimizer::plain_if_needed(self.local.layout()) {
            Some(plain) => {
                let copies_file = self.entry.new_file(Carried::LocalCopies)?;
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
