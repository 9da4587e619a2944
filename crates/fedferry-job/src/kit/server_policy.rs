//! `local/policy.toml` in the server's kit.

use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::policy::{NameList, POLICY, check_not_misplaced};
use crate::support::files;

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ServerPolicy {
    /// Researchers and sites that are not let in, whatever their certificates.
    pub barred: NameList,
    /// Researchers whose jobs may have a workflow, which is code that runs on the server.
    pub workflows: NameList,
}

impl ServerPolicy {
    pub fn read(kit: &Path) -> Result<Self> {
        check_not_misplaced(kit)?;
        let path = kit.join(POLICY);
        if !files::is_there(&path)? {
            return Ok(Self::default());
        }
        toml::from_str(&files::read_toml_text(&path)?)
            .with_context(|| format!("cannot use {}", path.display()))
    }
}
