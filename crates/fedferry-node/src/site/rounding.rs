//! A job with `bits`, at a site: a result's change is quantised, and the error of that is kept for the next round.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use fedferry_pipe::Params;
use fedferry_tensor::{Average, Bits, Error, Model, Quantized};

use super::studies::TaskFiles;
use crate::proto::task::Task;

const KIND: &str = "error";
/// Errors from the points at which a study has stopped. Each is as large as a model, and a study goes on without one.
const MAX_EARLIER: usize = 8;

/// That of one task.
pub(super) struct Rounding {
    bits: Bits,
    /// The task's shared tensors.
    start: Model,
    positive: BTreeSet<String>,
    store: TaskFiles,
    task_id: String,
    /// The latest task that has counted.
    carried_from: Option<String>,
}

/// What a result's rounding has left out. It stays at the site, and must be on disk before that result can count.
#[derive(Clone)]
pub(super) struct RoundingError {
    error: Model,
    file: PathBuf,
}

impl Rounding {
    pub(super) fn new(bits: Bits, start: Model, store: &TaskFiles, task: &Task) -> Self {
        Self {
            bits,
            start,
            positive: task.positive.iter().cloned().collect(),
            store: store.clone(),
            task_id: task.id.clone(),
            carried_from: task.local_from.clone(),
        }
    }

    /// Returns the whole quantised tensors. A difference is first added up, in at least `f32`, in the file `scratch`.
    ///
    /// It gives `None` for a result that does not fit the model. That is sent as it is, for the coordinator to refuse
    /// with its reason and remedy.
    pub(super) fn quantize(
        &self,
        result: &Model,
        kind: Params,
        scratch: &Path,
    ) -> Result<Option<(Model, RoundingError)>> {
        let Some(trained) = self.trained(result, kind, scratch)? else {
            return Ok(None);
        };
        self.store
            .keep_only(KIND, self.carried_from.as_deref().as_slice(), MAX_EARLIER)?;
        let quantized = Quantized::keeping_positive(
            &trained,
            &self.start,
            self.carried()?.as_ref(),
            self.bits,
            self.positive.clone(),
        )?;
        let error = RoundingError {
            error: quantized.error,
            file: self.store.new_file(KIND, &self.task_id)?,
        };
        Ok(Some((quantized.model, error)))
    }

    fn trained(&self, result: &Model, kind: Params, scratch: &Path) -> Result<Option<Model>> {
        let result = match result.without_tied(self.start.layout()) {
            Err(Error::Invalid(_)) => return Ok(None),
            other => other?,
        };
        if !result.layout().can_follow(self.start.layout()) {
            return Ok(None);
        }
        if kind == Params::Full {
            return Ok(Some(result));
        }
        let mut sum = Average::starting_from(self.start.widened()?);
        sum.add_difference("the result", result, 1.0);
        match sum.write_unsynced(scratch, |_| true) {
            Err(Error::Refused { .. } | Error::Invalid(_)) => Ok(None),
            other => Ok(Some(other?)),
        }
    }

    fn carried(&self) -> Result<Option<Model>> {
        let Some(task) = &self.carried_from else {
            return Ok(None);
        };
        let lost = |error: &Error| {
            tracing::warn!(
                "the site has lost the rounding error of its last round, and goes on without that: {error}"
            )
        };
        let file = self.store.earlier_file(KIND, task)?;
        Ok(Model::open(&file).inspect_err(lost).ok())
    }
}

impl RoundingError {
    pub(super) fn save(&self) -> Result<(), Error> {
        self.error.save(&self.file).map(drop)
    }
}
