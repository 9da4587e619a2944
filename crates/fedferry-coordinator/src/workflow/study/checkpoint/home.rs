//! Telling an output folder from its copies.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use fedferry_job::kit::state_folder;
use fedferry_job::support::files;
use serde::{Deserialize, Serialize};
use serde_json::json;

const FORMAT_VERSION: u32 = 1;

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

    /// For a study whose folder has no record of where it was: the first folder that went on with it under the server's
    /// `kit`, which may be this one.
    pub(super) fn first_under(&self, kit: &Path, study: &str) -> Result<Self> {
        let folder = state_folder(kit).join("homes");
        let file = folder.join(format!("{study}.json"));
        if file.try_exists()? {
            return Ok(serde_json::from_value(files::read_versioned(
                &file,
                FORMAT_VERSION,
            )?)?);
        }
        let mut record = json!(self);
        record["format_version"] = FORMAT_VERSION.into();
        let written = files::create_durable_folder(&folder)
            .and_then(|()| files::write_durably(&file, record.to_string().as_bytes()));
        if let Err(error) = written {
            tracing::warn!("a copy of this output folder will not be told from it: {error:#}");
        }
        Ok(self.clone())
    }

    /// A folder that was moved has kept its inode, and one that was restored from a backup its path.
    pub(super) fn is_copy_of(&self, earlier: &Self) -> bool {
        self.path != earlier.path && self.inode != earlier.inode
    }
}
