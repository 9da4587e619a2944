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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_has_each_key_once() {
        let error = toml::from_str::<ServerPolicy>("other = 1").err().unwrap();
        let (_, expected) = error.message().split_once("expected").unwrap();
        let keys = expected.split('`').skip(1).step_by(2);
        crate::manual::assert_lists("site-files.md", "The server's policy", keys);
    }
}
