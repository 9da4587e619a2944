//! Where a site keeps its datasets' privacy ledgers.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use fedferry_admin::{Budget, Ledger, StoreError};
use fedferry_job::datasets::Datasets;
use fedferry_job::privacy::{LEDGER, Spending, ledger_in, ledgers_in_output};
use fedferry_job::support::files;

use super::workspace::Workspace;

/// All that it does blocks.
pub struct Ledgers(PathBuf);

impl Ledgers {
    pub fn of_kit(kit: &Path) -> Self {
        Self(Workspace::new(kit).state().join("privacy"))
    }

    /// `run` throws its kits away, so there they are in its output.
    pub(crate) fn of_site(kit: &Path, name: &str, run_output: Option<&Path>) -> Self {
        match run_output {
            Some(output) => Self(ledgers_in_output(output, name)),
            None => Self::of_kit(kit),
        }
    }

    pub(crate) fn of(&self, dataset: &str) -> Ledger {
        ledger_in(&self.0, dataset)
    }

    /// The datasets that have one, even those which the site no longer names.
    pub fn names(&self) -> Result<BTreeSet<String>> {
        let name_of = |file: &PathBuf| {
            let name = files::name_of(file);
            let (stem, ending) = name.split_once('.')?;
            ending.starts_with(LEDGER).then(|| stem.to_owned())
        };
        Ok(files::list(&self.0)?.iter().filter_map(name_of).collect())
    }

    pub fn spending(&self, name: &str, datasets: &Datasets) -> Result<Spending> {
        Ok(Spending::read(
            name,
            &self.of(name),
            budget_of(name, datasets)?,
        )?)
    }

    /// Fails if the dataset's ledger is damaged, or if its count may stand under an earlier name.
    pub(crate) fn check(&self, dataset: &str, datasets: &Datasets) -> Result<()> {
        let spent = self.of(dataset).spent(Budget::UNLIMITED);
        let spent = spent.map_err(|error| unusable(dataset, &error))?;
        if spent > 0.0 || datasets.privacy_of(dataset).is_none() {
            return Ok(());
        }
        let is_orphan = |name: &String| datasets.iter().all(|(named, _)| named != name);
        let Some(orphan) = self.names()?.into_iter().find(is_orphan) else {
            return Ok(());
        };
        let folder = self.0.display();
        tracing::warn!(
            "{folder} has a ledger for {orphan}, which is no dataset any more. If {dataset} has its rows, rename its two files after {dataset}; if not, move them out of that folder"
        );
        bail!(
            "the dataset {dataset} may have been renamed, and its privacy budget would then count from 0; the site's log tells its operator what to do"
        )
    }
}

pub(crate) fn budget_of(name: &str, datasets: &Datasets) -> Result<Budget> {
    let rules = datasets.privacy_of(name);
    rules.map_or(Ok(Budget::UNLIMITED), |rules| rules.budget())
}

/// In words that the server may hear. The site's log has the rest.
pub(crate) fn unusable(dataset: &str, error: &StoreError) -> anyhow::Error {
    tracing::warn!("{error}");
    anyhow!(
        "the privacy ledger of the dataset {dataset} is damaged or cannot be written, so the site does not use that dataset; `fedferry privacy KIT` or the site's log tells its operator more"
    )
}
