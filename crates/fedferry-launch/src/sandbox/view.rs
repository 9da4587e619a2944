//! The files that a sandbox shows, as bubblewrap's arguments. A later mount covers an earlier one.
//!
//! Among them are the devices of its leased GPUs, and the files of the site's Python. A Python that a job names is never
//! asked where its files are, or a job could widen its sandbox.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use fedferry_job::kit::SandboxSettings;
use fedferry_job::support::linux::PROCESSES;
use fedferry_resource::Card;
use serde::Deserialize;
use tokio::process::Command;

use crate::program::Program;

/// Programs, their libraries, and of `/etc` only what those need and what holds no secret.
const SYSTEM: [&str; 20] = [
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/etc/alternatives",
    "/etc/fonts",
    "/etc/group",
    "/etc/hosts",
    "/etc/ld.so.cache",
    "/etc/ld.so.conf",
    "/etc/ld.so.conf.d",
    "/etc/localtime",
    "/etc/mime.types",
    "/etc/nsswitch.conf",
    "/etc/os-release",
    "/etc/passwd",
    "/etc/ssl/certs",
    "/sys/devices/system",
];
/// The sandbox has these of its own.
const OWN: [&str; 2] = [PROCESSES, "/dev"];

#[derive(Clone)]
pub(super) struct View {
    arguments: Vec<OsString>,
    /// Each folder or file that it shows of the machine, with the place that that really has.
    shown: Vec<(PathBuf, PathBuf)>,
    /// Empty folders, which become read-only once all within them has been mounted.
    sealed: Vec<PathBuf>,
    /// The most that `/tmp` may hold, and `/dev/shm` too.
    room: Option<u64>,
}

impl View {
    pub(super) fn new(kit: &Path, read: &[PathBuf], write: &[PathBuf]) -> Result<Self> {
        let mut view = Self {
            arguments: Vec::new(),
            shown: Vec::new(),
            room: None,
            sealed: vec!["/".into()],
        };
        // This leaves no way to the site's terminal, into which a process could type. bubblewrap's own remedy, a new
        // session, would take the trainer out of the group that the site signals.
        view.arguments
            .extend(["--dev-bind", "/dev/null", "/dev/tty"].map(OsString::from));

        let system = SYSTEM.iter().map(Path::new).filter(|path| path.exists());
        let readable = system
            .chain(read.iter().map(PathBuf::as_path))
            .map(|path| (path, "--ro-bind"));
        let mut mounts: Vec<_> = readable
            .chain(write.iter().map(|path| (path.as_path(), "--bind")))
            .collect();
        mounts.sort_by_key(|(path, _)| *path);
        let real_kit = kit.canonicalize()?;
        let mut covers = Vec::new();
        for (path, how) in mounts {
            let real = path.canonicalize()?;
            // A Python within the kit stays hidden with it.
            if !real.starts_with(&real_kit) {
                view.mount(how, path);
                view.shown.push((path.into(), real.clone()));
            }
            covers.extend(real_kit.strip_prefix(&real).map(|rest| path.join(rest)));
        }
        covers.sort();
        covers.dedup();
        covers.into_iter().for_each(|folder| view.cover(folder));
        Ok(view)
    }

    fn cover(&mut self, folder: PathBuf) {
        self.arguments
            .extend(["--tmpfs".into(), folder.clone().into()]);
        self.sealed.push(folder);
    }

    /// Shows the job's datasets, and hides the site's others even within a folder that is shown. An error names no path.
    pub(super) fn add_datasets(&mut self, program: &Program, kit: &Path) -> Result<()> {
        let (kit, mut covers) = (kit.canonicalize()?, Vec::new());
        let others = program
            .other_datasets
            .iter()
            .flat_map(|it| it.canonicalize());
        for dataset in others.filter(|it| !it.starts_with(&kit)) {
            for (path, real) in &self.shown {
                match dataset.strip_prefix(real) {
                    Ok(rest) => covers.push(path.join(rest).components().collect()),
                    Err(_) if real.starts_with(&dataset) => covers.push(path.clone()),
                    Err(_) => {}
                }
            }
        }
        // Sorted, a folder comes right before all that is within it.
        covers.sort();
        covers.dedup_by(|later: &mut PathBuf, earlier| later.starts_with(earlier));
        for path in covers {
            if path.is_dir() {
                self.cover(path);
            } else {
                self.arguments
                    .extend(["--ro-bind".into(), "/dev/null".into(), path.into()]);
            }
        }
        for dataset in &program.datasets {
            let real = dataset.canonicalize().context("cannot find a dataset")?;
            let own = kit.join("local");
            ensure!(
                !own.starts_with(&real) && (!real.starts_with(&kit) || real.starts_with(&own)),
                "a dataset of the job holds the site's kit or is a part of it, which a sandbox cannot show; its operator must move it"
            );
            self.mount("--ro-bind", dataset);
        }
        Ok(())
    }

