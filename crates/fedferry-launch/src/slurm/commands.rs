//! Slurm's commands, and what they say.

use std::env;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fedferry_job::kit::{ANY_GPU, SlurmSettings, slurm_gres};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::time::timeout;

use super::LATEST;
use super::folder::LaunchFolder;
use crate::program::Program;

/// In the job's folder: what Slurm and the site's `setup` have printed.
pub(super) const SLURM_LOG: &str = "slurm.txt";
/// Slurm's commands give up by themselves well before this.
const ANSWER_WITHIN: Duration = Duration::from_secs(180);
/// The states that a job never leaves.
const FINAL_STATES: [&str; 10] = [
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "REVOKED",
    "TIMEOUT",
];

/// By their starts: a user's own defaults that would hide jobs or overrule the site, and the login node's GPUs.
const UNWANTED_VARIABLES: [&str; 11] = [
    "SINFO_",
    "SQUEUE_",
    "SCANCEL_",
    "SBATCH_ARRAY",
    "SBATCH_CLUSTERS",
    "SBATCH_ERROR",
    "SBATCH_GPUS",
    "SBATCH_GRES",
    "SBATCH_WAIT",
    "SLURM_CLUSTERS",
    "CUDA_VISIBLE_DEVICES",
];

/// A job, as `squeue` shows it.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Listed {
    pub(super) id: String,
    pub(super) state: String,
    /// That of its batch script.
    pub(super) wait_status: i32,
    pub(super) name: String,
    pub(super) reason: String,
}

impl Listed {
    pub(super) fn parse(line: &str) -> Option<Self> {
        let mut fields = line.splitn(5, '|').map(|field| field.trim().to_owned());
        Some(Self {
            id: fields.next().filter(|id| id.parse::<u64>().is_ok())?,
            state: fields.next()?,
            wait_status: wait_status(&fields.next()?).unwrap_or(-1),
            name: fields.next()?,
            reason: fields.next()?,
        })
    }

    pub(super) fn has_ended(&self) -> bool {
        FINAL_STATES.contains(&self.state.as_str())
    }
}

/// Slurm 22.05 prints the number itself, and later releases `STATUS:SIGNAL`.
fn wait_status(exit_code: &str) -> Option<i32> {
    match exit_code.split_once(':') {
        Some((status, signal)) => {
            let bytes = [status.parse().ok()?, signal.parse().ok()?];
            Some(u16::from_be_bytes(bytes).into())
        }
        None => exit_code.parse().ok(),
    }
}

/// Checks the site's settings, and that Slurm answers. It submits nothing.
pub(super) async fn try_out(settings: &SlurmSettings) -> Result<()> {
    list()
        .await
        .context("the site must run on a machine where Slurm's commands work")?;
    run(command("scancel").arg("--version"), "").await?;
    run(command("bash").arg("-n"), &settings.setup)
        .await
        .context("its setup is not valid bash")?;
    check_types(settings).await?;
    let trial = async |gpus: &[&str]| {
        let mut sbatch = command("sbatch");
        sbatch.args(&settings.options).args(gpus).arg("--test-only");
        run(&mut sbatch, "#!/bin/bash\ntrue\n").await
    };
    // Some partitions take only jobs that want a GPU.
    if let Err(error) = trial(&[]).await
        && trial(&["--gres=gpu:1"]).await.is_err()
    {
        return unless_passing(error.context("Slurm refuses its options")).await;
    }
    Ok(())
}

async fn check_types(settings: &SlurmSettings) -> Result<()> {
    for name in settings.gpu_types.keys().filter(|name| *name != ANY_GPU) {
        let known = ask_about_nodes("%G").await?;
        ensure!(
            known.contains(&format!("gpu:{name}:")),
            "no node has {name} under gpu_types; `sinfo -o %G` lists the types"
        );
    }
    Ok(())
}

/// A line in this `format` for each kind of node.
async fn ask_about_nodes(format: &str) -> Result<String> {
    let mut sinfo = command("sinfo");
    run(sinfo.args(["--all", "--noheader", "--format", format]), "").await
}

