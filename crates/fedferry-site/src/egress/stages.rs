//! The stages of a result. Each has a type that only the stage before can make, so they allow no other order.
//!
//! ```text
//! Trained -> select and check -> Selected -> policy and budget -> Permitted -> quantise or mask -> OutgoingResult
//! ```

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use fedferry_core::Map;
use fedferry_job::app::TransferType;
use fedferry_job::proto::task::{MODEL, TaskResult};
use fedferry_job::spec::{Outputs, Role};
use fedferry_pipe::{self as pipe, Outcome, Params};
use fedferry_tensor::Model;

use super::filter::{self, Filter};
use super::models::{Tensors, Written};
use super::outputs;
use super::packing::{Packed, Packer, Residual};
use super::privacy::Privacy;
use crate::store::audit::Kind;
use crate::store::model_parts::ModelParts;
use crate::store::tasks::ResultFiles;

/// What a trainer has made of a task.
pub(crate) struct Trained {
    pub(crate) outcome: Outcome,
    pub(crate) task: pipe::Task,
    pub(crate) files: ResultFiles,
    /// The id of the state that it has left at the site.
    pub(crate) state: Option<String>,
    /// Whether it has charged a dataset's privacy budget for the task.
    pub(crate) is_charged: bool,
    /// How long it has had the task.
    pub(crate) seconds: Option<f64>,
    /// What the app may return beside a model like its task's.
    pub(crate) outputs: Outputs,
    /// Whole weights leave as a difference if the app asks for that and the task brought a model.
    pub(crate) transfer: TransferType,
    /// Of a model that is in parts, only the shared tensors leave.
    pub(crate) parts: Option<ModelParts>,
}

/// What the server has asked for, and no more.
pub(super) struct Selected {
    outcome: Outcome,
    task: pipe::Task,
    written: Written,
    outline: Option<Map>,
    has_trained_unasked: bool,
    is_charged: bool,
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
    /// A workflow's outputs, by name.
    pub(crate) further: BTreeMap<String, Model>,
    /// From an app of NVFlare's Client API: its data. That and its meta then have stand-ins for the tensors in `model`.
    pub(crate) outline: Option<Map>,
    pub(crate) residual: Option<Residual>,
    /// What the audit record calls it.
    pub(super) kind: Kind,
    /// The sites of the sum that `model` is for, if it can be read only in that.
    pub(super) roster: BTreeSet<String>,
    /// How many numbers of an analysis its result holds.
    pub(super) sums: usize,
}

impl Trained {
    /// With `must_fit_model`, any tensor that is not of the task's model fails it.
    pub(super) fn select(mut self, wanted: &[String], must_fit_model: bool) -> Result<Selected> {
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
        let mut has_trained_unasked = false;
        if let Some(kind) = written {
            let model = Model::open(self.file_of(MODEL)?)?.aligned()?;
            let written = Tensors { kind, model };
            if wanted.is_empty() {
                has_trained_unasked = self.has_changed(&written)?;
            } else {
                tensors = Some(self.select_tensors(written, must_fit_model)?);
            }
        }
        let written = Written {
            tensors,
            is_free: self.outputs.free.contains_key(MODEL),
            further: self.select_further(wanted)?,
            files: self.files,
        };
        Ok(Selected {
            outcome: self.outcome,
            task: self.task,
            written,
            outline,
            has_trained_unasked,
            is_charged: self.is_charged,
        })
    }

    fn has_changed(&self, written: &Tensors) -> Result<bool> {
        let given = Model::open(&self.task.trainable)?;
        let changed = match written.kind {
            Params::Difference => written.model.changed_by_difference(&given)?,
            _ => written.model.changed_from(&given)?,
        };
        Ok(!changed.is_empty())
    }

    fn file_of(&self, output: &str) -> Result<&std::path::Path> {
        let file = self.files.get(output).map(AsRef::as_ref);
        file.with_context(|| format!("it has no file for its output {output}"))
    }

    /// The tensors of the task's model that may come back.
    fn given(&self) -> Result<Model> {
        Ok(match &self.parts {
            Some(parts) => parts.shared.clone(),
            None => Model::open(&self.task.trainable)?,
        })
    }

