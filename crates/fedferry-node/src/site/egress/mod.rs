//! A site's way out. All that a native job produces passes here before it leaves: tensors, scores, meta, metrics, and
//! the text of its failure.
//!
//! The stages come in a fixed order: select the tensors, apply the site's policy, quantise or mask the tensors if
//! the job says so, and write the audit record.
//!
//! The upstreams, and the report of a job's end, take only a [`Cleared`] value, and only this file can make one. Two things leave by
//! other ways: the replies to the server's own admin commands, and what NVFlare's worker sends for a stock job.

mod filter;
mod outgoing;
mod record;
mod tensors;

use std::io::ErrorKind;
use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use fedferry_pipe::{MetricBatch, Outcome, Params, Task as Work};
use fedferry_tensor::Model;
use parking_lot::Mutex;

pub(crate) use filter::WITHHELD;
pub(super) use outgoing::{Failure, OutgoingResult};

use super::audit::{Audit, Entry, short};
use super::parts::TaskModel;
use super::rounding::Rounding;
use super::secure::{Masker, Round};
use crate::app::TransferType;
use crate::kit::{Local, MetricKinds, SitePolicy};
use crate::proto::job::{LogFile, NumberedBatch};
use crate::proto::outcome::{Ending, JobOutcome};
use crate::proto::task::{Task, TaskResult};
use crate::support::{blocking, files};
use filter::{Allowed, Filter};
use record::Record;

/// Of a log that is sent to the server, this much of the end.
const MAX_LOG: u64 = 8 << 20;

/// Something that may leave the site as it is.
pub(super) struct Cleared<T>(T);

impl<T> Deref for Cleared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// What a trainer has made of a task.
pub(super) struct Trained {
    pub(super) outcome: Outcome,
    pub(super) work: Work,
    /// Whole weights leave as a difference if the app asks for that and the task brought a model.
    pub(super) transfer: TransferType,
    /// Of a model that is in parts, only the shared tensors leave.
    pub(super) parts: Option<TaskModel>,
    /// Under secure aggregation, unless the task wants only scores.
    pub(super) round: Option<Round>,
    /// If the job has `bits`.
    pub(super) rounding: Option<Rounding>,
    /// The keys of the job's settings to which the site has given other values. Those values stay here.
    pub(super) overridden: Vec<String>,
}

/// That of one job. Each of its methods fails if the audit record cannot be written.
#[derive(Clone)]
pub(super) struct Egress(Arc<Stages>);

struct Stages {
    job: String,
    audit: Audit,
    /// What a job prints may hold private data, so it leaves only if the kit says so.
    sends_printed_text: bool,
    /// A kit with NVFlare's `SiteLogStreamer` has said so of one file, unless it also forbids that.
    sends_log_file: bool,
    /// Whether the trainer's own words for a failure may leave.
    sends_cause: bool,
    /// Whether a result's tensors must be those of the task's model. An NVFlare workflow may ask for any.
    checks_tensors: bool,
    /// Whether scores and meta pass the filter, as logged metrics do. An NVFlare workflow may need any of them for its
    /// result, so there that takes the operator's word.
    filters_results: bool,
    /// `None` if all may leave.
    filter: Option<Mutex<Filter>>,
    /// With one, tensors leave only by [`Egress::masked`].
    masker: Option<Arc<Masker>>,
    record: Mutex<Record>,
}

impl Egress {
    pub(super) fn new(
        job: &str,
        audit: &Audit,
        local: &Local,
        policy: SitePolicy,
        folder_of_withheld: &Path,
        masker: Option<Masker>,
    ) -> Self {
        let may_send_logs = policy.confining_key().is_none() && masker.is_none();
        let is_strict = policy.metrics.is_some() || masker.is_some();
        let is_fedferry = policy.federation.is_fedferry();
        let allowed = Allowed {
            names: policy.metrics,
            // Beside masked tensors only single numbers leave, since all else could hold the update.
            kinds: if masker.is_some() {
                MetricKinds::default()
            } else {
                policy.metric_kinds
            },
        };
        Self(Arc::new(Stages {
            job: job.into(),
            audit: audit.clone(),
            sends_printed_text: may_send_logs && local.allow_log_streaming == Some(true),
            sends_log_file: may_send_logs && local.allow_log_streaming != Some(false),
            sends_cause: !is_strict,
            checks_tensors: is_fedferry,
            filters_results: is_fedferry || is_strict,
            filter: Filter::new(allowed, folder_of_withheld).map(Mutex::new),
            masker: masker.map(Arc::new),
            record: Mutex::new(Record::new(audit, job)),
        }))
    }

