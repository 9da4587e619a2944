//! What the sandbox and a container have in common.

pub(super) mod folders;
pub(super) mod gpus;
pub(super) mod way;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result, bail, ensure};
use fedferry_job::kit::ConfinementSettings;
use tokio::process::Command;
use tokio::time::timeout;

use crate::processes::Exit;
use crate::program::Program;

/// bubblewrap and Apptainer exit with this much more than the signal that has killed their command.
const SIGNAL_OFFSET: i32 = 128;
const LAST_SIGNAL: i32 = 64;
const VARIABLES: [(&str, &str); 3] = [
    ("USER", "trainer"),
    ("LANG", "C.UTF-8"),
    // Or Hugging Face's client tries for minutes to reach its hub.
    ("HF_HUB_OFFLINE", "1"),
];
/// What bubblewrap and Apptainer say if AppArmor lets them make a namespace, and then gives them no rights in it.
const SIGNS_OF_APPARMOR: [&str; 4] = [
    "setting up uid map: Permission denied",
    "Failed RTM_NEWADDR: Operation not permitted",
    "setgroups: Permission denied",
    "AppArmor",
];

pub(super) type Variables = Vec<(String, OsString)>;

/// On the site's own PATH, since a trainer's may have folders that it can write.
pub(super) fn find_program(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .map(|folder| folder.join(name))
        .find(|file| file.is_absolute() && file.is_file())
}

/// What every trainer has in its environment, beside the variables of its job.
pub(super) fn environment(settings: &ConfinementSettings) -> Variables {
    for name in settings.unset_variables() {
        tracing::warn!(
            "[launcher] lists {name} under env, which the site's environment does not have"
        );
    }
    let usual = VARIABLES.map(|(name, value)| (name.to_owned(), value.into()));
    usual.into_iter().chain(settings.environment()).collect()
}

/// That of a short command, which a hung file system or driver must not turn into a silent wait.
pub(super) async fn output_of(command: &mut Command) -> io::Result<Output> {
    const ANSWER_WITHIN: Duration = Duration::from_secs(180);
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output();
    timeout(ANSWER_WITHIN, output).await?
}

/// Runs a trial `command` of the tool `name`. It `needs` what an error then names, unless the cause is plain.
pub(super) async fn try_command(mut command: Command, name: &str, needs: &str) -> Result<()> {
    let output = output_of(&mut command).await;
    let output = output.with_context(|| format!("cannot run {name}"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    let said = said.trim();
    if output.status.success() {
        return Ok(());
    }
    ensure!(
        !SIGNS_OF_APPARMOR.iter().any(|sign| said.contains(sign)),
        "it says {said:?}, as it does where AppArmor keeps users from making namespaces, which Ubuntu does since 24.04; have an administrator give {name} a profile with the rule `userns,` in /etc/apparmor.d, as the manual's page on launchers shows"
    );
    ensure!(
        !said.contains("/dev/fuse"),
        "it says {said:?}; have an administrator let the site's user open /dev/fuse, through which an image is read"
    );
    bail!(
        "it says {said:?}; it needs a system that lets users make namespaces, enough memory, and {needs}"
    )
}

/// The start of a command that runs the rest with at most so many bytes of `memory` for each process.
pub(super) fn limiting(memory: Option<u64>) -> Vec<String> {
    const SCRIPT: &str = r#"ulimit -d "$1" && shift && exec "$@""#;
    let Some(bytes) = memory else {
        return Vec::new();
    };
    let kib = (bytes >> 10).to_string();
    ["/bin/sh", "-c", SCRIPT, "limited", &kib]
        .map(String::from)
        .into()
}

/// Where a trainer starts. NVFlare runs an in-process script in the kit, which is hidden.
pub(super) fn working_folder<'a>(program: &'a Program, kit: &Path) -> &'a Path {
    if program.folder == kit {
        &program.app
    } else {
        &program.folder
    }
}

/// Moves a result out of the trainer's reach, so that it cannot become a link once it has been looked at.
pub(super) fn take_result(program: &Program, written: &Path) -> Result<PathBuf> {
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

pub(super) fn exit_within(of_tool: Exit) -> Exit {
    match of_tool.code().map(|code| code - SIGNAL_OFFSET) {
        Some(signal @ 1..=LAST_SIGNAL) => Exit::Signal(signal),
        _ => of_tool,
    }
}

/// For the operator, when a trainer has failed in such a `place`.
pub(super) fn reminder(place: &str, variables: &Variables, shown: &str, limits: &str) -> String {
    let names = Vec::from_iter(variables.iter().map(|(name, _)| name.as_str())).join(", ");
    format!(
        "the trainer ran in {place}, which hid from it the network, the kit, all variables but {names} and the site's own, and all folders but the system's and its own, except that it could {shown}; if it needs more, add that to read, write or env under [launcher], and restart the site{limits}"
    )
}

/// A sentence to follow a [`reminder`], if trainers have a limit on their `memory`.
pub(super) fn describe_memory(memory: Option<u64>) -> String {
    let size = memory.map(fedferry_job::support::size);
    let words =
        size.map(|size| format!(". By memory there, each of its processes could have {size}"));
    words.unwrap_or_default()
}
