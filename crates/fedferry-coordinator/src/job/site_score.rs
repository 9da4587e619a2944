//! What one site adds to a score of all sites, and how those parts come together.

use fedferry_pipe::Pooled;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Score {
    /// It goes into a weighted mean.
    Number(f64),
    Pooled(Pooled),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct SiteScore {
    pub(crate) value: Score,
    pub(crate) weight: f64,
}

impl SiteScore {
    pub(crate) fn at_weight(&self, weight: f64) -> Self {
        Self {
            value: self.value.clone(),
            weight,
        }
    }

    pub(crate) fn pooled(&self) -> Option<&Pooled> {
        match &self.value {
            Score::Number(_) => None,
            Score::Pooled(pooled) => Some(pooled),
        }
    }

    fn number(&self) -> Option<f64> {
        match self.value {
            Score::Number(number) => Some(number),
            Score::Pooled(_) => None,
        }
    }

    /// Whether it counts beside the `first` that is pooled, if any is. An infinity always does, or a model that is
    /// infinitely bad at one site could win.
    pub(crate) fn goes_with(&self, first: Option<&Pooled>) -> bool {
        self.pooled().map(Pooled::kind) == first.map(Pooled::kind)
            || self.number().is_some_and(f64::is_infinite)
    }
}

/// The pooled value of `scores`, or their weighted mean. It is NaN if there are none.
pub(crate) fn combined(scores: impl IntoIterator<Item = SiteScore>) -> f64 {
    let (numbers, parts): (Vec<_>, Vec<_>) =
        scores.into_iter().partition_map(|it| match it.value {
            Score::Number(number) => itertools::Either::Left((number, it.weight)),
            Score::Pooled(part) => itertools::Either::Right(part),
        });
    match &numbers[..] {
        [] => Pooled::value_of_all(&parts),
        // Exactly, so that a tie between two rounds does not hang on their weights.
        [(first, _), rest @ ..] if rest.iter().all(|(value, _)| value == first) => *first,
        _ => {
            let sum: f64 = numbers.iter().map(|(value, weight)| value * weight).sum();
            sum / numbers.iter().map(|(_, weight)| weight).sum::<f64>()
        }
    }
}
