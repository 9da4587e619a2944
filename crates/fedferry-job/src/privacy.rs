//! A dataset's privacy budget as its site sets it, and what a site tells of it.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use fedferry_admin::{Budget, Ledger, StoreError};
use serde::{Deserialize, Serialize};
use toml::Table;

/// The ending of a ledger's file, whose stem is its dataset's name.
pub const LEDGER: &str = "ledger";

/// The keys of a dataset that say how private training may use it.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct PrivacyRules {
    epsilon: f64,
    delta: f64,
    /// What its results have in place of the trainer's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<f64>,
    /// Whether metrics, scores and meta may leave, though they have no noise.
    #[serde(default)]
    pub scores: bool,
}

impl PrivacyRules {
    pub(crate) const KEYS: [&str; 4] = ["epsilon", "delta", "weight", "scores"];

    /// Takes its keys out of a dataset's `entry`. `None` if that has none of them.
    pub(crate) fn take_from(entry: &mut Table) -> Result<Option<Self>> {
        let take = |key: &&str| Some((key.to_string(), entry.remove(*key)?));
        let own: Table = Self::KEYS.iter().filter_map(take).collect();
        let Some(given) = own.keys().next() else {
            return Ok(None);
        };
        if let Some(lacking) = Self::KEYS[..2].iter().find(|it| !own.contains_key(**it)) {
            bail!(
                "it has {given} and no {lacking}; a privacy budget needs two lines, such as epsilon = 8 and delta = 1e-5"
            );
        }
        let read = own.try_into::<Self>();
        let rules = read.map_err(|error| anyhow!(error.to_string().trim().replace('\n', " ")))?;
        rules.budget()?;
        ensure!(
            rules.weight.is_none_or(|it| it.is_normal() && it > 0.0),
            "its weight must be a number above 0, such as its number of rows"
        );
        Ok(Some(rules))
    }

    pub fn budget(&self) -> Result<Budget> {
        Ok(Budget::new(self.epsilon, self.delta)?)
    }
}

/// That of a dataset, among the ledgers in `folder`.
pub fn ledger_in(folder: &Path, dataset: &str) -> Ledger {
    Ledger::new(folder.join(format!("{dataset}.{LEDGER}")))
}

/// Under `run`: where a site keeps its ledgers.
pub fn ledgers_in_output(output: &Path, site: &str) -> PathBuf {
    output.join("checkpoint/privacy").join(site)
}

/// Where a dataset's count stands, over all jobs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Spending {
    pub name: String,
    pub spent: f64,
    /// Its budget, if it has one.
    pub epsilon: Option<f64>,
    pub delta: f64,
}

impl Spending {
    pub fn read(name: &str, ledger: &Ledger, budget: Budget) -> Result<Self, StoreError> {
        Ok(Self {
            name: name.into(),
            spent: ledger.spent(budget)?,
            epsilon: budget.epsilon(),
            delta: budget.delta(),
        })
    }

    /// Such as `ε = 2.104 of 8 at δ = 1e-5`.
    pub fn in_words(&self) -> String {
        let budget = self.epsilon.map(|epsilon| format!(" of {epsilon}"));
        let (spent, delta) = (self.spent, self.delta);
        format!(
            "ε = {spent:.3}{} at δ = {delta:e}",
            budget.unwrap_or_default()
        )
    }
}

/// What a site tells the coordinator, whenever that has changed.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PrivacyReport {
    /// Those of the job's that have a budget or have been charged.
    pub datasets: Vec<Spending>,
    /// Whether its trainer's scores stay at the site.
    pub keeps_scores: bool,
    /// Why it trains no more in this job, once its budget is spent.
    pub withdrawal: Option<String>,
}
