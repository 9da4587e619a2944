//! Commands about a running job, most of which go on to its NVFlare worker, about logs, and about the site itself, in the
//! fields that NVFlare's admin console shows. All of them block.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fedferry_admin::AdminMessage;
use fedferry_core::Value;
use fedferry_job::proto::worker::WorkerCommand;
use fedferry_job::proto::{NVFLARE_RELEASE, admin};
use fedferry_job::support::linux;
use serde_json::{Value as Json, json};
use tokio::runtime::Handle;

use super::engine::Engine;
use crate::jobs::RunningJob;

impl Engine {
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

    pub(super) fn configure_job_log(&self, command: &AdminMessage) -> Result<String> {
        let job = self.stock_job(command)?;
        let complaint = self.ask(&job, WorkerCommand::ConfigureLog(command.body.clone()))?;
        let complaint = complaint.as_str().unwrap_or_default();
        ensure!(complaint.is_empty(), "{complaint}");
        let site = &self.site.kit.name;
        Ok(format!("successfully configured {site} job {} log", job.id))
    }

    /// The job that `command` is about, if it is running.
    fn job(&self, command: &AdminMessage) -> Result<Option<Arc<RunningJob>>> {
        Ok(self.supervisor.jobs.find(admin::job_id(command)?))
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

    pub(super) fn configure_site_log(&self, command: &AdminMessage) -> Result<String> {
        // The level may also come as a number.
        let level = command
            .body
            .as_str()
            .map_or_else(|| json!(command.body).to_string(), String::from);
        (self.site.options.set_log_level)(&level)?;
        Ok(format!(
            "successfully configured {} log",
            self.site.kit.name
        ))
    }

    pub(super) fn status(&self) -> Json {
        let jobs = self.supervisor.jobs.list();
        let running = jobs
            .iter()
            .map(|job| json!({"job_id": job.id, "app_name": job.app_name, "status": job.stage()}));
        json!({"client_name": self.site.kit.name, "running_jobs": running.collect::<Json>()})
    }

    pub(super) fn scopes(&self) -> Json {
        let privacy = self.site.local.privacy.as_ref();
        let names = privacy.map(|privacy| privacy.names());
        let default = privacy.and_then(|privacy| privacy.default_scope.as_deref());
        json!({"scope_names": names.unwrap_or_default(), "default_scope": default.unwrap_or_default()})
    }

    pub(super) fn environment(&self) -> Json {
        let kit = &self.site.kit;
        json!({
            "site_name": kit.name,
            "workspace": kit.folder.to_string_lossy(),
            "secure_mode": true,
            "root_url": kit.server_url.to_string(),
        })
    }
}

pub(super) fn system() -> Result<Json> {
    let memory = linux::memory()?;
    let used = memory.total.saturating_sub(memory.available);
    Ok(json!({
        "total": memory.total,
        "available": memory.available,
        "used": used,
        "free": memory.free,
        "percent": (1000.0 * used as f64 / memory.total as f64).round() / 10.0,
        "cpu_count": std::thread::available_parallelism()?.get(),
    }))
}

pub(super) fn version() -> Json {
    json!({
        "version": concat!("fedferry ", env!("CARGO_PKG_VERSION")),
        "speaks": format!("NVFlare {NVFLARE_RELEASE}"),
    })
}
