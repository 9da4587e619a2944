//! What the user is told once in a run about how the sites' answers count.

use std::collections::BTreeSet;

use fedferry_job::support::{a_few, counted};

use super::checkpoint::RoundRecord;
use super::tally::Tally;
use crate::job::scores::Means;
use crate::job::step::{SiteResults, are_unweighted};

/// While a job runs, a site is warned of only once it has been left out this often.
const LEFT_OUT_TO_WARN: u64 = 3;

#[derive(Default)]
pub(crate) struct Remarks {
    has_said_unweighted: bool,
    /// The sites that each remark has been made of.
    withholding: BTreeSet<String>,
    lacking_scores: BTreeSet<String>,
    mostly_left_out: BTreeSet<String>,
}

impl Remarks {
    pub(crate) fn on_answers(&mut self, answers: &SiteResults) {
        if are_unweighted(answers) && !std::mem::replace(&mut self.has_said_unweighted, true) {
            tracing::info!(
                "no site has sent a weight, so all count alike; to weigh them by their examples, use send(model, weight=count)"
            );
        }
        for (site, answer) in answers {
            if answer.withheld.values > 0 && self.withholding.insert(site.clone()) {
                tracing::info!(
                    "{site} has withheld {}; the report counts all that it withholds. Only single numbers leave a site, unless its policy has metric_kinds, and only those under metrics if it has that",
                    counted(answer.withheld.values, "value")
                );
            }
        }
    }

    /// Names each site that has no part in some of an evaluation's means.
    pub(crate) fn on_means(&mut self, round: u64, means: &Means, answers: &SiteResults) {
        let are_weighted = !are_unweighted(answers);
        for site in &means.sites {
            let is_lacking = |(tag, mean): &(&String, &f64)| {
                mean.is_nan() || means.partial.get(*tag).is_some_and(|it| !it.has(site))
            };
            let mut lacking = means.values.iter().filter(is_lacking).peekable();
            if lacking.peek().is_none() || !self.lacking_scores.insert(site.clone()) {
                continue;
            }
            if are_weighted && answers[site].weight.is_none() {
                tracing::warn!(
                    "{site} has sent scores without a weight, and is left out of their means until it has trained"
                );
            } else {
                tracing::warn!(
                    "{site} has no score for {} in round {round}, and is left out of each mean that it has no number for",
                    a_few(lacking.map(|(tag, _)| format!("{tag:?}")))
                );
            }
        }
    }

    pub(crate) fn on_left_out(&mut self, record: &RoundRecord, tally: &Tally) {
        for site in record.left_out.keys() {
            if tally
                .sites
                .get(site)
                .is_some_and(|it| it.left_out >= LEFT_OUT_TO_WARN)
                && let Some(warning) = tally.warning_of(site)
                && self.mostly_left_out.insert(site.clone())
            {
                tracing::warn!("{warning}");
            }
        }
    }
}
