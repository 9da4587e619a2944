//! The sites that a server's kit knows of, so that it can name those that are not connected.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::state_folder;
use crate::support::files;

const FORMAT_VERSION: u32 = 1;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct KnownSites {
    format_version: u32,
    /// By name: the version of fedferry that each ran last, unless it has never connected.
    pub sites: BTreeMap<String, Option<String>>,
}

fn file_in(kit: &Path) -> PathBuf {
    state_folder(kit).join("sites.json")
}

impl KnownSites {
    pub(super) fn new(names: &[String]) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            sites: names.iter().map(|name| (name.clone(), None)).collect(),
        }
    }

    pub fn read(kit: &Path) -> Result<Self> {
        let path = file_in(kit);
        if !files::is_there(&path)? {
            return Ok(Self::new(&[]));
        }
        let read = || {
            let json = files::read_versioned(&path, FORMAT_VERSION)?;
            anyhow::Ok(serde_json::from_value(json)?)
        };
        read().with_context(|| format!("remove {} to list the sites afresh", path.display()))
    }

    pub fn save(&self, kit: &Path) -> Result<()> {
        files::create_durable_folder(&state_folder(kit))?;
        files::write_durably(&file_in(kit), &serde_json::to_vec_pretty(self)?)
    }
}
