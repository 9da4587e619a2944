//! What a launcher is to start: a trainer's command, its folders, and its environment with its search paths and GPUs.

use std::env;
use std::ffi::OsString;
use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fedferry_admin::Start;
use fedferry_job::datasets::DatasetPaths;
use fedferry_pipe::Trainer;
use fedferry_pipe::workflow::Workflow;
use fedferry_resource::GPU;
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use crate::console::Console;
use crate::group::spawn_group;
use crate::images::Image;
use crate::orphans::Mark;
use crate::printed::Log;
use crate::processes::Processes;

#[derive(Clone, Serialize, Deserialize)]
pub struct Program {
    pub command: Vec<String>,
    /// Where it runs.
    pub folder: PathBuf,
    /// Its app's folder, which is within that of its job.
    pub app: PathBuf,
    pub job_folder: PathBuf,
    /// For its sockets, its settings and its models.
    pub scratch: PathBuf,
    pub datasets: DatasetPaths,
    /// If its site runs trainers in containers.
    pub image: Option<Image>,
    pub log: PathBuf,
    pub log_limit: u64,
    /// The user's own folder, if `folder` is a copy of that. Tracebacks name it instead.
    pub own_folder: Option<PathBuf>,
    #[serde(skip)]
    pub console: Console,
    pub path: Option<OsString>,
    pub modules: Option<Modules>,
    pub environment: Vec<(String, OsString)>,
    /// What its lease sets.
    pub resources: Vec<(String, String)>,
    /// The units of its lease.
    pub gpus: Vec<String>,
    pub mark: Mark,
}

/// The folders that go before and after those of the `PYTHONPATH` which it inherits.
#[derive(Clone, Serialize, Deserialize)]
pub struct Modules {
    pub first: PathBuf,
    pub last: Option<PathBuf>,
}

impl Program {
    /// The folder that it writes its results into.
    pub fn results(&self) -> PathBuf {
        self.scratch.join("results")
    }

    pub fn set_variable(&mut self, name: &str, value: String) {
        self.environment.push((name.into(), value.into()));
    }

    pub(super) fn noun(&self) -> &'static str {
        let mut names = self.environment.iter().map(|(name, _)| name);
        match names.any(|name| name == Workflow::SEED_VARIABLE) {
            true => "the workflow",
            false => "the trainer",
        }
    }

    /// Starts `command`, which runs it.
    pub(super) fn spawn(&self, command: &mut Command) -> io::Result<Processes> {
        let mut log = Log::at(&self.log, self.log_limit);
        if let Some(own) = &self.own_folder {
            log = log.naming(own, &self.folder)?;
        }
        spawn_group(command, &self.mark, log, &self.console)
    }

    /// As a shell would have it: a bare name is looked up on PATH, and a path starts in the trainer's folder.
    pub(super) fn file_and_arguments(&self) -> Result<(PathBuf, &[String])> {
        let (name, arguments) = self
            .command
            .split_first()
            .context("the trainer's command is empty")?;
        let file = if name.contains('/') {
            self.folder.join(name)
        } else {
            name.into()
        };
        Ok((file, arguments))
    }

    /// All that the site sets in its environment, given the `python_path` that it would inherit.
    pub(super) fn variables(
        &self,
        socket: &Path,
        python_path: Option<OsString>,
    ) -> Result<Vec<(String, OsString)>> {
        let mut variables = self.own_variables(socket);
        variables.extend(self.path.clone().map(|path| ("PATH".into(), path)));
        if let Some(Modules { first, last }) = &self.modules {
            let folders = search_path(Some(first), python_path, last.as_deref())
                .context("cannot set PYTHONPATH")?;
            variables.push(("PYTHONPATH".into(), folders));
        }
        Ok(variables)
    }

    /// Those without the search paths, which an image has of its own.
    pub(super) fn own_variables(&self, socket: &Path) -> Vec<(String, OsString)> {
        let mut variables = self.environment.clone();
        variables.push((Trainer::PIPE_VARIABLE.into(), socket.into()));
        for (name, value) in &self.resources {
            variables.push((name.clone(), value.into()));
        }
        variables
    }
}

/// A list of folders such as `PATH`, with one more before or after.
pub fn search_path(
    before: Option<&Path>,
    list: Option<OsString>,
    after: Option<&Path>,
) -> Result<OsString> {
    let present = list.filter(|list| !list.is_empty());
    let folders = before
        .map(Into::into)
        .into_iter()
        .chain(present.iter().flat_map(env::split_paths));
    Ok(env::join_paths(folders.chain(after.map(Into::into)))?)
}

/// The `PATH` of a job, on which `python3` is the site's: the one that it was given, or else that of the virtual
/// environment that this program was installed in, unless another is active.
pub fn job_path(python: &Path) -> Result<OsString> {
    let is_other_active = ["VIRTUAL_ENV", "CONDA_PREFIX"]
        .iter()
        .any(|name| env::var_os(name).is_some());
    let program = env::current_exe().unwrap_or_default();
    let own = program
        .parent()
        .filter(|bin| !is_other_active && bin.with_file_name("pyvenv.cfg").exists());
    let bin = python.parent().filter(|_| python.is_absolute()).or(own);
    search_path(bin, env::var_os("PATH"), None).context("cannot set PATH")
}

/// Its environment variables. Under NVFlare a job that asks for no GPUs sees all that its site does, and jobs count on that.
pub fn gpus_as_in_nvflare(
    job: &impl Display,
    site: &str,
    has_gpus: bool,
    order: &Start<'_>,
) -> Vec<(String, String)> {
    // NVFlare's resource consumers set this for every job.
    let mut variables = vec![("CUDA_DEVICE_ORDER".into(), "PCI_BUS_ID".into())];
    if has_gpus && asks_for_gpus(site, order) {
        variables.extend(order.environment.clone());
    } else if has_gpus {
        tracing::warn!(
            "{job} asks for no GPUs in its resource_spec, so it can use any of them with no lease"
        );
    }
    variables
}

/// A list of units may be asked for none of its GPUs, which hides them all.
fn asks_for_gpus(site: &str, order: &Start<'_>) -> bool {
    let wanted = order
        .job_meta
        .map("resource_spec")
        .and_then(|sites| sites.map(site));
    let is_given = order
        .allocation
        .shares()
        .iter()
        .any(|share| share.kind == GPU);
    is_given || wanted.is_some_and(|wanted| wanted.get(GPU).is_some())
}
