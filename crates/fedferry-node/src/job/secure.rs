//! `[secure_aggregation]`: the coordinator learns each round's mean, and no site's update.

use fedferry_tensor::Reducer;
use fedferry_tensor::masks::Roster;
use serde::{Deserialize, Serialize};

use super::Job;
use super::source::{Mistake, require};

const DEFAULT_RANGE: f64 = 16.0;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a table, [secure_aggregation], which may be empty"
)]
pub(crate) struct SecureAggregation {
    /// The most that a float may change by in a round.
    pub(crate) range: f64,
}

impl Default for SecureAggregation {
    fn default() -> Self {
        Self {
            range: DEFAULT_RANGE,
        }
    }
}

impl Job {
    pub(super) fn check_secure_aggregation(&self) -> Result<(), Mistake> {
        let Some(SecureAggregation { range }) = self.secure_aggregation else {
            return Ok(());
        };
        require(
            (1e-9..=1e12).contains(&range),
            "secure_aggregation.range",
            "range must be from 1e-9 to 1e12",
        )?;
        require(
            self.strategy.reducer() == Reducer::Mean,
            "strategy.name",
            format!(
                "{} must see each site's values, which [secure_aggregation] hides; use fedavg or an optimiser, or leave that table out",
                self.strategy.name()
            ),
        )?;
        let least = Roster::LEAST;
        let counts = [
            ("sites", self.sites.len()),
            ("sites_per_round", self.sites_per_round()),
            ("min_sites", self.min_sites()),
        ];
        counts.into_iter().try_for_each(|(key, count)| {
            let message = format!(
                "[secure_aggregation] needs at least {least} sites in each round, and {key} allows {count}; with fewer, the mean gives each site's update away"
            );
            require(count >= least, key, message)
        })
    }
}
