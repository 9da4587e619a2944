//! Several runs' scores on the sites that they have in common. A run must not win because it has lost a hard site.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::curve::{Curve, MOST_STRETCHES};
use super::run::Run;
use crate::job::scores::weighted_mean;
use crate::workflow::study::checkpoint::{EvaluationLine, StoredRun};

/// The sites that have one score in an evaluation of each run.
pub(super) struct CommonSites {
    /// Each with the largest weight that it has had, so that all runs are weighed alike.
    pub(super) weights: BTreeMap<String, f64>,
    /// Those that have the score only in some.
    pub(super) others: BTreeSet<String>,
    pub(super) have_weights_differed: bool,
}

impl CommonSites {
    /// An evaluation without that score has no say.
    pub(super) fn of<'a>(
        tag: &str,
        evaluations: impl IntoIterator<Item = &'a [EvaluationLine]>,
    ) -> Self {
        let mut count = 0;
        let mut by_site = BTreeMap::<String, Vec<f64>>::new();
        for lines in evaluations {
            let scored = lines.iter().filter(|line| line.counted(tag).is_some());
            let weights: Vec<_> = scored
                .filter_map(|line| Some((line.site.clone()?, line.weight)))
                .collect();
            count += usize::from(!weights.is_empty());
            for (site, weight) in weights {
                by_site.entry(site).or_default().push(weight);
            }
        }
        let (common, others): (BTreeMap<_, _>, BTreeMap<_, _>) = by_site
            .into_iter()
            .partition(|(_, weights)| weights.len() == count);
        let has_differed = |weights: &Vec<f64>| weights.iter().any(|weight| *weight != weights[0]);
        let largest = |weights: Vec<f64>| weights.into_iter().fold(0.0, f64::max);
        Self {
            have_weights_differed: common.len() > 1 && common.values().any(has_differed),
            weights: common
                .into_iter()
                .map(|(site, weights)| (site, largest(weights)))
                .collect(),
            others: others.into_keys().collect(),
        }
    }

    /// The mean of `tag` in one evaluation's `lines`, unless one of these sites lacks it. If there are no such sites,
    /// all that there is to go by is the evaluation's own mean.
    pub(super) fn mean(&self, tag: &str, lines: &[EvaluationLine]) -> Option<f64> {
        let own = lines.last()?.counted(tag)?;
        if self.weights.is_empty() {
            return Some(own);
        }
        let score_of = |line: &EvaluationLine| {
            Some((line.counted(tag)?, *self.weights.get(line.site.as_ref()?)?))
        };
        let scores: Vec<_> = lines.iter().filter_map(score_of).collect();
        (scores.len() == self.weights.len()).then(|| weighted_mean(&scores))
    }
}

/// By tag: a run's mean over that tag's common sites, in each round in which all of those have scored.
pub(super) fn curves_of(
    run: &Run,
    by_tag: &BTreeMap<String, CommonSites>,
) -> Result<BTreeMap<String, Curve>> {
    let mut curves = BTreeMap::new();
    let mut lines = Vec::new();
    StoredRun::open(run.stored.files.folder())?.new_scores(|line| {
        let (round, is_last_of_round) = (line.round, line.site.is_none());
        lines.push(line);
        if !is_last_of_round {
            return;
        }
        for (tag, common) in by_tag {
            if let Some(mean) = common.mean(tag, &lines) {
                let curve = curves
                    .entry(tag.clone())
                    .or_insert_with(|| Curve::new(MOST_STRETCHES));
                curve.add(round, Some(round), mean);
            }
        }
        lines.clear();
    })?;
    Ok(curves)
}
