//! `local/config.toml`: a site's own settings for its trainers.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use toml::Table;

use crate::support::files;

pub const OWN_CONFIG: &str = "local/config.toml";

/// An error may quote the file, so it must stay at the site too.
pub fn read_own_config(kit: &Path) -> Result<Table> {
    let path = kit.join(OWN_CONFIG);
    if !files::is_there(&path)? {
        return Ok(Table::new());
    }
    let text = files::read_toml_text(&path)?;
    let read = || {
        let config: Table = text.parse()?;
        for name in ["config", "site_config"] {
            let is_heading = config.get(name).is_some_and(toml::Value::is_table);
            ensure!(
                !is_heading,
                "the whole file is laid over the job's [config], so remove its heading [{name}]"
            );
        }
        Ok(config)
    };
    read().with_context(|| format!("cannot use {}", path.display()))
}
