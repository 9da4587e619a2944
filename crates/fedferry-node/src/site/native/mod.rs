//! A native job: the site fetches each task, hands it to the trainer, and sends the result back.

mod config;
mod job_cell;
mod meter;
mod metrics;
mod pipe;
mod task_loop;
mod trainer;
mod upstream;
mod variables;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use fedferry_admin::Start;
use fedferry_net::Cell;
use fedferry_resource::GPU;
use tempfile::TempDir;
use tokio::time::timeout;

use super::egress::Egress;
use super::jobs::{FINAL_MODEL, Job, Stage, Started};
use super::workspace::Workspace;
use crate::app::{CUSTOM, Native};
use crate::proto::admin::{JobMeta, StartDetails};
use crate::proto::job::Hello;
use crate::proto::outcome::{Ending, code};
use crate::support::names;
use job_cell::JobCell;
use metrics::MetricsQueue;
use task_loop::{OwnFiles, TaskLoop};
use trainer::{Trainer, TrainerSettings};
use upstream::{Fedferry, Nvflare, Upstream};
use variables::Variables;

/// In the job's folder: what its processes printed.
const LOG: &str = "log.txt";
/// How long a job's last metrics may take to reach the server.
const LAST_METRICS: Duration = Duration::from_secs(10);

pub(super) struct NativeRunner {
    pub(super) site: String,
    pub(super) kit: PathBuf,
    pub(super) has_gpus: bool,
    pub(super) cell: Cell,
    pub(super) workspace: Workspace,
    pub(super) python: PathBuf,
    /// In place of the log in each job's folder.
    pub(super) trainer_log: Option<PathBuf>,
    pub(super) run_output: Option<PathBuf>,
    pub(super) egress: Egress,
}

impl NativeRunner {
    pub(super) fn start(
        &self,
        job: &Arc<Job>,
        app: &Path,
        native: Native,
        order: &Start<'_>,
    ) -> Result<Started> {
        if self.has_gpus
            && !order
                .allocation
                .shares()
                .iter()
                .any(|share| share.kind == GPU)
        {
            tracing::warn!("{job} asks for no GPUs, so its trainer sees none of this site's");
        }
        let scratch = tempfile::tempdir_in(self.workspace.scratch())
            .context("cannot make the job's scratch folder")?;
        let details = StartDetails::decode(order.job_meta);
        let own_files = self.own_files(&job.id, details.study.as_deref())?;
        let config = scratch.path().join("config.msgpack");
        config::write(&config, details.config, &self.kit)?;
        let cell = JobCell::open(&self.cell, &self.site, &job.id)?;
        let metrics = Arc::new(MetricsQueue::new(self.egress));
        let settings = TrainerSettings {
            site: &self.site,
            native: &native,
            command: self.command(&native, app, order)?,
            folder: app.join(CUSTOM),
            config,
            socket: scratch.path().join("pipe.sock"),
            log: self
                .trainer_log
                .clone()
                .unwrap_or_else(|| self.workspace.job(&job.id).join(LOG)),
            python: &self.python,
        };
        let trainer = Trainer::spawn(&settings, order, metrics.clone())?;
        let processes = trainer.processes();
        let run = NativeJob {
            job: job.clone(),
            native,
            cell,
            scratch,
            own_files,
            metrics,
            workspace: self.workspace.clone(),
            egress: self.egress,
        };
        Ok(Started {
            processes,
            work: Box::pin(run.run(trainer)),
            log_to_send: None,
        })
    }

    fn own_files(&self, job: &str, study: Option<&str>) -> Result<OwnFiles> {
        let study = study.unwrap_or(job);
        names::check_segment("a study's id", study)?;
        Ok(match &self.run_output {
            Some(output) => OwnFiles {
                local_tensors: names::local_tensors_in(output, &self.site),
                final_model: names::site_model_in(output, &self.site),
            },
            None => OwnFiles {
                local_tensors: self.workspace.local_tensors().join(study),
                final_model: self.workspace.job(job).join(FINAL_MODEL),
            },
        })
    }

