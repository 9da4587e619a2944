//! One job, and how far it has come.

use std::fmt;
use std::sync::OnceLock;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::proto::outcome::Ending;
use crate::site::launch::Queued;
use crate::support::span;

#[derive(Default)]
pub(in crate::site) struct Job {
    pub(in crate::site) id: String,
    pub(in crate::site) name: String,
    pub(in crate::site) app_name: String,
    /// Why it runs the way that it does. A job from before the site's start has none.
    pub(in crate::site) why: Option<String>,
    /// The hash of its app, if that needed approval.
    pub(in crate::site) approved_app: Option<String>,
    pub(in crate::site) progress: Mutex<Progress>,
    /// The stage that its NVFlare worker has reported. A native job has none.
    pub(in crate::site) worker: Option<watch::Sender<Stage>>,
    pub(in crate::site) queued: Queued,
    abort_ending: OnceLock<Ending>,
    abort: CancellationToken,
}

#[derive(Default, Clone, Copy)]
pub(in crate::site) struct Progress {
    pub(in crate::site) stage: Stage,
    pub(in crate::site) round: Option<u64>,
    pub(in crate::site) transfer: Option<Transfer>,
    /// What a native job waits for, and since when.
    pub(in crate::site) wait: Option<(&'static str, Instant)>,
}

/// A model that is on its way.
#[derive(Clone, Copy, serde::Serialize)]
pub(in crate::site) struct Transfer {
    pub(in crate::site) direction: Direction,
    pub(in crate::site) done: u64,
    /// NVFlare does not say.
    pub(in crate::site) total: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(in crate::site) enum Direction {
    Receiving,
    Sending,
}

#[derive(Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(in crate::site) enum Stage {
    #[default]
    Starting,
    Started,
    /// Its processes are gone and its lease is free, but the server has yet to hear.
    Stopped,
}

impl Job {
    pub(in crate::site) fn new(id: &str, name: &str, app_name: &str) -> Self {
        Self {
            id: id.into(),
            name: name.into(),
            app_name: app_name.into(),
            ..Self::default()
        }
    }

    pub(in crate::site) fn is_stock(&self) -> bool {
        self.worker.is_some()
    }

    /// How `status` names the way that it runs.
    pub(in crate::site) fn way(&self) -> Option<&'static str> {
        let way = if self.is_stock() { "stock" } else { "native" };
        self.why.as_ref().map(|_| way)
    }

    pub(in crate::site) fn stage(&self) -> Stage {
        self.progress.lock().stage
    }

    /// A job never goes back to an earlier stage.
    pub(in crate::site) fn reach(&self, stage: Stage) {
        let mut progress = self.progress.lock();
        progress.stage = progress.stage.max(stage);
    }

    /// Notes what the job waits for from now on, as the end of a sentence.
    pub(in crate::site) fn note_wait(&self, what: &'static str) {
        self.progress.lock().wait = Some((what, Instant::now()));
    }

    pub(in crate::site) fn waiting(&self) -> Option<String> {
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
            span(since.elapsed().as_secs_f64())
        ))
    }

    /// Waits for an abort, and returns how that ends the job.
    pub(in crate::site) async fn aborted(&self) -> Ending {
        self.abort.cancelled().await;
        self.abort_ending.get().cloned().unwrap_or(Ending::DONE)
    }

    pub(in crate::site) fn is_aborted(&self) -> bool {
        self.abort.is_cancelled()
    }

    /// The first abort's reason stays.
    pub(in crate::site) fn abort(&self, code: i64, reason: &str) {
        self.abort_ending
            .get_or_init(|| Ending::failed(code, reason));
        self.abort.cancel();
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}, job {}", self.name, self.id)
    }
}
