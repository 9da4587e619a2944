//! The launcher that confines a trainer with bubblewrap.

mod python;
mod view;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fedferry_job::datasets::DatasetPaths;
use fedferry_job::kit::ConfinementSettings;
use fedferry_job::support::{files, linux, size};
use tokio::process::Command;

use crate::confinement::folders::{self, Folders};
use crate::confinement::gpus::Devices;
use crate::confinement::{self, Variables, exit_within, limiting};
use crate::images::Image;
use crate::launcher::{Launched, Launcher, Queued, listen};
use crate::processes::Processes;
use crate::program::{Program, job_path, search_path};
use python::Python;
use view::{Room, TEMPORARY, View};

/// Unless the policy says, `/tmp` may hold one part in this many of the memory, and so may `/dev/shm`.
const SHARE_FOR_FILES: u64 = 8;

pub(super) struct Sandbox {
    bwrap: PathBuf,
    folders: Folders,
    /// The policy's, and those of the site's Python.
    readable: Vec<PathBuf>,
    python: Option<Python>,
    environment: Variables,
    /// What the policy and the site's Python add to the system's folders, in words.
    shown: String,
    /// For each process, in bytes.
    memory: Option<u64>,
    /// For each temporary folder, in bytes. `None` if this bubblewrap cannot limit that, and so they are on disk.
    room: Option<u64>,
}

impl Sandbox {
    pub(super) async fn try_out(
        settings: &ConfinementSettings,
        kit: &Path,
        python: &Path,
    ) -> Result<Self> {
        let bwrap = confinement::find_program("bwrap")
            .context("bwrap is not on the PATH; install the package bubblewrap")?;
        let python = Python::ask(python, &job_path(python)?, settings).await?;
        let mut environment = vec![("HOME".into(), "/tmp".into())];
        environment.extend(confinement::environment(settings));
        environment.extend(python.iter().flat_map(Python::environment));

        let of_python = python.as_ref().map_or(&[][..], |python| &python.folders);
        let readable = [of_python, &settings.read].concat();
        let sandbox = Self {
            folders: Folders::new(settings, kit, of_python)?,
            shown: folders::describe(&outermost(readable.clone()), &settings.write),
            readable,
            memory: settings.memory.map(|it| it.0),
            room: room_for_files(&bwrap, settings).await?,
            bwrap,
            python,
            environment,
        };
        let trial = match sandbox.python {
            Some(_) => sandbox.trial(&["-c", ""])?,
            None => sandbox.trial_of("/bin/true".as_ref())?,
        };
        let needs =
            "a Python whose files are outside the kit and within the folders that it may read";
        confinement::try_command(trial, "bwrap", needs).await?;
        Ok(sandbox)
    }

    /// Made for each start, since a link may have been turned meanwhile.
    fn view(&self) -> Result<View> {
        self.folders.check_again()?;
        View::new(&self.folders.kit, &self.readable, &self.folders.write)
    }

    /// Runs the site's Python as a trainer would have it.
    fn trial(&self, arguments: &[&str]) -> Result<Command> {
        let python = self.python.as_ref();
        let python = python.context("the site has no Python; start it with --python PATH")?;
        let mut command = self.trial_of(&python.program)?;
        command.args(arguments);
        Ok(command)
    }

    fn trial_of(&self, program: &Path) -> Result<Command> {
        let mut command = self.command(self.view()?, Room::Unlimited, "/".as_ref())?;
        command.args(limiting(self.memory)).arg(program);
        Ok(command)
    }

    /// All but the command to run. The environment is given to bwrap itself, since others can read a command line.
    fn command(&self, view: View, room: Room, folder: &Path) -> Result<Command> {
        let mut command = Command::new(&self.bwrap);
        command
            .args(["--unshare-all", "--hostname", "localhost"])
            .args(["--cap-drop", "ALL"])
            .args(view.into_arguments(room)?)
            .arg("--chdir")
            .arg(folder)
            .arg("--")
            .env_clear()
            .envs(self.environment.clone());
        Ok(command)
    }

    /// Adds the `program` and its environment to a [`command`](Self::command).
    fn complete(&self, command: &mut Command, program: &Program, socket: &Path) -> Result<()> {
        let (file, arguments) = program.file_and_arguments()?;
        command.arg(file).args(arguments);
        command.envs(program.variables(socket, self.listed("PYTHONPATH"))?);
        // What comes first on the site's PATH may be a shim that is not shown.
        let bin = self.python.as_ref().and_then(|it| it.program.parent());
        let path = self.listed("PATH").or(program.path.clone());
        command.env("PATH", search_path(bin, path, None)?);
        Ok(())
    }