    fn select_further(&self, wanted: &[String]) -> Result<BTreeMap<String, Model>> {
        let mut further = BTreeMap::new();
        for name in &self.outcome.models {
            outputs::check_is_listed(&self.outputs, name)?;
            if wanted.contains(name) {
                let model = Model::open(self.file_of(name)?)?;
                let checked = outputs::checked(&self.outputs, name, &model, self.given()?.layout());
                further.insert(name.clone(), checked?);
            }
        }
        Ok(further)
    }

    /// In the layout of the model that they came from, so that unchanged blocks are in the same places.
    fn select_tensors(&self, written: Tensors, must_fit_model: bool) -> Result<Tensors> {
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
        if self.outputs.free.contains_key(MODEL) {
            ensure!(
                kind == Params::Full,
                "its model is a free output, and so cannot be a difference; send all of it"
            );
            model = outputs::checked(&self.outputs, MODEL, &model, self.given()?.layout())?;
        } else if must_fit_model {
            let given = self.given()?;
            ensure!(
                !given.layout().tensors().is_empty() || model.layout().tensors().is_empty(),
                r#"it has params, and its task has brought no model; list what it may send in the job file, as in free_outputs = {{model = "10MiB"}}"#
            );
            model = model.fitting(given.layout())?;
        }
        if self.transfer == TransferType::Difference && kind == Params::Full {
            let given = Model::open(&self.task.trainable)?;
            if !given.layout().tensors().is_empty() {
                // It takes the result's name, and so goes when that does.
                model = model.write_difference(&given, self.file_of(MODEL)?)?;
                kind = Params::Difference;
            }
        }
        Ok(Tensors { kind, model })
    }
}

impl Selected {
    /// Without a `filter`, all scores and meta may leave.
    pub(super) fn permit(
        mut self,
        privacy: &Privacy,
        filter: Option<&mut Filter>,
    ) -> Result<Permitted> {
        let has_tensors = self.written.tensors.is_some() || !self.written.further.is_empty();
        privacy.permit(&mut self.outcome, has_tensors, self.is_charged)?;
        let mut withheld_scores = 0;
        if let Some(filter) = filter {
            self.outline.iter().try_for_each(filter::check_outline)?;
            if let Some(Tensors { model, .. }) = &mut self.written.tensors {
                // A file's metadata can hold any text, so it becomes that of the model which was given.
                let given = Model::open(&self.task.trainable)?;
                *model = model.with_metadata_of(given.layout())?;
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
            written,
            outline,
            has_trained_unasked,
            ..
        } = self.selected;
        let kind = written.tensors.as_ref().map(|tensors| tensors.kind);
        result.has_trained_unasked = has_trained_unasked;
        result.params = outcome.params.and(kind);
        result.models = written.further.keys().cloned().collect();
        result.withheld.scores = self.withheld_scores;
        result.scores = outcome.metrics;
        result.meta = outcome.meta;
        let outline = outline.filter(|_| !packer.hides_tensors());
        Ok(match packer.pack(written, &result)? {
            Packed::Tensors(written, residual) => {
                let (kind, model) = written.tensors.map(|it| (it.kind, it.model)).unzip();
                result.params = outcome.params.and(kind);
                let kind = match result.params {
                    Some(Params::Difference) => Kind::Difference,
                    None if written.further.is_empty() => Kind::Scores,
                    _ => Kind::Weights,
                };
                OutgoingResult {
                    model,
                    further: written.further,
                    outline,
                    residual: residual.map(|residual| *residual),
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
    /// All its models, each with its output's name.
    pub(crate) fn models(&self) -> impl Iterator<Item = (&str, &Model)> {
        let further = self.further.iter().map(|(name, it)| (name.as_str(), it));
        self.model.iter().map(|it| (MODEL, it)).chain(further)
    }

    /// One with no tensors.
    pub(super) fn bare(result: TaskResult, kind: Kind) -> Self {
        Self {
            result,
            model: None,
            further: BTreeMap::new(),
            outline: None,
            residual: None,
            kind,
            roster: BTreeSet::new(),
            sums: 0,
        }
    }
}
