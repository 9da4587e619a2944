//! The site processes of `run`.

use std::fs;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use fedferry_coordinator::SiteSupervisor;
use fedferry_job::kit::Authority;
use fedferry_job::proto::outcome::quote_log;
use fedferry_job::spec::JobSpec;
use fedferry_job::support::{files, names};
use fedferry_net::Url;
use tokio::process::{Child, Command};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::GlobalOptions;

/// A site gives its processes 5 s before it kills them.
const STOP_WITHIN: Duration = Duration::from_secs(15);
const LOG_LINES_SHOWN: usize = 5;

pub(super) struct LocalSites {
    /// Beside the output, since each site keeps two models here, and the temporary folder may be small or in memory.
    kits: PathBuf,
    out: PathBuf,
    logs: PathBuf,
    /// It has a folder for each site that has left something.
    sites: PathBuf,
    /// The names that each site writes in its folder of the output.
    own_names: Vec<&'static str>,
    /// Those that each site is started with.
    flags: Vec<String>,
    supervisor: SiteSupervisor,
    watchers: TaskTracker,
    stopping: CancellationToken,
}

impl LocalSites {
    pub(super) fn new(
        job: &JobSpec,
        out: &Path,
        options: &GlobalOptions,
        supervisor: SiteSupervisor,
    ) -> Self {
        let mut flags = options.limits.flags();
        flags.extend(options.log.flags());
        let mut own_names = vec![fedferry_site::WITHHELD];
        if job.tensors.has_local() {
            own_names.extend([names::MODEL, names::BEST_MODEL]);
        }
        Self {
            kits: out.join(".fedferry-sites"),
            out: out.into(),
            logs: out.join("logs"),
            sites: out.join(names::SITES),
            own_names,
            flags,
            supervisor,
            watchers: TaskTracker::new(),
            stopping: CancellationToken::new(),
        }
    }

    /// Clears away what a killed `run` left, and makes the folders.
    pub(super) async fn prepare(&self) -> Result<()> {
        // Its sites stop by themselves, and clear their kits as they do.
        for kit in files::entries(&self.kits) {
            let kit = kit.path();
            _ = timeout(STOP_WITHIN, fedferry_site::until_stopped(&kit)).await; // its processes are ended next
        }
        self.end_orphans().await;
        // Trainers' files may hold private data, as their logs may.
        files::create_private_folder(&self.sites)?;
        files::make_private(&self.sites)?;
        self.keep_trainers_files()?;
        files::fresh_folder(&self.kits)?;
        files::create_private_folder(&self.logs)?;
        files::make_private(&self.logs)
    }

    pub(super) fn start_none(&self, job: &JobSpec) {
        for name in &job.sites {
            self.supervisor
                .report_gone(name, "it was not started".into());
        }
    }

    pub(super) fn start(
        &mut self,
        job: &JobSpec,
        authority: &Authority,
        server: &Url,
        debugged: Option<&str>,
        stop: &CancellationToken,
    ) -> Result<()> {
        tracing::info!(
            "starting {} on this machine; their logs go to {}",
            job.sites.join(", "),
            self.logs.display()
        );
        for name in job.sites.iter().take_while(|_| !stop.is_cancelled()) {
            let kit = self.kits.join(name);
            let log = self.logs.join(format!("{name}.log"));
            authority
                .write_local_kit(&kit, name, server, &job.requirement())
                .context("in [resources]")?;
            job.datasets_of(name)?.write(&kit)?;
            if let Some(study) = &job.scored_study {
                copy_local_tensors(name, &study.folder, &self.out)?;
            }
            let process = self
                .spawn(job, &kit, &log, debugged == Some(name))
                .with_context(|| format!("cannot start the site {name}"))?;
            let site = LocalSite {
                name: name.clone(),
                kit,
                log,
                process,
            };
            self.watchers
                .spawn(site.watch(self.supervisor.clone(), self.stopping.clone()));
        }
        Ok(())
    }

