//! A job's life: its start, the end of its processes and its lease, and the report to the server.

use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;

use anyhow::Result;
use fedferry_admin::Start;
use fedferry_job::proto::outcome::{ExitReport, JobOutcome, code};
use fedferry_launch::Processes;
use fedferry_resource::{Manager, Token};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use super::folders::JobFolders;
use super::job::{Counters, RunningJob};
use super::table::JobTable;
use crate::egress::{Cleared, Egress};
use crate::server::Server;
use crate::store::audit::{Audit, Entry, short};
use crate::store::saved::{SavedJob, SavedState};

/// A job whose processes have been started.
pub(crate) struct Started {
    /// The latest, where a job starts one group after another.
    pub(crate) processes: watch::Receiver<Processes>,
    /// Runs the job, and says how it ended.
    pub(crate) work: Pin<Box<dyn Future<Output = ExitReport> + Send>>,
    /// A file that the server is to get afterwards.
    pub(crate) log_to_send: Option<PathBuf>,
}

#[derive(Clone)]
pub(crate) struct Supervisor {
    pub(crate) jobs: Arc<JobTable>,
    pub(crate) folders: JobFolders,
    pub(crate) resources: Manager,
    pub(crate) saved: Arc<SavedState>,
    pub(crate) server: Server,
    pub(crate) audit: Audit,
    pub(crate) background: Background,
    pub(crate) counters: Counters,
}

impl Supervisor {
    /// Has `launch` start the job's processes, and sees the job to its end. `entry` is the start's line in the audit record.
    pub(crate) fn start(
        &self,
        job: &Arc<RunningJob>,
        order: Start<'_>,
        entry: &Entry,
        egress: Egress,
        launch: impl FnOnce(&Start<'_>) -> Result<Started>,
    ) -> Result<()> {
        self.audit.record(entry)?;
        let started = self.jobs.add(job, || launch(&order));
        if let Err(error) = &started {
            self.audit.note(&Entry::End {
                job: job.id.clone(),
                error: Some(short(&error.to_string())),
            })?;
        }
        let Started {
            processes,
            work,
            log_to_send,
        } = started?;
        let shares: Vec<_> = order
            .allocation
            .shares()
            .iter()
            .map(ToString::to_string)
            .collect();
        let lease = if shares.is_empty() {
            String::new()
        } else {
            format!(" with [{}]", shares.join(", "))
        };
        tracing::info!("started {job}{lease}");
        // A task of its own, so that even after a panic the processes are ended and the server is told.
        let work = self.background.spawn(work);
        self.saved.set_job(
            &job.id,
            SavedJob {
                name: job.name.clone(),
                ending: None,
            },
        );
        // No guard from here on: if the site has to stop before the processes do, the journal must keep the lease.
        let lease = order.allocation.keep();
        self.background.spawn(self.clone().supervise(
            job.clone(),
            processes,
            lease,
            work,
            log_to_send,
            egress,
        ));
        Ok(())
    }

    async fn supervise(
        self,
        job: Arc<RunningJob>,
        processes: watch::Receiver<Processes>,
        lease: Token,
        work: JoinHandle<Option<ExitReport>>,
        log_to_send: Option<PathBuf>,
        egress: Egress,
    ) {
        let ending = match work.await {
            Ok(Some(ending)) => ending,
            Ok(None) => return, // the site has stopped
            Err(panic) => ExitReport::failed(code::EXCEPTION, panic),
        };
        let processes = processes.borrow().clone();
        processes.terminate().await;
        self.free(&lease); // only now, with nothing left that could be using a GPU
        let printed = if job.is_aborted() {
            None
        } else {
            processes.log_tail()
        };
        self.report(&job, egress.outcome(ending, printed)).await;
        if let Some(log) = log_to_send.and_then(|path| egress.log_file(&path))
            && let Err(error) = self.server.send_log(&job.id, &log).await
        {
            tracing::warn!(
                "cannot send the {} of {job} to the server: {error:#}",
                log.name
            );
        }
    }

    pub(super) fn free(&self, lease: &Token) {
        if let Err(error) = self.resources.free(lease) {
            tracing::warn!("cannot free a job's lease: {error}");
        }
    }

    /// Returns once the server has heard how the job ended, and the job has left the table.
    pub(super) async fn report(&self, job: &RunningJob, outcome: Cleared<JobOutcome>) {
        self.saved.set_job(
            &job.id,
            SavedJob {
                name: job.name.clone(),
                ending: Some(outcome.ending.clone()),
            },
        );
        if let Some(reason) = &outcome.ending.reason {
            tracing::warn!("{job} has ended: {reason}");
            self.counters.jobs_failed.inc();
        } else {
            tracing::info!("{job} is done");
            self.counters.jobs_done.inc();
        }
        self.folders.stamp(&job.id);
        self.jobs
            .mark_stopped(job, outcome.ending.reason.as_deref());

        // Before it leaves the heartbeat's list, or the server takes even a good job for lost.
        self.server.report_outcome(&outcome).await;
        self.saved.forget_job(&job.id);
        self.jobs.remove(&job.id);
    }
}

/// A site's tasks, which end with it. One that outlived it would keep the lease journal locked against a restart.
#[derive(Clone, Default)]
pub(crate) struct Background {
    tasks: TaskTracker,
    stopped: CancellationToken,
}

impl Background {
    /// The task's output is `None` if the site stops first.
    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<Option<T>> {
        self.tasks.spawn(
            self.stopped
                .clone()
                .run_until_cancelled_owned(work.in_current_span()),
        )
    }

    /// The site waits for this work before it stops.
    pub(crate) fn spawn_blocking(&self, work: impl FnOnce() + Send + 'static) {
        self.tasks.spawn_blocking(work);
    }

    pub(crate) async fn stop(&self) {
        self.stopped.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}
