//! The folders that a policy shows its trainers, and the rules that keep them from undoing the confinement.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use fedferry_job::datasets::DatasetPaths;
use fedferry_job::kit::ConfinementSettings;
use fedferry_job::support::linux::PROCESSES;
use serde::{Deserialize, Serialize};

use super::way::Way;

/// A confined trainer has these of its own.
const OWN: [&str; 2] = [PROCESSES, "/dev"];

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Folders {
    pub(crate) kit: PathBuf,
    pub(crate) read: Vec<PathBuf>,
    pub(crate) write: Vec<PathBuf>,
    /// What the site itself runs, and so no trainer may change.
    programs: Vec<PathBuf>,
    /// Whether the launcher can hide a part of a folder that it shows. Apptainer cannot.
    can_hide: bool,
}

impl Folders {
    /// The site runs `programs`, and whatever is on its PATH.
    pub(crate) fn new(
        settings: &ConfinementSettings,
        kit: &Path,
        programs: &[PathBuf],
    ) -> Result<Self> {
        let mut programs = programs.to_vec();
        for list in ["PATH", "PYTHONPATH"].into_iter().filter_map(env::var_os) {
            programs.extend(env::split_paths(&list).filter(|folder| folder.is_absolute()));
        }
        programs.push(env::current_exe()?);
        let folders = Self {
            kit: kit.into(),
            read: settings.read.clone(),
            write: settings.write.clone(),
            programs,
            can_hide: settings.images.is_empty(),
        };
        folders.check()?;
        Ok(folders)
    }

    /// Before each start, since a link may have been turned meanwhile. An error names no path.
    pub(crate) fn check_again(&self) -> Result<()> {
        self.check().map_err(|error| {
            tracing::warn!("in [launcher], {error:#}");
            anyhow!("the site can no longer use the folders under [launcher] in its policy; its log says why")
        })
    }

    fn check(&self) -> Result<()> {
        let kit = self.kit.canonicalize()?;
        for (key, paths) in [("read", &self.read), ("write", &self.write)] {
            for path in paths {
                let listed = format!("{key} lists {}", path.display());
                let way = Way::of(path).with_context(|| listed.clone())?;
                let real = &way.real;
                ensure!(
                    !real.starts_with(&kit),
                    "{listed}, and a trainer may see nothing of the kit; move it out of there"
                );
                let covers_own = OWN
                    .iter()
                    .any(|it| Path::new(it).starts_with(real) || real.starts_with(PROCESSES));
                ensure!(
                    !covers_own,
                    "{listed}, which would show other processes or all devices; list single folders"
                );
                ensure!(
                    !kit.starts_with(real) || (key == "read" && self.can_hide),
                    "{listed}, which holds the kit; list a folder beside it"
                );
                ensure!(
                    !self.can_be_turned(&way),
                    "{listed}, which lies within a folder under write, where a trainer could put a link in its place; keep the two apart"
                );
            }
        }
        for way in self.programs.iter().flat_map(|it| Way::of(it)) {
            let is_writable = self.writable().any(|it| overlap(&it, &way.real));
            ensure!(
                !is_writable && !self.can_be_turned(&way),
                "write lists a folder where a trainer could change {}, which the site runs; list another",
                way.real.display()
            );
        }
        Ok(())
    }

    fn writable(&self) -> impl Iterator<Item = PathBuf> {
        self.write.iter().flat_map(|it| it.canonicalize())
    }

    fn can_be_turned(&self, way: &Way) -> bool {
        let is_on_the_way =
            |writable: PathBuf| way.folders.iter().any(|it| it.starts_with(&writable));
        self.writable().any(is_on_the_way)
    }

    /// Fails unless a trainer can be shown just the datasets that its job lists. An error names no path.
    pub(crate) fn check_datasets(&self, datasets: &DatasetPaths) -> Result<()> {
        let kit = self.kit.canonicalize()?;
        let own = kit.join("local");
        for dataset in &datasets.listed {
            let way = Way::of(dataset).context("cannot find a dataset")?;
            let real = &way.real;
            ensure!(
                !own.starts_with(real) && (!real.starts_with(&kit) || real.starts_with(&own)),
                "a dataset of the job holds the site's kit or is a part of it, which a confined trainer may not see; its operator must move it"
            );
            ensure!(
                !self.can_be_turned(&way),
                "a dataset of the job lies within a folder that trainers may write, and could put a link in; the site's operator must keep the two apart"
            );
        }
        let others = datasets.to_hide();
        for other in &others {
            ensure!(
                !self.writable().any(|it| other.starts_with(it)),
                "a dataset that the job does not list lies within a folder that trainers may write, and could move it in; the site's operator must keep the two apart"
            );
        }
        if self.can_hide {
            return Ok(());
        }
        for shown in self
            .read
            .iter()
            .chain(&self.write)
            .flat_map(|it| it.canonicalize())
        {
            ensure!(
                !others.iter().any(|other| overlap(other, &shown)),
                "read or write in the site's [launcher] would show a dataset that the job does not list; its operator must list narrower folders there"
            );
        }
        for shown in datasets.listed.iter().flat_map(|it| it.canonicalize()) {
            ensure!(
                !others.iter().any(|other| other.starts_with(&shown)),
                "a dataset of the job holds one that the job does not list, which a container cannot hide; list both"
            );
        }
        Ok(())
    }
}

/// Whether either lies within the other. Neither may have a link in it.
fn overlap(a: &Path, b: &Path) -> bool {
    a.starts_with(b) || b.starts_with(a)
}

/// What trainers can do, in words.
pub(crate) fn describe(read: &[PathBuf], write: &[PathBuf]) -> String {
    format!("read {read:?} and write {write:?}")
}
