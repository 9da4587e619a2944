//! `local/policy.toml`: what a site's operator allows.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use toml::Table;

use super::launcher::LauncherSettings;
use super::{Federation, Fingerprint, Kit, MetricKinds};
use crate::spec::{Patterns, nearest};
use crate::support::files;

pub const POLICY: &str = "local/policy.toml";
const KEYS: [&str; 8] = [
    "approve",
    "may_vary",
    "metrics",
    "metric_kinds",
    "secure_aggregation",
    "peers",
    "researchers",
    "launcher",
];

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SitePolicy {
    approve: Option<bool>,
    may_vary: Patterns,
    /// The only tags, scores and meta keys that may leave.
    pub metrics: Option<Patterns>,
    /// What may leave beside single numbers.
    pub metric_kinds: MetricKinds,
    secure_aggregation: Option<bool>,
    /// The only keys that the site masks with.
    pub peers: Option<Vec<Fingerprint>>,
    /// The only people whose jobs the site takes.
    pub researchers: Option<NameList>,
    pub launcher: LauncherSettings,
    /// As the file has it.
    #[serde(skip)]
    pub text: String,
    /// Some defaults depend on it.
    #[serde(skip)]
    pub federation: Federation,
}

/// Names in a policy. No two members' names differ only in case, so that does not count.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct NameList(Vec<String>);

impl TryFrom<Vec<String>> for NameList {
    type Error = String;

    fn try_from(names: Vec<String>) -> Result<Self, String> {
        let names: Vec<String> = names.iter().map(|name| name.trim().into()).collect();
        let is_no_name = |name: &&String| name.is_empty() || name.contains([',', ';', '*', ' ']);
        match names.iter().find(is_no_name) {
            Some(name) => Err(format!(
                r#"{name:?} is not one whole name; list each by itself, as in ["ana", "ben"]"#
            )),
            None => Ok(Self(names)),
        }
    }
}

impl NameList {
    pub fn has(&self, name: &str) -> bool {
        self.iter().any(|listed| listed.eq_ignore_ascii_case(name))
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str)
    }
}

impl SitePolicy {
    /// An error may quote the file, so it must stay at the site.
    pub fn read(kit: &Path, federation: Federation) -> Result<Self> {
        let path = kit.join(POLICY);
        let mut policy = Self::default();
        if files::is_there(&path)? {
            let text = files::read_toml_text(&path)?;
            policy = Self::parse(text).with_context(|| format!("cannot use {}", path.display()))?;
        }
        check_not_misplaced(kit)?;
        policy.federation = federation;
        Ok(policy)
    }

    /// As [`read`](Self::read), with an error that the server may hear.
    pub fn read_for_command(kit: &Kit) -> Result<Self> {
        Self::read(&kit.folder, kit.federation)
            .map_err(|error| files::unusable_at_site(POLICY, &error))
    }

    fn parse(text: String) -> Result<Self> {
        let table: Table = text.parse()?;
        if let Some(key) = table.keys().find(|key| !KEYS.contains(&key.as_str())) {
            let near = nearest(key, KEYS).0;
            bail!("{key:?} is not a key of a policy; the nearest is {near}");
        }
        let launcher = table.get("launcher").and_then(toml::Value::as_table);
        let mut in_launcher = launcher.into_iter().flat_map(Table::keys);
        if let Some(key) = in_launcher.find(|key| KEYS.contains(&key.as_str())) {
            bail!(
                "{key} is below [launcher], and so within that table; move it to the top of the file"
            );
        }
        let mut in_launcher = launcher.into_iter().flat_map(Table::keys);
        if let Some(key) = in_launcher.find(|key| !LauncherSettings::KEYS.contains(&key.as_str())) {
            let near = nearest(key, LauncherSettings::KEYS).0;
            bail!("{key:?} is not a key of [launcher]; the nearest is {near}");
        }
        let policy: Self = toml::from_str(&text)?;
        policy.launcher.check()?;
        ensure!(
            policy.peers.is_none() || policy.needs_secure_aggregation(),
            "peers protects nothing in a job without secure aggregation; remove peers, or secure_aggregation = false"
        );
        Ok(Self { text, ..policy })
    }

    /// Whether an app starts only after `fedferry approve`.
    pub fn needs_approval(&self) -> bool {
        self.approve.unwrap_or(self.federation.is_fedferry())
    }

