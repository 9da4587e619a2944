//! The arguments of NVFlare's `ClientAPIExecutor`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::CUSTOM;
use crate::support::files;

pub(super) const CLIENT_API_EXECUTOR: &str =
    "nvflare.app_common.executors.client_api_executor.ClientAPIExecutor";
const USUAL_SHUTDOWN: f64 = 30.0;
/// NVFlare's recipes say 0, which would end a script in the middle of saving its own state.
const LEAST_SHUTDOWN: Duration = Duration::from_secs(5);

#[derive(Debug, Clone)]
pub struct ClientApi {
    /// Whether the app's command is a script and its arguments, which NVFlare would run within its worker.
    pub is_in_process: bool,
    pub sends_metrics: bool,
    pub exchange: Exchange,
    pub waits: Waits,
}

/// What the script learns from `get_config()`, under NVFlare's names.
#[derive(Debug, Clone, Serialize)]
pub struct Exchange {
    exchange_format: String,
    pub(super) server_expected_format: String,
    transfer_type: String,
    train_with_eval: bool,
    train_task_name: String,
    eval_task_name: String,
    submit_model_task_name: String,
    /// Otherwise each task has a process of its own.
    pub launch_once: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct Waits {
    /// From its start to `init()`.
    pub launch: Option<Duration>,
    /// For one task.
    pub result: Option<Duration>,
    /// From its last task to SIGTERM.
    pub shutdown: Duration,
    /// From then to SIGKILL.
    pub stop: Duration,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Command {
    Words(Vec<String>),
    Line(String),
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
#[allow(dead_code, reason = "the ignored fields are there to be accepted")]
struct Arguments {
    execution_mode: IgnoredAny,
    command: Option<Command>,
    task_script_path: Option<PathBuf>,
    task_script_args: Option<String>,
    launch_once: bool,
    params_exchange_format: String,
    server_expected_format: String,
    params_transfer_type: String,
    train_task_name: String,
    evaluate_task_name: String,
    submit_model_task_name: String,
    train_with_evaluation: bool,
    launch_timeout: Option<f64>,
    result_wait_timeout: Option<f64>,
    shutdown_timeout: Option<f64>,
    stop_grace_period: f64,
    // These tune NVFlare's own pipe and memory, and change no result.
    heartbeat_interval: IgnoredAny,
    heartbeat_timeout: IgnoredAny,
    task_wait_timeout: IgnoredAny,
    memory_gc_rounds: IgnoredAny,
    cuda_empty_cache: IgnoredAny,
}

impl Default for Arguments {
    fn default() -> Self {
        Self {
            execution_mode: IgnoredAny,
            command: None,
            task_script_path: None,
            task_script_args: None,
            launch_once: true,
            params_exchange_format: "raw".into(),
            server_expected_format: "numpy".into(),
            params_transfer_type: "FULL".into(),
            train_task_name: "train".into(),
            evaluate_task_name: "validate".into(),
            submit_model_task_name: "submit_model".into(),
            train_with_evaluation: false,
            launch_timeout: Some(300.0),
            result_wait_timeout: None,
            shutdown_timeout: None,
            stop_grace_period: 30.0,
            heartbeat_interval: IgnoredAny,
            heartbeat_timeout: IgnoredAny,
            task_wait_timeout: IgnoredAny,
            memory_gc_rounds: IgnoredAny,
            cuda_empty_cache: IgnoredAny,
        }
    }
}

impl ClientApi {
    /// Returns the app's command too. The error is what a native site cannot honour.
    pub(super) fn read(
        args: &Json,
        app: &Path,
        converts_metrics: bool,
    ) -> Result<(Vec<String>, Self)> {
        let is_in_process = match args["execution_mode"].as_str().unwrap_or_default() {
            "in_process" => true,
            "external_process" => false,
            other => bail!("a native app cannot have the execution_mode {other:?}"),
        };
        let arguments = Arguments::deserialize(args)
            .context("a native site cannot follow the executor's args")?;
        let command = if is_in_process {
            arguments.script(app)?
        } else {
            arguments.external_command()?
        };
        let client_api = Self {
            is_in_process,
            sends_metrics: converts_metrics || !is_in_process,
            waits: arguments.waits(is_in_process)?,
            exchange: arguments.exchange(is_in_process)?,
        };
        Ok((command, client_api))
    }
}

impl Arguments {
    fn script(&self, app: &Path) -> Result<Vec<String>> {
        let named = self
            .task_script_path
            .as_ref()
            .context("the executor has no task_script_path")?;
        let script = if named.is_absolute() {
            named.clone()
        } else {
            find(&app.join(CUSTOM), named)
                .with_context(|| format!("the app's {CUSTOM} folder has no script {named:?}"))?
        };
        // As in NVFlare, quotes do not group. There they do around a secret.
        let line = self.task_script_args.as_deref().unwrap_or_default();
        ensure!(
            !(line.contains("${secret:") && line.contains(['"', '\''])),
            "a native app cannot have both quotes and a secret in task_script_args"
        );
        let mut words = vec![script.display().to_string()];
        words.extend(line.split_whitespace().map(String::from));
        Ok(words)
    }

    fn external_command(&self) -> Result<Vec<String>> {
        let words = match &self.command {
            Some(Command::Words(words)) => words.clone(),
            Some(Command::Line(line)) => shlex::split(line)
                .context("the executor's command has a quote that is not closed")?,
            None => Vec::new(),
        };
        ensure!(!words.is_empty(), "the executor has no command");
        Ok(words)
    }

    fn waits(&self, is_in_process: bool) -> Result<Waits> {
        let limit = |name, value: Option<f64>| value.map(|value| seconds(name, value)).transpose();
        let launch = self.launch_timeout.filter(|_| !is_in_process);
        let shutdown = self.shutdown_timeout.unwrap_or(USUAL_SHUTDOWN);
        Ok(Waits {
            shutdown: seconds("shutdown_timeout", shutdown)?.max(LEAST_SHUTDOWN),
            launch: limit("launch_timeout", launch)?,
            result: limit("result_wait_timeout", self.result_wait_timeout)?,
            stop: seconds("stop_grace_period", self.stop_grace_period)?,
        })
    }

    fn exchange(self, is_in_process: bool) -> Result<Exchange> {
        for format in [&self.params_exchange_format, &self.server_expected_format] {
            ensure!(
                ["raw", "numpy", "pytorch"].contains(&format.as_str()),
                "a native app cannot have the format {format:?}"
            );
        }
        let transfer_type = self.params_transfer_type;
        ensure!(
            ["FULL", "DIFF"].contains(&transfer_type.as_str()),
            "a native app cannot have the params_transfer_type {transfer_type:?}"
        );
        Ok(Exchange {
            exchange_format: self.params_exchange_format,
            server_expected_format: self.server_expected_format,
            transfer_type,
            train_with_eval: self.train_with_evaluation,
            train_task_name: self.train_task_name,
            eval_task_name: self.evaluate_task_name,
            submit_model_task_name: self.submit_model_task_name,
            launch_once: self.launch_once || is_in_process,
        })
    }
}

fn seconds(name: &str, value: f64) -> Result<Duration> {
    Duration::try_from_secs_f64(value)
        .with_context(|| format!("the executor's {name} is no number of seconds"))
}

/// The first file under `folder` whose path ends with `named`. One in a folder comes before those in its subfolders.
fn find(folder: &Path, named: &Path) -> Option<PathBuf> {
    let here = folder.join(named);
    if here.is_file() {
        return Some(here);
    }
    let is_folder = |entry: &std::fs::DirEntry| entry.file_type().is_ok_and(|kind| kind.is_dir());
    files::entries(folder)
        .filter(is_folder)
        .map(|entry| entry.path())
        .sorted()
        .find_map(|subfolder| find(&subfolder, named))
}
