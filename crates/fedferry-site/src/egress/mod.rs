//! A site's way out. All that a native job produces passes here before it leaves: tensors, scores, meta, metrics, an
//! analysis's sums, and the text of its failure.
//!
//! A result passes the fixed `stages`, and then gets its line in the audit record.
//!
//! The upstreams, and the report of a job's end, take only a [`Cleared`] value, and only this file can make one. Two things leave by
//! other ways: the replies to the server's own admin commands, and what NVFlare's worker sends for a stock job.

mod filter;
mod masking;
mod models;
mod outputs;
mod packing;
mod privacy;
mod quantize;
mod record;
mod secure;
mod stages;
mod sums;

use std::io::ErrorKind;
use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use fedferry_job::kit::{Local, MetricKinds, SitePolicy};
use fedferry_job::privacy::PrivacyReport;
use fedferry_job::proto::job::{LogFile, NumberedBatch};
use fedferry_job::proto::outcome::{ExitReport, JobOutcome};
use fedferry_job::proto::task::{Task, TaskResult};
use fedferry_job::software::Versions;
use fedferry_job::spec::Patterns;
use fedferry_job::support::{blocking, files};
use fedferry_pipe::{MetricBatch, without_pooling};
use fedferry_tensor::Model;
use parking_lot::Mutex;

use crate::store::audit::{Audit, Entry, Kind, short};
use filter::Filter;
use record::Record;

pub use filter::WITHHELD;
pub(crate) use models::TaskInputs;
pub(crate) use packing::{Packer, Packing, Residual};
pub(crate) use privacy::Privacy;
pub(crate) use secure::SecureJob;
pub use secure::{OtherSum, SumRecord, SumRecords};
pub(crate) use stages::{OutgoingResult, Trained};
pub(crate) use sums::Analysed;

/// Of a log that is sent to the server, this much of the end.
const MAX_LOG: u64 = 8 << 20;

/// Something that may leave the site as it is.
pub(crate) struct Cleared<T>(T);

impl<T> Deref for Cleared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// Why a task could not be done.
#[derive(Clone)]
pub(crate) struct TaskFailure {
    pub(crate) cause: String,
    /// Whether an exception in an in-process script was the cause, for which NVFlare has a code of its own.
    pub(crate) has_raised: bool,
}

impl TaskFailure {
    pub(crate) fn new(cause: String) -> Self {
        Self {
            cause,
            has_raised: false,
        }
    }
}

/// That of one job. Each of its methods fails if the audit record cannot be written.
#[derive(Clone)]
pub(crate) struct Egress(Arc<Rules>);

struct Rules {
    job: String,
    audit: Audit,
    /// What a job prints may hold private data, so it leaves only if the kit says so.
    sends_printed_text: bool,
    /// A kit with NVFlare's `SiteLogStreamer` has said so of one file, unless it also forbids that.
    sends_log_file: bool,
    /// Whether the trainer's own words for a failure may leave.
    sends_cause: bool,
    /// Then a result's tensors must be those of the task's model, and its scores can be pooled. An NVFlare workflow
    /// may ask for any tensors, and takes plain numbers.
    is_for_fedferry: bool,
    /// Whether scores and meta pass the filter, as logged metrics do. An NVFlare workflow may need any of them for its
    /// result, so there that takes the operator's word.
    filters_results: bool,
    /// `None` if all may leave.
    filter: Option<Mutex<Filter>>,
    packing: Packing,
    privacy: Arc<Privacy>,
    record: Mutex<Record>,
}

impl Egress {
    pub(crate) fn new(
        job: &str,
        audit: &Audit,
        local: &Local,
        policy: SitePolicy,
        folder_of_withheld: &Path,
        packing: Packing,
        privacy: Privacy,
    ) -> Self {
        let hides_tensors = packing.hides_tensors();
        let hides_text = hides_tensors || privacy.has_budget();
        let may_send_logs = policy.confining_key().is_none() && !hides_text;
        let is_strict = policy.metrics.is_some() || hides_text;
        let mut names = policy.metrics;
        if privacy.keeps_scores() {
            tracing::info!(
                "the job has a dataset with a privacy budget and without scores = true, so all its metrics, scores and meta stay here"
            );
            names = Some(Patterns::default());
        }
        let is_fedferry = policy.federation.is_fedferry();
        // Beside hidden tensors only single numbers leave, since all else could hold the update.
        let kinds = if hides_tensors {
            MetricKinds::default()
        } else {
            policy.metric_kinds
        };
        Self(Arc::new(Rules {
            job: job.into(),
            audit: audit.clone(),
            sends_printed_text: may_send_logs && local.allow_log_streaming == Some(true),
            sends_log_file: may_send_logs && local.allow_log_streaming != Some(false),
            sends_cause: !is_strict,
            is_for_fedferry: is_fedferry,
            filters_results: is_fedferry || is_strict,
            filter: Filter::new(names, kinds, folder_of_withheld).map(Mutex::new),
            packing,
            privacy: Arc::new(privacy),
            record: Mutex::new(Record::new(audit, job)),
        }))
    }