    pub(super) fn masker(&self) -> Option<Arc<Masker>> {
        self.0.masker.clone()
    }

    pub(super) fn sends_cause(&self) -> bool {
        self.0.sends_cause
    }

    /// The scores and meta that the trainer gave leave as far as the policy allows, and its tensors unless the task
    /// wants only scores. Under secure aggregation, an announcement leaves in place of those.
    pub(super) async fn result(
        &self,
        task: Task,
        trained: Trained,
    ) -> Result<Cleared<OutgoingResult>> {
        let egress = self.clone();
        let round = task.round;
        let mut outgoing = OutgoingResult::bare(TaskResult::answering(task.clone()));
        let wants_tensors = !task.wants_scores_only;
        let fill = move || {
            egress
                .fill(&mut outgoing, trained, wants_tensors)
                .map(|()| outgoing)
        };
        match blocking(fill).await {
            Ok(outgoing) => self.clear(outgoing),
            Err(error) => {
                let cause = format!("the trainer's result is unusable: {error:#}");
                tracing::warn!("round {round}: {cause}");
                self.failure(task, Failure::new(cause))
            }
        }
    }

    fn fill(
        &self,
        outgoing: &mut OutgoingResult,
        trained: Trained,
        wants_tensors: bool,
    ) -> Result<()> {
        let Trained {
            mut outcome,
            work,
            transfer,
            parts,
            round,
            rounding,
            overridden,
        } = trained;
        let outline = outcome.outline.take().filter(|_| work.outline.is_some());
        // An outlined result has a file even without params, for the arrays in its meta.
        let written = outcome.params.or(outline.as_ref().map(|_| Params::Full));
        let written = written.filter(|_| wants_tensors);
        let mut tensors = written
            .map(|kind| {
                tensors::to_send(&work, kind, transfer, parts.as_ref(), self.0.checks_tensors)
            })
            .transpose()?;

        if let Some(filter) = self.0.filter.as_ref().filter(|_| self.0.filters_results) {
            outline.iter().try_for_each(filter::check_outline)?;
            if let Some(tensors) = &mut tensors {
                tensors.drop_own_metadata(&work.trainable)?;
            }
            outgoing.result.withheld.scores = filter.lock().outcome(&mut outcome, work.round)?;
        }

        if let (Some(rounding), Some(tensors)) = (rounding, &mut tensors)
            && let Some((model, error)) =
                rounding.quantize(&tensors.model, tensors.kind, &work.result)?
        {
            tensors.kind = Params::Full;
            tensors.model = model;
            outgoing.rounding_error = Some(error);
        }

        let result = &mut outgoing.result;
        result.params = outcome
            .params
            .and(tensors.as_ref())
            .map(|tensors| tensors.kind);
        result.has_withheld_params = tensors.is_none() && outcome.params.is_some();
        result.lacks_local = tensors.as_ref().is_some_and(|tensors| tensors.lacks_local);
        result.scores = outcome.metrics;
        result.meta = outcome.meta;
        result.overridden = overridden;
        match (&self.0.masker, tensors) {
            (Some(masker), Some(tensors)) => {
                let round = round.context("this task cannot have tensors")?;
                let is_difference = tensors.kind == Params::Difference;
                // The coordinator puts it into no roster beside results that have a weight.
                let weight = result.weight()?.unwrap_or(1.0);
                let (announcement, bound_to) =
                    masker.announce(round, tensors.model, is_difference, weight)?;
                result.announcement = Some(announcement);
                result.bound_to = bound_to;
            }
            (Some(_), None) => {}
            (None, tensors) => {
                outgoing.model = tensors.map(|tensors| tensors.model);
                outgoing.outline = outline;
            }
        }
        Ok(())
    }

    /// The update that was announced last leaves under the masks of the task's roster, if that passes every check.
    pub(super) async fn masked(&self, mut task: Task) -> Result<Cleared<OutgoingResult>> {
        let masker = self.masker();
        let roster = std::mem::take(&mut task.roster);
        let revoked = task.revoked.take();
        let mask = move || {
            masker
                .context("the job has no secure aggregation")?
                .mask(&roster, revoked.as_deref())
        };
        match blocking(mask).await {
            Ok((model, roster)) => self.clear(OutgoingResult {
                result: TaskResult {
                    params: Some(Params::Difference),
                    ..TaskResult::answering(task)
                },
                model: Some(model),
                outline: None,
                roster,
                rounding_error: None,
            }),
            Err(error) => {
                let cause = format!("the site refuses the roster: {error:#}");
                tracing::warn!("round {}: {cause}", task.round);
                self.failure(task, Failure::new(cause))
            }
        }
    }

