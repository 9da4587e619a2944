//! `run`: the coordinator in this process, and each site in one of its own, over mutual TLS with throwaway kits.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use fedferry_coordinator::{Finished, PreparedStudy, Server};
use fedferry_job::kit::{Authority, Kit};
use fedferry_job::spec::JobSpec;
use fedferry_job::support::{Summary, a_few};
use tokio_util::sync::CancellationToken;

use super::GlobalOptions;
use super::experiment::Runner;
use super::local_sites::LocalSites;
use crate::ui::{server_options, viewers};

/// What `--debug` calls the workflow.
const WORKFLOW: &str = "workflow";

#[derive(Clone, Default)]
pub(super) struct Watching {
    pub(super) monitor: Option<SocketAddr>,
    /// Who gets the terminal: a site's trainer, or the workflow.
    pub(super) debug: Option<String>,
}

/// Runs an experiment's jobs on this machine.
pub(super) struct Here<'a> {
    pub(super) watching: Watching,
    pub(super) options: &'a GlobalOptions,
    pub(super) stop: &'a CancellationToken,
}

impl Runner for Here<'_> {
    async fn queue(&self, _: JobSpec, _: &Path) -> Result<()> {
        Ok(())
    }

    async fn run(&self, job: JobSpec, out: &Path) -> Result<Summary> {
        run(
            job,
            Some(out.into()),
            self.watching.clone(),
            self.options,
            self.stop,
        )
        .await?
        .summary()
    }
}

pub(super) async fn run(
    mut job: JobSpec,
    out: Option<PathBuf>,
    watching: Watching,
    options: &GlobalOptions,
    stop: &CancellationToken,
) -> Result<Finished> {
    let out = out.unwrap_or_else(|| super::unused(&job.default_folder()));
    super::local_sites::check_datasets(&job)?;
    if let Some(image) = &job.image {
        tracing::warn!(
            "only real sites have the image {image}; here the trainers run with this machine's packages"
        );
    }
    ensure!(
        job.analysis.is_none() || watching.debug.is_none(),
        "an analysis has no code to step through; leave out --debug"
    );
    let debugs_workflow = job.runs_workflow() && watching.debug.as_deref() == Some(WORKFLOW);
    let debugged_site = watching.debug.filter(|_| !debugs_workflow);
    if let Some(name) = debugged_site.as_ref().filter(|it| !job.sites.contains(it)) {
        bail!(
            "--debug {name} names no part of this job; give one of its sites, {}, or {WORKFLOW} if it has one",
            a_few(&job.sites)
        );
    }
    job.is_debugged = debugs_workflow || debugged_site.is_some();
    if job.is_debugged {
        crate::ui::leave_terminal_alone();
    }
    super::serve::raise_limit_on_open_files();
    let mut viewers = viewers(watching.monitor).await?;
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
    let mut study = prepared.open(&server).await?;
    if debugs_workflow {
        study.debug_workflow();
    }
    drop(server_kit);

    let mut sites = LocalSites::new(&job, &out, options, study.supervisor());
    let start = async {
        viewers.keep_token_in(&study.own_folder())?;
        sites.prepare().await?;
        if study.is_finished() {
            // The sites of an earlier `run` ended with it, so nobody is left to be told of the end.
            sites.start_none(&job);
        } else {
            sites.start(&job, &authority, &url, debugged_site.as_deref(), stop)?;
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
