//! The launcher that confines a trainer with bubblewrap.

mod view;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::{env, fs, io};

use anyhow::{Context, Result, bail, ensure};
use fedferry_job::kit::SandboxSettings;
use tokio::process::Command;

use crate::launcher::{Launched, Launcher, Queued, listen};
use crate::processes::{Exit, Processes};
use crate::program::{Program, job_path, search_path};
use view::{Devices, Python, View};

/// bubblewrap exits with this much more than the signal that has killed its command.
const SIGNAL_OFFSET: i32 = 128;
const LAST_SIGNAL: i32 = 64;
/// A workflow's `/tmp` may hold one part in this many of its limit on memory, and so may its `/dev/shm`.
const SHARE_FOR_FILES: u64 = 8;

pub(super) struct Sandbox {
    /// Looked up once, since a trainer's PATH may have folders that it can write.
    bwrap: PathBuf,
    kit: PathBuf,
    view: View,
    python: Option<Python>,
    environment: Vec<(String, OsString)>,
    /// What the policy and the site's Python add to the system's folders, in words.
    shown: String,
}

impl Sandbox {
    pub(super) async fn try_out(
        settings: &SandboxSettings,
        kit: &Path,
        python: &Path,
    ) -> Result<Self> {
        let bwrap = env::split_paths(&env::var_os("PATH").unwrap_or_default())
            .map(|folder| folder.join("bwrap"))
            .find(|file| file.is_absolute() && file.is_file())
            .context("bwrap is not on the PATH; install the package bubblewrap")?;
        for name in settings.unset_variables() {
            tracing::warn!(
                "[launcher] lists {name} under env, which the site's environment does not have"
            );
        }
        let mut environment: Vec<_> = [("HOME", "/tmp"), ("USER", "trainer"), ("LANG", "C.UTF-8")]
            .map(|(name, value)| (name.to_owned(), value.into()))
            .into();
        environment.extend(settings.environment());
        let python = Python::ask(python, &job_path(python)?, settings).await?;
        environment.extend(python.iter().flat_map(Python::environment));

        let of_python = python.as_ref().map_or(&[][..], |python| &python.folders);
        let mut own = of_python.to_vec();
        for list in ["PATH", "PYTHONPATH"].into_iter().filter_map(env::var_os) {
            own.extend(env::split_paths(&list).filter(|folder| folder.is_absolute()));
        }
        own.push(env::current_exe()?);
        view::check_listed(settings, kit, &own)?;
        let read = [of_python, &settings.read].concat();
        let sandbox = Self {
            bwrap,
            kit: kit.into(),
            view: View::new(kit, &read, &settings.write)?,
            shown: format!("read {read:?} and write {:?}", settings.write),
            python,
            environment,
        };
        sandbox.try_command().await?;
        Ok(sandbox)
    }

    async fn try_command(&self) -> Result<()> {
        let mut command = self.command(self.view.clone(), "/".as_ref());
        match &self.python {
            Some(python) => command.arg(&python.program).args(["-c", ""]),
            None => command.arg("/bin/true"),
        };
        let output = command
            .stdin(Stdio::null())
            .output()
            .await
            .context("cannot start bwrap")?;
        ensure!(
            output.status.success(),
            "it says {:?}; it needs a system that lets users make namespaces, and a Python whose files are outside the kit and within the folders that it may read",
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(())
    }

    /// All but the command to run. The environment is given to bwrap itself, since others can read a command line.
    fn command(&self, view: View, folder: &Path) -> Command {
        let mut command = Command::new(&self.bwrap);
        command
            .args(["--unshare-all", "--hostname", "localhost"])
            .args(["--cap-drop", "ALL"])
            .args(view.into_arguments())
            .arg("--chdir")
            .arg(folder)
            .arg("--")
            .env_clear()
            .envs(self.environment.clone());
        command
    }

    fn spawn(&self, mut command: Command, program: &Program, socket: &Path) -> Result<Processes> {
        command.envs(program.variables(socket, self.listed("PYTHONPATH"))?);
        // What comes first on the site's PATH may be a shim that is not shown.
        let bin = self.python.as_ref().and_then(|it| it.program.parent());
        let path = self.listed("PATH").or(program.path.clone());
        command.env("PATH", search_path(bin, path, None)?);
        let processes = program.spawn(&mut command).context("cannot start bwrap")?;
        Ok(processes.with_exit(exit_within))
    }

    /// Starts a workflow. It can write only to memory, and each of its processes can have that many bytes of `memory`.
    pub(super) fn start_script(
        &self,
        program: &Program,
        socket: &Path,
        memory: u64,
    ) -> Result<Processes> {
        const LIMITED: &str = r#"ulimit -d "$1" && shift && exec "$@""#;
        let mut view = self.view.clone();
        view.add_script(program, memory / SHARE_FOR_FILES);
        let mut command = self.command(view, &program.folder);
        let (file, arguments) = program.file_and_arguments()?;
        command
            .args(["/bin/sh", "-c", LIMITED, "workflow"])
            .arg((memory >> 10).to_string())
            .arg(file)
            .args(arguments)
            // Each of the library's threads would take its share of the limit, used or not.
            .env("OPENBLAS_NUM_THREADS", "1");
        self.spawn(command, program, socket)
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
        let devices = Devices::of(&program.gpus)?;
        let mut view = self.view.clone();
        view.add_datasets(program, &self.kit)?;
        view.add_job(program);
        view.add_devices(&devices.files);
        // NVFlare runs an in-process script in the kit, which is empty here.
        let folder = if program.folder == self.kit {
            &program.app
        } else {
            &program.folder
        };

        let mut command = self.command(view, folder);
        let (file, arguments) = program.file_and_arguments()?;
        command.arg(file).args(arguments).envs(devices.variable());
        Ok(Launched {
            processes: self.spawn(command, program, &socket)?,
            connections,
        })
    }

    /// It is moved out of the trainer's reach first, so that it cannot become a link once it has been looked at.
    fn take_result(&self, program: &Program, written: &Path) -> Result<PathBuf> {
        let taken = program
            .scratch
            .join(written.file_name().unwrap_or_default());
        match fs::rename(written, &taken).and_then(|()| taken.symlink_metadata()) {
            Ok(about) if !about.is_file() => {
                bail!("it is a link or a folder, which the site does not follow out of a sandbox")
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
            _ => Ok(taken),
        }
    }

    fn reminder(&self) -> Option<String> {
        let names: Vec<_> = self
            .environment
            .iter()
            .map(|(name, _)| name.as_str())
            .collect();
        Some(format!(
            "the trainer ran in a sandbox, which hid from it the network, the kit, all variables but {} and the site's own, and all folders but the system's and its own, except that it could {}; if it needs more, add that to read, write or env under [launcher], and restart the site",
            names.join(", "),
            self.shown
        ))
    }
}

fn exit_within(of_bwrap: Exit) -> Exit {
    match of_bwrap.code().map(|code| code - SIGNAL_OFFSET) {
        Some(signal @ 1..=LAST_SIGNAL) => Exit::Signal(signal),
        _ => of_bwrap,
    }
}
