//! Files that are kept to be written over, which is much quicker than having the system find pages for new ones.

use std::fs;
use std::path::Path;

use fedferry_tensor::{Error, Layout, ModelWriter};

use super::{files, linux};

/// Gives a file that is no longer needed the name `spare`, or else discards it.
pub fn keep(path: &Path, spare: &Path) {
    if fs::rename(path, spare).is_err() {
        files::discard(path);
    }
}

/// Whether `spare` can be written over, since nothing has it open or mapped. If not, it is discarded.
pub fn claim(spare: &Path) -> bool {
    let is_unused = linux::is_unused(spare);
    if !is_unused {
        files::discard(spare);
    }
    is_unused
}

/// Starts the model `path`, over `spare` if that can be [claimed](claim).
pub fn writer(spare: &Path, path: &Path, layout: Layout) -> Result<ModelWriter, Error> {
    if claim(spare) {
        ModelWriter::recycle(spare, path, layout)
    } else {
        ModelWriter::create(path, layout)
    }
}
