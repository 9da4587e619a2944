//! What a launcher is to start: a trainer's command, its folders and its environment.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fedferry_pipe::Trainer;
use serde::{Deserialize, Serialize};

use super::orphans::Mark;
use super::search_path::search_path;

#[derive(Clone, Serialize, Deserialize)]
pub(in crate::site) struct Program {
    pub(in crate::site) command: Vec<String>,
    /// Where it runs.
    pub(in crate::site) folder: PathBuf,
    /// Its app's folder, which is within that of its job.
    pub(in crate::site) app: PathBuf,
    pub(in crate::site) job_folder: PathBuf,
    /// For its sockets, its settings and its models.
    pub(in crate::site) scratch: PathBuf,
    pub(in crate::site) log: PathBuf,
    pub(in crate::site) path: Option<OsString>,
    pub(in crate::site) modules: Option<Modules>,
    pub(in crate::site) environment: Vec<(String, OsString)>,
    /// What its lease sets.
    pub(in crate::site) resources: Vec<(String, String)>,
    /// The units of its lease.
    pub(in crate::site) gpus: Vec<String>,
    pub(in crate::site) mark: Mark,
}

/// The folders that go before and after those of the `PYTHONPATH` which it inherits.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::site) struct Modules {
    pub(in crate::site) first: PathBuf,
    pub(in crate::site) last: Option<PathBuf>,
}

impl Program {
    /// The folder that it writes its results into.
    pub(in crate::site) fn results(&self) -> PathBuf {
        self.scratch.join("results")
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

    /// All that the site sets in its environment.
    pub(super) fn variables(
        &self,
        socket: &Path,
        python_path: Option<OsString>,
    ) -> Result<Vec<(String, OsString)>> {
        let mut variables = self.environment.clone();
        variables.push((Trainer::PIPE_VARIABLE.into(), socket.into()));
        variables.extend(self.path.clone().map(|path| ("PATH".into(), path)));
        if let Some(Modules { first, last }) = &self.modules {
            let folders = search_path(Some(first), python_path, last.as_deref());
            variables.push((
                "PYTHONPATH".into(),
                folders.context("cannot set PYTHONPATH")?,
            ));
        }
        variables.extend(
            self.resources
                .iter()
                .map(|(name, value)| (name.clone(), value.into())),
        );
        Ok(variables)
    }
}
