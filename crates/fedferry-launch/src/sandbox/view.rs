//! The files that a sandbox shows, as bubblewrap's arguments. A later mount covers an earlier one.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fedferry_job::kit::SandboxSettings;
use fedferry_job::support::linux::PROCESSES;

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
    /// Empty folders, which become read-only once all within them has been mounted.
    sealed: Vec<PathBuf>,
}

impl View {
    pub(super) fn new(kit: &Path, read: &[PathBuf], write: &[PathBuf]) -> Result<Self> {
        let own = ["--proc", PROCESSES, "--dev", "/dev", "--tmpfs", "/tmp"];
        let mut view = Self {
            arguments: own.map(OsString::from).into(),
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
            }
            covers.extend(real_kit.strip_prefix(&real).map(|rest| path.join(rest)));
        }
        covers.sort();
        covers.dedup();
        for cover in covers {
            view.arguments
                .extend(["--tmpfs".into(), cover.clone().into()]);
            view.sealed.push(cover);
        }
        Ok(view)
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
    pub(super) fn into_arguments(mut self) -> Vec<OsString> {
        for folder in self.sealed {
            self.arguments
                .extend(["--remount-ro".into(), folder.into()]);
        }
        self.arguments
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
