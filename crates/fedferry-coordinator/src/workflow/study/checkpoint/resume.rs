//! The models that an earlier attempt has left.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, ensure};
use fedferry_job::support::counted;
use fedferry_tensor::{Dtype, Model};

use super::names::OutputFiles;
use super::state::{AFRESH, State};

/// What the next round starts from.
#[derive(Clone)]
pub(crate) struct Checkpoint {
    /// The shared tensors.
    pub(crate) model: Model,
    pub(crate) optimizer: Option<Model>,
    /// What quantising has left out of `model`.
    pub(crate) rounding_error: Option<Model>,
}

impl Checkpoint {
    /// Opens the one that `state` names, and checks that it is whole and has the tensors of `initial`.
    pub(super) fn open(files: &OutputFiles, state: &State, initial: &Model) -> Result<Self> {
        let done = state.rounds_done;
        if done == 0 {
            return Ok(Self {
                model: initial.clone(),
                optimizer: None,
                rounding_error: None,
            });
        }
        let model = open_checked(&files.model_after(done), state.checkpoint.as_ref())?;
        ensure!(
            tensors_of(&model) == tensors_of(initial),
            "its {} started from another model, with other names, dtypes or shapes; {AFRESH}",
            counted(done, "round")
        );
        if let Some(best) = state
            .evaluations
            .best
            .as_ref()
            .filter(|best| best.rounds() != done)
        {
            open_checked(&files.model_after(best.rounds()), best.checkpoint.as_ref())?;
        }
        let optimizer = state
            .optimizer
            .as_ref()
            .map(|hash| open_checked(&files.optimizer_after(done), Some(hash)));
        let rounding_error = state
            .rounding_error
            .as_ref()
            .map(|hash| open_checked(&files.rounding_error_after(done), Some(hash)));
        Ok(Self {
            model,
            optimizer: optimizer.transpose()?,
            rounding_error: rounding_error.transpose()?,
        })
    }
}

fn open_checked(path: &Path, recorded: Option<&String>) -> Result<Model> {
    let model = Model::open(path)?;
    if let Some(recorded) = recorded {
        ensure!(
            model.fingerprint()? == *recorded,
            "{} is damaged or has been edited: its hash is not the one recorded; restore it from a backup, or {AFRESH}",
            path.display()
        );
    }
    Ok(model)
}

fn tensors_of(model: &Model) -> BTreeMap<&str, (Dtype, &[u64])> {
    let tensors = model.layout().tensors().iter();
    tensors
        .map(|tensor| (&*tensor.name, (tensor.dtype, &*tensor.shape)))
        .collect()
}
