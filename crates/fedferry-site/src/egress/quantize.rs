//! Quantising at a site: a result's change is rounded, and what that leaves out is added to the next round's.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use fedferry_job::proto::task::{POSITIVE, Task};
use fedferry_job::support::spare;
use fedferry_pipe::Params;
use fedferry_tensor::net::QuantizedWriter;
use fedferry_tensor::{Average, Error, Model, Quantized, Rounding};

use crate::store::tasks::{Carried, Entry};

/// That of one task.
pub(crate) struct ErrorFeedback {
    rounding: Rounding,
    /// The task's shared tensors.
    start: Model,
    positive: BTreeSet<String>,
    entry: Entry,
}

/// What a result's rounding has left out. It stays at the site, and must be on disk before that result can count.
#[derive(Clone)]
pub(crate) struct Residual {
    quantized: Quantized,
    file: PathBuf,
    /// An earlier one that is needed no more, to be written over.
    spare: PathBuf,
}

impl ErrorFeedback {
    pub(super) fn new(rounding: Rounding, start: Model, task: &Task, entry: Entry) -> Self {
        let positive = task
            .for_site
            .list(POSITIVE)
            .iter()
            .filter_map(|name| name.as_str());
        Self {
            rounding,
            start,
            positive: positive.map(String::from).collect(),
            entry,
        }
    }

    /// Returns the whole quantised tensors. A difference is first added up, in at least `f32`, in the file `scratch`.
    ///
    /// It gives `None` for a result that does not fit the model. That is sent as it is, for the coordinator to refuse
    /// with its reason and remedy.
    pub(crate) fn quantize(
        &self,
        result: &Model,
        kind: Params,
        scratch: &Path,
    ) -> Result<Option<(Model, Residual)>> {
        let Some(trained) = self.trained(result, kind, scratch)? else {
            return Ok(None);
        };
        let quantized = Quantized::keeping_positive(
            &trained,
            &self.start,
            self.carried()?.as_ref(),
            self.rounding,
            self.positive.clone(),
        )?;
        let residual = Residual {
            quantized,
            file: self.entry.new_file(Carried::Residual)?,
            spare: self.entry.spare_residual(),
        };
        Ok(Some((residual.quantized.model.clone(), residual)))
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
        let Some(file) = self.entry.carried(Carried::Residual)? else {
            return Ok(None);
        };
        let lost = |error: &Error| {
            tracing::warn!(
                "the site has lost the rounding error of its last round, and goes on without that: {error}"
            )
        };
        Ok(Model::open(&file).inspect_err(lost).ok())
    }
}

impl Residual {
    /// What saves it. That makes the result's blocks too, so they can be sent meanwhile.
    pub(crate) fn writer(&self) -> Result<QuantizedWriter, Error> {
        let layout = self.quantized.error.layout().clone();
        let error = spare::writer(&self.spare, &self.file, layout)?;
        QuantizedWriter::new(&self.quantized, None, error)
    }
}
