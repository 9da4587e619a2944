//! How a trainer is started: its command, its folder and its environment.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use fedferry_pipe::Trainer;
use fedferry_resource::Token;
use tokio::process::Command;

use crate::site::launch::ProcessGroup;
use crate::support::files;

pub(super) struct Program {
    pub(super) command: Vec<String>,
    /// Where it runs.
    pub(super) folder: PathBuf,
    /// Where its scripts are.
    pub(super) app: PathBuf,
    pub(super) environment: Vec<(&'static str, OsString)>,
    /// What its lease sets.
    pub(super) resources: Vec<(String, String)>,
    pub(super) lease: Token,
    /// For its sockets.
    pub(super) scratch: PathBuf,
    pub(super) log: PathBuf,
}

impl Program {
    pub(super) fn spawn(&self, socket: &Path) -> Result<ProcessGroup> {
        let folder = &self.folder;
        files::create_folder(folder)?;
        let (program, arguments) = self
            .command
            .split_first()
            .context("the trainer's command is empty")?;
        // As a shell would have it: a bare name is looked up on PATH, and a path starts in the trainer's folder.
        let mut command = Command::new(if program.contains('/') {
            folder.join(program)
        } else {
            program.into()
        });
        command
            .args(arguments)
            .current_dir(folder)
            .env(Trainer::PIPE_VARIABLE, socket)
            .envs(self.environment.clone())
            .envs(self.resources.clone());
        reset_rank(&mut command);
        ProcessGroup::spawn(&mut command, &self.lease, &self.log).map_err(|error| {
            anyhow!(
                "cannot start the trainer {program:?}: {error}; {}",
                remedy(program, folder, &error)
            )
        })
    }
}

/// A site that runs under `srun` or `mpirun` has a rank of its own, which says nothing of its trainer.
fn reset_rank(command: &mut Command) {
    // Removed, since it would overrule the rank that the trainer's own launcher gives.
    command.env_remove("RANK");
    let inherited = Trainer::RANK_VARIABLES
        .iter()
        .filter(|name| std::env::var_os(name).is_some());
    command.envs(inherited.map(|name| (name, "0")));
}

/// What to do about a program that could not be started in `folder`.
fn remedy(program: &str, folder: &Path, error: &io::Error) -> String {
    if error.kind() != ErrorKind::NotFound {
        "make it executable, or put its interpreter first in the command".into()
    } else if program.contains(' ') {
        "give each word of the command as an item of its own".into()
    } else if !folder.join(program).exists() {
        "name a program on the site's PATH, or ./FILE in the app".into()
    } else if !program.contains('/') {
        format!("for the file in the app, write ./{program}")
    } else {
        "check its #! line, and that it has no Windows line ends".into()
    }
}
