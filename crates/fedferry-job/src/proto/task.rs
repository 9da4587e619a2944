//! A task and its result. Their tensors travel beside them.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fedferry_core::{Dxo, Map, Shareable, Value};
use fedferry_pipe::{Outcome, Params};

use super::{JobContext, texts};
use crate::spec::Role;
use crate::support::bounded_cause;
use crate::support::names::MAX_NAME;

pub const TRAIN: &str = "train";
pub const VALIDATE: &str = "validate";
/// Brings the final model of a job with local tensors. The site does it without its trainer.
pub const DELIVER: &str = "fedferry_deliver";
/// Likewise, the best model.
pub const DELIVER_BEST: &str = "fedferry_deliver_best";

/// The name of the model that a trainer is given, and of the one that it returns.
pub const MODEL: &str = Role::Shared.name();
/// Among a task's values for the site, if the job has `bits`: the tensors that were all above 0 in its starting model.
pub const POSITIVE: &str = "positive";
/// Likewise: the round that this attempt of the job began with.
pub const START_ROUND: &str = "start_round";

pub(super) const ID: &str = "__task_id__";
pub(super) const COOKIES: &str = "__cookie_jar__";
/// In the reply to a request for a task: a task's name, or one of the two below.
const NEXT: &str = "task_name";
const TRY_AGAIN: &str = "__try_again__";
const END_RUN: &str = "__end_run__";
const WAIT: &str = "__wait_time__";
const NAME: &str = "__task_name__";
const ROUND: &str = "current_round";
const ROUNDS: &str = "num_rounds";
/// In a result's meta: the scores of the model that the site was given.
const SCORES: &str = "initial_metrics";
/// NVFlare's return code, and its value for a task that a site could not do.
pub(super) const CODE: &str = "__rc__";
const FAILED: &str = "EXECUTION_EXCEPTION";
const ABORTED: &str = "TASK_ABORTED";
const FAILURE: &str = "fedferry_failure";
const INPUTS: &str = "fedferry_inputs";
const OUTPUTS: &str = "fedferry_outputs";
const AFTER: &str = "fedferry_after";
const KEPT: &str = "fedferry_kept";
const SENT_AHEAD: &str = "fedferry_sent_ahead";
const STATE: &str = "fedferry_state";
const MODELS: &str = "fedferry_models";
const FOR_SITE: &str = "fedferry_for_site";
const FOR_COORDINATOR: &str = "fedferry_for_coordinator";
const OVERRIDDEN: &str = "fedferry_overridden";
const WITHHELD_SCORES: &str = "fedferry_withheld_scores";
const WITHHELD_VALUES: &str = "fedferry_withheld_values";
const SECONDS: &str = "fedferry_seconds";
const TRAINED_UNASKED: &str = "fedferry_trained_unasked";
/// Headers that the trainer gets in its meta, without the underscores around them.
const FOR_THE_TRAINER: [&str; 4] = [
    "start_round",
    "submit_model_name",
    "_validate_type",
    "_model_owner_",
];

/// Each model's fingerprint by its name.
pub type Fingerprints = BTreeMap<String, String>;

pub(super) fn fingerprints(map: Option<&Map>) -> Fingerprints {
    let pair = |(name, hash): (&Value, &Value)| Some((name.to_key(), hash.as_str()?.into()));
    map.into_iter()
        .flat_map(Map::iter)
        .filter_map(pair)
        .collect()
}

/// What the transfer of one of a task's models goes by.
pub fn transfer_id(task_id: &str, model: &str) -> String {
    format!("{task_id}/{model}")
}

/// The task's id and the model's name in a [`transfer_id`].
pub fn split_transfer_id(id: &str) -> (&str, &str) {
    id.split_once('/').unwrap_or((id, ""))
}

/// The answer to a site that asks for a task.
pub enum NextTask {
    Ready(Box<Task>),
    /// There is none yet. The server advises this pause, if any.
    TryAgain(Option<Duration>),
    /// The job has no more for this site.
    Over,
}

#[derive(Clone, Default)]
pub struct Task {
    pub id: String,
    pub name: String,
    pub round: u64,
    pub total_rounds: Option<u64>,
    /// That of its DXO. A task such as `submit_model` brings none.
    pub kind: Option<String>,
    pub meta: Map,
    /// Only for an app of NVFlare's Client API, once its model has arrived.
    pub outline: Option<Map>,
    /// What the server needs to see again with the result.
    pub cookies: Option<Value>,
    /// The models that go with it. fedferry's coordinator sends those that the site has not said that it holds.
    pub inputs: Fingerprints,
    /// The names of the models that are to come back.
    pub outputs: Vec<String>,
    /// The latest task that has counted, from whose state at the site this one goes on.
    pub after: Option<String>,
    /// Another task whose state is still needed, such as that of the best model.
    pub kept: Option<String>,
    /// If its main model has set out before it: what stands for the task's id in that of the transfer.
    pub sent_ahead: Option<String>,
    /// The [state](TaskResult::state) that the trainer goes on from.
    pub state: Option<String>,
    /// Values that the site reads itself, and no trainer sees.
    pub for_site: Map,
}

