//! A site's way out. All that a native job produces passes here before it leaves: tensors, scores, meta, metrics, and
//! the text of its failure.
//!
//! The upstreams, and the report of a job's end, take only a [`Cleared`] value, and only this file can make one. Two things leave by
//! other ways: the replies to the server's own admin commands, and what NVFlare's worker sends for a stock job.

use std::io::ErrorKind;
use std::ops::Deref;
use std::path::Path;

use anyhow::Result;
use fedferry_core::Map;
use fedferry_pipe::{MetricBatch, Outcome, Params, Task as Work};
use fedferry_tensor::Model;

use super::parts::TaskModel;
use crate::app::TransferType;
use crate::job::Role;
use crate::kit::Local;
use crate::proto::job::{LogFile, NumberedBatch};
use crate::proto::outcome::{Ending, JobOutcome};
use crate::proto::task::{Task, TaskResult};
use crate::support::{blocking, files};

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

/// A task's result, with its tensors if it has any.
pub(super) struct OutgoingResult {
    pub(super) result: TaskResult,
    pub(super) model: Option<Model>,
    /// From an app of NVFlare's Client API: its data. That and its meta then have stand-ins for the tensors in `model`.
    pub(super) outline: Option<Map>,
}

/// Why a task could not be done.
pub(super) struct Failure {
    pub(super) cause: String,
    /// Whether an exception in an in-process script was the cause, for which NVFlare has a code of its own.
    pub(super) has_raised: bool,
}

impl Failure {
    pub(super) fn new(cause: String) -> Self {
        Self {
            cause,
            has_raised: false,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Egress {
    /// What a job prints may hold private data, so it leaves only if the kit says so.
    sends_printed_text: bool,
    /// A kit with NVFlare's `SiteLogStreamer` has said so of one file, unless it also forbids that.
    sends_log_file: bool,
}

impl Egress {
    pub(super) fn new(local: &Local) -> Self {
        Self {
            sends_printed_text: local.allow_log_streaming == Some(true),
            sends_log_file: local.allow_log_streaming != Some(false),
        }
    }

    /// The scores and meta that the trainer gave leave, and its tensors unless the task wants only scores. Of a model
    /// that is in `parts`, only the shared tensors leave. Whole weights leave as a difference if the app asks for that
    /// and the task brought a model.
    pub(super) async fn result(
        &self,
        task: Task,
        outcome: Outcome,
        work: &Work,
        transfer: TransferType,
        parts: Option<TaskModel>,
    ) -> Cleared<OutgoingResult> {
        let mut tensors = None;
        let outline = outcome.outline.filter(|_| work.outline.is_some());
        // An outlined result has a file even without params, for the arrays in its meta.
        let written = outcome.params.or(outline.as_ref().map(|_| Params::Full));
        if let Some(kind) = written.filter(|_| !task.wants_scores_only) {
            let work = work.clone();
            match blocking(move || tensors_to_send(&work, kind, transfer, parts.as_ref())).await {
                Ok(cleared) => tensors = Some(cleared),
                Err(error) => {
                    let cause = format!("the trainer's result is unusable: {error:#}");
                    tracing::warn!("round {}: {cause}", task.round);
                    return self.failure(task, Failure::new(cause));
                }
            }
        }
        let result = TaskResult {
            params: outcome
                .params
                .and(tensors.as_ref())
                .map(|tensors| tensors.kind),
            has_withheld_params: tensors.is_none() && outcome.params.is_some(),
            lacks_local: tensors.as_ref().is_some_and(|tensors| tensors.lacks_local),
            scores: outcome.metrics,
            meta: outcome.meta,
            ..TaskResult::answering(task)
        };
        Cleared(OutgoingResult {
            result,
            model: tensors.map(|tensors| tensors.model),
            outline,
        })
    }

    /// That the site itself has done a task leaves, and nothing else.
    pub(super) fn receipt(&self, task: Task) -> Cleared<OutgoingResult> {
        Cleared(OutgoingResult {
            result: TaskResult::answering(task),
            model: None,
            outline: None,
        })
    }

    /// Why a task could not be done leaves, in the site's own words.
    pub(super) fn failure(&self, task: Task, failure: Failure) -> Cleared<OutgoingResult> {
        let result = TaskResult {
            failure: Some(failure.cause),
            is_aborted: failure.has_raised,
            ..TaskResult::answering(task)
        };
        Cleared(OutgoingResult {
            result,
            model: None,
            outline: None,
        })
    }

    /// Every metric that the trainer logs leaves.
    pub(super) fn metrics(&self, number: u64, batch: MetricBatch) -> Cleared<NumberedBatch> {
        Cleared(NumberedBatch { number, batch })
    }

    /// The file of a stock job that the kit's `SiteLogStreamer` names leaves, if it holds anything.
    pub(super) fn log_file(&self, path: &Path) -> Option<Cleared<LogFile>> {
        if !self.sends_log_file {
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
        Some(Cleared(LogFile {
            name,
            content: content.into(),
        }))
    }

    /// How a job ended leaves, in the site's own words. After a failure, the end of what its processes `printed` goes
    /// with that if the kit allows, and otherwise into the site's log.
    pub(super) fn outcome(
        &self,
        job: &str,
        mut ending: Ending,
        printed: Option<String>,
    ) -> Cleared<JobOutcome> {
        if let (Some(reason), Some(printed)) = (&mut ending.reason, printed) {
            if self.sends_printed_text {
                *reason = format!("{reason}\n{printed}");
            } else {
                tracing::warn!("{printed}");
            }
        }
        Cleared(JobOutcome {
            job: job.into(),
            ending,
        })
    }
}

struct Tensors {
    kind: Params,
    model: Model,
    lacks_local: bool,
}

/// In the layout of the model that they came from, so that unchanged blocks are in the same places.
fn tensors_to_send(
    work: &Work,
    mut kind: Params,
    transfer: TransferType,
    parts: Option<&TaskModel>,
) -> Result<Tensors> {
    let mut result = Model::open(&work.result)?.aligned()?;
    let lacks_local = parts.is_some_and(|parts| parts.lacks_local(&result));
    if let Some(parts) = parts {
        // Under a name that the model lacks, a local tensor would get past the patterns.
        let known = result.without_tied(parts.whole()?.layout())?;
        parts.keep_local(&known, kind == Params::Difference)?;
        result = parts.rules.select(&known, Role::Shared)?;
    }
    if transfer == TransferType::Difference && kind == Params::Full {
        let given = Model::open(&work.model)?;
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
