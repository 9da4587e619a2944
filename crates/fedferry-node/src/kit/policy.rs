//! `local/policy.toml`: what a site's operator allows.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use serde::Deserialize;
use toml::Table;

use crate::job::{Patterns, nearest};
use crate::support::files;

pub(crate) const POLICY: &str = "local/policy.toml";
const KEYS: [&str; 3] = ["approve", "may_vary", "metrics"];

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct SitePolicy {
    /// Whether an app starts only after `fedferry approve`.
    pub(crate) approve: bool,
    may_vary: Patterns,
    /// The only tags, scores and meta keys that may leave.
    pub(crate) metrics: Option<Patterns>,
    /// As the file has it.
    #[serde(skip)]
    pub(crate) text: String,
}

impl SitePolicy {
    /// An error may quote the file, so it must stay at the site.
    pub(crate) fn read(kit: &Path) -> Result<Self> {
        let path = kit.join(POLICY);
        if path.symlink_metadata().is_err() {
            return check_not_misplaced(kit).map(|()| Self::default());
        }
        let text = files::read_toml_text(&path)?;
        Self::parse(text).with_context(|| format!("cannot use {}", path.display()))
    }

    /// As [`read`](Self::read), with an error that the server may hear.
    pub(crate) fn read_for_command(kit: &Path) -> Result<Self> {
        Self::read(kit).map_err(|error| {
            tracing::warn!("{error:#}");
            anyhow!("the site cannot use its {POLICY}; its log says why")
        })
    }

    fn parse(text: String) -> Result<Self> {
        let table: Table = text.parse()?;
        if let Some(key) = table.keys().find(|key| !KEYS.contains(&key.as_str())) {
            let near = nearest(key, KEYS).0;
            bail!("{key:?} is not a key of a policy; the nearest is {near}");
        }
        let policy = toml::from_str(&text)?;
        Ok(Self { text, ..policy })
    }

    pub(crate) fn warn_of_idle_keys(&self) {
        if !self.approve && !self.may_vary.is_empty() {
            tracing::warn!("may_vary in {POLICY} has no effect without approve = true");
        }
    }

    /// Whether a setting such as `config.optimizer.lr` may change without a new approval. A pattern may leave out
    /// `config.`, and one that names a table holds for all within it.
    pub(crate) fn may_vary(&self, key: &str) -> bool {
        let Some((_, short)) = key.split_once('.') else {
            return false;
        };
        let start = key.len() - short.len();
        let ends = short.match_indices('.').map(|(index, _)| start + index);
        let mut ends = ends.chain([key.len()]);
        ends.any(|end| {
            self.may_vary.matches(&key[start..end]) || self.may_vary.matches(&key[..end])
        })
    }

    pub(crate) fn lets_out(&self, name: &str) -> bool {
        self.metrics
            .as_ref()
            .is_none_or(|allowed| allowed.matches(name))
    }

    /// The key for whose sake all that leaves must pass the site's egress, if there is one. Such a site takes no stock
    /// job and no shell command, and sends no log.
    pub(crate) fn confining_key(&self) -> Option<&'static str> {
        self.metrics.as_ref().map(|_| "metrics")
    }
}

/// A policy that is not where it is looked for would be a protection dropped in silence.
fn check_not_misplaced(kit: &Path) -> Result<()> {
    for folder in ["", "startup", "local"] {
        for entry in files::entries(&kit.join(folder)) {
            let name = entry.file_name().to_string_lossy().to_lowercase();
            if ["policy.toml", "policy.toml.txt"].contains(&name.as_str()) {
                bail!(
                    "{} is not read; make it {}",
                    entry.path().display(),
                    kit.join(POLICY).display()
                );
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn may_vary_names_settings_and_whole_tables() {
        let policy =
            SitePolicy::parse("may_vary = ['lr', 'config.seed', 'adam', 's*e']".into()).unwrap();
        for key in [
            "config.lr",
            "custom_props.lr",
            "config.seed",
            "config.adam.beta",
            "config.size",
        ] {
            assert!(policy.may_vary(key), "{key}");
        }
        for key in ["config.lr2", "config.data.lr", "config.adamw", "scope"] {
            assert!(!policy.may_vary(key), "{key}");
        }
    }
}