    pub(crate) fn packing(&self) -> &Packing {
        &self.0.packing
    }

    pub(crate) fn privacy(&self) -> &Arc<Privacy> {
        &self.0.privacy
    }

    /// Where the counts of the job's datasets stand leaves. The audit record has each charge already.
    pub(crate) async fn privacy_report(&self) -> Result<Cleared<PrivacyReport>> {
        let privacy = self.privacy().clone();
        blocking(move || privacy.report()).await.map(Cleared)
    }

    /// The versions of Python and of the packages that the job requires leave. No trainer has had a part in them.
    pub(crate) fn versions<'a>(&self, versions: &'a Versions) -> Cleared<&'a Versions> {
        Cleared(versions)
    }

    pub(crate) fn sends_cause(&self) -> bool {
        self.0.sends_cause
    }

    /// The scores and meta that the trainer gave leave as far as the policy allows, and its tensors unless the task
    /// wants only scores. Of the job's settings that the site has `overridden`, the keys leave and no value.
    pub(crate) async fn result(
        &self,
        task: Task,
        mut trained: Trained,
        packer: Packer,
        overridden: &[String],
    ) -> Result<Cleared<OutgoingResult>> {
        let rules = self.0.clone();
        let wanted = task.outputs.clone();
        let result = TaskResult {
            overridden: overridden.into(),
            state: trained.state.clone(),
            seconds: trained.seconds.filter(|_| rules.is_for_fedferry),
            ..TaskResult::answering(task.clone())
        };
        if !rules.is_for_fedferry {
            trained.outcome.metrics = without_pooling(trained.outcome.metrics);
        }
        let pass_stages = move || {
            let selected = trained.select(&wanted, rules.is_for_fedferry)?;
            let filter = rules.filter.as_ref().filter(|_| rules.filters_results);
            let permitted =
                selected.permit(&rules.privacy, filter.map(Mutex::lock).as_deref_mut())?;
            permitted.pack(result, packer)
        };
        match blocking(pass_stages).await {
            Ok(outgoing) => self.clear(outgoing),
            Err(error) => self.refuse(task, error.context("the trainer's result is unusable")),
        }
    }

    /// That the site itself has done a task leaves, and nothing else.
    pub(crate) fn receipt(&self, task: Task) -> Result<Cleared<OutgoingResult>> {
        self.clear(OutgoingResult::bare(
            TaskResult::answering(task),
            Kind::Scores,
        ))
    }

    /// As [`failure`](Self::failure), and the site's log has the cause too.
    pub(crate) fn refuse(
        &self,
        task: Task,
        cause: anyhow::Error,
    ) -> Result<Cleared<OutgoingResult>> {
        tracing::warn!("round {}: {cause:#}", task.round);
        self.failure(task, TaskFailure::new(format!("{cause:#}")))
    }

    /// Why a task could not be done leaves, in the site's own words.
    pub(crate) fn failure(
        &self,
        task: Task,
        failure: TaskFailure,
    ) -> Result<Cleared<OutgoingResult>> {
        let result = TaskResult {
            failure: Some(failure.cause),
            is_aborted: failure.has_raised,
            ..TaskResult::answering(task)
        };
        self.clear(OutgoingResult::bare(result, Kind::Failure))
    }

    fn clear(&self, mut outgoing: OutgoingResult) -> Result<Cleared<OutgoingResult>> {
        outgoing.result.withheld.values = self.count_metrics(outgoing.result.round)?;
        let record = self.0.record.lock();
        record.before_result(&outgoing)?;
        Ok(Cleared(outgoing))
    }

    /// Records the hash of a result that the server has taken, or no longer wants.
    pub(crate) async fn after_sending(
        &self,
        outgoing: &Cleared<OutgoingResult>,
        is_taken: bool,
    ) -> Result<()> {
        let owned = |(name, model): (&str, &Model)| (name.to_owned(), model.clone());
        let models: Vec<_> = outgoing.models().map(owned).collect();
        let hash_of = |(name, model): (String, Model)| Ok((name, model.fingerprint()?));
        let hashes = blocking(move || models.into_iter().map(hash_of).collect()).await?;
        self.0
            .record
            .lock()
            .after_result(outgoing, hashes, is_taken)
    }

    /// The metrics that the trainer logs leave as far as the policy allows.
    pub(crate) fn metrics(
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
    pub(crate) fn log_file(&self, path: &Path) -> Option<Cleared<LogFile>> {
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
    pub(crate) fn outcome(
        &self,
        ending: ExitReport,
        printed: Option<String>,
    ) -> Cleared<JobOutcome> {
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
pub(crate) fn bare_outcome(
    audit: &Audit,
    job: &str,
    mut ending: ExitReport,
) -> Cleared<JobOutcome> {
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
