//! In what form a job's tensors leave: as they are, quantised, or under masks. This file alone tells the three apart, and
//! all that it does blocks.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fedferry_core::Map;
use fedferry_job::app::Native;
use fedferry_job::proto::task::{MODEL, TaskResult};
use fedferry_pipe::Params;
use fedferry_tensor::Rounding;

use super::models::{TaskInputs, Tensors, Written};
use super::quantize::ErrorFeedback;
use super::secure::{Masker, Round, SecureJob};
use crate::store::tasks::{ResultFiles, StoredResult, TaskStore};

pub(crate) use super::quantize::Residual;

/// That of one job.
#[derive(Clone)]
pub(crate) enum Packing {
    Exact,
    Quantized(Rounding),
    Masked(Arc<Masker>),
}

/// That of one task.
pub(crate) enum Packer {
    Exact,
    Quantized(ErrorFeedback),
    /// A task that wants only scores has no round.
    Masked(Arc<Masker>, Option<Box<Round>>),
}

pub(super) enum Packed {
    Tensors(Written, Option<Box<Residual>>),
    /// The tensors stay until the coordinator answers this with a roster.
    Announcement(Map),
}

impl Packing {
    pub(crate) fn of(native: &Native, job: SecureJob<'_>) -> Result<Self> {
        Ok(
            match (native.secure_aggregation, native.transfer.rounding_up()) {
                (Some(secure), _) => Self::Masked(Arc::new(Masker::of_job(job, native, secure)?)),
                (None, Some(rounding)) => Self::Quantized(rounding),
                (None, None) => Self::Exact,
            },
        )
    }

    /// Whether the server is not to learn the tensors, so that nothing may leave which could hold them.
    pub(super) fn hides_tensors(&self) -> bool {
        matches!(self, Self::Masked(_))
    }

    pub(crate) fn begin(&self, inputs: TaskInputs) -> Result<Packer> {
        let start = || inputs.start.clone().context("the task has no model");
        Ok(match self {
            Self::Exact => Packer::Exact,
            Self::Quantized(rounding) => Packer::Quantized(ErrorFeedback::new(
                *rounding,
                start()?,
                &inputs.task,
                inputs.entry,
            )),
            Self::Masked(masker) => {
                let round = masker.begin(start()?, inputs)?;
                Packer::Masked(masker.clone(), round.map(Box::new))
            }
        })
    }

    pub(super) fn masker(&self) -> Option<Arc<Masker>> {
        match self {
            Self::Masked(masker) => Some(masker.clone()),
            _ => None,
        }
    }

    /// The job has ended well.
    pub(crate) fn finish(&self, store: &TaskStore) {
        if let Self::Masked(masker) = self {
            masker.finish(store);
        }
    }
}

impl Packer {
    pub(super) fn hides_tensors(&self) -> bool {
        matches!(self, Self::Masked(..))
    }

    /// Whether the trainer may answer the task only once, so that its answer must be [kept](Self::keep).
    pub(crate) fn keeps_result(&self) -> bool {
        matches!(self, Self::Masked(_, Some(_)))
    }

    /// The answer that the task has had before, if that must stand. Its files are then in `scratch`.
    pub(crate) fn earlier_result(
        &self,
        scratch: &Path,
    ) -> Result<Option<(StoredResult, ResultFiles)>> {
        match self {
            Self::Masked(masker, Some(round)) => masker.earlier_result(round, scratch),
            _ => Ok(None),
        }
    }

    pub(crate) fn keep(&mut self, result: StoredResult) {
        if let Self::Masked(_, Some(round)) = self {
            round.to_keep = Some(result);
        }
    }

    pub(super) fn pack(self, mut written: Written, result: &TaskResult) -> Result<Packed> {
        Ok(match (self, &mut written.tensors) {
            (Self::Quantized(feedback), Some(tensors)) => {
                let file = written.files.get(MODEL).context("it has no file")?;
                let quantized = feedback.quantize(&tensors.model, tensors.kind, file)?;
                let (model, residual) = quantized.unzip();
                if let Some(model) = model {
                    let kind = Params::Full;
                    *tensors = Tensors { kind, model };
                }
                Packed::Tensors(written, residual.map(Box::new))
            }
            (Self::Masked(masker, Some(round)), tensors)
                if tensors.is_some() || round.is_of_workflow() =>
            {
                // The coordinator puts it into no roster beside results that have a weight.
                let weight = result.weight()?.unwrap_or(1.0);
                let announced = masker.announce(round.summand(&written)?, weight)?;
                round.keep_result(&written.files)?;
                Packed::Announcement(announced.encode())
            }
            (Self::Masked(..), tensors) => {
                ensure!(
                    tensors.is_none() && written.further.is_empty(),
                    "this task cannot have tensors"
                );
                Packed::Tensors(written, None)
            }
            _ => Packed::Tensors(written, None),
        })
    }
}
