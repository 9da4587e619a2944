//! A step, which is all that a workflow can ask of a job: what each site is given, and what comes back.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use fedferry_core::Map;
use fedferry_job::proto::job::Preview;
use fedferry_job::proto::task::{MODEL, TaskResult, Withheld};
use fedferry_tensor::masks::Seed;
use fedferry_tensor::{Error, Growing, Model};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::machine::CloseRule;
use super::scores::Scores;
use super::snapshot::Label;

/// Tied copies and a wrong dtype make a result larger than the model. Those are taken, and judged by name when they
/// are combined.
const MAX_GROWTH: u64 = 8;
const SIZE_SLACK: u64 = 1 << 20;

#[derive(Clone)]
pub(crate) struct Step {
    /// The task's name, by which a site or its trainer knows what to do.
    pub(crate) task: String,
    pub(crate) label: Label,
    /// How many rounds trainers are told that the job has, or 0 if that is not known.
    pub(crate) total_rounds: u64,
    /// Those that are asked, by name.
    pub(crate) sites: BTreeMap<String, Inputs>,
    /// Values that every site reads itself, and no trainer sees.
    pub(crate) for_sites: Map,
    /// The models that a site may return, by name.
    pub(crate) outputs: BTreeMap<String, Output>,
    pub(crate) collect: Collect,
    pub(crate) close: CloseRule,
    /// Whether the scores in its results also stand among the metrics.
    pub(crate) logs_scores: bool,
    /// Whether the job goes on if it has too few results. It then fails with [`TooFew`](super::steps::TooFew).
    pub(crate) may_fail: bool,
    pub(crate) judge: Arc<dyn Judge>,
}

/// What one site is given.
#[derive(Clone, Default)]
pub(crate) struct Inputs {
    /// By name. A site is sent only those that it does not hold.
    pub(crate) models: BTreeMap<String, Input>,
    /// For its trainer.
    pub(crate) values: Map,
    /// The [task](Results::task_id) whose state at the site this one goes on from.
    pub(crate) after: Option<String>,
    /// Another task whose state the site must keep.
    pub(crate) kept: Option<String>,
    /// The [state](SiteResult::state) that its trainer goes on from.
    pub(crate) state: Option<String>,
}

impl Inputs {
    /// What a step without a model has as its key.
    pub(crate) const NO_MODEL: &str = "no model";

    /// That of its main model, unless that has no tensors.
    pub(super) fn fingerprint(&self) -> Option<&String> {
        let main = self.models.get(MODEL)?;
        (!main.model.layout().tensors().is_empty()).then_some(&main.fingerprint)
    }

    /// Masked steps with the same key must have the same sites.
    pub(crate) fn key_of_sum(&self) -> &str {
        self.fingerprint().map_or(Self::NO_MODEL, String::as_str)
    }
}

#[derive(Clone)]
pub(crate) struct Input {
    pub(crate) model: Model,
    pub(super) fingerprint: String,
}

impl Input {
    /// It blocks, unless the model's blocks have been hashed before.
    pub(crate) fn new(model: Model) -> Result<Self, Error> {
        Ok(Self {
            fingerprint: model.fingerprint()?,
            model,
        })
    }
}

#[derive(Clone)]
pub(crate) struct Output {
    /// A model that the result is much like. Blocks of it need not be sent back.
    pub(crate) like: Model,
    pub(crate) most_bytes: u64,
    /// Each site's result is stored here, under the site's name.
    pub(crate) folder: PathBuf,
}

impl Output {
    pub(crate) fn like(like: Model, folder: PathBuf) -> Self {
        let grown = like.layout().data_len().saturating_mul(MAX_GROWTH);
        Self {
            most_bytes: grown.saturating_add(SIZE_SLACK),
            like,
            folder,
        }
    }

    /// Under masks, all `outputs` come within the main one, and a value of a byte may take eight.
    pub(crate) fn make_room_for_bundle(outputs: &mut BTreeMap<String, Self>) {
        let sizes = outputs.values().map(|output| output.most_bytes);
        let total = sizes.fold(0, u64::saturating_add);
        if let Some(main) = outputs.get_mut(MODEL) {
            main.most_bytes = total.saturating_mul(MAX_GROWTH);
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Collect {
    Plain,
    /// The outputs come under masks that cancel only in their sum.
    Masked,
}

/// Looks at each result as it arrives, ahead of its models.
pub(crate) trait Judge: Send + Sync {
    /// Returns the weight with which the result counts towards closing its step, or why it is of no use.
    /// `result` is what is kept of that which was `sent`.
    fn judge(
        &self,
        site: &str,
        sent: &TaskResult,
        result: &mut SiteResult,
    ) -> Result<Option<f64>, String>;
}

/// Makes something of a step's results. That comes before the step closes, so that it can go on without a result that
/// is refused with [`Error::Refused`].
pub(crate) trait Combine: Send + Sync + 'static {
    type Combined: Send + 'static;

    /// It may block, and should give up once the job has `ended`.
    fn combine(
        &self,
        results: &SiteResults,
        ended: &CancellationToken,
    ) -> Result<Self::Combined, Error>;

    fn overlap(&self) -> Overlap {
        Overlap::None
    }

    /// As [`combine`](Self::combine), of [expected](SiteResult::expected) results. It is called only with an overlap.
    fn combine_early(
        &self,
        results: &SiteResults,
        ended: &CancellationToken,
        _: OnBegin,
    ) -> Result<Self::Combined, Error> {
        self.combine(results, ended)
    }
}

/// What can be done while the models of a step's results are still arriving.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Overlap {
    None,
    Combine,
    /// The next step gives the combined model to the same sites.
    CombineAndSend,
}

/// It is given the combined model when making that begins.
pub(crate) type OnBegin = Box<dyn Fn(Growing) + Send + Sync>;

/// For a step whose results are used each by itself.
pub(crate) struct Each;

impl Combine for Each {
    type Combined = ();

