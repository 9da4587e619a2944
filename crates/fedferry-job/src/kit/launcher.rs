//! `[launcher]` in a site's policy: where its trainers run.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::Deserialize;

/// The options of `sbatch` that the site sets itself, or that would lose it the job.
const RESERVED_OPTIONS: [&str; 26] = [
    "--array",
    "-a",
    "--chdir",
    "-D",
    "--cluster",
    "--clusters",
    "-M",
    "--error",
    "-e",
    "--gpus",
    "--gpus-per-node",
    "--gpus-per-socket",
    "--gpus-per-task",
    "-G",
    "--gres",
    "--job-name",
    "-J",
    "--output",
    "-o",
    "--quiet",
    "-Q",
    "--requeue",
    "--test-only",
    "--wait",
    "-W",
    "--wrap",
];

#[derive(Clone, PartialEq, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase", deny_unknown_fields)]
pub enum LauncherSettings {
    /// With braces, since serde would let a bare variant pass over unknown keys.
    Process {},
    Sandbox(SandboxSettings),
    Slurm(SlurmSettings),
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SandboxSettings {
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    /// Each `NAME`, for the site's own value, or `NAME=value`.
    env: Vec<String>,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SlurmSettings {
    pub options: Vec<String>,
    /// Lines of bash, which run on the compute node before the trainer.
    pub setup: String,
}

impl Default for LauncherSettings {
    fn default() -> Self {
        Self::Process {}
    }
}

impl LauncherSettings {
    pub(super) fn check(&self) -> Result<()> {
        match self {
            Self::Process {} => Ok(()),
            Self::Sandbox(sandbox) => sandbox.check(),
            Self::Slurm(slurm) => slurm.check(),
        }
    }

    pub fn is_plain(&self) -> bool {
        matches!(self, Self::Process {})
    }

    /// A variable of the site's environment, if its trainers may know it.
    pub fn variable(&self, name: &str) -> Option<OsString> {
        match self {
            Self::Sandbox(sandbox) => sandbox
                .environment()
                .find(|(known, _)| known == name)
                .map(|(_, value)| value),
            _ => env::var_os(name),
        }
    }

    /// Whether a trainer could read this file itself, and none could put a link in its place.
    pub fn shows(&self, file: &Path, kit: &Path) -> bool {
        let Self::Sandbox(sandbox) = self else {
            return true;
        };
        let is_within = |path: &Path, folder: &Path| {
            let real = path.canonicalize().ok().zip(folder.canonicalize().ok());
            real.is_some_and(|(path, folder)| path.starts_with(folder))
        };
        let mut closed = sandbox.write.iter().map(PathBuf::as_path).chain([kit]);
        file.is_absolute()
            && !closed.any(|folder| file.ancestors().any(|step| is_within(step, folder)))
            && sandbox.read.iter().any(|folder| is_within(file, folder))
    }
}

impl SandboxSettings {
    fn check(&self) -> Result<()> {
        for path in self.read.iter().chain(&self.write) {
            ensure!(
                path.is_absolute(),
                "{path:?} in [launcher] must be a whole path, which starts with /"
            );
        }
        for entry in &self.env {
            let name = entry.split('=').next().unwrap_or_default();
            let is_name = !name.is_empty()
                && name
                    .chars()
                    .all(|it| it.is_ascii_alphanumeric() || it == '_');
            ensure!(
                is_name,
                "{name:?} under env in [launcher] is not a variable's name; write NAME or NAME=value, with no patterns"
            );
        }
        Ok(())
    }

    /// The listed variables that have a value.
    pub fn environment(&self) -> impl Iterator<Item = (String, OsString)> {
        self.env
            .iter()
            .filter_map(|entry| match entry.split_once('=') {
                Some((name, value)) => Some((name.into(), value.into())),
                None => Some((entry.clone(), env::var_os(entry)?)),
            })
    }

    pub fn unset_variables(&self) -> impl Iterator<Item = &String> {
        self.env
            .iter()
            .filter(|entry| !entry.contains('=') && env::var_os(entry).is_none())
    }
}

impl SlurmSettings {
    fn check(&self) -> Result<()> {
        for option in &self.options {
            let name = if option.starts_with("--") {
                option.split(['=', ' ']).next()
            } else {
                option.get(..2)
            };
            ensure!(
                !name.is_some_and(|name| RESERVED_OPTIONS.contains(&name)),
                "the options in [launcher] cannot have {option:?}, since the site names, places and follows each job itself, and asks for the GPUs that the job wants; remove it"
            );
        }
        ensure!(
            !self.setup.contains("#SBATCH"),
            "Slurm would not read the #SBATCH lines of setup in [launcher]; move them to options"
        );
        Ok(())
    }
}
