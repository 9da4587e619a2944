//! Runs are compared on the sites that they have in common, since a run must not win because it has lost a hard site.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use crate::job::site_score::combined;
use crate::report::curve::Curve;
use crate::report::run::Run;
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
            let parts = EvaluationLine::parts_in(lines, tag);
            count += usize::from(!parts.is_empty());
            for (site, part) in parts {
                by_site.entry(site).or_default().push(part.weight);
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
        let own = lines.last()?.number(tag)?;
        if self.weights.is_empty() {
            return Some(own);
        }
        let parts = EvaluationLine::parts_in(lines, tag);
        let part_of = |(site, weight): (&String, &f64)| Some(parts.get(site)?.at_weight(*weight));
        let parts: Option<Vec<_>> = self.weights.iter().map(part_of).collect();
        parts.map(combined).filter(|mean| mean.is_finite())
    }
}

/// By tag: a run's mean over that tag's common sites, in each round in which all of those have scored.
pub(super) fn curves_of(
    run: &Run,
    by_tag: &BTreeMap<String, CommonSites>,
) -> Result<BTreeMap<String, Curve>> {
    let mut curves = BTreeMap::<_, Curve>::new();
    let mut lines = Vec::new();
    StoredRun::open(run.stored.files.folder())?.new_scores(|line| {
        let (round, is_last_of_round) = (line.round, line.site.is_none());
        lines.push(line);
        if !is_last_of_round {
            return;
        }
        for (tag, common) in by_tag {
            let curve = curves.entry(tag.clone()).or_default();
            curve.add_score(round, common.mean(tag, &lines));
        }
        lines.clear();
    })?;
    Ok(curves)
}