    /// Whether a job without it is refused.
    pub fn needs_secure_aggregation(&self) -> bool {
        self.secure_aggregation.unwrap_or(self.peers.is_some())
    }

    pub(crate) fn warn_of_idle_keys(&self) {
        if !self.needs_approval() && !self.may_vary.is_empty() {
            tracing::warn!("may_vary in {POLICY} has no effect without approve = true");
        }
    }

    /// Whether a setting such as `config.optimizer.lr` may change without a new approval. A pattern may leave out
    /// `config.`, and one that names a table holds for all within it.
    pub fn may_vary(&self, key: &str) -> bool {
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

    pub fn lets_out(&self, name: &str) -> bool {
        self.metrics
            .as_ref()
            .is_none_or(|allowed| allowed.matches(name))
    }

    /// The key for whose sake all that leaves must pass the site's egress, if there is one. Such a site takes no stock
    /// job and no shell command, and sends no log.
    pub fn confining_key(&self) -> Option<&'static str> {
        match (&self.metrics, &self.launcher) {
            (Some(_), _) => Some("metrics"),
            (None, LauncherSettings::Sandbox(_)) => Some("the sandbox launcher"),
            (None, launcher) if launcher.confinement().is_some() => Some("images"),
            (None, _) if self.peers.is_some() => Some("peers"),
            (None, _) => self
                .needs_secure_aggregation()
                .then_some("secure_aggregation"),
        }
    }

    /// The key that NVFlare's worker cannot be held to, if there is one.
    pub fn key_against_stock_jobs(&self) -> Option<&'static str> {
        match self.launcher {
            LauncherSettings::Slurm(_) => Some("the slurm launcher"),
            _ => self.confining_key(),
        }
    }
}

/// A policy that is not where it is looked for would be a protection dropped in silence.
pub(super) fn check_not_misplaced(kit: &Path) -> Result<()> {
    let right = kit.join(POLICY);
    for folder in ["", "startup", "local"] {
        for path in files::list(&kit.join(folder))? {
            let name = files::name_of(&path).to_lowercase();
            ensure!(
                path == right || !["policy.toml", "policy.toml.txt"].contains(&name.as_str()),
                "{} is not read; move what it says into {}, and remove it",
                path.display(),
                right.display()
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_has_each_key_once() {
        let of_launcher = LauncherSettings::KEYS.map(|key| format!("launcher.{key}"));
        let keys = KEYS.map(String::from).into_iter().chain(of_launcher);
        crate::manual::assert_lists("site-files.md", "The policy", keys);
    }

    #[test]
    fn a_launcher_s_mistakes_are_named() {
        for (lines, words) in [
            ("read = []", "missing field `kind`"),
            ("kind = 'docker'", "`sandbox`"),
            ("kind = 'process'\nread = []", "unknown field `read`"),
            ("kind = 'sandbox'\nsetup = ''", "unknown field `setup`"),
            ("kind = 'sandbox'\napprove = true", "move it to the top"),
            ("kind = 'sandbox'\nread = ['~/data']", "whole path"),
            ("kind = 'sandbox'\nenv = ['HF_*']", "no patterns"),
            ("kind = 'slurm'\noptions = ['--gres=gpu:1']", "cannot have"),
            ("kind = 'slurm'\noptions = ['-Jname']", "cannot have"),
            ("kind = 'slurm'\nimage = 'x'", "the nearest is images"),
            (
                "kind = 'slurm'\nimages.a = '/a'\nenv = ['PATH']",
                "its own PATH",
            ),
            ("kind = 'slurm'\nread = ['/data']", "only in an image"),
            (
                "kind = 'slurm'\ngpu_types = { 'a:2' = 8 }",
                "no type's name",
            ),
            ("kind = 'slurm'\ngpu_types = { a = 0 }", "memory in GiB"),
            ("kind = 'sandbox'\nmemory = 16", "give its unit"),
            ("kind = 'sandbox'\nimages.a = '/a.sif'", "runs no images"),
            ("kind = 'apptainer'", "names no image"),
            ("kind = 'apptainer'\nimages.a = 'docker://a'", "whole path"),
            (
                "kind = 'slurm'\nsetup = '#SBATCH -p gpu'",
                "move them to options",
            ),
        ] {
            let error = SitePolicy::parse(format!("[launcher]\n{lines}"))
                .err()
                .unwrap();
            assert!(error.to_string().contains(words), "{error}");
        }
    }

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
