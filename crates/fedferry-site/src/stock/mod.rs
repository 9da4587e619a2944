//! A stock job: NVFlare's own Python worker runs it, and the site starts, watches and ends that.

mod python;
mod workers;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use fedferry_admin::Start;
use fedferry_job::app::CUSTOM;
use fedferry_job::proto::outcome::{ExitReport, code};
use fedferry_job::proto::worker::WorkerCommand;
use fedferry_job::support::files;
use fedferry_launch::{
    Console, Exception, Exit, Log, Mark, Processes, gpus_as_in_nvflare, job_path, search_path,
    spawn_group,
};
use fedferry_net::Url;
use tokio::process::Command;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::jobs::{RunningJob, Stage, Started};
use crate::site::Site;

pub(crate) use python::{Lacks, check_python, probe_python};
pub(crate) use workers::{Workers, admit_workers};

const MODULE: &str = "nvflare.private.fed.app.client.worker_process";
/// In the job's folder: what the worker printed. It writes `log.txt` itself.
const CONSOLE: &str = "console.txt";
/// In the job's folder: the worker's own word on how it ended.
const CODE_FILE: &str = "_process_rc.txt";
const ERROR_LOG: &str = "error_log.txt";
const EXECUTOR_ERROR: &str = "Executor - ERROR - ";
const ERRORS_READ: u64 = 1 << 20;

/// Between telling a worker to abort and signalling its group.
const ABORT_WITHIN: Duration = Duration::from_secs(10);

/// Starts a worker, which is to dial its site at `parent`.
pub(crate) fn start(
    site: &Site,
    workers: &Workers,
    job: &Arc<RunningJob>,
    app: &Path,
    parent: &Url,
    order: &Start<'_>,
) -> Result<Started> {
    let python = &site.options.python;
    let folder = site.workspace.job(&job.id);
    let scripts = app.join(CUSTOM);
    let credentials = site.server.credentials();
    let credentials = credentials.context("the site is not registered")?;
    let modules = search_path(None, std::env::var_os("PYTHONPATH"), Some(&scripts));
    let mut command = command(site, &job.id, parent);
    command.envs(credentials.worker_variables());
    command.env("PYTHONPATH", modules.context("cannot set PYTHONPATH")?);
    // An external trainer is started as `python3`, and needs the same NVFlare.
    command.env("PATH", job_path(python)?);
    let gpus = gpus_as_in_nvflare(job, &site.kit.name, site.has_gpus, order);
    command.envs(gpus);
    files::discard(&folder.join(CODE_FILE)); // an earlier start's
    let mark = Mark::of(order.allocation.token());
    let console = folder.join(CONSOLE);
    let log = Log::at(&console, site.options.limits.log);
    let processes = spawn_group(&mut command, &mark, log, &Console::None)
        .with_context(|| format!("cannot start NVFlare's worker with {}", python.display()))?;
    let log_name = site.local.streamed_log.as_ref();
    let log_to_send = log_name.map(|name| folder.join(name));
    let worker = Worker {
        site: site.kit.name.clone(),
        job: job.clone(),
        folder,
        scripts,
        processes: processes.clone(),
        workers: workers.clone(),
    };
    Ok(Started {
        processes: Some(watch::channel(processes).1),
        work: Box::pin(worker.watch(site.options.start_within)),
        log_to_send,
    })
}

fn command(site: &Site, job: &str, parent: &Url) -> Command {
    let kit = &site.kit;
    let mut command = Command::new(&site.options.python);
    command
        .current_dir(&kit.folder)
        .args(["-u", "-m", MODULE, "-m"])
        .arg(&kit.folder)
        .arg("-w")
        .arg(kit.folder.join("startup"))
        .args([
            format!("--job_id={job}"),
            format!("--client_name={}", kit.name),
        ])
        .args(["-p", &parent.to_string(), "--parent_conn_sec", "clear"])
        .args(["-s", "fed_client.json"])
        .args(["-g", &kit.server_url.target()])
        .args(["-scheme", &kit.server_url.scheme.to_string()])
        .args([
            "--set",
            "secure_train=true",
            "config_folder=config",
            "print_conf=True",
        ])
        .args([
            format!("uid={}", kit.name),
            format!("org={}", kit.identity.certificate().org),
        ]);
    command
}

