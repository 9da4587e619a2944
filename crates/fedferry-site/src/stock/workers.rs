//! A site's link to its NVFlare workers. Each is its job's cell, and dials the site on loopback.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use fedferry_core::Value;
use fedferry_job::kit::WorkerListener;
use fedferry_job::proto::admin;
use fedferry_job::proto::worker::{COMMAND_CHANNEL, STATUS_TOPIC, WorkerCommand, WorkerStatus};
use fedferry_job::support::names::job_cell;
use fedferry_net::{Cell, Fault, Message, Request, Security, Url};
use tokio::sync::OnceCell;

use crate::jobs::{JobTable, RunningJob, Stage};

const ANSWER_WITHIN: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Workers {
    cell: Cell,
    /// Where workers dial. It opens with the first of them.
    url: Arc<OnceCell<Url>>,
}

impl Workers {
    /// Takes the workers' reports on `cell` from now on.
    pub(crate) fn serve(cell: &Cell, jobs: &Arc<JobTable>) -> Self {
        let site = cell.name().to_owned();
        let jobs = jobs.clone();
        cell.handle(admin::CHANNEL, STATUS_TOPIC, move |request| {
            take_status(job_of(&site, &jobs, &request.origin), request)
        });
        Self {
            cell: cell.clone(),
            url: Arc::default(),
        }
    }

    /// Returns where a worker is to dial, and opens that listener unless it is open. It has no login, so it is on loopback.
    pub(crate) async fn listen(&self, settings: &WorkerListener) -> Result<Url> {
        let open = || async {
            let mut failure = anyhow!("local/comm_config.json lists no port");
            for port in settings.ports.iter().cloned().flatten() {
                let url = Url::new(settings.scheme, &format!("127.0.0.1:{port}"))?;
                match self.cell.listen(&url, &Security::Clear).await {
                    Ok(bound) => return Ok(bound),
                    Err(error) => failure = error.into(),
                }
            }
            Err(failure.context("the worker would have no way to reach its site"))
        };
        self.url.get_or_try_init(open).await.cloned()
    }

    pub(crate) async fn ask(&self, job: &RunningJob, command: WorkerCommand) -> Result<Value> {
        let worker = job_cell(self.cell.name(), &job.id);
        let answer = async {
            let reply = self.cell.request(
                &worker,
                COMMAND_CHANNEL,
                command.topic(),
                command.encode(),
                ANSWER_WITHIN,
            );
            reply.await?.body.value().await
        };
        answer.await.context("the job's worker does not answer")
    }

    pub(crate) async fn tell(&self, job: &RunningJob, command: WorkerCommand) -> Result<()> {
        let worker = job_cell(self.cell.name(), &job.id);
        let sent = self
            .cell
            .notify(&worker, COMMAND_CHANNEL, command.topic(), command.encode());
        sent.await.context("the job's worker cannot be reached")
    }
}

/// Lets in the cells of running stock jobs, and nobody else.
pub(crate) fn admit_workers(
    site: &str,
    jobs: &Arc<JobTable>,
) -> impl Fn(&str) -> Result<(), String> + use<> {
    let site = site.to_owned();
    let jobs = jobs.clone();
    move |peer| match job_of(&site, &jobs, peer) {
        Some(_) => Ok(()),
        None => Err(format!("{peer} belongs to no stock job of this site")),
    }
}

fn job_of(site: &str, jobs: &JobTable, cell: &str) -> Option<Arc<RunningJob>> {
    let below_site = cell.strip_prefix(site)?.strip_prefix('.')?;
    let job = jobs.find(below_site.split('.').next()?)?;
    job.is_stock().then_some(job)
}

async fn take_status(job: Option<Arc<RunningJob>>, request: Request) -> Result<Message, Fault> {
    let status = WorkerStatus::decode(request).await?;
    let job = job.filter(|job| status.job() == Some(&job.id));
    let job =
        job.ok_or_else(|| Fault::unauthenticated("only a job's own worker can report on it"))?;
    let stage = if status.has_stopped() {
        Stage::Stopped
    } else {
        Stage::Started
    };
    if let Some(worker) = &job.worker {
        worker.send_modify(|reported| *reported = stage.max(*reported));
    }
    job.reach(Stage::Started);
    Ok(status.reply())
}
