//! `run`: the coordinator in this process, and each site in one of its own, over mutual TLS with throwaway kits.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tokio_util::sync::CancellationToken;

use super::local_sites::LocalSites;
use crate::coordinator::{Coordinator, Finished, Viewers};
use crate::job::Job;
use crate::kit::{Authority, Kit};

pub(super) async fn run(
    job: Job,
    out: Option<PathBuf>,
    monitor: Option<SocketAddr>,
    stop: &CancellationToken,
) -> Result<Finished> {
    let out = out.unwrap_or_else(|| unused(&job.default_folder()));
    let mut viewers = Viewers::listen(monitor).await?;
    let authority = Authority::new()?;
    let loopback = "tcp://127.0.0.1:0".parse()?;
    let server_kit = tempfile::tempdir().context("cannot make a temporary folder")?;
    authority.write_server_kit(server_kit.path(), &loopback)?;
    let kit = Kit {
        is_throwaway: true,
        ..Kit::open(server_kit.path())?
    };
    let coordinator = Coordinator::open(kit, job.clone(), &out, &loopback).await?;
    drop(server_kit);

    let mut sites = LocalSites::new(&job, &out, coordinator.supervisor());
    let start = async {
        viewers.keep_token_in(&coordinator.own_folder())?;
        sites.prepare().await?;
        if coordinator.is_finished() {
            // The sites of an earlier `run` ended with it, so nobody is left to be told of the end.
            sites.start_none(&job);
        } else {
            sites.start(&job, &authority, coordinator.url(), stop)?;
        }
        anyhow::Ok(())
    };
    let outcome = match start.await {
        Ok(()) => coordinator.run(viewers, stop).await,
        Err(cause) => Err(coordinator.give_up(cause)),
    };
    sites.stop().await;
    outcome
}

/// `folder`, or else the first of `folder-2`, `folder-3` and so on that does not exist.
pub(super) fn unused(folder: &Path) -> PathBuf {
    let numbered = (2..u32::MAX).map(|number| format!("{}-{number}", folder.display()).into());
    [folder.to_owned()]
        .into_iter()
        .chain(numbered)
        .find(|folder| !folder.exists())
        .unwrap_or_else(|| folder.into())
}
