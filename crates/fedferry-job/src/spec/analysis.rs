//! `datasets`, `[site_datasets]`, and `[analysis]`, which takes the place of a model and its trainer.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use fedferry_stats::Analysis;
use itertools::Itertools;
use toml::Table;

use super::JobSpec;
use super::keys::{FlatSettings, Key, Setting};
use super::nearest;
use super::source::{Mistake, require};
use crate::datasets::{self, Datasets};

pub(super) const SITE_DATASETS: &str = "site_datasets";
/// The keys that a job with an analysis may have.
const KEYS: [&str; 9] = [
    "name",
    "sites",
    "analysis",
    "datasets",
    SITE_DATASETS,
    "secure_aggregation",
    "deadline",
    "resources",
    "format_version",
];
const MAX_DATASETS: usize = 100;

impl Setting for Analysis {
    const KEYS: &[Key] = &Key::all_named(Analysis::KEYS);

    fn store(&self, key: &str, into: &mut FlatSettings) {
        Table::try_from(self).ok().store(key, into);
    }
}

impl Setting for BTreeMap<String, Datasets> {
    fn store(&self, key: &str, into: &mut FlatSettings) {
        Table::try_from(self).ok().store(key, into);
    }
}

/// Whether a job with an analysis has the setting with this dotted key.
pub(super) fn has_use_for(setting: &str) -> bool {
    KEYS.contains(&setting.split('.').next().unwrap_or(setting))
}

impl JobSpec {
    /// Those that every site must have.
    pub fn dataset_names(&self) -> Vec<String> {
        let of_analysis = self.analysis.iter().map(|it| &it.dataset);
        let names = self.datasets.iter().chain(of_analysis);
        names.cloned().sorted().dedup().collect()
    }

    /// What a site has under `run`, with whole paths.
    pub fn datasets_of(&self, site: &str) -> Result<Datasets> {
        let written = self.site_datasets.get(site).cloned().unwrap_or_default();
        written.seen_from(self.file.parent().unwrap_or(Path::new("")))
    }

    pub(super) fn check_datasets(&self, sites_in_file: &[String]) -> Result<(), Mistake> {
        require(
            self.datasets.len() <= MAX_DATASETS,
            "datasets",
            format!("datasets is past the limit of {MAX_DATASETS} names"),
        )?;
        let key = self
            .analysis
            .as_ref()
            .map_or("datasets", |_| "analysis.dataset");
        for name in self.dataset_names() {
            datasets::check_name(&name).map_err(|error| Mistake::new(key, error))?;
        }
        for site in self.site_datasets.keys() {
            let near = nearest(site, self.sites.iter().map(String::as_str)).0;
            require(
                self.sites.contains(site) || sites_in_file.contains(site),
                &format!("{SITE_DATASETS}.{site}"),
                format!(
                    "[{SITE_DATASETS}.{site}] is for no site of the job; the nearest is {near}"
                ),
            )?;
        }
        require(
            self.site_datasets.is_empty() || !self.dataset_names().is_empty(),
            SITE_DATASETS,
            r#"a trainer is given only the datasets that the job lists; add a line such as datasets = ["heart"] above the tables"#,
        )
    }

    pub(super) fn check_analysis(&self, written: &dyn Fn(&str) -> bool) -> Result<(), Mistake> {
        let Some(analysis) = &self.analysis else {
            return Ok(());
        };
        for key in Self::KEYS.iter().map(|key| key.name) {
            require(
                !written(key) || KEYS.contains(&key),
                key,
                format!(
                    "a job with [analysis] trains nothing and needs every site, so it has no use for {key}; remove that"
                ),
            )?;
        }
        analysis.check().map_err(|error| {
            Mistake::new(
                &format!("analysis.{}", error.key().unwrap_or_default()),
                &error,
            )
        })?;
        require(
            self.dataset_names().len() == 1,
            "datasets",
            "an analysis reads only its own dataset; remove datasets",
        )?;
        let Some(secure) = self.secure_aggregation else {
            return Ok(());
        };
        require(
            secure.is_range_unset(),
            "secure_aggregation.range",
            "an analysis's sums need no range; remove it",
        )?;
        require(
            !analysis.site_effects,
            "analysis.site_effects",
            "site_effects needs each site's own sums, which [secure_aggregation] hides; use only one of the two",
        )
    }
}
