//! A native job: the site fetches each task, hands it to the trainer, and sends the result back.

mod blocks;
mod meter;
mod metrics;
mod nvflare;
mod server;
mod tasks;
mod trainer;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use fedferry_admin::Start;
use tokio::time::timeout;

use super::Site;
use super::jobs::{Ending, Job};
use super::monitor::COUNTS;
use super::process::ProcessGroup;
use crate::app::Native;
use crate::files;
use crate::protocol::code;
use blocks::Blocks;
use metrics::Metrics;
use server::Server;
use tasks::Tasks;
use trainer::Trainer;

/// How long a job's last metrics may take to reach the server.
const LAST_METRICS: Duration = Duration::from_secs(10);

/// Starts the trainer, and returns its processes and the work of running the job.
pub(super) fn start(
    site: &Site,
    job: &Arc<Job>,
    app: &Path,
    native: Native,
    order: &Start<'_>,
) -> Result<(ProcessGroup, impl Future<Output = Ending> + use<>)> {
    let scratch = tempfile::tempdir_in(site.scratch()).context("cannot make the job's scratch folder")?;
    let (server, metrics) = (Server::new(site, job)?, Arc::new(Metrics::default()));
    let mut trainer = Trainer::spawn(site, app, &native, order, scratch.path(), metrics.clone())?;
    let (processes, job) = (trainer.processes(), job.clone());
    let partials = site.partials();
    let work = async move {
        files::remove_abandoned(&partials, |_| true);
        let blocks = Blocks::new(&server, scratch.path(), &partials, &job.name);
        let mut tasks = Tasks::new(&server, &native, scratch.path(), blocks);
        let ending = tokio::select! {
            biased;
            ending = job.aborted() => ending,
            ending = run(&job, &server, &mut tasks, &mut trainer, &metrics) => ending,
            () = metrics.relay(&server) => Ending::DONE,
            () = server.send_heartbeats() => Ending::DONE,
            absence = server.given_up() => Ending::failed(code::INFRASTRUCTURE, absence),
        };
        tasks.close(ending.reason.is_none()).await;
        trainer.stop(ending.reason.as_deref().unwrap_or_default()).await;
        if !job.is_aborted() && timeout(LAST_METRICS, metrics.flush(&server)).await.is_err() {
            tracing::warn!("job {}: its last metrics did not reach the server", job.id);
        }
        server.close().await;
        ending
    };
    Ok((processes, work))
}

async fn run(job: &Job, server: &Server, tasks: &mut Tasks<'_>, trainer: &mut Trainer, metrics: &Metrics) -> Ending {
    let rounds = async {
        trainer.unless_failed(server.greet()).await?;
        crate::lock(&job.progress).stage = super::jobs::Stage::Started;
        while let Some(assignment) = trainer.unless_failed(tasks.next()).await?? {
            let outcome = trainer.run(&assignment.task).await?;
            metrics.flush(server).await; // so that the round's checkpoint has them
            tasks.answer(assignment, outcome).await?;
            COUNTS.tasks.inc();
        }
        anyhow::Ok(())
    };
    if let Some(Err(error)) = server.ended.run_until_cancelled(rounds).await {
        return Ending::failed(code::EXCEPTION, error);
    }
    trainer.finish().await.map_or_else(|error| Ending::failed(code::LATE_FAILURE, error), |()| Ending::DONE)
}

/// A task's id is the server's text, so only its hash goes into a path.
fn file_for(folder: &Path, what: &str, task: &str) -> PathBuf {
    folder.join(format!("{what}-{}.safetensors", &blake3::hash(task.as_bytes()).to_hex()[..16]))
}
