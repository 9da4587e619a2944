//! `local/datasets.toml`: the names by which jobs know a site's data. Its paths never leave the site.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use fedferry_stats::{Analysis, Dataset};
use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use crate::privacy::PrivacyRules;
use crate::support::{a_few, files, names};

pub const DATASETS: &str = "local/datasets.toml";
const VERSION_KEY: &str = "format_version";
const FORMAT_VERSION: u32 = 1;
const MAX_DATASETS: usize = 1000;

/// By name.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(try_from = "Table")]
pub struct Datasets(BTreeMap<String, Entry>);

#[derive(Debug, Clone, Serialize)]
struct Entry {
    #[serde(flatten)]
    dataset: Dataset,
    #[serde(flatten)]
    privacy: Option<PrivacyRules>,
}

impl TryFrom<Table> for Datasets {
    type Error = String;

    fn try_from(table: Table) -> Result<Self, String> {
        Self::of_table(table).map_err(|error| format!("{error:#}"))
    }
}

impl Datasets {
    /// Each path is whole. An error may quote the file, so it must stay at the site.
    pub fn read(kit: &Path) -> Result<Self> {
        let path = std::path::absolute(kit.join(DATASETS))?;
        if !files::is_there(&path)? {
            return Ok(Self::default());
        }
        let text = files::read_toml_text(&path)?;
        let read = || {
            let mut table: Table = text.parse()?;
            if let Some(version) = table.remove(VERSION_KEY) {
                files::check_version(version.try_into()?, FORMAT_VERSION)?;
            }
            Self::of_table(table)?.seen_from(path.parent().unwrap_or(kit))
        };
        read().with_context(|| format!("cannot use {}", path.display()))
    }

    /// As [`read`](Self::read), with an error that the server may hear.
    pub fn read_for_command(kit: &Path) -> Result<Self> {
        Self::read(kit).map_err(|error| files::unusable_at_site(DATASETS, &error))
    }

    pub fn write(&self, kit: &Path) -> Result<()> {
        files::write(&kit.join(DATASETS), toml::to_string(self)?)
    }

    fn of_table(table: Table) -> Result<Self> {
        ensure!(
            table.len() <= MAX_DATASETS,
            "it is past the limit of {MAX_DATASETS} datasets"
        );
        let mut datasets = BTreeMap::new();
        for (name, entry) in table {
            check_name(&name)?;
            let dataset = read_entry(entry).with_context(|| format!("in the dataset {name}"))?;
            datasets.insert(name, dataset);
        }
        Ok(Self(datasets))
    }

    /// These with whole paths, if they were written in a file in `folder`.
    pub fn seen_from(mut self, folder: &Path) -> Result<Self> {
        for Entry { dataset, .. } in self.0.values_mut() {
            dataset.path = std::path::absolute(files::resolve(folder, &dataset.path))?;
        }
        self.check_budgets_stand_alone()?;
        Ok(self)
    }

    /// A ledger goes by its dataset's name, so a second name for the same rows would get around it.
    fn check_budgets_stand_alone(&self) -> Result<()> {
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
        let places = Vec::from_iter(self.iter().map(|(name, it)| (name, real(&it.path))));
        let with_budget = places.iter().filter(|it| self.privacy_of(it.0).is_some());
        for (name, place) in with_budget {
            let overlaps = |other: &Path| other.starts_with(place) || place.starts_with(other);
            if let Some((other, _)) = places.iter().find(|it| it.0 != *name && overlaps(&it.1)) {
                bail!(
                    "the datasets {name} and {other} have the same files, so training on {other} would not count towards the privacy budget of {name}; give those files one name"
                );
            }
        }
        Ok(())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &Dataset)> {
        self.0.iter().map(|(name, entry)| (name, &entry.dataset))
    }

    /// Those of a dataset that has a budget.
    pub fn privacy_of(&self, name: &str) -> Option<PrivacyRules> {
        self.0.get(name)?.privacy
    }

    /// One that is there. The error names no path.
    pub fn get(&self, name: &str) -> Result<&Dataset> {
        let Some(Entry { dataset, .. }) = self.0.get(name) else {
            let others = match a_few(self.0.keys()) {
                names if names.is_empty() => "nor any other".into(),
                names => format!("but has {names}"),
            };
            bail!(
                "the site has no dataset {name:?}, {others}; its operator names each in {DATASETS}"
            );
        };
        dataset.path.metadata().with_context(|| {
            format!("the site cannot find its dataset {name:?}; its operator must mend the path in {DATASETS}")
        })?;
        Ok(dataset)
    }

    /// Those that a job has `listed`, and the others.
    pub fn paths_for(&self, listed: &[String]) -> Result<DatasetPaths> {
        let mut paths = DatasetPaths::default();
        for name in listed {
            paths.listed.push(self.get(name)?.path.clone());
        }
        let others = self.iter().filter(|(name, _)| !listed.contains(name));
        paths.others = others.map(|(_, it)| it.path.clone()).collect();
        Ok(paths)
    }

    /// Whether its dataset lists its kind, so that it needs no approval.
    pub fn is_open_to(&self, analysis: &Analysis) -> bool {
        let dataset = self.0.get(&analysis.dataset);
        dataset.is_some_and(|it| it.dataset.analyses.contains(&analysis.kind))
    }
}

/// A site's datasets, as one job is to see them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DatasetPaths {
    pub listed: Vec<PathBuf>,
    others: Vec<PathBuf>,
}

impl DatasetPaths {
    /// The real places of those that the job does not list under any name.
    pub fn to_hide(&self) -> Vec<PathBuf> {
        let listed = Vec::from_iter(self.listed.iter().flat_map(|it| it.canonicalize()));
        let others = self.others.iter().flat_map(|it| it.canonicalize());
        others.filter(|it| !listed.contains(it)).collect()
    }
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    names::check_segment("a dataset's name", name)?;
    ensure!(
        name != VERSION_KEY
            && !Dataset::KEYS.contains(&name)
            && !PrivacyRules::KEYS[..2].contains(&name),
        "{name} is a key of a dataset, and no name for one; put a line such as [heart] above it"
    );
    Ok(())
}

/// A table of keys, or just a path.
fn read_entry(entry: Value) -> Result<Entry> {
    let mut privacy = None;
    let dataset = match entry {
        Value::String(path) => Dataset::at(path),
        Value::Table(mut keys) => {
            privacy = PrivacyRules::take_from(&mut keys)?;
            if let Some(key) = keys.keys().find(|it| !Dataset::KEYS.contains(&it.as_str())) {
                let near = names::nearest_in_spelling(
                    key,
                    Dataset::KEYS.into_iter().chain(PrivacyRules::KEYS),
                );
                bail!("{key:?} is not a key of a dataset; the nearest is {near}");
            }
            let read = keys.try_into();
            read.map_err(|error| anyhow!(error.to_string().trim().replace('\n', " ")))?
        }
        _ => bail!(r#"it must be a path, or a table with path = "...""#),
    };
    dataset.check()?;
    // A trainer is told each in a line of its own.
    ensure!(
        !dataset.path.to_string_lossy().contains(char::is_control),
        "its path has a line's end or another control character; write paths with /"
    );
    Ok(Entry { dataset, privacy })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_has_each_key_once() {
        let keys = Dataset::KEYS.into_iter().chain(PrivacyRules::KEYS);
        crate::manual::assert_lists("site-files.md", "Datasets", keys);
    }
}
