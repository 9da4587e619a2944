//! The files in which the sites' results wait to be averaged.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::support::names::SERVER;
use crate::support::{files, spare};

#[derive(Clone)]
pub(crate) struct ResultFiles {
    folder: PathBuf,
    sites: Arc<[String]>,
}

impl ResultFiles {
    pub(super) fn new(folder: PathBuf, sites: &[String]) -> Self {
        Self {
            folder,
            sites: sites.into(),
        }
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) fn whole(&self, site: &str) -> PathBuf {
        self.folder.join(format!("{site}.safetensors"))
    }

    /// A result that is still arriving. A later attempt goes on from it.
    pub(crate) fn partial(&self, site: &str) -> PathBuf {
        self.folder.join(format!("{site}.partial"))
    }

    /// An earlier result, to be written over. That is quicker than making a new file.
    pub(crate) fn spare(&self, site: &str) -> PathBuf {
        self.folder.join(format!("{site}.spare"))
    }

    /// An earlier checkpoint, likewise. No site has that name.
    pub(crate) fn spare_checkpoint(&self) -> PathBuf {
        self.spare(SERVER)
    }

    /// An earlier state of the optimiser, likewise. No site's name has a dot.
    pub(crate) fn spare_optimizer(&self) -> PathBuf {
        self.spare(&format!("{SERVER}.optimizer"))
    }

    /// Makes spares of a finished round's results.
    pub(crate) fn recycle(&self) {
        for site in self.sites.iter() {
            spare::keep(&self.whole(site), &self.spare(site));
        }
    }

    /// Removes all but the results that were on their way.
    pub(super) fn discard_whole(&self) {
        files::discard(&self.spare_checkpoint());
        files::discard(&self.spare_optimizer());
        for site in self.sites.iter() {
            files::discard(&self.whole(site));
            files::discard(&self.spare(site));
        }
    }

    pub(super) fn discard_all(&self) {
        self.discard_whole();
        for site in self.sites.iter() {
            files::discard(&self.partial(site));
        }
        _ = fs::remove_dir(&self.folder); // it stays if it holds files that are not ours
    }
}
