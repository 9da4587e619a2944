//! What a researcher asks of a standing server.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use fedferry_coordinator::{Ended, Finished, JobId, Remote, Viewers, check_can_fetch_into};
use fedferry_job::kit::{self, Kit, state_folder};
use fedferry_job::spec::JobSpec;
use fedferry_job::support::{Limits, Summary, Unfinished, blocking, printable, unless_stopped};
use serde_json::json;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::experiment::{self, Runner};
use crate::cli::{JobOnServer, RemoteCommand};
use crate::ui;

struct Caller<'a> {
    remote: Remote,
    kit: PathBuf,
    stop: &'a CancellationToken,
}

/// Runs an experiment's jobs.
struct OnServer<'a> {
    caller: &'a Caller<'a>,
    monitor: Option<SocketAddr>,
    /// By folder. One of these that has failed before its turn to be watched must not be tried again.
    queued: Mutex<BTreeMap<PathBuf, Option<JobId>>>,
}

impl Runner for OnServer<'_> {
    async fn queue(&self, job: JobSpec, out: &Path) -> Result<()> {
        let Caller { remote, stop, .. } = self.caller;
        let id = unless_stopped(stop, Box::pin(remote.submit_or_go_on(job, out))).await?;
        self.queued.lock().await.insert(out.into(), id);
        Ok(())
    }

    async fn run(&self, job: JobSpec, out: &Path) -> Result<Summary> {
        if !self.queued.lock().await.contains_key(out) {
            self.queue(job, out).await?;
        }
        let Some(id) = self.queued.lock().await.remove(out).flatten() else {
            let out = out.to_owned();
            return blocking(move || Finished::of_folder(&out)?.summary()).await;
        };
        tracing::info!("the server has the job {id}");
        let viewers = self.caller.viewers(self.monitor).await?;
        self.caller.watch_and_fetch(&id, viewers, out).await
    }
}

pub(super) async fn run(
    command: RemoteCommand,
    limits: Limits,
    stop: &CancellationToken,
) -> Result<Summary> {
    let kit = command.kit().to_owned();
    if let (RemoteCommand::Datasets { .. }, Ok(of_site)) = (&command, kit::site_folder(&kit)) {
        return unless_stopped(stop, blocking(move || super::datasets::check(&of_site))).await;
    }
    let connect = Remote::connect(Kit::open(&kit)?, limits, ui::meters());
    let remote = unless_stopped(stop, connect).await?;
    let caller = Caller { remote, kit, stop };
    let outcome = caller.run(command).await;
    caller.remote.hang_up().await;
    outcome
}