    fn mount(&mut self, how: &str, path: &Path) {
        self.arguments
            .extend([how.into(), path.into(), path.into()]);
    }

    /// The rest of the job's folder stays hidden, since it may have the log of an earlier app under the same id.
    pub(super) fn add_job(&mut self, program: &Program) {
        self.mount("--bind", &program.app);
        self.mount("--ro-bind", &program.scratch);
        self.mount("--bind", &program.results());
    }

    /// A workflow can write only where its `room` is limited, and cannot make a namespace in which to mount more.
    pub(super) fn add_script(&mut self, program: &Program, room: u64) {
        self.mount("--ro-bind", &program.folder);
        self.mount("--ro-bind", &program.scratch);
        let no_namespaces = ["--unshare-user", "--disable-userns"];
        self.arguments.extend(no_namespaces.map(OsString::from));
        self.sealed.push("/dev".into());
        self.room = Some(room);
    }

    pub(super) fn add_devices(&mut self, files: &[PathBuf]) {
        for file in files {
            self.mount("--dev-bind-try", file);
        }
        // CUDA and NCCL read the machine's layout there.
        if !files.is_empty() {
            self.mount("--ro-bind", "/sys".as_ref());
        }
    }

    /// What is written where no folder is shown would be lost at the end, so that is refused.
    pub(super) fn into_arguments(self) -> Vec<OsString> {
        let mut own = vec!["--proc", PROCESSES, "--dev", "/dev"];
        let room = self.room.map(|bytes| bytes.to_string());
        match &room {
            Some(room) => {
                own.extend(["--size", room, "--tmpfs", "/tmp"]);
                own.extend(["--size", room, "--tmpfs", "/dev/shm"]);
            }
            None => own.extend(["--tmpfs", "/tmp"]),
        }
        let mut arguments: Vec<_> = own.into_iter().map(OsString::from).collect();
        arguments.extend(self.arguments);
        for folder in self.sealed {
            arguments.extend(["--remount-ro".into(), folder.into()]);
        }
        arguments
    }
}

/// Refuses folders that would undo the sandbox. The site itself runs what is in `own`.
pub(super) fn check_listed(settings: &SandboxSettings, kit: &Path, own: &[PathBuf]) -> Result<()> {
    let kit = kit.canonicalize()?;
    let own: Vec<_> = own.iter().flat_map(|path| path.canonicalize()).collect();
    for (key, paths) in [("read", &settings.read), ("write", &settings.write)] {
        for path in paths {
            let listed = format!("{key} lists {}", path.display());
            let real = path.canonicalize().with_context(|| listed.clone())?;
            ensure!(
                !real.starts_with(&kit),
                "{listed}, and a trainer may see nothing of the kit; move it out of there"
            );
            let covers_own = OWN
                .iter()
                .any(|it| Path::new(it).starts_with(&real) || real.starts_with(PROCESSES));
            ensure!(
                !covers_own,
                "{listed}, which would show other processes or all devices; list single folders"
            );
            if key == "write" {
                ensure!(
                    !kit.starts_with(&real),
                    "{listed}, which holds the kit; list a folder beside it"
                );
                let overlap = own
                    .iter()
                    .find(|it| it.starts_with(&real) || real.starts_with(it));
                ensure!(
                    overlap.is_none(),
                    "{listed}, where a trainer could change a program that the site runs outside the sandbox; list another folder"
                );
            }
        }
    }
    Ok(())
}

/// Every process that uses NVIDIA's driver needs these, beside the file of each GPU.
const CONTROL: [&str; 3] = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"];

#[derive(Debug, Default)]
pub(super) struct Devices {
    pub(super) files: Vec<PathBuf>,
    uuids: Vec<String>,
}

