//! The site: it dials the server, obeys its admin commands, and runs its jobs.

mod deploy;
mod jobs;
mod membership;
mod native;
mod process;
mod socket;
mod status;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fedferry_admin::{AdminMessage, Dispatcher, topic};
use fedferry_net::{Cell, Fault, Message, Request};
use tokio_util::sync::CancellationToken;

pub(crate) use status::ask as ask_status;

use crate::kit::{Kit, Local};
use crate::protocol::{ADMIN, SERVER};
use crate::{blocking, files};
use jobs::Jobs;
use membership::Membership;

/// Under the kit. No job's id starts with a dot.
const STATE_FOLDER: &str = ".fedferry";
/// In each job's folder: what its processes printed.
pub(crate) const JOB_LOG: &str = "log.txt";

/// What every part of a running site shares.
struct Site {
    kit: Kit,
    local: Local,
    cell: Cell,
    membership: Membership,
    jobs: Jobs,
}

impl Site {
    /// For files that mean nothing once this process has ended.
    fn scratch(&self) -> PathBuf {
        self.kit.folder.join(STATE_FOLDER).join("scratch")
    }

    fn job_folder(&self, job: &str) -> PathBuf {
        self.kit.folder.join(job)
    }

    fn app_name(&self) -> String {
        format!("app_{}", self.kit.name)
    }
}

/// Runs until `stop`, and then ends its jobs and takes its leave.
pub(crate) async fn run(kit: Kit, stop: CancellationToken) -> Result<()> {
    let local = Local::read(&kit)?;
    let taken = format!("another site is running on the kit {}; stop it first", kit.folder.display());
    let _lock = files::lock_folder(&kit.folder.join(STATE_FOLDER), &taken)?;
    process::adopt_orphans();

    let cell = Cell::builder(&kit.name).build()?;
    let dispatcher = Dispatcher::standard().with(topic::DEPLOY, deploy::process).with_policy(local.policy.clone());
    let site = Arc::new(Site { kit, local, cell, membership: Membership::default(), jobs: Jobs::default() });
    files::fresh_folder(&site.scratch())?;
    let status = status::listen(&site)?;
    let (served, dispatcher) = (site.clone(), Arc::new(dispatcher));
    site.cell.handle(ADMIN, ADMIN, move |request| obey(served.clone(), dispatcher.clone(), request));
    tracing::info!("the site {} dials {}", site.kit.name, site.kit.server_url);
    site.cell.keep_connected(&site.kit.server_url, &site.kit.security, SERVER)?;

    let until_stopped = async {
        stop.cancelled().await;
        site.jobs.end_all().await;
    };
    tokio::select! {
        () = until_stopped => {}
        () = membership::keep(&site) => {}
        () = status::serve(&site, status) => {}
    }
    membership::quit(&site).await;
    site.cell.shutdown(Duration::from_secs(2)).await;
    _ = std::fs::remove_dir_all(site.scratch()); // the next start clears it otherwise
    tracing::info!("the site {} has stopped", site.kit.name);
    Ok(())
}

async fn obey(site: Arc<Site>, dispatcher: Arc<Dispatcher<jobs::Engine>>, request: Request) -> Result<Message, Fault> {
    if request.origin != SERVER {
        return Err(Fault::unauthenticated("only the server gives admin commands"));
    }
    let command = AdminMessage::try_from(&request.message.body.value().await?)?;
    let reply = blocking(move || Ok(dispatcher.dispatch(&jobs::Engine(site), &command))).await.map_err(Fault::new)?;
    if let Some(reason) = reply.failure() {
        tracing::warn!("refused {}: {reason}", reply.topic.trim_start_matches("reply_"));
    }
    Ok(Message::new(reply))
}