impl Caller<'_> {
    async fn run(&self, command: RemoteCommand) -> Result<Summary> {
        let Self { remote, stop, .. } = self;
        match command {
            RemoteCommand::Submit {
                job,
                experiment,
                out,
                monitor,
                ..
            } => {
                if experiment.is_one_job() {
                    return self
                        .submit(super::read_job_for_real_sites(job)?, out, monitor)
                        .await;
                }
                ensure!(
                    out.is_some(),
                    "--sweep and --baselines bring their jobs' results together on this machine; add --out DIR"
                );
                let server = OnServer {
                    caller: self,
                    monitor,
                    queued: Mutex::default(),
                };
                experiment::run(&server, job, experiment, out, stop).await
            }
            RemoteCommand::Check { job, .. } => {
                let job = super::read_job_for_real_sites(job)?;
                unless_stopped(stop, Box::pin(remote.check(job))).await
            }
            RemoteCommand::Jobs { .. } => unless_stopped(stop, remote.jobs()).await,
            RemoteCommand::Sites { .. } => unless_stopped(stop, remote.sites()).await,
            RemoteCommand::Datasets { .. } => unless_stopped(stop, remote.datasets()).await,
            RemoteCommand::Watch { job, monitor } => {
                let viewers = self.viewers(monitor).await?;
                self.watch(&job.id, viewers, None).await?.summary()
            }
            RemoteCommand::Stop { job } => {
                Ok(unless_stopped(stop, remote.stop(&job.id)).await?.summary())
            }
            RemoteCommand::Resume { job, file, set } => {
                Ok(unless_stopped(stop, remote.resume(&job.id, file, set))
                    .await?
                    .summary())
            }
            RemoteCommand::Fetch { job, out } => {
                unless_stopped(stop, remote.fetch(&job.id, &out, true)).await
            }
            RemoteCommand::Remove { job, yes } => unless_stopped(stop, self.remove(job, yes)).await,
        }
    }

    async fn submit(
        &self,
        job: JobSpec,
        out: Option<PathBuf>,
        monitor: Option<SocketAddr>,
    ) -> Result<Summary> {
        out.as_deref().map(check_can_fetch_into).transpose()?;
        let viewers = self.viewers(monitor).await?;
        let id = unless_stopped(self.stop, self.remote.submit(job, out.clone())).await?;
        let Some(out) = out else {
            let text = format!(
                "The server has the job {id}. `fedferry watch {} {id}` follows it.",
                self.kit.display()
            );
            return Ok(Summary::ok(text, json!({"id": id})));
        };
        tracing::info!("the server has the job {id}");
        self.watch_and_fetch(&id, viewers, &out).await
    }

    async fn watch_and_fetch(&self, id: &JobId, viewers: Viewers, out: &Path) -> Result<Summary> {
        let mut ended = self.watch(id, viewers, Some(out)).await?;
        let fetched = ended.fetched.take().unwrap_or(Ok(Summary::done()));
        let fetched = fetched.map_err(|cause| self.unfetched(cause, id, out));
        if let Err(cause) = ended.check() {
            // The job's own failure is what its owner must hear.
            if let Err(error) = fetched {
                tracing::warn!("{error:#}");
            }
            return Err(cause);
        }
        fetched
    }

    fn unfetched(&self, cause: anyhow::Error, id: &JobId, out: &Path) -> anyhow::Error {
        let advice = format!(
            "the results are on the server; `fedferry fetch {} {id} --out {}` brings them",
            self.kit.display(),
            out.display()
        );
        Unfinished { cause, advice }.into()
    }

    async fn viewers(&self, monitor: Option<SocketAddr>) -> Result<Viewers> {
        let mut viewers = ui::viewers(monitor).await?;
        viewers.keep_token_in(&state_folder(&self.kit))?;
        Ok(viewers)
    }

    async fn watch(&self, id: &JobId, viewers: Viewers, out: Option<&Path>) -> Result<Ended> {
        let watched = self
            .stop
            .run_until_cancelled(self.remote.watch(id, viewers, out))
            .await;
        watched.ok_or_else(|| {
            let kit = self.kit.display();
            let mut advice = format!("the job goes on; `fedferry watch {kit} {id}` follows it again, and `fedferry stop {kit} {id}` stops it");
            if let Some(out) = out {
                advice += &format!("\n`fedferry fetch {kit} {id} --out {}` brings its results", out.display());
            }
            Unfinished { cause: anyhow!("interrupted"), advice }
        })?
    }

    async fn remove(
        &self,
        JobOnServer { id, .. }: JobOnServer,
        is_confirmed: bool,
    ) -> Result<Summary> {
        if !is_confirmed {
            let job = self.remote.job(&id).await?;
            let question = format!(
                "Delete the job {id}, {} of {}, from the server with all its results?",
                printable(&job.name),
                printable(&job.owner)
            );
            let remedy = "this deletes the job's results from the server for good; fetch them first, and add --yes";
            ensure!(
                blocking(move || ui::confirm(&question, remedy)).await?,
                "the job {id} stays"
            );
        }
        self.remote.remove(&id).await?;
        Ok(Summary::ok(
            format!("Removed the job {id}."),
            json!({"id": id}),
        ))
    }
}
