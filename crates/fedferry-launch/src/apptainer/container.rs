//! How a site starts Apptainer, on its own machine or on a compute node. Each of its usual ways out is closed.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::{Context, Result};
use fedferry_job::kit::ConfinementSettings;
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use super::mounts::Mounts;
use crate::confinement::folders::{self, Folders};
use crate::confinement::gpus::Devices;
use crate::confinement::{self, Variables, exit_within, limiting};
use crate::console::leave_terminal;
use crate::images::Image;
use crate::processes::Processes;
use crate::program::Program;

/// What Apptainer itself needs of the site's environment. Others of its variables could add mounts.
const OWN_VARIABLES: [&str; 4] = ["PATH", "HOME", "XDG_RUNTIME_DIR", "APPTAINER_TMPDIR"];
const CONFINING: [&str; 12] = [
    "--containall",
    // Or it would run a variable's value, and the command's words, through a shell.
    "--no-eval",
    "--no-privs",
    "--no-mount",
    "bind-paths,hostfs,cwd,home,sys",
    "--net",
    "--network",
    "none",
    "--hostname",
    "localhost",
    "--home",
    "/tmp",
];
/// Puts its first two arguments around the image's own `PYTHONPATH`, and runs the rest.
const WITH_MODULES: &str =
    r#"export PYTHONPATH="$1${PYTHONPATH:+:$PYTHONPATH}${2:+:$2}"; shift 2; exec "$@""#;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Container {
    pub(crate) folders: Folders,
    environment: Variables,
    /// For each process, in bytes.
    memory: Option<u64>,
}

impl Container {
    /// Starts each of the site's images once.
    pub(crate) async fn try_out(settings: &ConfinementSettings, kit: &Path) -> Result<Self> {
        let mut images = Vec::new();
        for (name, file) in &settings.images {
            images.push(Image::open(name, file).with_context(|| file.display().to_string())?);
        }
        let files = Vec::from_iter(settings.images.values().cloned());
        let container = Self {
            folders: Folders::new(settings, kit, &files)?,
            environment: confinement::environment(settings),
            memory: settings.memory.map(|it| it.0),
        };
        for image in images {
            let mut trial = container.trial(&image)?;
            trial.args(["/bin/sh", "-c", ""]);
            let needs = format!("{} to be an image with /bin/sh", image.file.display());
            confinement::try_command(trial, "apptainer", &needs).await?;
        }
        Ok(container)
    }

    pub(crate) fn describe(&self) -> String {
        let shown = folders::describe(&self.folders.read, &self.folders.write);
        format!("in Apptainer's images, where beside their own folders they can {shown}")
    }

    pub(crate) fn reminder(&self) -> String {
        let shown = folders::describe(&self.folders.read, &self.folders.write);
        let limits = confinement::describe_memory(self.memory);
        confinement::reminder("a container", &self.environment, &shown, &limits)
    }

    pub(crate) fn python(&self, image: Option<&Image>) -> Result<Command> {
        let mut command = self.trial(image.context("the job has no image")?)?;
        command.arg(Image::PYTHON);
        Ok(command)
    }

    /// Its `/tmp` will be within the folder `temporary`, since Apptainer's own holds only 64 MiB.
    pub(crate) fn spawn(
        &self,
        program: &Program,
        socket: &Path,
        devices: &Devices,
        temporary: &Path,
    ) -> Result<Processes> {
        let image = program.image.as_ref().context("the job has no image")?;
        image.check_is_unchanged()?;
        let mut mounts = Mounts::new(&self.folders)?;
        self.folders.check_datasets(&program.datasets)?;
        mounts.add_job(program, socket);
        mounts.add_devices(devices)?;

        let mut command = self.command(
            mounts,
            confinement::working_folder(program, &self.folders.kit),
        )?;
        command.arg("--workdir").arg(temporary);
        command.arg(&image.file).args(limiting(self.memory));
        if let Some(modules) = &program.modules {
            let last = modules.last.clone().unwrap_or_default();
            command.args(["/bin/sh", "-c", WITH_MODULES, "trainer"]);
            command.args([&modules.first, &last]);
        }
        let (file, arguments) = program.file_and_arguments()?;
        command.arg(file).args(arguments);

        pass_in(&mut command, program.own_variables(socket));
        pass_in(&mut command, devices.variable());
        pass_in(&mut command, [program.mark.variable()]);
        let processes = program.spawn(&mut command);
        Ok(processes
            .context("cannot start apptainer")?
            .with_exit(exit_within))
    }

    /// It takes a command that needs nothing of a job.
    fn trial(&self, image: &Image) -> Result<Command> {
        let mut command = self.command(Mounts::new(&self.folders)?, "/".as_ref())?;
        command.arg(&image.file).args(limiting(self.memory));
        Ok(command)
    }

    /// All before the image's name.
    fn command(&self, mounts: Mounts, folder: &Path) -> Result<Command> {
        let apptainer = confinement::find_program("apptainer")
            .context("apptainer is not on the PATH; install it, or load its module")?;
        let own = OWN_VARIABLES.map(|name| Some((name, env::var_os(name)?)));
        let mut command = Command::new(apptainer);
        command.env_clear().envs(own.into_iter().flatten());
        command.args(["--quiet", "exec"]).args(CONFINING);
        // For other users it makes that namespace by itself, unless it has been installed to need none.
        if rustix::process::geteuid().is_root() {
            command.arg("--userns");
        }
        command.args(mounts.into_arguments()?);
        command.arg("--cwd").arg(folder);
        pass_in(&mut command, self.environment.clone());
        leave_terminal(&mut command);
        Ok(command)
    }
}

/// Through Apptainer's environment, since others can read a command line.
fn pass_in(
    command: &mut Command,
    variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
) {
    for (name, value) in variables {
        let mut outside = OsString::from("APPTAINERENV_");
        outside.push(name);
        command.env(outside, value);
    }
}
