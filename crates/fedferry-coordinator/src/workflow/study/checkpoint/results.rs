//! The files in which the sites' results wait to be averaged, and the spares that are written over.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fedferry_job::proto::task;
use fedferry_job::spec::JobSpec;
use fedferry_job::support::names::SERVER;
use fedferry_job::support::{files, spare};

use crate::job::transfers::ResultFiles;

#[derive(Clone)]
pub(crate) struct ResultFolder {
    folder: PathBuf,
    sites: Arc<[String]>,
    /// Their names, with that of the main model.
    outputs: Arc<[String]>,
}

impl ResultFolder {
    pub(super) fn new(folder: PathBuf, job: &JobSpec) -> Self {
        let further = Vec::from_iter(job.outputs().names().cloned());
        Self {
            folder,
            sites: job.sites.clone().into(),
            outputs: further.into_iter().chain([task::MODEL.into()]).collect(),
        }
    }

    pub(super) fn create(&self) -> anyhow::Result<()> {
        let mut folders = self.outputs.iter().map(|it| self.folder_for(it));
        folders.try_for_each(|folder| files::create_folder(&folder))
    }

    pub(crate) fn folder_for(&self, output: &str) -> PathBuf {
        match output {
            task::MODEL => self.folder.clone(),
            _ => self.folder.join(output),
        }
    }

    pub(crate) fn files_for(&self, output: &str, site: &str) -> ResultFiles {
        ResultFiles::of(&self.folder_for(output), site)
    }

    /// Those of every site, for every output.
    fn all_files(&self) -> impl Iterator<Item = ResultFiles> {
        let both = itertools::iproduct!(self.outputs.iter(), self.sites.iter());
        both.map(|(output, site)| self.files_for(output, site))
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    fn files_of(&self, site: &str) -> ResultFiles {
        ResultFiles::of(&self.folder, site)
    }

    /// An earlier checkpoint, to be written over. No site has that name.
    pub(crate) fn spare_checkpoint(&self) -> PathBuf {
        self.files_of(SERVER).spare
    }

    /// An earlier state of the optimiser, likewise. No site's name has a dot.
    pub(crate) fn spare_optimizer(&self) -> PathBuf {
        self.files_of(&format!("{SERVER}.optimizer")).spare
    }

    pub(crate) fn spare_rounding_error(&self) -> PathBuf {
        self.files_of(&format!("{SERVER}.rounding")).spare
    }

    pub(crate) fn spare_unrounded(&self) -> PathBuf {
        self.files_of(&format!("{SERVER}.unrounded")).spare
    }

    /// Makes spares of a finished round's results.
    pub(crate) fn recycle(&self) {
        for result in self.all_files() {
            spare::keep(&result.whole, &result.spare);
        }
    }

    /// Removes all but the results that were on their way.
    pub(super) fn discard_whole(&self) {
        files::discard(&self.spare_checkpoint());
        files::discard(&self.spare_optimizer());
        files::discard(&self.spare_rounding_error());
        files::discard(&self.spare_unrounded());
        for result in self.all_files() {
            files::discard(&result.whole);
            files::discard(&result.spare);
        }
    }

    pub(super) fn discard_all(&self) {
        self.discard_whole();
        for result in self.all_files() {
            files::discard(&result.partial);
        }
        for output in self.outputs.iter() {
            _ = fs::remove_dir(self.folder_for(output)); // it stays if it holds files that are not ours
        }
    }
}
