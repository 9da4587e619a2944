//! A workflow's process. A user's own runs as a plain one, and one that was submitted to a server only in the sandbox.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fedferry_job::kit::ConfinementSettings;
use fedferry_job::support::linux;
use fedferry_pipe::workflow::Workflow;
use tempfile::TempDir;

use crate::console::Console;
use crate::launcher::{Connections, listen};
use crate::orphans::Mark;
use crate::plain;
use crate::processes::Processes;
use crate::program::{Program, job_path};
use crate::sandbox::Sandbox;

const PYTHON: &str = "python3";

pub struct Script {
    pub command: Vec<String>,
    /// Where it runs.
    pub folder: PathBuf,
    /// What tracebacks are to call that, if it is a copy.
    pub own_folder: Option<PathBuf>,
    pub log: PathBuf,
    pub log_limit: u64,
    pub console: Console,
    pub seed: i64,
    pub confinement: Option<Confinement>,
}

pub struct Confinement {
    /// The server's, which stays hidden.
    pub kit: PathBuf,
    /// In bytes.
    pub memory: u64,
}

pub struct StartedScript {
    pub processes: Processes,
    /// It has the socket.
    _scratch: TempDir,
}

impl Script {
    pub async fn start(self) -> Result<(StartedScript, Connections)> {
        linux::adopt_orphans();
        let scratch = tempfile::tempdir().context("cannot make a temporary folder")?;
        let (socket, connections) = listen(scratch.path(), 0)?;
        let program = self.program(scratch.path())?;
        let processes = match &self.confinement {
            None => plain::spawn(&program, &socket)?,
            Some(Confinement { kit, memory }) => {
                let settings = ConfinementSettings::default();
                let sandbox = Sandbox::try_out(&settings, kit, PYTHON.as_ref()).await;
                let sandbox = sandbox.context(
                    "a submitted workflow runs only in the server's sandbox, and that cannot work",
                )?;
                sandbox.start_script(&program, &socket, *memory)?
            }
        };
        let started = StartedScript {
            processes,
            _scratch: scratch,
        };
        Ok((started, connections))
    }

    fn program(&self, scratch: &Path) -> Result<Program> {
        let environment = [
            (Workflow::SEED_VARIABLE, self.seed.to_string()),
            // Or a set of texts would have another order each time that the script is run.
            ("PYTHONHASHSEED", (self.seed as u32).to_string()),
            ("PYTHONUNBUFFERED", "1".into()),
        ];
        let folder = std::path::absolute(&self.folder)?;
        Ok(Program {
            datasets: Default::default(),
            command: self.command.clone(),
            app: folder.clone(),
            job_folder: folder.clone(),
            folder,
            scratch: scratch.into(),
            log: self.log.clone(),
            log_limit: self.log_limit,
            own_folder: self.own_folder.clone(),
            console: self.console.clone(),
            path: Some(job_path(PYTHON.as_ref())?),
            modules: None,
            image: None,
            environment: environment
                .map(|(name, it)| (name.into(), it.into()))
                .into(),
            resources: Vec::new(),
            gpus: Vec::new(),
            mark: Mark::random(),
        })
    }
}
