//! `[launcher]` in a site's policy: where its trainers run.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::datasets::DatasetPaths;
use crate::spec::Size;
use crate::support::names;

/// Below this hardly a program starts, and the writer has meant a larger unit.
const LEAST_SIZE: u64 = 1 << 20;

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
    Sandbox(ConfinementSettings),
    Apptainer(ConfinementSettings),
    Slurm(SlurmSettings),
}

/// What a trainer has in a sandbox or a container.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ConfinementSettings {
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    /// Each `NAME`, for the site's own value, or `NAME=value`.
    env: Vec<String>,
    /// The most that each of its processes may have.
    pub memory: Option<Size>,
    /// The most that a sandbox's `/tmp` may hold, and its `/dev/shm` too.
    pub tmp: Option<Size>,
    /// Apptainer's files, by the names that jobs know them by.
    pub images: BTreeMap<String, PathBuf>,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SlurmSettings {
    pub options: Vec<String>,
    /// Lines of bash, which run on the compute node before the trainer.
    pub setup: String,
    /// The memory of each type of GPU that the site may ask for, in GiB.
    pub gpu_types: BTreeMap<String, f64>,
    #[serde(flatten)]
    container: ConfinementSettings,
}

impl Default for LauncherSettings {
    fn default() -> Self {
        Self::Process {}
    }
}

impl LauncherSettings {
    /// Those of all kinds.
    pub(super) const KEYS: [&str; 10] = [
        "kind",
        "read",
        "write",
        "env",
        "memory",
        "tmp",
        "images",
        "options",
        "setup",
        "gpu_types",
    ];

    pub(super) fn check(&self) -> Result<()> {
        match self {
            Self::Process {} => Ok(()),
            Self::Sandbox(sandbox) => sandbox.check_for_sandbox(),
            Self::Apptainer(container) => container.check_for_container(),
            Self::Slurm(slurm) => slurm.check(),
        }
    }

    pub fn is_plain(&self) -> bool {
        matches!(self, Self::Process {})
    }

    /// `None` if trainers have all the rights of the site's user.
    pub fn confinement(&self) -> Option<&ConfinementSettings> {
        match self {
            Self::Process {} => None,
            Self::Sandbox(settings) | Self::Apptainer(settings) => Some(settings),
            Self::Slurm(slurm) => slurm.container(),
        }
    }

    pub fn slurm(&self) -> Option<&SlurmSettings> {
        match self {
            Self::Slurm(slurm) => Some(slurm),
            _ => None,
        }
    }

    /// Whether trainers have another Python than the site's, or may have.
    pub fn has_python_elsewhere(&self) -> bool {
        matches!(self, Self::Apptainer(_) | Self::Slurm(_))
    }

    /// A variable of the site's environment, if its trainers may know it.
    pub fn variable(&self, name: &str) -> Option<OsString> {
        match self.confinement() {
            Some(confinement) => confinement
                .environment()
                .find(|(known, _)| known == name)
                .map(|(_, value)| value),
            None => env::var_os(name),
        }
    }

    /// Whether a trainer could read this file itself, and none could put a link in its place.
    pub fn shows(&self, file: &Path, kit: &Path, datasets: &DatasetPaths) -> bool {
        let Some(confinement) = self.confinement() else {
            return true;
        };
        let is_within = |path: &Path, folder: &Path| {
            let real = path.canonicalize().ok().zip(folder.canonicalize().ok());
            real.is_some_and(|(path, folder)| path.starts_with(folder))
        };
        let hidden = datasets.to_hide();
        let closed = confinement.write.iter().chain(&hidden);
        let mut closed = closed.map(PathBuf::as_path).chain([kit]);
        file.is_absolute()
            && !closed.any(|folder| file.ancestors().any(|step| is_within(step, folder)))
            && confinement
                .read
                .iter()
                .any(|folder| is_within(file, folder))
    }
}

