//! A task whose result is to be masked, and what of that result goes into the sum.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use fedferry_job::proto::bundle::{self, BundleTerms, Name};
use fedferry_job::proto::secure::Plan;
use fedferry_job::proto::task::MODEL;
use fedferry_job::support::hashes;
use fedferry_pipe::Params;
use fedferry_tensor::Model;
use serde_json::json;

use super::statement::RoundTerms;
use crate::egress::models::Written;
use crate::store::tasks::{Entry, ResultFiles, StoredResult};

pub(crate) struct Round {
    pub(super) terms: RoundTerms,
    pub(super) plan: Plan,
    pub(super) start: Model,
    /// If a workflow has asked for it.
    pub(super) bundle: Option<BundleTerms>,
    /// The trainer's answer, unless that is the one that was kept before.
    pub(in crate::egress) to_keep: Option<StoredResult>,
    /// One for each of the masker's apps. They are the same when the round is repeated, and otherwise not.
    pub(super) update_ids: Vec<String>,
    pub(super) entry: Entry,
}

/// What a site adds to a sum: how `result` differs from `start`.
pub(in crate::egress) struct Summand {
    pub(super) terms: RoundTerms,
    pub(super) plan: Plan,
    pub(super) start: Model,
    pub(super) result: Model,
    pub(super) is_difference: bool,
    /// The tensors in whose mean all sites count alike.
    pub(super) unweighted: BTreeSet<String>,
}

impl Round {
    /// Then even a result without tensors is announced, since the coordinator cannot know what a task will give.
    pub(in crate::egress) fn is_of_workflow(&self) -> bool {
        self.bundle.is_some()
    }

    pub(in crate::egress) fn summand(&self, written: &Written) -> Result<Summand> {
        let tensors = written.tensors.as_ref();
        let is_difference = tensors.is_some_and(|it| it.kind == Params::Difference);
        let mut terms = self.terms.clone();
        let Some(bundle) = &self.bundle else {
            terms.weighting.insert(MODEL.into(), true);
            return Ok(Summand {
                terms,
                plan: self.plan.clone(),
                start: self.start.clone(),
                result: tensors.context("it has no tensors")?.model.clone(),
                is_difference,
                unweighted: BTreeSet::new(),
            });
        };

        let mut result = match tensors {
            Some(it) if written.is_free => bundle::of_output(MODEL, it.model.clone())?,
            Some(it) => bundle::of_trained(&it.model)?,
            None => Model::empty()?,
        };
        for (name, model) in &written.further {
            result = result.overlay(&bundle::of_output(name, model.clone())?)?;
        }
        let start = bundle::start_of(result.layout(), &self.start)?;
        let mut unweighted = BTreeSet::new();
        let mut shapes = Vec::new();
        for tensor in start.layout().tensors() {
            let output = Name::of(tensor).context("a tensor has no output")?.output;
            let is_weighted = !bundle.unweighted.contains(output);
            terms.weighting.insert(output.into(), is_weighted);
            unweighted.extend((!is_weighted).then(|| tensor.name.clone()));
            shapes.push((&tensor.name, &tensor.shape));
        }
        terms.layout = Some(hashes::of_bytes(json!(shapes).to_string().as_bytes()));
        Ok(Summand {
            terms,
            plan: self.plan.clone(),
            start,
            result,
            is_difference,
            unweighted,
        })
    }

    /// Returns once the answer with these `files` is on disk, since the site may mask no other in its place.
    pub(in crate::egress) fn keep_result(self, files: &ResultFiles) -> Result<()> {
        let id = self.update_ids.first().context("the job has no app")?;
        let keep = |result| self.entry.keep_result(id, &self.terms.model, files, result);
        self.to_keep.map_or(Ok(()), keep)
    }
}
