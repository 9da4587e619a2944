//! `[secure_aggregation]`: the coordinator learns each round's mean, and no site's update.

use fedferry_tensor::Reducer;
use fedferry_tensor::masks::Roster;
use serde::{Deserialize, Serialize};

use super::JobSpec;
use super::keys::keys;
use super::source::{Mistake, require};

/// What stands for a `range` that is not set, in an app. Approvals hang on that text.
const UNSET_RANGE: f64 = 16.0;
/// Batch norm's variances change by thousands. In 64 bits this still leaves steps of 4e-12.
const DEFAULT_RANGE: f64 = (1 << 24) as f64;

keys! {
    #[derive(Debug, Clone, Copy, Default, Deserialize, Serialize)]
    #[serde(
        deny_unknown_fields,
        expecting = "a table, [secure_aggregation], which may be empty",
        into = "Recorded"
    )]
    pub struct SecureAggregation {
        range: Option<f64> => |it| it.range(),
    }
}

#[derive(Serialize)]
struct Recorded {
    range: f64,
}

impl From<SecureAggregation> for Recorded {
    fn from(secure: SecureAggregation) -> Self {
        Self {
            range: secure.range.unwrap_or(UNSET_RANGE),
        }
    }
}

impl SecureAggregation {
    /// The most that a float may change by in a round.
    pub fn range(self) -> f64 {
        self.range.unwrap_or(DEFAULT_RANGE)
    }

    /// Whether this may be the same table as one whose range an output folder of format 3 has `recorded`.
    pub fn was_recorded_as(self, recorded: &str) -> bool {
        self.is_range_unset() && recorded == UNSET_RANGE.to_string()
    }

    pub fn is_range_unset(self) -> bool {
        self.range.is_none()
    }

    /// The table that an app's was recorded from. The app alone cannot say whether its range was set.
    pub fn as_written(self, is_range_unset: bool) -> Self {
        let stands_for_unset = is_range_unset && self.range == Some(UNSET_RANGE);
        Self {
            range: self.range.filter(|_| !stands_for_unset),
        }
    }
}

impl JobSpec {
    pub(super) fn check_secure_aggregation(&self) -> Result<(), Mistake> {
        let Some(range) = self.secure_aggregation.map(SecureAggregation::range) else {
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