/// A worker that has been started.
struct Worker {
    site: String,
    job: Arc<RunningJob>,
    folder: PathBuf,
    /// Where its scripts are.
    scripts: PathBuf,
    processes: Processes,
    workers: Workers,
}

impl Worker {
    async fn watch(self, start_within: Duration) -> ExitReport {
        let mut reported = self.job.worker.clone().unwrap_or_default().subscribe();
        // A worker that fails while it starts may log the error and never exit.
        let is_overdue = async {
            let started = reported.wait_for(|stage| *stage > Stage::Starting);
            timeout(start_within, started).await.is_err()
        };
        tokio::select! {
            exit = self.processes.gone() => self.ending_after(exit),
            true = is_overdue => {
                let cause = format!("did not start within {start_within:?}, the site's --start-within");
                self.failure(code::INFRASTRUCTURE, &cause)
            }
            ending = self.job.aborted() => self.abort(ending).await,
        }
    }

    fn reported_stage(&self) -> Stage {
        self.job
            .worker
            .as_ref()
            .map_or(Stage::Starting, |stage| *stage.borrow())
    }

    /// Lets the worker end by itself. If it had finished and only had yet to exit, the job is done after all.
    async fn abort(&self, ending: ExitReport) -> ExitReport {
        let stage = self.reported_stage();
        if stage == Stage::Starting {
            return ending; // it is not listening yet
        }
        let ask_to_end = async {
            if let Err(error) = self.workers.tell(&self.job, WorkerCommand::Abort).await {
                tracing::debug!("{error:#}");
            }
            self.processes.gone().await
        };
        let is_clean = timeout(ABORT_WITHIN, ask_to_end)
            .await
            .is_ok_and(|exit| exit.is_success());
        if stage == Stage::Stopped && is_clean {
            self.ending_after_clean_exit()
        } else {
            ending
        }
    }

    fn ending_after(&self, exit: Exit) -> ExitReport {
        let written = files::read_text(&self.folder.join(CODE_FILE)).ok();
        let written = written.and_then(|text| text.trim().parse().ok());
        let by_exit = if exit.is_success() {
            code::DONE
        } else {
            code::LATE_FAILURE
        };
        let stage = self.reported_stage();
        let code = match (written.unwrap_or(by_exit), stage) {
            (code::DONE, _) => return self.ending_after_clean_exit(),
            (code::LATE_FAILURE, Stage::Starting) => code::INFRASTRUCTURE,
            (code::LATE_FAILURE, Stage::Started) => code::EXCEPTION,
            (code, _) => code,
        };
        let what = written.map_or_else(
            || exit.to_string(),
            |written| format!("ended with the code {written}"),
        );
        let when = if stage == Stage::Starting {
            " before it had started"
        } else {
            ""
        };
        self.failure(code, &format!("{what}{when}"))
    }

    /// A worker outlives its script's failure, which the server has heard of with a task's answer. So the code stays.
    fn ending_after_clean_exit(&self) -> ExitReport {
        let errors =
            files::last_bytes(&self.folder.join(ERROR_LOG), ERRORS_READ).unwrap_or_default();
        let errors = String::from_utf8_lossy(&errors);
        // An external trainer's traceback is only in the console, where those of handled exceptions are too.
        let printed = if errors.contains(EXECUTOR_ERROR) {
            self.processes.printed_end()
        } else {
            String::new()
        };
        let exception = Exception::last_in(&errors, &self.scripts)
            .or_else(|| Exception::last_in(&printed, &self.scripts));
        exception.map_or(ExitReport::DONE, |exception| {
            self.failure(code::DONE, &format!("ran a script that raised {exception}"))
        })
    }

    fn failure(&self, code: i64, cause: &str) -> ExitReport {
        let (job, site) = (&self.job.id, &self.site);
        let reason = format!("NVFlare's worker {cause}; see {job}/{CONSOLE} at {site}");
        ExitReport::failed(code, reason)
    }
}
