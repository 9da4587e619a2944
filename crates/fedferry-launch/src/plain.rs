//! The plain launcher, whose trainers have all the rights of the site's user.

use std::env;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use fedferry_pipe::Trainer;
use tokio::process::Command;

use crate::images::Image;
use crate::launcher::{Launched, Launcher, Queued, listen};
use crate::processes::Processes;
use crate::program::{Program, job_path};

pub(super) struct Plain {
    pub(super) python: PathBuf,
}

impl Launcher for Plain {
    fn describe(&self) -> String {
        "as plain processes".into()
    }

    fn start(&self, program: &Program, number: u64, _: &Queued) -> Result<Launched> {
        let (socket, connections) = listen(&program.scratch, number)?;
        Ok(Launched {
            processes: spawn(program, &socket)?,
            connections,
        })
    }

    fn python(&self, _: Option<&Image>) -> Result<Command> {
        python(&self.python)
    }
}

pub(super) fn python(program: &Path) -> Result<Command> {
    let mut command = Command::new(program);
    command.env("PATH", job_path(program)?).current_dir("/");
    Ok(command)
}

/// Starts the trainer on this machine, in this process's environment.
pub(super) fn spawn(program: &Program, socket: &Path) -> Result<Processes> {
    let (file, arguments) = program.file_and_arguments()?;
    let mut command = Command::new(&file);
    command
        .args(arguments)
        .current_dir(&program.folder)
        .envs(program.variables(socket, env::var_os("PYTHONPATH"))?);
    reset_rank(&mut command);
    program.spawn(&mut command).map_err(|error| {
        let name = program.command.first().map_or("", String::as_str);
        anyhow!(
            "cannot start {} {name:?}: {error}; {}",
            program.noun(),
            remedy(name, &program.folder, &error)
        )
    })
}

/// A site that runs under `srun` or `mpirun` has a rank of its own, which says nothing of its trainer.
fn reset_rank(command: &mut Command) {
    // Removed, since it would overrule the rank that the trainer's own launcher gives.
    command.env_remove("RANK");
    let inherited = Trainer::RANK_VARIABLES
        .iter()
        .filter(|name| env::var_os(name).is_some());
    command.envs(inherited.map(|name| (name, "0")));
}

/// What to do about a program that could not be started in `folder`.
fn remedy(program: &str, folder: &Path, error: &io::Error) -> String {
    if error.kind() != ErrorKind::NotFound {
        "make it executable, or put its interpreter first in the command".into()
    } else if program.contains(' ') {
        "give each word of the command as an item of its own".into()
    } else if !folder.join(program).exists() {
        "name a program on the PATH, or ./FILE in the app".into()
    } else if !program.contains('/') {
        format!("for the file in the app, write ./{program}")
    } else {
        "check its #! line, and that it has no Windows line ends".into()
    }
}