    fn spawn(&self, job: &JobSpec, kit: &Path, log: &Path, is_debugged: bool) -> Result<Child> {
        let errors = files::append_privately(log);
        let errors = errors.with_context(|| format!("cannot write {}", log.display()))?;
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(&self.flags)
            .args(["site", "--under-run"])
            .arg(std::path::absolute(log.with_extension("trainer.log"))?)
            .arg("--run-output")
            .arg(std::path::absolute(&self.out)?)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(errors);
        if let Some(app) = &job.app {
            command.arg("--own-app").arg(std::path::absolute(app)?);
        }
        // The site's own input tells it of our end, so ours goes to it under another number, which it inherits.
        let input = is_debugged.then(|| rustix::io::dup(std::io::stdin()));
        let input = input.transpose()?;
        if let Some(input) = &input {
            command.arg(format!("--debug-input=/dev/fd/{}", input.as_raw_fd()));
            command.stdout(std::io::stderr().as_fd().try_clone_to_owned()?);
        }
        // In a group of its own, so that Ctrl-C reaches only us, and the job is wound down in order.
        Ok(command.arg("--").arg(kit).process_group(0).spawn()?)
    }

    /// Returns once no process of any site is left.
    pub(super) async fn stop(self) {
        self.stopping.cancel();
        self.watchers.close();
        self.watchers.wait().await;
        self.end_orphans().await;
        match self.keep_trainers_files() {
            Ok(()) => files::discard_folder(&self.kits),
            Err(error) => tracing::warn!("{error:#}"),
        }
        _ = fs::remove_dir(&self.sites); // it stays unless it is empty
    }

    fn keep_trainers_files(&self) -> Result<()> {
        for kit in files::entries(&self.kits) {
            let folder = names::site_folder_in(&self.out, &kit.file_name().to_string_lossy());
            fedferry_site::keep_trainers_files(&kit.path(), &folder, &self.own_names)?;
        }
        Ok(())
    }

    async fn end_orphans(&self) {
        let kits: Vec<_> = files::entries(&self.kits)
            .map(|entry| entry.path())
            .collect();
        fedferry_site::end_orphans(&kits).await;
    }
}

/// Checks that the job file gives every site each of the job's datasets.
pub(super) fn check_datasets(job: &JobSpec) -> Result<()> {
    for name in job.dataset_names() {
        for site in &job.sites {
            let of_site = job.datasets_of(site)?;
            let found = of_site.iter().find(|(listed, _)| **listed == name);
            let (_, dataset) = found.with_context(|| {
                format!(r#"{site} has no dataset {name}; add [site_datasets.{site}] with {name} = "PATH" to the job file"#)
            })?;
            dataset.path.metadata().with_context(|| {
                let path = dataset.path.display();
                format!("cannot find {path}, the dataset {name} of {site}; paths are relative to the job file")
            })?;
        }
    }
    Ok(())
}

/// Gives a site the local tensors that it has had in another output folder.
fn copy_local_tensors(site: &str, from: &Path, to: &Path) -> Result<()> {
    let folder = names::local_tensors_in(to, site);
    for file in files::entries(&names::local_tensors_in(from, site)) {
        files::create_private_folder(&folder)?;
        fs::copy(file.path(), folder.join(file.file_name()))
            .with_context(|| format!("cannot copy {}", file.path().display()))?;
    }
    Ok(())
}

struct LocalSite {
    name: String,
    kit: PathBuf,
    log: PathBuf,
    process: Child,
}

impl LocalSite {
    /// Stops the site once `stopping` says so. If it dies sooner, nothing restarts it, and the coordinator is told that.
    async fn watch(mut self, supervisor: SiteSupervisor, stopping: CancellationToken) {
        // The site stops when this closes, so it cannot outlive us even if we are killed.
        let stdin = self.process.stdin.take();
        if let Some(exit) = stopping.run_until_cancelled(self.process.wait()).await {
            let status = exit.map_or_else(|error| error.to_string(), |status| status.to_string());
            let tail = files::tail(&self.log, LOG_LINES_SHOWN);
            let cause = format!(
                "its process has died ({status}); {}",
                quote_log(&self.log, &tail)
            );
            supervisor.report_gone(&self.name, cause);
            return fedferry_site::end_orphans(&[self.kit]).await;
        }
        drop(stdin);
        if timeout(STOP_WITHIN, self.process.wait()).await.is_err() {
            tracing::warn!(
                "the site {} did not stop within {STOP_WITHIN:?}, and is killed",
                self.name
            );
            if let Err(error) = self.process.kill().await {
                tracing::warn!("cannot kill the site {}: {error}", self.name);
            }
        }
    }
}