    fn combine(&self, _: &SiteResults, _: &CancellationToken) -> Result<(), Error> {
        Ok(())
    }
}

/// What a site has returned for a task.
#[derive(Clone)]
pub(crate) struct SiteResult {
    pub(crate) weight: Option<f64>,
    pub(crate) scores: Scores,
    /// The scores and the meta as the trainer has given them, if the step's judge keeps those.
    pub(crate) metrics: Map,
    pub(crate) meta: Map,
    /// Its site's name for what the trainer has kept there, if anything.
    pub(crate) state: Option<String>,
    /// Those of the step's outputs that it has.
    pub(crate) models: BTreeMap<String, Model>,
    /// Whether the main one is a difference from what the site was given.
    pub(crate) is_difference: bool,
    pub(crate) withheld: Withheld,
    /// The keys of the job's `[config]` to which the site has given other values.
    pub(crate) overridden: Vec<String>,
    /// Values of the site's own, which are from no trainer.
    pub(crate) from_site: Map,
    /// Under masks: what takes the site's own off its main model.
    pub(crate) seed: Option<[u8; 32]>,
    pub(super) arrived: Instant,
    pub(super) timing: Option<Timing>,
    /// How long its trainer has had the task.
    pub(super) trainer_seconds: Option<f64>,
}

impl SiteResult {
    /// One of which nothing more is known yet. Its main `model` may still be growing.
    pub(super) fn expected(preview: Preview, model: Model) -> Self {
        Self {
            weight: preview.weight,
            scores: Scores::default(),
            metrics: Map::new(),
            meta: Map::new(),
            state: None,
            models: [(MODEL.into(), model)].into(),
            is_difference: preview.is_difference,
            withheld: Withheld::default(),
            overridden: Vec::new(),
            from_site: Map::new(),
            seed: None,
            arrived: Instant::now(),
            timing: None,
            trainer_seconds: None,
        }
    }
}

/// A site's `model` without its own mask, if it has a [seed](SiteResult::seed).
pub(crate) fn uncovered(model: &Model, seed: Option<[u8; 32]>) -> Result<Model, Error> {
    match seed {
        Some(seed) => Seed::from_bytes(seed).uncover(model),
        None => Ok(model.clone()),
    }
}

/// By site.
pub(crate) type SiteResults = BTreeMap<String, SiteResult>;

/// How much each of a step's results counts. If none has a weight, all count alike. Otherwise only the scores of a site
/// that has yet to train can lack one, and they do not count.
pub(crate) fn weights_of(results: &SiteResults) -> BTreeMap<String, f64> {
    let otherwise = if are_unweighted(results) { 1.0 } else { 0.0 };
    let weight_of =
        |(site, result): (&String, &SiteResult)| (site.clone(), result.weight.unwrap_or(otherwise));
    results.iter().map(weight_of).collect()
}

pub(crate) fn are_unweighted(results: &SiteResults) -> bool {
    results.values().all(|result| result.weight.is_none())
}

/// Those of a step that has closed.
pub(crate) struct Results {
    /// By this a later step names the state that this one has left at the sites.
    pub(crate) task_id: String,
    /// Those that count.
    pub(crate) sites: SiteResults,
    /// The other sites that were asked, each with the cause.
    pub(crate) left_out: BTreeMap<String, String>,
    /// If it was masked: the [key](Inputs::key_of_sum) of its model, for which the sites are now bound to each other.
    pub(crate) sum_of: Option<String>,
    pub(crate) seconds: f64,
    pub(crate) traffic: Traffic,
    pub(crate) timing: Option<Timing>,
}

/// Where a step's seconds went. The first three are those of the last site whose answer counted.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Timing {
    pub(crate) slowest: String,
    pub(crate) down: f64,
    pub(crate) training: f64,
    pub(crate) up: f64,
    pub(crate) aggregating: f64,
    /// In an attempt's first step: how much of it was the trainers' start.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) starting: Option<f64>,
}

/// Bytes of models that have gone out and come in during a step.
#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Traffic {
    pub(crate) sent: u64,
    pub(crate) received: u64,
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.sent = self.sent.saturating_add(other.sent);
        self.received = self.received.saturating_add(other.received);
    }
}
