//! The files in which the sites' results wait to be averaged.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fedferry_job::support::names::SERVER;
use fedferry_job::support::{files, spare};

use crate::job::transfers::ResultFiles;

#[derive(Clone)]
pub(crate) struct ResultFolder {
    folder: PathBuf,
    sites: Arc<[String]>,
}

impl ResultFolder {
    pub(super) fn new(folder: PathBuf, sites: &[String]) -> Self {
        Self {
            folder,
            sites: sites.into(),
        }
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

    /// Makes spares of a finished round's results.
    pub(crate) fn recycle(&self) {
        for site in self.sites.iter() {
            spare::keep(&self.files_of(site).whole, &self.files_of(site).spare);
        }
    }

    /// Removes all but the results that were on their way.
    pub(super) fn discard_whole(&self) {
        files::discard(&self.spare_checkpoint());
        files::discard(&self.spare_optimizer());
        for site in self.sites.iter() {
            files::discard(&self.files_of(site).whole);
            files::discard(&self.files_of(site).spare);
        }
    }

    pub(super) fn discard_all(&self) {
        self.discard_whole();
        for site in self.sites.iter() {
            files::discard(&self.files_of(site).partial);
        }
        _ = fs::remove_dir(&self.folder); // it stays if it holds files that are not ours
    }
}
