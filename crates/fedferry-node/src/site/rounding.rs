//! A job with `bits`, at a site: a result's change is quantised, and the error of that is kept for the next round.

use std::path::{Path, PathBuf};

use anyhow::Result;
use fedferry_pipe::Params;
use fedferry_tensor::{Average, Bits, Error, Model, Quantized};

use super::workspace::file_for;
use crate::proto::task::Task;
use crate::support::files;

const PREFIX: &str = "error";

/// That of one task.
pub(super) struct Rounding {
    bits: Bits,
    /// The task's shared tensors.
    start: Model,
    /// It has a file for the latest task that has counted, and one for any task since.
    store: PathBuf,
    carried: Option<PathBuf>,
    next: PathBuf,
}

/// What a result's rounding has left out. It stays at the site, and must be on disk before that result can count.
#[derive(Clone)]
pub(super) struct RoundingError {
    error: Model,
    file: PathBuf,
}

impl Rounding {
    pub(super) fn new(bits: Bits, start: Model, store: &Path, task: &Task) -> Self {
        Self {
            bits,
            start,
            store: store.into(),
            carried: task
                .local_from
                .as_ref()
                .map(|id| file_for(store, PREFIX, id)),
            next: file_for(store, PREFIX, &task.id),
        }
    }

    /// Returns the whole quantised tensors. A difference is first added up in the file `scratch`.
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
        files::create_durable_folder(&self.store)?;
        // The others are older, or are of rounds in which this site's result has not counted.
        for entry in files::entries(&self.store).filter(|entry| Some(entry.path()) != self.carried)
        {
            files::discard(&entry.path());
        }
        let quantized = Quantized::new(&trained, &self.start, self.carried().as_ref(), self.bits)?;
        let error = RoundingError {
            error: quantized.error,
            file: self.next.clone(),
        };
        Ok(Some((quantized.model, error)))
    }

    fn trained(&self, result: &Model, kind: Params, scratch: &Path) -> Result<Option<Model>> {
        let result = match result.without_tied(self.start.layout()) {
            Err(Error::Invalid(_)) => return Ok(None),
            other => other?,
        };
        if result.layout().tensors() != self.start.aligned()?.layout().tensors() {
            return Ok(None);
        }
        if kind == Params::Full {
            return Ok(Some(result));
        }
        let mut sum = Average::starting_from(self.start.clone());
        sum.add_difference("the result", result, 1.0);
        match sum.write_unsynced(scratch, |_| true) {
            Err(Error::Refused { .. } | Error::Invalid(_)) => Ok(None),
            other => Ok(Some(other?)),
        }
    }

    fn carried(&self) -> Option<Model> {
        let lost = |error: &Error| {
            tracing::warn!(
                "the site has lost the rounding error of its last round, and goes on without that: {error}"
            )
        };
        Model::open(self.carried.as_ref()?).inspect_err(lost).ok()
    }
}

impl RoundingError {
    pub(super) fn save(&self) -> Result<(), Error> {
        self.error.save(&self.file).map(drop)
    }
}