/// Slurm says of nodes that are drained or down just what it says of nodes that do not exist.
async fn unless_passing(refusal: anyhow::Error) -> Result<()> {
    let is_of_nodes = format!("{refusal:#}").contains("not available");
    let states = ask_about_nodes("%a %T").await.unwrap_or_default();
    if !is_of_nodes || states.lines().all(is_in_service) {
        return Err(refusal);
    }
    tracing::warn!("{refusal:#}; some of its nodes are out of service, so this may pass");
    Ok(())
}

/// `line` has the states of a partition and of some of its nodes. A `*` after that marks nodes that do not answer.
fn is_in_service(line: &str) -> bool {
    let state = line.strip_prefix("up ").unwrap_or_default();
    let working = ["allocated", "completing", "idle", "mixed", "planned"];
    working.iter().any(|it| state.starts_with(it)) && !state.contains('*')
}

/// All of this user's jobs that Slurm still knows.
pub(super) async fn list() -> Result<Vec<Listed>> {
    let mut squeue = command("squeue");
    squeue.args(["--me", "--all", "--states=all", "--noheader"]);
    squeue.arg("--Format=JobID:|,State:|,exit_code:|,Name:|,Reason:");
    let said = run(&mut squeue, "").await?;
    Ok(said.lines().filter_map(Listed::parse).collect())
}

pub(super) async fn cancel(name: &str) -> Result<()> {
    let user = rustix::process::getuid().as_raw();
    let mut scancel = command("scancel");
    scancel
        .arg(format!("--user={user}"))
        .arg(format!("--name={name}"));
    run(&mut scancel, "").await.map(drop)
}

/// Returns the job's id. Of all that came from the server, only the number of GPUs, and a type that the site has listed, are among the options.
pub(super) async fn submit(
    settings: &SlurmSettings,
    name: &str,
    program: &Program,
    folder: &LaunchFolder,
) -> Result<String> {
    let mut sbatch = command("sbatch");
    // Slurm's own requeuing would start a trainer afresh in the middle of a round.
    sbatch
        .args(&settings.options)
        .args(["--parsable", "--no-requeue", "--open-mode=append"])
        .arg(format!("--job-name={name}"))
        .arg(format!("--output={SLURM_LOG}"))
        .current_dir(&program.job_folder);
    sbatch.args(slurm_gres(&program.gpus));
    let said = run(&mut sbatch, &script(settings, program, folder)?).await?;
    let last_line = said.lines().last().unwrap_or_default();
    let id = last_line.split(';').next().unwrap_or_default().trim();
    ensure!(
        id.parse::<u64>().is_ok(),
        "sbatch has not said the job's id"
    );
    Ok(id.into())
}

/// A login shell knows `module`. It may reset PATH, so the site's is set after that, and before the site's setup.
fn script(settings: &SlurmSettings, program: &Program, folder: &LaunchFolder) -> Result<String> {
    let quoted = |path: &Path| -> Result<String> {
        let text = path
            .to_str()
            .with_context(|| format!("{path:?} is not text"))?;
        Ok(shlex::try_quote(text)?.into())
    };
    let path = quoted(program.path.as_deref().unwrap_or_default().as_ref())?;
    let relay = quoted(&folder.relay_program())?;
    let folder = quoted(folder.path())?;
    let setup = settings.setup.replace("\r\n", "\n");
    let seconds = LATEST.as_secs();
    Ok(format!(
        "#!/bin/bash -l
set -e
export PATH={path}
{setup}
for ((waited = 0; waited < {seconds}; waited++)); do [ -x {relay} ] && break; sleep 1; done
exec {relay} slurm-relay {folder}
"
    ))
}

fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if UNWANTED_VARIABLES
            .iter()
            .any(|start| text.starts_with(start))
        {
            command.env_remove(&name);
        }
    }
    command
}

/// Returns what it has printed.
async fn run(command: &mut Command, input: &str) -> Result<String> {
    let name = command.as_std().get_program().display().to_string();
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .with_context(|| format!("cannot start {name}"))?;
    let answer = async {
        if let Some(mut stdin) = child.stdin.take() {
            _ = stdin.write_all(input.as_bytes()).await; // one that has failed early says why
        }
        child.wait_with_output().await
    };
    let output = timeout(ANSWER_WITHIN, answer)
        .await
        .with_context(|| format!("{name} does not answer"))??;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{name} says {:?}",
        complaint.trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