impl NextTask {
    pub(super) fn encode(self) -> Shareable {
        match self {
            Self::Ready(task) => task.encode(),
            Self::TryAgain(pause) => Shareable::new()
                .with_header(NEXT, TRY_AGAIN)
                .with_header(WAIT, pause.map(|pause| pause.as_secs_f64())),
            Self::Over => Shareable::new().with_header(NEXT, END_RUN),
        }
    }

    pub fn decode(reply: &Shareable) -> Result<Self> {
        Ok(match reply.headers.str(NEXT) {
            Some(END_RUN) => Self::Over,
            Some(TRY_AGAIN) | None => {
                let seconds = reply.headers.f64(WAIT);
                Self::TryAgain(
                    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()),
                )
            }
            Some(name) => Self::Ready(Box::new(Task::decode(name, reply)?)),
        })
    }
}

impl Task {
    fn encode(self) -> Shareable {
        let dxo = Dxo {
            kind: Dxo::WEIGHTS.into(),
            data: Map::new(),
            meta: self.meta,
        };
        Shareable::new()
            .with_header(NEXT, &self.name)
            .with_header(NAME, &self.name)
            .with_header(ID, &self.id)
            .with_header(COOKIES, Map::new().with(ID, &self.id))
            .with_header(ROUND, self.round)
            .with_header(ROUNDS, self.total_rounds)
            .with_header(INPUTS, Map::from_iter(&self.inputs))
            .with_header(OUTPUTS, Value::from_iter(self.outputs))
            .with_header(AFTER, self.after)
            .with_header(KEPT, self.kept)
            .with_header(SENT_AHEAD, self.sent_ahead)
            .with_header(STATE, self.state)
            .with_header(FOR_SITE, self.for_site)
            .with_dxo(dxo)
    }

    fn decode(name: &str, reply: &Shareable) -> Result<Self> {
        let headers = &reply.headers;
        let (kind, mut meta) = match reply.dxo() {
            Ok(Dxo { kind, meta, .. }) => (Some(kind), meta),
            Err(_) => (None, Map::new()),
        };
        for key in FOR_THE_TRAINER {
            if let Some(value) = headers.get(key) {
                meta.insert(key.trim_matches('_'), value.clone());
            }
        }
        // NVFlare takes whatever a trainer returns.
        let outputs = match headers.get(OUTPUTS) {
            Some(_) => texts(headers.list(OUTPUTS)),
            None => vec![MODEL.into()],
        };
        Ok(Self {
            id: headers
                .str(ID)
                .context("the server's task has no id")?
                .into(),
            name: name.into(),
            round: headers.u64(ROUND).or(meta.u64(ROUND)).unwrap_or(0),
            total_rounds: headers.u64(ROUNDS),
            cookies: headers.get(COOKIES).cloned(),
            inputs: fingerprints(headers.map(INPUTS)),
            outputs,
            after: headers.str(AFTER).map(String::from),
            kept: headers.str(KEPT).map(String::from),
            sent_ahead: headers.str(SENT_AHEAD).map(String::from),
            state: headers.str(STATE).map(String::from),
            for_site: headers.map(FOR_SITE).cloned().unwrap_or_default(),
            kind,
            meta,
            outline: None,
        })
    }

    pub fn wants_scores_only(&self) -> bool {
        self.outputs.is_empty()
    }

    /// Whether it only brings a model for the site to keep.
    pub fn is_delivery(&self) -> bool {
        [DELIVER, DELIVER_BEST].contains(&self.name.as_str())
    }

    /// The names of the models that a workflow has sent beside the main one.
    pub fn further_inputs(&self) -> impl Iterator<Item = &String> {
        let names = self.inputs.keys();
        names.filter(|name| Role::ALL.iter().all(|role| role.name() != *name))
    }

    pub fn check_brings_weights(&self) -> Result<()> {
        let kind = self.kind.as_deref().unwrap_or(Dxo::WEIGHTS);
        ensure!(
            kind == Dxo::WEIGHTS,
            "the task {:?} brings {kind}, and a native trainer takes only whole weights",
            self.name
        );
        Ok(())
    }
}

#[derive(Clone, Default)]
pub struct TaskResult {
    pub task_id: String,
    pub task_name: String,
    pub round: Option<u64>,
    pub cookies: Option<Value>,
    /// What its tensors are, or `None` if it has only scores.
    pub params: Option<Params>,
    /// The names of its further models.
    pub models: Vec<String>,
    /// The site's random name for what its trainer has left in its folder of state, if anything.
    pub state: Option<String>,
    /// Whether the trainer has changed the model in a task that wants none back.
    pub has_trained_unasked: bool,
    /// How long the trainer has had the task, which leaves out its own start.
    pub seconds: Option<f64>,
    pub scores: Map,
    pub meta: Map,
    pub withheld: Withheld,
    /// The keys of the job's `[config]` to which the site has given other values.
    pub overridden: Vec<String>,
    /// Values of the site's own, which are from no trainer.
    pub for_coordinator: Map,
    /// Why the site could not do the task.
    pub failure: Option<String>,
    /// Whether that failure is to have NVFlare's code for an aborted task.
    pub is_aborted: bool,
}

