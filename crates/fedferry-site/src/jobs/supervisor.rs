//! A job's life: its start, the end of its processes and its lease, and the report to the server.

use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;

use anyhow::Result;
use fedferry_admin::Start;
use fedferry_job::proto::outcome::{ExitReport, JobOutcome, code};
use fedferry_launch::Processes;
use fedferry_resource::Token;
use tokio::sync::watch;

use super::folders::JobFolders;
use super::job::RunningJob;
use super::table::JobTable;
use crate::egress::{Cleared, Egress};
use crate::site::Site;
use crate::store::audit::{Entry, short};

/// A job whose processes have been started.
pub(crate) struct Started {
    /// The latest, where a job starts one group after another. An analysis has none.
    pub(crate) processes: Option<watch::Receiver<Processes>>,
    /// Runs the job, and says how it ended.
    pub(crate) work: Pin<Box<dyn Future<Output = ExitReport> + Send>>,
    /// A file that the server is to get afterwards.
    pub(crate) log_to_send: Option<PathBuf>,
}

#[derive(Clone)]
pub(crate) struct Supervisor {
    pub(crate) site: Arc<Site>,
    pub(crate) jobs: Arc<JobTable>,
    pub(crate) folders: JobFolders,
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
        self.site.audit.record(entry)?;
        let started = self.jobs.add(job, || launch(&order));
        if let Err(error) = &started {
            self.site.audit.note(&Entry::End {
                job: job.id.clone(),
                error: Some(short(&error.to_string())),
            })?;
        }
        let started = started?;
        let shares = order.allocation.shares();
        let shares: Vec<_> = shares.iter().map(ToString::to_string).collect();
        let lease = if shares.is_empty() {
            String::new()
        } else {
            format!(" with [{}]", shares.join(", "))
        };
        tracing::info!("started {job}{lease}");
        self.site.saved.set_job(&job.id, &job.name, None);
        // No guard from here on: if the site has to stop before the processes do, the journal must keep the lease.
        let lease = order.allocation.keep();
        let supervised = self.clone().supervise(job.clone(), started, lease, egress);
        self.site.background.spawn(supervised);
        Ok(())
    }

    async fn supervise(self, job: Arc<RunningJob>, started: Started, lease: Token, egress: Egress) {
        // A task of its own, so that even after a panic the processes are ended and the server is told.
        let ending = match self.site.background.spawn(started.work).await {
            Ok(Some(ending)) => ending,
            Ok(None) => return, // the site has stopped
            Err(panic) => ExitReport::failed(code::EXCEPTION, panic),
        };
        let processes = started.processes.map(|latest| latest.borrow().clone());
        if let Some(processes) = &processes {
            processes.terminate().await;
        }
        self.free(&lease); // only now, with nothing left that could be using a GPU
        let printed = if job.is_aborted() {
            None
        } else {
            processes.and_then(|it| it.log_tail())
        };
        self.report(&job, egress.outcome(ending, printed)).await;
        if let Some(log) = started.log_to_send.and_then(|path| egress.log_file(&path))
            && let Err(error) = self.site.server.send_log(&job.id, &log).await
        {
            tracing::warn!(
                "cannot send the {} of {job} to the server: {error:#}",
                log.name
            );
        }
    }

    pub(super) fn free(&self, lease: &Token) {
        if let Err(error) = self.site.resources.free(lease) {
            tracing::warn!("cannot free a job's lease: {error}");
        }
    }

    /// Returns once the server has heard how the job ended, and the job has left the table.
    pub(super) async fn report(&self, job: &RunningJob, outcome: Cleared<JobOutcome>) {
        let ending = &outcome.ending;
        self.site
            .saved
            .set_job(&job.id, &job.name, Some(ending.clone()));
        if let Some(reason) = &ending.reason {
            tracing::warn!("{job} has ended: {reason}");
            self.site.counters.jobs_failed.inc();
        } else {
            tracing::info!("{job} is done");
            self.site.counters.jobs_done.inc();
        }
        self.folders.stamp(&job.id);
        self.jobs.mark_stopped(job, ending.reason.as_deref());

        // Before it leaves the heartbeat's list, or the server takes even a good job for lost.
        self.site.server.report_outcome(&outcome).await;
        self.site.saved.forget_job(&job.id);
        self.jobs.remove(&job.id);
    }
}
