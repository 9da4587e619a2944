//! A task and its result. Their tensors travel beside them.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fedferry_core::{Dxo, Map, Shareable, Value};
use fedferry_pipe::{Outcome, Params};

use super::secure::Announcement;
use super::{JobContext, texts};
use crate::support::names::{MAX_NAME, MAX_SITES};

pub(crate) const TRAIN: &str = "train";
pub(crate) const VALIDATE: &str = "validate";
/// Brings the final model of a job with local tensors. The site does it without its trainer.
pub(crate) const DELIVER: &str = "fedferry_deliver";
/// Likewise, the best model.
pub(crate) const DELIVER_BEST: &str = "fedferry_deliver_best";

/// Brings a roster and no model. The site answers it with its masked update.
pub(crate) const MASK: &str = "fedferry_mask";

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
const LOCAL_FROM: &str = "fedferry_local_from";
const LOCAL_KEPT: &str = "fedferry_local_kept";
const POSITIVE: &str = "fedferry_positive";
const OVERRIDDEN: &str = "fedferry_overridden";
const WITHHELD_SCORES: &str = "fedferry_withheld_scores";
const WITHHELD_VALUES: &str = "fedferry_withheld_values";
const SCORES_ONLY: &str = "fedferry_scores_only";
const LACKS_LOCAL: &str = "fedferry_lacks_local";
const WITHHELD: &str = "fedferry_withheld";
const ROSTER: &str = "fedferry_roster";
const REVOKED: &str = "fedferry_revoked";
const ANNOUNCEMENT: &str = "fedferry_announcement";
const BOUND_TO: &str = "fedferry_bound_to";
/// Headers that the trainer gets in its meta.
const FOR_THE_TRAINER: [&str; 4] = [
    "start_round",
    "submit_model_name",
    "validate_type",
    "model_owner",
];

/// The answer to a site that asks for a task.
pub(crate) enum NextTask {
    Ready(Box<Task>),
    /// There is none yet. The server advises this pause, if any.
    TryAgain(Option<Duration>),
    /// The job has no more for this site.
    Over,
}

