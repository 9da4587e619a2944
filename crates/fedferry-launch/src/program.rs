//! What a launcher is to start: a trainer's command, its folders and its environment.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fedferry_pipe::Trainer;
use serde::{Deserialize, Serialize};

use crate::orphans::Mark;
use crate::search_path::search_path;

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
    pub log: PathBuf,
    pub log_limit: u64,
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
