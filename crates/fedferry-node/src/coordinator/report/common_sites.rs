//! Several runs' scores on the sites that they have in common. A run must not win because it has lost a hard site.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::curve::{Curve, MOST_STRETCHES};
use super::run::Run;
use crate::coordinator::checkpoint::{EvaluationLine, StoredRun};
use crate::coordinator::scores::weighted_mean;

/// The sites that have one score in an evaluation of each run.
pub(super) struct CommonSites {
    pub(super) sites: BTreeSet<String>,
    /// Those that have it only in some.
    pub(super) others: BTreeSet<String>,
}

impl CommonSites {
    /// An evaluation without that score has no say.
    pub(super) fn of<'a>(
        tag: &str,
        evaluations: impl IntoIterator<Item = &'a [EvaluationLine]>,
    ) -> Self {
        let sites_of = |lines: &[EvaluationLine]| {
            let scored = lines.iter().filter(|line| line.counted(tag).is_some());
            scored
                .filter_map(|line| line.site.clone())
                .collect::<BTreeSet<_>>()
        };
        let each: Vec<_> = evaluations
            .into_iter()
            .map(sites_of)
            .filter(|it| !it.is_empty())
            .collect();
        let all = each.iter().flatten().cloned();
        let (sites, others) = all.partition(|site| each.iter().all(|it| it.contains(site)));
        Self { sites, others }
    }

    /// The mean of `tag` in one evaluation's `lines`, unless one of these sites lacks it. If there are no such sites,
    /// all that there is to go by is the evaluation's own mean.
    pub(super) fn mean(&self, tag: &str, lines: &[EvaluationLine]) -> Option<f64> {
        let own = lines.last()?.counted(tag)?;
        if self.sites.is_empty() {
            return Some(own);
        }
        let is_common = |line: &&EvaluationLine| {
            line.site
                .as_ref()
                .is_some_and(|site| self.sites.contains(site))
        };
        let score_of = |line: &EvaluationLine| Some((line.counted(tag)?, line.weight));
        let scores: Vec<_> = lines
            .iter()
            .filter(is_common)
            .filter_map(score_of)
            .collect();
        (scores.len() == self.sites.len()).then(|| weighted_mean(&scores))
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
