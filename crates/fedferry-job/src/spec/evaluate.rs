//! `[evaluate]`.

use serde::Deserialize;

use super::diagnostics::nearest;
use super::keys::keys;
use super::source::{Mistake, require};

const MAX: &str = "max";
const MIN: &str = "min";

keys! {
    #[derive(Debug, Clone, Default, Deserialize)]
    #[serde(deny_unknown_fields, expecting = "a table, [evaluate]")]
    pub struct Evaluate {
        /// What decides the best model.
        pub metric: Option<String>,
        pub mode: Option<String>,
        pub(super) every: Option<u64> => |it| it.every(),
        pub patience: Option<u64>,
        /// How much better a score must be to count against `patience`.
        pub min_delta: Option<f64>,
    }
}

impl Evaluate {
    /// After each round, with the highest `metric` as the best.
    pub fn maximising(metric: &str) -> Self {
        Self {
            metric: Some(metric.into()),
            mode: Some(MAX.into()),
            ..Self::default()
        }
    }

    pub fn every(&self) -> u64 {
        self.every.unwrap_or(1)
    }

    /// Whether `value` beats `other` by more than `margin`. A tie does not, and nor does a NaN.
    pub fn is_better(&self, value: f64, other: f64, margin: f64) -> bool {
        if self.mode.as_deref() == Some(MIN) {
            value < other - margin
        } else {
            value > other + margin
        }
    }

    pub(super) fn check(&self) -> Result<(), Mistake> {
        let has_metric = self.metric.is_some();
        require(
            self.metric.as_deref() != Some(""),
            "evaluate.metric",
            "metric is empty; name one that the trainer sends",
        )?;
        require(
            !has_metric || self.mode.is_some(),
            "evaluate.metric",
            r#"metric needs a mode; add mode = "max" if higher is better, or mode = "min""#,
        )?;
        if let Some(mode) = self.mode.as_deref() {
            let near = nearest(mode, [MAX, MIN]).0;
            require(
                mode == near,
                "evaluate.mode",
                format!(r#"mode must be "max" or "min", not {mode:?}; the nearest is {near}"#),
            )?;
            require(
                has_metric,
                "evaluate.mode",
                r#"mode needs a metric; add one, such as metric = "accuracy""#,
            )?;
        }
        require(
            self.every() > 0,
            "evaluate.every",
            "every must be 1 or more",
        )?;
        require(
            self.patience != Some(0),
            "evaluate.patience",
            "patience must be 1 or more; leave it out to run every round",
        )?;
        require(
            has_metric || self.patience.is_none(),
            "evaluate.patience",
            "patience needs a metric and a mode; add those",
        )?;
        let Some(min_delta) = self.min_delta else {
            return Ok(());
        };
        require(
            min_delta.is_finite() && min_delta >= 0.0,
            "evaluate.min_delta",
            format!("min_delta must be 0 or more, not {min_delta}"),
        )?;
        require(
            self.patience.is_some(),
            "evaluate.min_delta",
            "min_delta only says what patience takes for an improvement; add patience, such as patience = 3",
        )
    }
}