    /// That the site itself has done a task leaves, and nothing else.
    pub(super) fn receipt(&self, task: Task) -> Result<Cleared<OutgoingResult>> {
        self.clear(OutgoingResult::bare(TaskResult::answering(task)))
    }

    /// Why a task could not be done leaves, in the site's own words.
    pub(super) fn failure(&self, task: Task, failure: Failure) -> Result<Cleared<OutgoingResult>> {
        self.clear(OutgoingResult::bare(TaskResult {
            failure: Some(failure.cause),
            is_aborted: failure.has_raised,
            ..TaskResult::answering(task)
        }))
    }

    fn clear(&self, mut outgoing: OutgoingResult) -> Result<Cleared<OutgoingResult>> {
        outgoing.result.withheld.values = self.count_metrics(outgoing.result.round)?;
        let record = self.0.record.lock();
        record.before_result(&outgoing)?;
        Ok(Cleared(outgoing))
    }

    /// Records the hash of a result that the server has taken, or no longer wants.
    pub(super) async fn after_sending(
        &self,
        outgoing: &Cleared<OutgoingResult>,
        is_taken: bool,
    ) -> Result<()> {
        let model = outgoing.model.clone();
        let hash =
            blocking(move || Ok(model.as_ref().map(Model::fingerprint).transpose()?)).await?;
        self.0
            .record
            .lock()
            .after_result(&outgoing.result, hash, is_taken)
    }

    /// The metrics that the trainer logs leave as far as the policy allows.
    pub(super) fn metrics(
        &self,
        number: u64,
        mut batch: MetricBatch,
    ) -> Result<Cleared<NumberedBatch>> {
        if let Some(filter) = &self.0.filter {
            batch.metrics = filter.lock().metrics(batch.metrics);
        }
        self.0.record.lock().before_metrics(&batch.metrics)?;
        Ok(Cleared(NumberedBatch { number, batch }))
    }

    /// Returns how many values have been withheld since the last call.
    fn count_metrics(&self, round: Option<u64>) -> Result<u64> {
        let filter = self.0.filter.as_ref();
        let withheld = filter.map_or(0, |filter| filter.lock().take_count());
        self.0.record.lock().count_metrics(round, withheld)?;
        Ok(withheld)
    }

    /// The file of a stock job that the kit's `SiteLogStreamer` names leaves, if it holds anything.
    pub(super) fn log_file(&self, path: &Path) -> Option<Cleared<LogFile>> {
        if !self.0.sends_log_file {
            return None;
        }
        let content = match files::last_bytes(path, MAX_LOG) {
            Ok(content) if content.is_empty() => return None,
            Ok(content) => content,
            Err(error) if error.kind() == ErrorKind::NotFound => return None,
            Err(error) => {
                tracing::warn!("cannot read {} for the server: {error}", path.display());
                return None;
            }
        };
        let name = path.file_name()?.to_string_lossy().into();
        self.0.record.lock().before_log(content.len()).ok()?;
        Some(Cleared(LogFile {
            name,
            content: content.into(),
        }))
    }

    /// How a job ended leaves, in the site's own words. After a failure, the end of what its processes `printed` goes
    /// with that if the kit allows, and otherwise into the site's log.
    pub(super) fn outcome(&self, ending: Ending, printed: Option<String>) -> Cleared<JobOutcome> {
        _ = self.count_metrics(None); // a failure has been logged, and the next line meets it too
        let mut outcome = bare_outcome(&self.0.audit, &self.0.job, ending);
        if let (Some(reason), Some(printed)) = (&mut outcome.0.ending.reason, printed) {
            if self.0.sends_printed_text && self.0.record.lock().before_log(printed.len()).is_ok() {
                *reason = format!("{reason}\n{printed}");
            } else {
                tracing::warn!("{printed}");
            }
        }
        outcome
    }
}

/// How a job ended leaves even if that cannot be recorded, but then without its reason.
pub(super) fn bare_outcome(audit: &Audit, job: &str, mut ending: Ending) -> Cleared<JobOutcome> {
    let entry = Entry::End {
        job: job.into(),
        error: ending.reason.as_deref().map(short),
    };
    if let Err(error) = audit.record(&entry)
        && let Some(reason) = &mut ending.reason
    {
        tracing::warn!("job {job} has failed: {reason}");
        *reason = error.to_string();
    }
    Cleared(JobOutcome {
        job: job.into(),
        ending,
    })
}