    /// The command of a job file is run as it is written.
    fn command(&self, native: &Native, app: &Path, order: &Start<'_>) -> Result<Vec<String>> {
        if !JobMeta::decode(order.job_meta).is_from_nvflare() {
            return Ok(native.command.clone());
        }
        let variables = Variables {
            site: &self.site,
            job: order.job_id,
            kit: &self.kit,
            app,
        };
        native
            .command
            .iter()
            .map(|word| variables.fill(word))
            .collect()
    }
}

struct NativeJob {
    job: Arc<Job>,
    native: Native,
    cell: JobCell,
    /// Holds its models and results, and goes with the job.
    scratch: TempDir,
    own_files: OwnFiles,
    metrics: Arc<MetricsQueue>,
    workspace: Workspace,
    egress: Egress,
}

impl NativeJob {
    /// Learns which kind of server the job has, and runs it with the upstream for that kind.
    async fn run(self, mut trainer: Trainer) -> Ending {
        self.workspace.remove_abandoned_partials();
        self.job.note_wait("the server's side of the job to start");
        let greeting = tokio::select! {
            biased;
            ending = self.job.aborted() => Err(ending),
            ending = self.cell.lost() => Err(ending),
            greeting = self.greet(&mut trainer) => greeting,
        };
        let folder = self.scratch.path();
        let ending = match greeting {
            Ok(hello) if hello.is_fedferry => {
                let upstream =
                    Fedferry::new(&self.cell, &self.job, folder, &self.workspace.partials());
                self.run_with(upstream, trainer).await
            }
            Ok(_) => {
                let upstream = Nvflare::new(&self.cell, &self.job, folder, self.native.format);
                self.run_with(upstream, trainer).await
            }
            Err(ending) => {
                trainer.stop(&ending).await;
                ending
            }
        };
        self.cell.close().await;
        ending
    }

    /// Waits for the server's side of the job, unless the job ends first. What follows a failure depends on the server.
    async fn greet(&self, trainer: &mut Trainer) -> Result<Hello, Ending> {
        tokio::select! {
            hello = self.cell.greet() => return Ok(hello),

            () = self.cell.ended().cancelled() => {}
        }
        Err(trainer.finish().await)
    }

    async fn run_with<U: Upstream>(&self, upstream: U, mut trainer: Trainer) -> Ending {
        self.job.reach(Stage::Started);
        let tasks = TaskLoop {
            job: &self.job,
            native: &self.native,
            folder: self.scratch.path(),
            own_files: &self.own_files,
            cell: &self.cell,
            upstream: &upstream,
            egress: self.egress,
            metrics: &self.metrics,
        };
        let ending = tokio::select! {
            biased;
            ending = self.job.aborted() => ending,
            ending = tasks.run(&mut trainer) => ending,
            ending = upstream.lost() => ending,
            never = self.metrics.keep_sending(&self.cell, &upstream) => match never {},
            never = self.cell.send_heartbeats() => match never {},
        };
        let is_declining = U::AWAITS_ANSWERS && ending.code == code::EXCEPTION;
        if !is_declining {
            upstream.close(ending.is_done()).await;
        }
        trainer.stop(&ending).await;
        let last_metrics = self.metrics.flush(&self.cell, &upstream);
        if !self.job.is_aborted() && timeout(LAST_METRICS, last_metrics).await.is_err() {
            tracing::warn!(
                "job {}: its last metrics did not reach the server",
                self.job.id
            );
        }
        if is_declining {
            let ending = self.decline_tasks(&tasks, ending).await;
            upstream.close(false).await;
            return ending;
        }
        ending
    }

    /// Answers each task with the failure until the job is over, and leaves the job's fate to the server.
    async fn decline_tasks(&self, tasks: &TaskLoop<'_, impl Upstream>, failure: Ending) -> Ending {
        let cause = failure.reason.as_deref().unwrap_or_default();
        tracing::warn!(
            "job {} cannot go on here, and its tasks are answered with that: {cause}",
            self.job.id
        );
        let code = tokio::select! {
            abort = self.job.aborted() => abort.code,
            () = self.cell.ended().cancelled() => code::LATE_FAILURE,
            declined = tasks.decline_all(cause) => match declined {
                Ok(()) => code::LATE_FAILURE,
                Err(error) => { tracing::warn!("cannot answer the server: {error:#}"); failure.code }
            },
            never = self.cell.send_heartbeats() => match never {},
        };
        Ending { code, ..failure }
    }
}
