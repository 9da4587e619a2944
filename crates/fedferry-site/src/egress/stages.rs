//! The stages of a result. Each has a type that only the stage before can make, so they allow no other order.
//!
//! ```text
//! Trained -> select and check -> Selected -> the site's policy -> Permitted -> quantise or mask -> OutgoingResult
//! ```

use anyhow::Result;
use fedferry_core::Map;
use fedferry_job::app::TransferType;
use fedferry_job::proto::task::TaskResult;
use fedferry_job::spec::Role;
use fedferry_pipe::{self as pipe, Outcome, Params};
use fedferry_tensor::Model;

use super::filter::{self, Filter};
use super::packing::{Packed, Packer, Residual, Tensors};
use crate::store::audit::Kind;
use crate::store::model_parts::ModelParts;

/// What a trainer has made of a task.
pub(crate) struct Trained {
    pub(crate) outcome: Outcome,
    pub(crate) task: pipe::Task,
    /// Whole weights leave as a difference if the app asks for that and the task brought a model.
    pub(crate) transfer: TransferType,
    /// Of a model that is in parts, only the shared tensors leave.
    pub(crate) parts: Option<ModelParts>,
}

/// What the server has asked for, and no more.
pub(super) struct Selected {
    outcome: Outcome,
    task: pipe::Task,
    tensors: Option<Tensors>,
    outline: Option<Map>,
    lacks_local: bool,
}

/// What of that the site's policy lets out.
pub(super) struct Permitted {
    selected: Selected,
    withheld_scores: u64,
}

/// A task's result as it is to leave, with its tensors if it has any.
pub(crate) struct OutgoingResult {
    pub(crate) result: TaskResult,
    pub(crate) model: Option<Model>,
    /// From an app of NVFlare's Client API: its data. That and its meta then have stand-ins for the tensors in `model`.
    pub(crate) outline: Option<Map>,
    pub(crate) residual: Option<Residual>,
    /// What the audit record calls it.
    pub(super) kind: Kind,
    /// The sites of the sum that `model` is for, if it can be read only in that.
    pub(super) roster: Vec<String>,
}

impl Trained {
    /// With `only_the_model_s`, any tensor that is not of the task's model fails it.
    pub(super) fn select(
        mut self,
        wants_tensors: bool,
        only_the_model_s: bool,
    ) -> Result<Selected> {
        let outline = self
            .outcome
            .outline
            .take()
            .filter(|_| self.task.outline.is_some());
        // An outlined result has a file even without params, for the arrays in its meta.
        let written = self
            .outcome
            .params
            .or(outline.as_ref().map(|_| Params::Full));
        let mut tensors = None;
        let mut lacks_local = false;
        if let Some(kind) = written.filter(|_| wants_tensors) {
            let model = Model::open(&self.task.result)?.aligned()?;
            let parts = self.parts.as_ref();
            lacks_local = parts.is_some_and(|parts| parts.lacks_local(&model));
            tensors = Some(self.select_tensors(Tensors { kind, model }, only_the_model_s)?);
        }
        Ok(Selected {
            outcome: self.outcome,
            task: self.task,
            tensors,
            outline,
            lacks_local,
        })
    }

    /// In the layout of the model that they came from, so that unchanged blocks are in the same places.
    fn select_tensors(&self, written: Tensors, only_the_model_s: bool) -> Result<Tensors> {
        let Tensors {
            mut kind,
            mut model,
        } = written;
        if let Some(parts) = &self.parts {
            // Under a name that the model lacks, a local tensor would get past the patterns.
            let known = model.without_tied(parts.whole()?.layout())?;
            parts.check_unnamed(&known, kind == Params::Difference)?;
            parts.keep_local(&known, kind == Params::Difference)?;
            model = parts.rules.select(&known, Role::Shared)?;
        }
        if only_the_model_s {
            let given = match &self.parts {
                Some(parts) => parts.shared.clone(),
                None => Model::open(&self.task.trainable)?,
            };
            model = model.fitting(given.layout())?;
        }
        if self.transfer == TransferType::Difference && kind == Params::Full {
            let given = Model::open(&self.task.trainable)?;
            if !given.layout().tensors().is_empty() {
                // It takes the result's name, and so goes when that does.
                model = model.write_difference(&given, &self.task.result)?;
                kind = Params::Difference;
            }
        }
        Ok(Tensors { kind, model })
    }
}

impl Selected {
    /// Without a `filter`, all may leave.
    pub(super) fn permit(mut self, filter: Option<&mut Filter>) -> Result<Permitted> {
        let mut withheld_scores = 0;
        if let Some(filter) = filter {
            self.outline.iter().try_for_each(filter::check_outline)?;
            if let Some(Tensors { model, .. }) = &mut self.tensors {
                // A file's metadata can hold any text, so it becomes that of the model which was given.
                let given = Model::open(&self.task.trainable)?;
                if model.layout().metadata() != given.layout().metadata() {
                    *model = given.select(|_| false)?.overlay(model)?;
                }
            }
            withheld_scores = filter.outcome(&mut self.outcome, self.task.round)?;
        }
        Ok(Permitted {
            selected: self,
            withheld_scores,
        })
    }
}

impl Permitted {
    /// Fills in `result`, which is empty so far.
    pub(super) fn pack(self, mut result: TaskResult, packer: Packer) -> Result<OutgoingResult> {
        let Selected {
            outcome,
            task,
            tensors,
            outline,
            lacks_local,
        } = self.selected;
        result.has_withheld_params = tensors.is_none() && outcome.params.is_some();
        result.lacks_local = lacks_local;
        result.withheld.scores = self.withheld_scores;
        result.scores = outcome.metrics;
        result.meta = outcome.meta;
        let Some(tensors) = tensors else {
            return Ok(OutgoingResult {
                outline: outline.filter(|_| !packer.hides_tensors()),
                ..OutgoingResult::bare(result, Kind::Scores)
            });
        };
        result.params = outcome.params.map(|_| tensors.kind);
        Ok(match packer.pack(tensors, &result, &task.result)? {
            Packed::Tensors(Tensors { kind, model }, residual) => {
                result.params = outcome.params.map(|_| kind);
                let kind = match result.params {
                    Some(Params::Full) => Kind::Weights,
                    Some(_) => Kind::Difference,
                    None => Kind::Scores,
                };
                OutgoingResult {
                    model: Some(model),
                    outline,
                    residual,
                    ..OutgoingResult::bare(result, kind)
                }
            }
            Packed::Announcement(values) => {
                result.for_coordinator = values;
                OutgoingResult::bare(result, Kind::Announcement)
            }
        })
    }
}

impl OutgoingResult {
    /// One with no tensors.
    pub(super) fn bare(result: TaskResult, kind: Kind) -> Self {
        Self {
            result,
            model: None,
            outline: None,
            residual: None,
            kind,
            roster: Vec::new(),
        }
    }
}
