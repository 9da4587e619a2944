//! The files that a sandbox shows, as bubblewrap's arguments. A later mount covers an earlier one.
//!
//! Each is mounted at the place that it really has, and the links that lead there are made again. So it can be reached
//! by each of its names, as it can outside.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fedferry_job::datasets::DatasetPaths;
use fedferry_job::support::linux::PROCESSES;

use crate::confinement::way::Way;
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
/// Those that are in memory, and go with the trainer.
pub(super) const TEMPORARY: [&str; 2] = ["/tmp", "/dev/shm"];

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    Write,
    /// Something empty lies over it.
    Hidden,
}

/// What holds the [`TEMPORARY`] folders.
pub(super) enum Room {
    /// With at most so many bytes for each.
    Memory(u64),
    /// A folder for each, in their order.
    Disk(Vec<PathBuf>),
    /// For a trial, which writes nothing.
    Unlimited,
}

pub(super) struct View {
    arguments: Vec<OsString>,
    /// In their order, each at its real place.
    mounts: Vec<(PathBuf, Access)>,
    /// By its place: what each link holds that leads to those.
    links: BTreeMap<PathBuf, PathBuf>,
    /// Empty folders, which become read-only once all within them has been mounted.
    sealed: Vec<PathBuf>,
}

impl View {
    pub(super) fn new(kit: &Path, read: &[PathBuf], write: &[PathBuf]) -> Result<Self> {
        let mut view = Self {
            // This leaves no way to the site's terminal, into which a process could type. bubblewrap's own remedy, a
            // new session, would take the trainer out of the group that the site signals.
            arguments: ["--dev-bind", "/dev/null", "/dev/tty"]
                .map(OsString::from)
                .into(),
            mounts: Vec::new(),
            links: BTreeMap::new(),
            sealed: vec!["/".into(), "/dev".into()],
        };
        let system = SYSTEM.iter().map(Path::new);
        let readable = system.chain(read.iter().map(PathBuf::as_path));
        let readable = readable.filter(|path| path.exists());
        let writable = write.iter().map(|path| (path.as_path(), Access::Write));
        let mut mounts = Vec::new();
        for (path, access) in readable.map(|it| (it, Access::Read)).chain(writable) {
            mounts.push((view.follow(path)?, access));
        }
        mounts.sort_by(|a, b| a.0.cmp(&b.0));

        // A Python within the kit stays hidden with it.
        let kit = kit.canonicalize()?;
        for (real, access) in mounts.into_iter().filter(|it| !it.0.starts_with(&kit)) {
            view.mount(real, access);
        }
        view.hide(kit);
        Ok(view)
    }

    /// Returns the real place of `path`, and notes the links on the way there.
    fn follow(&mut self, path: &Path) -> io::Result<PathBuf> {
        let way = Way::of(path)?;
        self.links.extend(way.links);
        Ok(way.real)
    }

    /// What the mounts so far allow at a real `place`.
    fn access(&self, place: &Path) -> Access {
        let latest = self.mounts.iter().rfind(|(it, _)| place.starts_with(it));
        latest.map_or(Access::Hidden, |(_, access)| *access)
    }

    fn mount(&mut self, real: PathBuf, access: Access) {
        if self.access(&real) == access {
            return;
        }
        let place = real.as_os_str();
        let arguments = match access {
            Access::Read => vec!["--ro-bind".as_ref(), place, place],
            Access::Write => vec!["--bind".as_ref(), place, place],
            Access::Hidden if real.is_dir() => {
                self.sealed.push(real.clone());
                vec!["--tmpfs".as_ref(), place]
            }
            Access::Hidden => vec!["--ro-bind".as_ref(), "/dev/null".as_ref(), place],
        };
        self.arguments
            .extend(arguments.into_iter().map(OsString::from));
        self.mounts.push((real, access));
    }

    fn show(&mut self, path: &Path, access: Access) -> io::Result<()> {
        let real = self.follow(path)?;
        self.mount(real, access);
        Ok(())
    }

    /// Hides a real `place`, and all that has been mounted within it.
    fn hide(&mut self, place: PathBuf) {
        let within = self.mounts.iter().filter(|it| it.0.starts_with(&place));
        let mut places = Vec::from_iter(within.map(|it| it.0.clone()));
        places.push(place);
        places.sort();
        for place in places {
            self.mount(place, Access::Hidden);
        }
    }

    /// Shows the job's datasets, and hides the site's others even within a folder that is shown. An error names no path.
    pub(super) fn add_datasets(&mut self, datasets: &DatasetPaths) -> Result<()> {
        let mut places = BTreeMap::new();
        places.extend(
            datasets
                .to_hide()
                .into_iter()
                .map(|it| (it, Access::Hidden)),
        );
        for dataset in &datasets.listed {
            let real = self.follow(dataset).context("cannot find a dataset")?;
            places.insert(real, Access::Read);
        }
        // In this order a folder comes before all that is within it.
        for (place, access) in places {
            match access {
                Access::Hidden => self.hide(place),
                _ => self.mount(place, access),
            }
        }
        Ok(())
    }

    /// The rest of the job's folder stays hidden, since it may have the log of an earlier app under the same id.
    pub(super) fn add_job(&mut self, program: &Program) -> io::Result<()> {
        self.show(&program.app, Access::Write)?;
        self.show(&program.scratch, Access::Read)?;
        self.show(&program.results(), Access::Write)
    }

    /// A workflow can write only where its room is limited, and cannot make a namespace in which to mount more.
    pub(super) fn add_script(&mut self, program: &Program) -> io::Result<()> {
        self.show(&program.folder, Access::Read)?;
        self.show(&program.scratch, Access::Read)?;
        let no_namespaces = ["--unshare-user", "--disable-userns"];
        self.arguments.extend(no_namespaces.map(OsString::from));
        Ok(())
    }

    pub(super) fn add_devices(&mut self, files: &[PathBuf]) {
        for file in files {
            self.arguments
                .extend(["--dev-bind".into(), file.into(), file.into()]);
        }
        // CUDA and NCCL read the machine's layout there.
        if !files.is_empty() {
            self.mount("/sys".into(), Access::Read);
        }
    }

    /// What is written where no folder is shown would be lost at the end, so that is refused.
    pub(super) fn into_arguments(mut self, room: Room) -> io::Result<Vec<OsString>> {
        let mut arguments: Vec<_> = ["--proc", PROCESSES, "--dev", "/dev"]
            .map(OsString::from)
            .into();
        for (index, place) in TEMPORARY.map(OsString::from).into_iter().enumerate() {
            arguments.extend(match &room {
                Room::Memory(bytes) => {
                    vec!["--size".into(), bytes.to_string().into(), "--tmpfs".into()]
                }
                Room::Disk(folders) => vec!["--bind".into(), folders[index].clone().into()],
                Room::Unlimited => vec!["--tmpfs".into()],
            });
            arguments.push(place);
        }
        arguments.append(&mut self.arguments);
        // The others lie in folders that are shown.
        let is_hidden = |(place, _): &(&PathBuf, _)| self.access(place) == Access::Hidden;
        for (place, target) in self.links.iter().filter(is_hidden) {
            arguments.extend(["--symlink".into(), target.into(), place.into()]);
        }
        for folder in self.sealed {
            arguments.extend(["--remount-ro".into(), folder.into()]);
        }
        Ok(arguments)
    }
}