    /// Starts a workflow. It can write only to memory, and each of its processes can have that many bytes of `memory`.
    pub(super) fn start_script(
        &self,
        program: &Program,
        socket: &Path,
        memory: u64,
    ) -> Result<Processes> {
        let mut view = self.view()?;
        view.add_script(program)?;
        let room = Room::Memory(memory / SHARE_FOR_FILES);
        let mut command = self.command(view, room, &program.folder)?;
        // Each of the library's threads would take its share of the limit, used or not.
        command
            .env("OPENBLAS_NUM_THREADS", "1")
            .args(limiting(Some(memory)));
        self.complete(&mut command, program, socket)?;
        spawn(program, command)
    }

    fn room_of(&self, program: &Program) -> Result<Room> {
        if let Some(bytes) = self.room {
            return Ok(Room::Memory(bytes));
        }
        let on_disk = |index| {
            let folder = program.scratch.join(format!("temporary-{index}"));
            files::fresh_folder(&folder).map(|()| folder)
        };
        let folders = (0..TEMPORARY.len()).map(on_disk);
        Ok(Room::Disk(folders.collect::<Result<_>>()?))
    }

    fn listed(&self, name: &str) -> Option<OsString> {
        let found = self.environment.iter().find(|(known, _)| known == name);
        found.map(|(_, value)| value.clone())
    }
}

impl Launcher for Sandbox {
    fn describe(&self) -> String {
        format!(
            "in a sandbox, where beside the system's folders and their own they can {}",
            self.shown
        )
    }

    fn start(&self, program: &Program, number: u64, _: &Queued) -> Result<Launched> {
        let (socket, connections) = listen(&program.scratch, number)?;
        let devices = Devices::of_lease(&program.gpus)?;
        let mut view = self.view()?;
        self.check_datasets(&program.datasets)?;
        view.add_datasets(&program.datasets)?;
        view.add_job(program)?;
        view.add_devices(&devices.files);

        let folder = confinement::working_folder(program, &self.folders.kit);
        let mut command = self.command(view, self.room_of(program)?, folder)?;
        command.args(limiting(self.memory));
        self.complete(&mut command, program, &socket)?;
        // Last, since the lease has named the same GPUs by their numbers.
        command.envs(devices.variable());
        Ok(Launched {
            processes: spawn(program, command)?,
            connections,
        })
    }

    fn python(&self, _: Option<&Image>) -> Result<Command> {
        self.trial(&[])
    }

    fn check_datasets(&self, datasets: &DatasetPaths) -> Result<()> {
        self.folders.check_datasets(datasets)
    }

    fn take_result(&self, program: &Program, written: &Path) -> Result<PathBuf> {
        confinement::take_result(program, written)
    }

    fn reminder(&self) -> Option<String> {
        let mut limits = confinement::describe_memory(self.memory);
        if let Some(bytes) = self.room {
            limits += &format!(
                ". By tmp there, its /tmp and /dev/shm could each hold {}",
                size(bytes)
            );
        }
        let reminder = confinement::reminder("a sandbox", &self.environment, &self.shown, &limits);
        Some(reminder)
    }
}

fn spawn(program: &Program, mut command: Command) -> Result<Processes> {
    let processes = program.spawn(&mut command).context("cannot start bwrap")?;
    Ok(processes.with_exit(exit_within))
}

async fn room_for_files(bwrap: &Path, settings: &ConfinementSettings) -> Result<Option<u64>> {
    let help = confinement::output_of(Command::new(bwrap).arg("--help")).await;
    let help = help.context("cannot start bwrap")?.stdout;
    // RHEL 8 and 9 and Ubuntu 22.04 have releases without it.
    if !String::from_utf8_lossy(&help).contains("--size") {
        ensure!(
            settings.tmp.is_none(),
            "this bubblewrap cannot limit /tmp; install 0.7 or later, or remove tmp, and /tmp is then a folder on disk"
        );
        return Ok(None);
    }
    Ok(Some(match (settings.tmp, settings.memory) {
        (Some(tmp), _) => tmp.0,
        (None, Some(memory)) => memory.0 / SHARE_FOR_FILES,
        (None, None) => linux::memory()?.total / SHARE_FOR_FILES,
    }))
}

/// Without those that lie within another.
fn outermost(mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
    // Sorted, a folder comes right before all that is within it.
    paths.sort();
    paths.dedup_by(|later, earlier| later.starts_with(earlier));
    paths
}
