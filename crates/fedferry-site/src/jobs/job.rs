//! One job, and how far it has come.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use fedferry_job::proto::outcome::ExitReport;
use fedferry_job::support::{self, Meters, duration, job_span};
use fedferry_launch::Queued;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::Span;

use crate::site::Counters;

#[derive(Default)]
pub(crate) struct RunningJob {
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) app_name: String,
    /// Why it runs the way that it does. A job from before the site's start has none.
    pub(crate) why: Option<String>,
    /// The hash of its app, if that needed approval.
    pub(crate) approved_app: Option<String>,
    pub(crate) progress: Mutex<Progress>,
    /// The stage that its NVFlare worker has reported. A native job has none.
    pub(crate) worker: Option<watch::Sender<Stage>>,
    pub(crate) queued: Queued,
    /// Those of its site.
    pub(crate) counters: Counters,
    pub(crate) meters: Meters,
    abort_ending: OnceLock<ExitReport>,
    abort: CancellationToken,
}

#[derive(Default, Clone, Copy)]
pub(crate) struct Progress {
    pub(crate) stage: Stage,
    pub(crate) round: Option<u64>,
    pub(crate) transfer: Option<Transfer>,
    /// What a native job waits for, and since when.
    pub(crate) wait: Option<(&'static str, Instant)>,
}

/// A model that is on its way.
#[derive(Clone, Copy, serde::Serialize)]
pub(crate) struct Transfer {
    pub(crate) direction: Direction,
    pub(crate) done: u64,
    /// NVFlare does not say.
    pub(crate) total: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Direction {
    Receiving,
    Sending,
}

#[derive(Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Stage {
    #[default]
    Starting,
    Started,
    /// Its processes are gone and its lease is free, but the server has yet to hear.
    Stopped,
}

impl RunningJob {
    pub(crate) fn new(id: &str, name: &str, app_name: &str) -> Self {
        Self {
            id: id.into(),
            name: name.into(),
            app_name: app_name.into(),
            ..Self::default()
        }
    }

    pub(crate) fn span(&self) -> Span {
        job_span(&self.id, &self.name)
    }

    pub(crate) fn is_stock(&self) -> bool {
        self.worker.is_some()
    }

    /// How `status` names the way that it runs.
    pub(crate) fn way(&self) -> Option<&'static str> {
        let way = if self.is_stock() { "stock" } else { "native" };
        self.why.as_ref().map(|_| way)
    }

    pub(crate) fn stage(&self) -> Stage {
        self.progress.lock().stage
    }

    /// A job never goes back to an earlier stage.
    pub(crate) fn reach(&self, stage: Stage) {
        let mut progress = self.progress.lock();
        progress.stage = progress.stage.max(stage);
    }

    /// Notes what the job waits for from now on, as the end of a sentence.
    pub(crate) fn note_wait(&self, what: &'static str) {
        self.progress.lock().wait = Some((what, Instant::now()));
    }

    pub(crate) fn waiting(&self) -> Option<String> {
        let progress = *self.progress.lock();
        if progress.stage == Stage::Stopped {
            return Some("the server to hear of the job's end".into());
        }
        if let Some(reason) = &*self.queued.borrow() {
            return Some(format!("its trainer, which is in Slurm's queue: {reason}"));
        }
        let (what, since) = progress.wait?;
        Some(format!(
            "{what} ({} so far)",
            duration(since.elapsed().as_secs_f64())
        ))
    }

    /// Waits for an abort, and returns how that ends the job.
    pub(crate) async fn aborted(&self) -> ExitReport {
        self.abort.cancelled().await;
        self.abort_ending.get().cloned().unwrap_or(ExitReport::DONE)
    }

    pub(crate) fn is_aborted(&self) -> bool {
        self.abort.is_cancelled()
    }

    /// The first abort's reason stays.
    pub(crate) fn abort(&self, code: i64, reason: &str) {
        self.abort_ending
            .get_or_init(|| ExitReport::failed(code, reason));
        self.abort.cancel();
    }
}

impl fmt::Display for RunningJob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}, job {}", self.name, self.id)
    }
}

/// Shows a job's transfer in the log and, for as long as it lives, in the site's status.
pub(crate) struct Meter {
    job: Arc<RunningJob>,
    direction: Direction,
    log: support::Meter,
}

impl Meter {
    pub(crate) fn new(job: &Arc<RunningJob>, direction: Direction) -> Self {
        let label = if direction == Direction::Sending {
            "sending the result"
        } else {
            "receiving the model"
        };
        Self {
            job: job.clone(),
            direction,
            log: job.meters.begin(label, &job.span()),
        }
    }

    pub(crate) fn show(&mut self, progress: fedferry_tensor::Progress) {
        self.show_bytes(progress.done, progress.total);
    }

    /// A `total` of 0 is one that is not known.
    pub(crate) fn show_bytes(&mut self, done: u64, total: u64) {
        (self.log)(done, total);
        self.job.progress.lock().transfer = Some(Transfer {
            direction: self.direction,
            done,
            total: (total > 0).then_some(total),
        });
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.job.progress.lock().transfer = None;
    }
}