#[derive(Clone)]
pub(crate) struct Task {
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) round: u64,
    pub(crate) total_rounds: Option<u64>,
    /// That of its DXO. A task such as `submit_model` brings none.
    pub(crate) kind: Option<String>,
    pub(crate) meta: Map,
    /// Only for an app of NVFlare's Client API, once its model has arrived.
    pub(crate) outline: Option<Map>,
    /// What the server needs to see again with the result.
    pub(crate) cookies: Option<Value>,
    /// The earlier task whose local tensors go with this one's model. Without one, they are the starting model's.
    pub(crate) local_from: Option<String>,
    /// Another task whose local tensors are still needed, such as those of the best model.
    pub(crate) local_kept: Option<String>,
    /// If the job has `bits`: the tensors that were all above 0 in its starting model.
    pub(crate) positive: Vec<String>,
    /// Whether the server has no use for any tensors of the result.
    pub(crate) wants_scores_only: bool,
    /// Only in the task [`MASK`].
    pub(crate) roster: Vec<Announcement>,
    /// With a roster: the root's revocation list in PEM form, if the server has one.
    pub(crate) revoked: Option<String>,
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

    pub(crate) fn decode(reply: &Shareable) -> Result<Self> {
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
    pub(crate) fn new(id: &str, name: &str, round: u64, total_rounds: u64) -> Self {
        Self {
            id: id.into(),
            name: name.into(),
            round,
            total_rounds: Some(total_rounds),
            kind: Some(Dxo::WEIGHTS.into()),
            meta: Map::new(),
            outline: None,
            cookies: Some(Map::new().with(ID, id).into()),
            local_from: None,
            local_kept: None,
            positive: Vec::new(),
            wants_scores_only: ![TRAIN, MASK].contains(&name),
            roster: Vec::new(),
            revoked: None,
        }
    }

    fn encode(self) -> Shareable {
        let dxo = Dxo {
            kind: Dxo::WEIGHTS.into(),
            data: Map::new(),
            meta: self.meta,
        };
        let has_roster = !self.roster.is_empty();
        let roster =
            has_roster.then(|| Value::from_iter(self.roster.into_iter().map(Announcement::encode)));
        Shareable::new()
            .with_header(NEXT, &self.name)
            .with_header(ROSTER, roster)
            .with_header(REVOKED, self.revoked)
            .with_header(NAME, &self.name)
            .with_header(ID, &self.id)
            .with_header(COOKIES, self.cookies)
            .with_header(ROUND, self.round)
            .with_header(ROUNDS, self.total_rounds)
            .with_header(LOCAL_FROM, self.local_from)
            .with_header(LOCAL_KEPT, self.local_kept)
            .with_header(POSITIVE, Value::from_iter(self.positive))
            .with_header(SCORES_ONLY, self.wants_scores_only)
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
                meta.insert(key, value.clone());
            }
        }
        ensure!(
            headers.list(ROSTER).len() <= MAX_SITES,
            "the server's roster is past the limit of {MAX_SITES} sites"
        );
        Ok(Self {
            id: headers
                .str(ID)
                .context("the server's task has no id")?
                .into(),
            name: name.into(),
            round: headers.u64(ROUND).or(meta.u64(ROUND)).unwrap_or(0),
            total_rounds: headers.u64(ROUNDS),
            cookies: headers.get(COOKIES).cloned(),
            local_from: headers.str(LOCAL_FROM).map(String::from),
            local_kept: headers.str(LOCAL_KEPT).map(String::from),
            positive: texts(headers.list(POSITIVE)),
            wants_scores_only: headers.is_set(SCORES_ONLY),
            roster: headers
                .list(ROSTER)
                .iter()
                .map(Announcement::decode)
                .collect::<Option<_>>()
                .context("the server's roster is malformed")?,
            revoked: headers.str(REVOKED).map(String::from),
            kind,
            meta,
            outline: None,
        })
    }

    /// Whether it only brings a model for the site to keep.
    pub(crate) fn is_delivery(&self) -> bool {
        [DELIVER, DELIVER_BEST].contains(&self.name.as_str())
    }

    pub(crate) fn check_brings_weights(&self) -> Result<()> {
        let kind = self.kind.as_deref().unwrap_or(Dxo::WEIGHTS);
        ensure!(
            kind == Dxo::WEIGHTS,
            "the task {:?} brings {kind}, and a native trainer takes only whole weights",
            self.name
        );
        Ok(())
    }
}

#[derive(Clone)]
pub(crate) struct TaskResult {
    pub(crate) task_id: String,
    pub(crate) task_name: String,
    pub(crate) round: Option<u64>,
    pub(crate) cookies: Option<Value>,
    /// What its tensors are, or `None` if it has only scores.
    pub(crate) params: Option<Params>,
    /// Whether the trainer wrote tensors that the task had no use for.
    pub(crate) has_withheld_params: bool,
    /// Whether the trainer has returned none of the job's local tensors.
    pub(crate) lacks_local: bool,
    pub(crate) scores: Map,
    pub(crate) meta: Map,
    pub(crate) withheld: Withheld,
    /// The keys of the job's `[config]` to which the site has given other values.
    pub(crate) overridden: Vec<String>,
    /// In place of its tensors, under secure aggregation.
    pub(crate) announcement: Option<Announcement>,
    /// The only sites with which this one may add to a sum of the task's model, if it has done so before.
    pub(crate) bound_to: Vec<String>,
    /// Why the site could not do the task.
    pub(crate) failure: Option<String>,
    /// Whether that failure is to have NVFlare's code for an aborted task.
    pub(crate) is_aborted: bool,
}

/// How many values a site has kept back.
#[derive(Clone, Copy, Default)]
pub(crate) struct Withheld {
    /// Of this result's scores.
    pub(crate) scores: u64,
    /// Of all scores, meta and metrics since its last result.
    pub(crate) values: u64,
}

