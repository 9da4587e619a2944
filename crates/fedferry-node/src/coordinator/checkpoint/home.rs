//! Telling a copy of an output folder from the folder itself.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// Where a folder is.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Home {
    /// A hash, since an output folder is passed on and a path can tell of its owner.
    path: String,
    inode: u64,
}

impl Home {
    pub(super) fn of(folder: &Path) -> io::Result<Self> {
        let path = folder.canonicalize()?;
        Ok(Self {
            path: blake3::hash(path.as_os_str().as_encoded_bytes()).to_string(),
            inode: path.metadata()?.ino(),
        })
    }

    /// A folder that was moved has kept its inode, and one that was restored from a backup its path.
    pub(super) fn is_copy_of(&self, earlier: &Self) -> bool {
        self.path != earlier.path && self.inode != earlier.inode
    }
}
