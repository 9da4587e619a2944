//! Commands about a running job, most of which go on to its NVFlare worker, about logs, and about the site itself, in the
//! fields that NVFlare's admin console shows. All of them block.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fedferry_admin::AdminMessage;
use fedferry_core::Value;
use fedferry_job::kit::{Kit, Local};
use fedferry_job::proto::worker::WorkerCommand;
use fedferry_job::proto::{NVFLARE_RELEASE, admin};
use fedferry_job::support::linux::{self, Memory};
use serde_json::{Value as Json, json};
use tokio::runtime::Handle;

use crate::jobs::{JobTable, RunningJob};
use crate::options::Options;
use crate::stock::Workers;

pub(super) struct JobControl<'a> {
    pub(super) jobs: &'a JobTable,
    pub(super) workers: &'a Workers,
}

impl JobControl<'_> {
    pub(super) fn show_stats(&self, command: &AdminMessage) -> Result<Json> {
        match self.job(command)? {
            Some(job) if job.is_stock() => self.ask_for_map(&job, WorkerCommand::ShowStats),
            Some(job) => {
                let progress = *job.progress.lock();
                Ok(
                    json!({"fedferry.Trainer": {"job_id": job.id, "status": progress.stage, "round": progress.round}}),
                )
            }
            None => Ok(json!({})),
        }
    }

    /// A native job collects none, since its first error ends it.
    pub(super) fn show_errors(&self, command: &AdminMessage) -> Result<Json> {
        match self.job(command)? {
            Some(job) if job.is_stock() => self.ask_for_map(&job, WorkerCommand::ShowErrors),
            _ => Ok(json!({})),
        }
    }

    pub(super) fn reset_errors(&self, command: &AdminMessage) -> Result<Json> {
        if let Some(job) = self.job(command)?
            && job.is_stock()
        {
            self.tell(&job, WorkerCommand::ResetErrors)?;
        }
        Ok(json!({"status": "OK"}))
    }

    pub(super) fn abort_task(&self, command: &AdminMessage) -> Result<String> {
        let job = self.stock_job(command)?;
        self.tell(&job, WorkerCommand::AbortTask)?;
        Ok("the worker has been told to abort its task".into())
    }

    pub(super) fn configure_log(&self, site: &str, command: &AdminMessage) -> Result<String> {
        let job = self.stock_job(command)?;
        let complaint = self.ask(&job, WorkerCommand::ConfigureLog(command.body.clone()))?;
        let complaint = complaint.as_str().unwrap_or_default();
        ensure!(complaint.is_empty(), "{complaint}");
        Ok(format!("successfully configured {site} job {} log", job.id))
    }

    /// The job that `command` is about, if it is running.
    fn job(&self, command: &AdminMessage) -> Result<Option<Arc<RunningJob>>> {
        Ok(self.jobs.find(admin::job_id(command)?))
    }

    fn stock_job(&self, command: &AdminMessage) -> Result<Arc<RunningJob>> {
        let job = self.job(command)?.context("the job is not running")?;
        ensure!(
            job.is_stock(),
            "a native job has no {}; it can only be aborted as a whole",
            command.topic
        );
        Ok(job)
    }

    fn ask(&self, job: &RunningJob, command: WorkerCommand) -> Result<Value> {
        Handle::current().block_on(self.workers.ask(job, command))
    }

    fn tell(&self, job: &RunningJob, command: WorkerCommand) -> Result<()> {
        Handle::current().block_on(self.workers.tell(job, command))
    }

    fn ask_for_map(&self, job: &RunningJob, command: WorkerCommand) -> Result<Json> {
        let answer = json!(self.ask(job, command)?);
        Ok(if answer.is_object() {
            answer
        } else {
            json!({})
        })
    }
}

pub(super) fn configure_site_log(
    site: &str,
    options: &Options,
    command: &AdminMessage,
) -> Result<String> {
    // The level may also come as a number.
    let level = command
        .body
        .as_str()
        .map_or_else(|| json!(command.body).to_string(), String::from);
    (options.set_log_level)(&level)?;
    Ok(format!("successfully configured {site} log"))
}

pub(super) fn status(site: &str, jobs: &JobTable) -> Json {
    let jobs = jobs.list();
    let running = jobs
        .iter()
        .map(|job| json!({"job_id": job.id, "app_name": job.app_name, "status": job.stage()}));
    json!({"client_name": site, "running_jobs": running.collect::<Json>()})
}

pub(super) fn scopes(local: &Local) -> Json {
    let privacy = local.privacy.as_ref();
    let names = privacy.map(|privacy| privacy.names());
    let default = privacy.and_then(|privacy| privacy.default_scope.as_deref());
    json!({"scope_names": names.unwrap_or_default(), "default_scope": default.unwrap_or_default()})
}

pub(super) fn system() -> Result<Json> {
    let Memory {
        total,
        available,
        free,
    } = linux::memory()?;
    let used = total.saturating_sub(available);
    Ok(json!({
        "total": total,
        "available": available,
        "used": used,
        "free": free,
        "percent": (1000.0 * used as f64 / total as f64).round() / 10.0,
        "cpu_count": std::thread::available_parallelism()?.get(),
    }))
}

pub(super) fn environment(kit: &Kit) -> Json {
    json!({
        "site_name": kit.name,
        "workspace": kit.folder.to_string_lossy(),
        "secure_mode": true,
        "root_url": kit.server_url.to_string(),
    })
}

pub(super) fn version() -> Json {
    json!({
        "version": concat!("fedferry ", env!("CARGO_PKG_VERSION")),
        "speaks": format!("NVFlare {NVFLARE_RELEASE}"),
    })
}
