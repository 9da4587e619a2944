//! Which round is the best so far, and for how long none has improved.

use std::collections::BTreeMap;

use fedferry_job::spec::Evaluate;
use serde::{Deserialize, Serialize};

use crate::job::site_score::{SiteScore, combined};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Evaluations {
    pub(super) count: u64,
    /// Whether the last of them is of the latest model.
    pub(super) is_current: bool,
    /// How many have had a number since the last that was an improvement.
    pub(super) since_best: u64,
    /// That one, if a later round may be better by less than `min_delta`.
    #[serde(skip_serializing_if = "Option::is_none")]
    to_beat: Option<Best>,
    pub(super) best: Option<Best>,
    /// Of `evaluation.jsonl`, and of `checkpoint/evaluations.jsonl`.
    pub(super) lines_bytes: u64,
    pub(super) records_bytes: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Best {
    pub(crate) round: u64,
    pub(crate) metric: String,
    pub(crate) mode: String,
    pub(crate) value: f64,
    /// The scores that `value` is made of.
    #[serde(default)]
    pub(crate) by_site: BTreeMap<String, SiteScore>,
    /// The fingerprint of the checkpoint after that round, which is kept.
    pub(crate) checkpoint: Option<String>,
    /// For a workflow, which may score several models in one round: the number in that file's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) kept_as: Option<u64>,
    /// By site: the task that had made its local tensors by then. Format 3 has none.
    pub(crate) local_from: Option<BTreeMap<String, String>>,
}

impl Best {
    /// Its own mean and that of `other`, over the sites that have scored both and at the weights of `other`. A round must not win only because a site
    /// with hard data was late for its evaluation. If no site has, all that there is to go by is each one's own mean.
    pub(super) fn means_in_common(&self, other: &Self) -> [f64; 2] {
        if !self
            .by_site
            .keys()
            .any(|site| other.by_site.contains_key(site))
        {
            return [self.value, other.value];
        }
        [self, other].map(|round| {
            let in_common = |(site, score): (&String, &SiteScore)| {
                let weight = other.by_site.get(site)?.weight;
                self.by_site
                    .contains_key(site)
                    .then(|| score.at_weight(weight))
            };
            combined(round.by_site.iter().filter_map(in_common))
        })
    }

    /// That of the checkpoint which has its model.
    pub(super) fn number(&self) -> u64 {
        self.kept_as.unwrap_or(self.rounds())
    }

    /// How many rounds had been run by then.
    pub(super) fn rounds(&self) -> u64 {
        self.round.saturating_add(1)
    }
}

impl Evaluations {
    /// Takes note of a round's scores, and says whether it is the best so far.
    pub(super) fn judge(&mut self, candidate: Best, rule: &Evaluate) -> bool {
        let beats = |other: Option<&Best>, margin| {
            let is_better = |other: &Best| {
                let [old, new] = other.means_in_common(&candidate);
                rule.is_better(new, old, margin)
            };
            candidate.value.is_finite() && other.is_none_or(is_better)
        };
        let is_best = beats(self.best.as_ref(), 0.0);
        let to_beat = self.to_beat.as_ref().or(self.best.as_ref());
        if is_best && beats(to_beat, rule.min_delta.unwrap_or(0.0)) {
            self.since_best = 0;
            self.to_beat = None;
        } else if self.best.is_some() && !candidate.value.is_nan() {
            self.since_best += 1;
            self.to_beat = to_beat.filter(|_| rule.min_delta.is_some()).cloned();
        }
        if is_best {
            self.best = Some(candidate);
        }
        is_best
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::site_score::Score;

    fn best(scores: &[(&str, f64)]) -> Best {
        let score = |&(site, value): &(&str, f64)| {
            (
                site.to_owned(),
                SiteScore {
                    value: Score::Number(value),
                    weight: 1.0,
                },
            )
        };
        let by_site = scores.iter().map(score).collect();
        Best {
            round: 0,
            metric: "accuracy".into(),
            mode: "max".into(),
            value: 0.0,
            by_site,
            checkpoint: None,
            kept_as: None,
            local_from: None,
        }
    }

    #[test]
    fn two_rounds_are_compared_on_the_sites_that_have_scored_both() {
        let whole = best(&[("easy", 0.875), ("hard", 0.25)]);
        assert_eq!(
            whole.means_in_common(&best(&[("easy", 0.75)])),
            [0.875, 0.75]
        );
        assert_eq!(
            whole.means_in_common(&best(&[("easy", 0.75), ("hard", 0.5)])),
            [0.5625, 0.625]
        );
    }

    #[test]
    fn two_rounds_are_compared_at_the_same_weights() {
        let mut later = best(&[("large", 0.25), ("small", 1.25)]);
        later.by_site.get_mut("large").unwrap().weight = 3.0;
        let unweighted = best(&[("large", 0.0), ("small", 1.0)]);
        assert_eq!(unweighted.means_in_common(&later), [0.25, 0.5]);
    }

    #[test]
    fn rounds_with_no_site_in_common_are_compared_by_their_own_means() {
        let scored_by = |site: &str, value| Best {
            round: 0,
            metric: "accuracy".into(),
            mode: "max".into(),
            value,
            by_site: [(
                site.into(),
                SiteScore {
                    value: Score::Number(value),
                    weight: 1.0,
                },
            )]
            .into(),
            checkpoint: None,
            kept_as: None,
            local_from: None,
        };
        assert_eq!(
            scored_by("a", 0.5).means_in_common(&scored_by("b", 0.75)),
            [0.5, 0.75]
        );
    }
}