/// How many values a site has kept back.
#[derive(Clone, Copy, Default)]
pub struct Withheld {
    /// Of this result's scores.
    pub scores: u64,
    /// Of all scores, meta and metrics since its last result.
    pub values: u64,
}

/// A result as NVFlare has it, before any tensors have been put into its DXO.
pub struct EncodedResult {
    pub envelope: Shareable,
    pub dxo: Dxo,
}

impl TaskResult {
    /// A result with nothing in it yet.
    pub fn answering(task: Task) -> Self {
        Self {
            task_id: task.id,
            task_name: task.name,
            round: Some(task.round),
            cookies: task.cookies,
            ..Self::default()
        }
    }

    pub fn has_trained(&self) -> bool {
        self.params.is_some() || self.has_trained_unasked
    }

    /// How much it counts in the average, if its trainer has said. It fails if that is no number.
    pub fn weight(&self) -> Result<Option<f64>> {
        let given = self.meta.get(Outcome::WEIGHT);
        let not_a_number = || format!("its {} is not a number", Outcome::WEIGHT);
        given
            .map(|weight| weight.as_f64().with_context(not_a_number))
            .transpose()
    }

    pub fn encode(&self, sender: &JobContext) -> EncodedResult {
        let mut envelope = sender
            .shareable()
            .with_header(ID, &self.task_id)
            .with_header(NAME, &self.task_name)
            .with_header(COOKIES, self.cookies.clone())
            .with_header(ROUND, self.round);
        if let Some(failure) = &self.failure {
            envelope = envelope
                .with_header(CODE, if self.is_aborted { ABORTED } else { FAILED })
                .with_header(FAILURE, failure);
        }
        if self.has_trained_unasked {
            envelope = envelope.with_header(TRAINED_UNASKED, true);
        }
        if !self.models.is_empty() {
            envelope = envelope.with_header(MODELS, Value::from_iter(&self.models));
        }
        if let Some(state) = &self.state {
            envelope = envelope.with_header(STATE, state);
        }
        if let Some(seconds) = self.seconds {
            envelope = envelope.with_header(SECONDS, seconds);
        }
        if self.withheld.values > 0 {
            envelope = envelope
                .with_header(WITHHELD_SCORES, self.withheld.scores)
                .with_header(WITHHELD_VALUES, self.withheld.values);
        }
        if !self.overridden.is_empty() {
            envelope = envelope.with_header(OVERRIDDEN, Value::from_iter(&self.overridden));
        }
        if !self.for_coordinator.is_empty() {
            envelope = envelope.with_header(FOR_COORDINATOR, self.for_coordinator.clone());
        }
        let mut dxo = match self.params {
            None => Dxo::new(Dxo::METRICS, self.scores.clone()),
            Some(Params::Full) => Dxo::new(Dxo::WEIGHTS, Map::new()),
            Some(_) => Dxo::new(Dxo::WEIGHT_DIFF, Map::new()),
        };
        dxo.meta = self.meta.clone();
        if self.params.is_some() && !self.scores.is_empty() {
            dxo.meta.insert(SCORES, self.scores.clone());
        }
        EncodedResult { envelope, dxo }
    }

    /// One with no DXO that can be read counts as one with no tensors.
    pub(super) fn decode(body: &Shareable) -> Self {
        let headers = &body.headers;
        let cookies = headers.map(COOKIES);
        let mut dxo = body
            .dxo()
            .unwrap_or_else(|_| Dxo::new(Dxo::METRICS, Map::new()));
        let params = match dxo.kind.as_str() {
            Dxo::WEIGHTS => Some(Params::Full),
            Dxo::WEIGHT_DIFF => Some(Params::Difference),
            _ => None,
        };
        let scores = match params {
            Some(_) => dxo.meta.remove(SCORES).and_then(Value::into_map),
            None => Some(dxo.data),
        };
        let task_id = cookies.and_then(|jar| jar.str(ID));
        Self {
            task_id: task_id.unwrap_or_default().into(),
            task_name: headers.str(NAME).unwrap_or_default().into(),
            round: headers.u64(ROUND),
            cookies: cookies.cloned().map(Value::from),
            params,
            models: texts(headers.list(MODELS)),
            state: headers.str(STATE).map(|id| format!("{id:.MAX_NAME$}")),
            has_trained_unasked: headers.is_set(TRAINED_UNASKED),
            seconds: headers
                .f64(SECONDS)
                .filter(|it| it.is_finite() && *it >= 0.0),
            for_coordinator: headers.map(FOR_COORDINATOR).cloned().unwrap_or_default(),
            scores: scores.unwrap_or_default(),
            meta: dxo.meta,
            withheld: Withheld {
                scores: headers.u64(WITHHELD_SCORES).unwrap_or(0),
                values: headers.u64(WITHHELD_VALUES).unwrap_or(0),
            },
            overridden: texts(headers.list(OVERRIDDEN)),
            failure: headers.str(FAILURE).map(bounded_cause),
            is_aborted: headers.str(CODE) == Some(ABORTED),
        }
    }
}