impl Devices {
    /// A machine without the driver has no files to show, whatever its site lists with `ignore_host`.
    pub(super) fn of(units: &[String]) -> Result<Self> {
        if units.is_empty() || !Path::new(CONTROL[0]).exists() {
            return Ok(Self::default());
        }
        Self::among(&Card::discover()?, units)
    }

    fn among(cards: &[Card], units: &[String]) -> Result<Self> {
        let mut devices = Self {
            files: CONTROL.map(PathBuf::from).into(),
            uuids: Vec::new(),
        };
        for unit in units {
            let card = Card::visible(cards, Some(unit))?.pop();
            let card =
                card.with_context(|| format!("the machine has no GPU {unit} for the sandbox"))?;
            let file = card.device_file.with_context(|| {
                format!("the sandbox cannot show the GPU {unit}, which has no device file of its own; a MIG instance needs the process or slurm launcher")
            })?;
            devices.files.push(file);
            devices.uuids.push(card.uuid);
        }
        Ok(devices)
    }

    /// CUDA counts only the GPUs that it can open, so their numbers would be wrong inside.
    pub(super) fn variable(&self) -> Option<(&'static str, String)> {
        (!self.uuids.is_empty()).then(|| ("CUDA_VISIBLE_DEVICES", self.uuids.join(",")))
    }
}

/// The first entry of `sys.path` is the present folder.
const QUESTION: &str = "
import json, os, site, sys
base = getattr(sys, '_base_executable', sys.executable)
folders = [sys.prefix, sys.base_prefix, sys.executable, base, os.path.realpath(base), *sys.path[1:]]
folders = [os.path.abspath(it) for it in folders if os.path.exists(it)]
user_base = site.USER_BASE if site.USER_SITE in sys.path else None
print(json.dumps({'program': sys.executable, 'folders': folders, 'user_base': user_base}))";

#[derive(Deserialize)]
pub(super) struct Python {
    pub(super) program: PathBuf,
    pub(super) folders: Vec<PathBuf>,
    /// Where `pip install --user` has put packages, which it would look for in another home.
    user_base: Option<PathBuf>,
}

impl Python {
    /// `None` if the site has no Python, as one with trainers in Rust need not.
    pub(super) async fn ask(
        program: &Path,
        path: &OsStr,
        settings: &SandboxSettings,
    ) -> Result<Option<Self>> {
        let mut command = Command::new(program);
        command
            .args(["-c", QUESTION])
            .current_dir("/")
            .stdin(Stdio::null())
            .env("PATH", path)
            .env_remove("PYTHONPATH")
            .envs(settings.environment());
        let unanswered = || {
            format!(
                "{} does not say where its files are; start the site with --python PATH",
                program.display()
            )
        };
        let output = match command.output().await {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            other => other.with_context(unanswered)?,
        };
        let printed = String::from_utf8_lossy(&output.stdout);
        let mut python: Self = serde_json::from_str(printed.lines().last().unwrap_or_default())
            .with_context(unanswered)?;
        // Sorted, a folder comes right before all that is within it.
        python.folders.retain(|folder| folder.parent().is_some());
        python.folders.sort();
        python
            .folders
            .dedup_by(|later, earlier| later.starts_with(earlier));
        Ok(Some(python))
    }

    pub(super) fn environment(&self) -> Option<(String, OsString)> {
        Some(("PYTHONUSERBASE".into(), self.user_base.clone()?.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_leased_gpus_are_shown_and_by_their_own_files() {
        let card = |index, minor| {
            let mut card = Card::new(index, &format!("GPU-{index}"), 1);
            card.device_file = Some(format!("/dev/nvidia{minor}").into());
            card
        };
        let cards = [card(0, 3), card(1, 0), card(2, 1).with_instance("MIG-7", 1)];
        let devices = Devices::among(&cards, &["1".into()]).unwrap();
        assert_eq!(devices.files[CONTROL.len()..], [Path::new("/dev/nvidia0")]);
        assert_eq!(devices.variable().unwrap().1, "GPU-1");
        for (unit, words) in [("MIG-7", "MIG instance"), ("9", "no GPU 9")] {
            let error = Devices::among(&cards, &[unit.into()]).unwrap_err();
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}
