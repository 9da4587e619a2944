//! `run`: the coordinator in this process, and each site in one of its own, over mutual TLS with throwaway kits.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fedferry_coordinator::{Finished, PreparedStudy, Server};
use fedferry_job::kit::{Authority, Kit};
use fedferry_job::spec::JobSpec;
use tokio_util::sync::CancellationToken;

use super::GlobalOptions;
use super::local_sites::LocalSites;
use crate::ui::{server_options, viewers};

pub(super) async fn run(
    job: JobSpec,
    out: Option<PathBuf>,
    monitor: Option<SocketAddr>,
    options: &GlobalOptions,
    stop: &CancellationToken,
) -> Result<Finished> {
    let out = out.unwrap_or_else(|| unused(&job.default_folder()));
    let mut viewers = viewers(monitor).await?;
    let authority = Authority::new()?;
    let loopback = "tcp://127.0.0.1:0".parse()?;
    let server_kit = tempfile::tempdir().context("cannot make a temporary folder")?;
    authority.write_server_kit(server_kit.path(), &loopback)?;
    let kit = Kit {
        is_throwaway: true,
        ..Kit::open(server_kit.path())?
    };
    let server = Server::for_sites(kit, &job.sites, server_options(options.limits))?;
    let prepared = PreparedStudy::new(job.clone(), &out, &server).await?;
    let url = server.listen(&loopback).await?;
    let study = prepared.open(&server).await?;
    drop(server_kit);

    let mut sites = LocalSites::new(&job, &out, options, study.supervisor());
    let start = async {
        viewers.keep_token_in(&study.own_folder())?;
        sites.prepare().await?;
        if study.is_finished() {
            // The sites of an earlier `run` ended with it, so nobody is left to be told of the end.
            sites.start_none(&job);
        } else {
            sites.start(&job, &authority, &url, stop)?;
        }
        anyhow::Ok(())
    };
    let outcome = match start.await {
        Ok(()) => study.run(viewers, stop).await,
        Err(cause) => Err(study.give_up(cause)),
    };
    server.shut_down().await;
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
