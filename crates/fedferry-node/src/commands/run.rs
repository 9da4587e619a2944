//! `run`: the coordinator in this process, and each site in one of its own, over mutual TLS with throwaway kits.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use fedferry_net::Url;
use futures_util::future::{join_all, select_all};
use tokio::process::{Child, ChildStdin, Command};
use tokio_util::sync::CancellationToken;

use crate::coordinator::{Coordinator, Finished, Remark};
use crate::job::Job;
use crate::kit::{Authority, Kit};
use crate::ui::logs;
use crate::{files, limits, site};

/// A site gives its processes 5 s before it kills them.
const STOP_WITHIN: Duration = Duration::from_secs(15);

struct LocalSite {
    name: String,
    log: PathBuf,
    process: Child,
    /// The site stops when this closes, so it cannot outlive us even if we are killed.
    leash: Option<ChildStdin>,
}

pub(crate) async fn run(
    job: Job,
    out: Option<PathBuf>,
    remark: Option<Arc<Remark>>,
    stop: &CancellationToken,
) -> Result<Finished> {
    let out = out.unwrap_or_else(|| unused(&job.default_folder()));
    let (authority, loopback) = (Authority::new()?, "tcp://127.0.0.1:0".parse()?);
    let server_kit = tempfile::tempdir().context("cannot make a temporary folder")?;
    authority.write_server_kit(server_kit.path(), &loopback)?;
    let (coordinator, url) = Coordinator::open(Kit::open(server_kit.path())?, job.clone(), &out, &loopback).await?;
    drop(server_kit);

    // Beside the output, since each site keeps two models here, and the temporary folder may be small or in memory.
    let (kits, logs, mut sites) = (out.join(".fedferry-sites"), out.join("logs"), Vec::new());
    let outcome = async {
        site::end_orphans(&kits).await;
        files::fresh_folder(&kits)?;
        files::create_folder(&logs)?;
        if coordinator.is_finished() {
            return coordinator.without_sites().run(remark, stop).await;
        }
        tracing::info!("starting {} on this machine; their logs go to {}", job.sites.join(", "), logs.display());
        for name in job.sites.iter().take_while(|_| !stop.is_cancelled()) {
            sites.push(LocalSite::start(name, &job, &authority, &url, &kits, &logs)?);
        }
        conduct(coordinator, remark, &mut sites, stop).await
    };
    let outcome = outcome.await;
    join_all(sites.iter_mut().map(LocalSite::stop)).await;
    site::end_orphans(&kits).await;
    _ = fs::remove_dir_all(&kits); // the next run in this folder clears it otherwise
    outcome
}

/// Runs the job. Nothing restarts a site here, so the job does not wait for one that has died.
async fn conduct(
    coordinator: Coordinator,
    remark: Option<Arc<Remark>>,
    sites: &mut [LocalSite],
    stop: &CancellationToken,
) -> Result<Finished> {
    let stop = stop.child_token();
    let mut job = std::pin::pin!(coordinator.run(remark, &stop));
    if sites.is_empty() {
        return job.await;
    }
    let (status, index) = tokio::select! {
        finished = &mut job => return finished,
        (status, index, _) = select_all(sites.iter_mut().map(|site| Box::pin(site.process.wait()))) => (status?, index),
    };
    stop.cancel();
    let LocalSite { name, log, .. } = &sites[index];
    job.await.map_err(|error| {
        let (shown, tail) = (log.display(), files::tail(log, 0, 5));
        anyhow!("the site {name} has died ({status}); {shown} ends with:\n{tail}\nthe job has ended: {error:#}")
    })
}

impl LocalSite {
    fn start(name: &str, job: &Job, authority: &Authority, server: &Url, kits: &Path, logs: &Path) -> Result<Self> {
        let (kit, log) = (kits.join(name), logs.join(format!("{name}.log")));
        authority.write_site_kit(&kit, name, server, Some(&job.requirement())).context("in [resources]")?;
        let output = File::options()
            .create(true)
            .append(true)
            .open(&log)
            .with_context(|| format!("cannot write {}", log.display()))?;
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(limits::flags().chain(logs::flags()))
            .args(["site", "--under-run"])
            .arg(std::path::absolute(log.with_extension("trainer.log"))?)
            .arg("--")
            .arg(&kit)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(output);
        // In a group of its own, so that Ctrl-C reaches only us, and the job is wound down in order.
        let mut process = command.process_group(0).spawn().with_context(|| format!("cannot start the site {name}"))?;
        Ok(Self { name: name.into(), log, leash: process.stdin.take(), process })
    }

    async fn stop(&mut self) {
        self.leash = None;
        if tokio::time::timeout(STOP_WITHIN, self.process.wait()).await.is_err() {
            tracing::warn!("the site {} did not stop within {STOP_WITHIN:?}, and is killed", self.name);
            _ = self.process.kill().await;
        }
    }
}

/// `folder`, or else the first of `folder-2`, `folder-3` and so on that does not exist.
fn unused(folder: &Path) -> PathBuf {
    let numbered = (2..u32::MAX).map(|number| format!("{}-{number}", folder.display()).into());
    [folder.to_owned()].into_iter().chain(numbered).find(|folder| !folder.exists()).unwrap_or_else(|| folder.into())
}
