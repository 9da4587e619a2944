//! The jobs that run, or whose end the server has yet to hear of.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fedferry_admin::{Code, Refusal};
use fedferry_job::proto::outcome::code;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;

use super::job::{RunningJob, Stage};

/// A stock worker gets 10 s to abort and 5 s after SIGTERM, so only a process that is stuck in the kernel needs more.
const STOP_WITHIN: Duration = Duration::from_secs(25);
/// How long a site that is stopping waits for the server to hear of its jobs' ends.
const LAST_REPORTS: Duration = Duration::from_secs(2);
const ENDED_KEPT: usize = 10;
const SHUTTING_DOWN: &str = "the site is shutting down";

#[derive(Default)]
pub(crate) struct JobTable {
    state: Mutex<State>,
    /// Told whenever a job stops or leaves the table.
    changed: watch::Sender<()>,
}

#[derive(Default)]
struct State {
    jobs: BTreeMap<String, Arc<RunningJob>>,
    /// The latest first.
    ended: VecDeque<EndedJob>,
    is_closed: bool,
}

#[derive(Clone, serde::Serialize)]
pub(crate) struct EndedJob {
    id: String,
    name: String,
    way: Option<&'static str>,
    why: Option<String>,
    /// `None` if it has ended well.
    error: Option<String>,
}

impl State {
    fn check_open(&self) -> Result<(), Refusal> {
        if self.is_closed {
            Err(Refusal::new(Code::ShuttingDown, SHUTTING_DOWN))
        } else {
            Ok(())
        }
    }
}

impl JobTable {
    pub(crate) fn check_open(&self) -> Result<(), Refusal> {
        self.state.lock().check_open()
    }

    pub(crate) fn list(&self) -> Vec<Arc<RunningJob>> {
        self.state.lock().jobs.values().cloned().collect()
    }

    pub(crate) fn find(&self, id: &str) -> Option<Arc<RunningJob>> {
        self.state.lock().jobs.get(id).cloned()
    }

    /// Adds a job if `start` succeeds. The table is locked meanwhile, so a site that is stopping misses no process.
    pub(super) fn add<T>(
        &self,
        job: &Arc<RunningJob>,
        start: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let mut state = self.state.lock();
        state.check_open()?;
        let started = start()?;
        state.jobs.insert(job.id.clone(), job.clone());
        Ok(started)
    }

    /// Adds a job that has no processes any more.
    pub(super) fn add_ended(&self, job: &Arc<RunningJob>) {
        self.state.lock().jobs.insert(job.id.clone(), job.clone());
    }

    pub(crate) fn ended(&self) -> Vec<EndedJob> {
        self.state.lock().ended.iter().cloned().collect()
    }

    pub(super) fn mark_stopped(&self, job: &RunningJob, error: Option<&str>) {
        let mut state = self.state.lock();
        state.ended.truncate(ENDED_KEPT - 1);
        state.ended.push_front(EndedJob {
            id: job.id.clone(),
            name: job.name.clone(),
            way: job.way(),
            why: job.why.clone(),
            error: error
                .and_then(|error| error.lines().next())
                .map(String::from),
        });
        drop(state);
        job.reach(Stage::Stopped);
        self.changed.send_replace(());
    }

    pub(super) fn remove(&self, id: &str) {
        self.state.lock().jobs.remove(id);
        self.changed.send_replace(());
    }

    /// Aborts a job at the server's wish, and says whether it was there.
    pub(crate) fn abort(&self, id: &str, reason: &str) -> bool {
        let Some(job) = self.find(id) else {
            return false;
        };
        // This code leaves it to the server to say how the whole job has ended.
        job.abort(code::LATE_FAILURE, reason);
        true
    }

    /// Aborts every job and starts no more. Returns once all their processes are gone, or the deadline has passed.
    pub(crate) async fn end_all(&self) {
        self.state.lock().is_closed = true;
        for job in self.list() {
            job.abort(code::ABORTED, SHUTTING_DOWN);
        }
        let mut changes = self.changed.subscribe();
        let stopped =
            changes.wait_for(|()| self.list().iter().all(|job| job.stage() == Stage::Stopped));
        if timeout(STOP_WITHIN, stopped).await.is_err() {
            tracing::warn!(
                "a job's processes outlive SIGKILL; they keep their lease until the site's next start"
            );
        }
        let reported = changes.wait_for(|()| self.list().is_empty());
        if timeout(LAST_REPORTS, reported).await.is_err() {
            tracing::debug!("the server will hear of a job's end after the site's next start");
        }
    }
}
