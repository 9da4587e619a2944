//! Which of a trainer's tensors leave, and in what form.

use std::path::Path;

use anyhow::Result;
use fedferry_pipe::{Params, Task as Work};
use fedferry_tensor::Model;

use crate::app::TransferType;
use crate::job::Role;
use crate::site::parts::TaskModel;

pub(super) struct Tensors {
    pub(super) kind: Params,
    pub(super) model: Model,
    pub(super) lacks_local: bool,
}

impl Tensors {
    /// A file's metadata can hold any text, so it becomes that of the model which was `given`.
    pub(super) fn drop_own_metadata(&mut self, given: &Path) -> Result<()> {
        let given = Model::open(given)?;
        if self.model.layout().metadata() != given.layout().metadata() {
            self.model = given.select(|_| false)?.overlay(&self.model)?;
        }
        Ok(())
    }
}

/// In the layout of the model that they came from, so that unchanged blocks are in the same places. With
/// `only_the_model_s`, any tensor that is not of that model fails it.
pub(super) fn to_send(
    work: &Work,
    mut kind: Params,
    transfer: TransferType,
    parts: Option<&TaskModel>,
    only_the_model_s: bool,
) -> Result<Tensors> {
    let mut result = Model::open(&work.result)?.aligned()?;
    let lacks_local = parts.is_some_and(|parts| parts.lacks_local(&result));
    if let Some(parts) = parts {
        // Under a name that the model lacks, a local tensor would get past the patterns.
        let known = result.without_tied(parts.whole()?.layout())?;
        parts.check_unnamed(&known, kind == Params::Difference)?;
        parts.keep_local(&known, kind == Params::Difference)?;
        result = parts.rules.select(&known, Role::Shared)?;
    }
    if only_the_model_s {
        let given = match parts {
            Some(parts) => parts.shared.clone(),
            None => Model::open(&work.trainable)?,
        };
        result = result.fitting(given.layout())?;
    }
    if transfer == TransferType::Difference && kind == Params::Full {
        let given = Model::open(&work.trainable)?;
        if !given.layout().tensors().is_empty() {
            // It takes the result's name, and so goes when that does.
            result = result.write_difference(&given, &work.result)?;
            kind = Params::Difference;
        }
    }
    Ok(Tensors {
        kind,
        model: result,
        lacks_local,
    })
}
