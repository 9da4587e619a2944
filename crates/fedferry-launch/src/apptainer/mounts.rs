//! The files of the machine that a container has, as Apptainer's arguments.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fedferry_job::support::linux::PROCESSES;

use crate::confinement::folders::Folders;
use crate::confinement::gpus::Devices;
use crate::program::Program;

/// Apptainer would show all of `/sys`, with control groups that a trainer could write.
const SYSTEM: [&str; 3] = ["/etc/hosts", "/etc/localtime", "/sys/devices/system"];
/// CUDA and NCCL read the machine's layout there.
const FOR_GPUS: [&str; 4] = ["/sys/bus", "/sys/class", "/sys/devices", "/sys/module"];
/// Within [`PROCESSES`]: the kernel's settings, which root can change even with no capabilities.
const KERNEL_SETTINGS: [&str; 3] = ["irq", "sys", "sysrq-trigger"];
/// Every image looks for libraries there.
const LIBRARIES: &str = "/.singularity.d/libs";

struct Mount {
    source: PathBuf,
    place: PathBuf,
    is_writable: bool,
}

pub(super) struct Mounts(Vec<Mount>);

impl Mounts {
    pub(super) fn new(folders: &Folders) -> Result<Self> {
        folders.check_again()?;
        let Folders { read, write, .. } = folders;
        let mut mounts = Self(Vec::new());
        mounts.show_existing(SYSTEM.map(PathBuf::from));
        if rustix::process::geteuid().is_root() {
            mounts.show_existing(KERNEL_SETTINGS.map(|name| Path::new(PROCESSES).join(name)));
        }
        read.iter().for_each(|path| mounts.show(path, false));
        write.iter().for_each(|path| mounts.show(path, true));
        Ok(mounts)
    }

    fn show(&mut self, path: &Path, is_writable: bool) {
        self.0.retain(|earlier| earlier.place != path);
        self.0.push(Mount {
            source: path.into(),
            place: path.into(),
            is_writable,
        });
    }

    fn show_existing(&mut self, paths: impl IntoIterator<Item = PathBuf>) {
        for path in paths.into_iter().filter(|path| path.exists()) {
            self.show(&path, false);
        }
    }

    pub(super) fn add_job(&mut self, program: &Program, socket: &Path) {
        for dataset in &program.datasets.listed {
            self.show(dataset, false);
        }
        self.show(&program.app, true);
        self.show(&program.scratch, false);
        self.show(&program.results(), true);
        if !socket.starts_with(&program.scratch) {
            self.show(socket, false);
        }
    }

    /// Apptainer's own `--nv` would show every GPU of the machine.
    pub(super) fn add_devices(&mut self, devices: &Devices) -> Result<()> {
        if devices.files.is_empty() {
            return Ok(());
        }
        self.show_existing(FOR_GPUS.map(PathBuf::from));
        devices.files.iter().for_each(|file| self.show(file, true));
        for library in devices.libraries()? {
            self.0.push(Mount {
                place: Path::new(LIBRARIES).join(library.file_name().unwrap_or_default()),
                source: library,
                is_writable: false,
            });
        }
        Ok(())
    }

    pub(super) fn into_arguments(mut self) -> Result<Vec<OsString>> {
        // Sorted, a folder comes before all that is within it.
        self.0.sort_by(|a, b| a.place.cmp(&b.place));
        let mut arguments = Vec::new();
        for mount in self.0 {
            let (source, place) = (field("src", &mount.source)?, field("dst", &mount.place)?);
            let access = if mount.is_writable { "" } else { ",ro" };
            arguments.push("--mount".into());
            arguments.push(format!("type=bind,{source},{place}{access}").into());
        }
        Ok(arguments)
    }
}

/// Apptainer reads `--mount` as CSV, so in quotes a path may have commas and colons.
fn field(key: &str, path: &Path) -> Result<String> {
    let text = path.to_str().filter(|text| !text.contains(['\r', '\n']));
    let text = text.context("Apptainer takes only paths that are one line of UTF-8")?;
    Ok(format!(r#""{key}={}""#, text.replace('"', r#""""#)))
}