impl ConfinementSettings {
    fn check_for_sandbox(&self) -> Result<()> {
        ensure!(
            self.images.is_empty(),
            r#"a sandbox runs no images; write kind = "apptainer" in [launcher], or remove them"#
        );
        self.check()
    }

    fn check_for_container(&self) -> Result<()> {
        ensure!(
            !self.images.is_empty(),
            r#"[launcher] names no image; add a line such as images = {{ torch = "/srv/images/torch.sif" }}"#
        );
        ensure!(
            self.tmp.is_none(),
            "a container's /tmp is a folder on disk, which tmp in [launcher] cannot limit; remove that"
        );
        for name in self.env.iter().filter_map(|entry| entry.split('=').next()) {
            ensure!(
                !["PATH", "HOME"].contains(&name),
                "a container has its own {name}; remove that from env in [launcher]"
            );
        }
        for name in self.images.keys() {
            names::check_segment("an image's name", name)?;
        }
        self.check()
    }

    fn check(&self) -> Result<()> {
        for (key, size) in [("memory", self.memory), ("tmp", self.tmp)] {
            ensure!(
                size.is_none_or(|Size(bytes)| bytes >= LEAST_SIZE),
                r#"{key} in [launcher] is less than 1 MiB; give its unit, as in {key} = "16GiB""#
            );
        }
        let folders = self.read.iter().chain(&self.write);
        for path in folders.chain(self.images.values()) {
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
    /// `None` unless its jobs run in images.
    pub fn container(&self) -> Option<&ConfinementSettings> {
        Some(&self.container).filter(|it| !it.images.is_empty())
    }

    fn check(&self) -> Result<()> {
        match self.container() {
            Some(container) => container.check_for_container()?,
            None => ensure!(
                self.container == ConfinementSettings::default(),
                "a Slurm job is confined only in an image; add images to [launcher], or remove its read, write, env, memory and tmp"
            ),
        }
        for (name, gib) in &self.gpu_types {
            let is_of_name = |it: char| it.is_ascii_alphanumeric() || "_.-".contains(it);
            ensure!(
                !name.is_empty() && name.chars().all(is_of_name),
                "{name:?} under gpu_types in [launcher] is no type's name; write it as `sinfo -o %G` shows it, such as a100"
            );
            ensure!(
                gib.is_normal() && *gib > 0.0,
                "{name} under gpu_types in [launcher] must be its memory in GiB, such as 80"
            );
        }
        for option in &self.options {
            let name = if option.starts_with("--") {
                option.split(['=', ' ']).next()
            } else {
                option.get(..2)
            };
            ensure!(
                !name.is_some_and(|name| RESERVED_OPTIONS.contains(&name)),
                "the options in [launcher] cannot have {option:?}, since the site names, places and follows each job itself, and asks for the GPUs that the job wants, of the gpu_types that you list; remove it"
            );
        }
        ensure!(
            !self.setup.contains("#SBATCH"),
            "Slurm would not read the #SBATCH lines of setup in [launcher]; move them to options"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::datasets::Datasets;
    use crate::support::files;

    #[test]
    fn a_dataset_that_the_job_does_not_list_is_not_shown_even_within_read() {
        let folder = tempfile::tempdir().unwrap();
        let [data, kit] = ["data", "kit"].map(|name| folder.path().join(name));
        let [token, rows] = ["token", "rows.csv"].map(|name| data.join(name));
        for file in [&token, &rows] {
            files::write(file, "").unwrap();
        }
        let launcher = format!("kind = 'sandbox'\nread = [{data:?}]");
        let launcher: LauncherSettings = toml::from_str(&launcher).unwrap();
        let datasets: Datasets = toml::from_str(&format!("heart = {rows:?}")).unwrap();
        let datasets = datasets.paths_for(&[]).unwrap();
        assert!(launcher.shows(&token, &kit, &datasets));
        assert!(!launcher.shows(&rows, &kit, &datasets));
    }
}