/// A result as NVFlare has it, before any tensors have been put into its DXO.
pub(crate) struct EncodedResult {
    pub(crate) envelope: Shareable,
    pub(crate) dxo: Dxo,
}

impl TaskResult {
    /// A result with nothing in it yet.
    pub(crate) fn answering(task: Task) -> Self {
        Self {
            task_id: task.id,
            task_name: task.name,
            round: Some(task.round),
            cookies: task.cookies,
            params: None,
            has_withheld_params: false,
            lacks_local: false,
            announcement: None,
            bound_to: Vec::new(),
            scores: Map::new(),
            meta: Map::new(),
            withheld: Withheld::default(),
            overridden: Vec::new(),
            failure: None,
            is_aborted: false,
        }
    }

    pub(crate) fn has_trained(&self) -> bool {
        self.params.is_some() || self.has_withheld_params
    }

    /// How much it counts in the average, if its trainer has said. It fails if that is no number.
    pub(crate) fn weight(&self) -> Result<Option<f64>> {
        let given = self.meta.get(Outcome::WEIGHT);
        let not_a_number = || format!("its {} is not a number", Outcome::WEIGHT);
        given
            .map(|weight| weight.as_f64().with_context(not_a_number))
            .transpose()
    }

    pub(crate) fn encode(&self, sender: &JobContext) -> EncodedResult {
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
        if self.has_withheld_params {
            envelope = envelope.with_header(WITHHELD, true);
        }
        if self.lacks_local {
            envelope = envelope.with_header(LACKS_LOCAL, true);
        }
        if self.withheld.values > 0 {
            envelope = envelope
                .with_header(WITHHELD_SCORES, self.withheld.scores)
                .with_header(WITHHELD_VALUES, self.withheld.values);
        }
        if !self.overridden.is_empty() {
            envelope = envelope.with_header(OVERRIDDEN, Value::from_iter(&self.overridden));
        }
        if let Some(announcement) = &self.announcement {
            envelope = envelope
                .with_header(ANNOUNCEMENT, announcement.clone().encode())
                .with_header(BOUND_TO, Value::from_iter(&self.bound_to));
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
        let cookies = body.headers.map(COOKIES);
        let Dxo {
            kind,
            data,
            mut meta,
        } = body
            .dxo()
            .unwrap_or_else(|_| Dxo::new(Dxo::METRICS, Map::new()));
        let params = match kind.as_str() {
            Dxo::WEIGHTS => Some(Params::Full),
            Dxo::WEIGHT_DIFF => Some(Params::Difference),
            _ => None,
        };
        let scores = match params {
            Some(_) => meta
                .remove(SCORES)
                .and_then(Value::into_map)
                .unwrap_or_default(),
            None => data,
        };
        Self {
            task_id: cookies
                .and_then(|jar| jar.str(ID))
                .unwrap_or_default()
                .into(),
            task_name: body.headers.str(NAME).unwrap_or_default().into(),
            round: body.headers.u64(ROUND),
            cookies: cookies.cloned().map(Value::from),
            params,
            has_withheld_params: body.headers.is_set(WITHHELD),
            lacks_local: body.headers.is_set(LACKS_LOCAL),
            announcement: body
                .headers
                .get(ANNOUNCEMENT)
                .and_then(Announcement::decode),
            bound_to: body
                .headers
                .list(BOUND_TO)
                .iter()
                .take(MAX_SITES)
                .filter_map(Value::as_str)
                .map(|name| format!("{name:.MAX_NAME$}"))
                .collect(),
            scores,
            meta,
            withheld: Withheld {
                scores: body.headers.u64(WITHHELD_SCORES).unwrap_or(0),
                values: body.headers.u64(WITHHELD_VALUES).unwrap_or(0),
            },
            overridden: texts(body.headers.list(OVERRIDDEN)),
            failure: body.headers.str(FAILURE).map(Into::into),
            is_aborted: body.headers.str(CODE) == Some(ABORTED),
        }
    }
}
