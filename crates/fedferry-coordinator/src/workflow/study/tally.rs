//! What the finished steps add up to: the pace, the bytes and who has taken part, and what the user is told of that once.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fedferry_job::support::{a_few, counted};

use super::checkpoint::{EvaluationRecord, RoundRecord};
use super::plan::{Plan, PlannedStep, StepKind};
use crate::job::scores::Means;
use crate::job::step::{SiteResults, Timing, Traffic, are_unweighted};

/// How many of the latest steps say what is usual.
const RECENT: usize = 10;

#[derive(Default)]
pub(crate) struct Tally {
    round_seconds: VecDeque<f64>,
    evaluation_seconds: VecDeque<f64>,
    pub(crate) traffic: Traffic,
    pub(crate) sites: BTreeMap<String, Attendance>,
}

#[derive(Default)]
pub(crate) struct Attendance {
    pub(crate) counted: u64,
    /// Rounds that asked it, and closed without it.
    pub(crate) left_out: u64,
    /// That of its latest result, whether that counted or came too late.
    pub(crate) weight: Option<f64>,
    /// Whether its trainer has given that weight.
    is_weight_given: bool,
    /// How many values it has kept back.
    pub(crate) withheld: u64,
    /// Why it was last left out of a round or an evaluation.
    pub(crate) cause: String,
}

impl Tally {
    pub(crate) fn add_round(&mut self, record: &RoundRecord) {
        remember(&mut self.round_seconds, record.seconds, &record.timing);
        self.traffic += record.traffic.unwrap_or_default();
        for site in &record.sites {
            let attendance = self.sites.entry(site.clone()).or_default();
            attendance.counted += 1;
            attendance.weight = record.weights.get(site).copied().or(attendance.weight);
            attendance.is_weight_given = !record.is_unweighted;
        }
        self.add_withheld(&record.withheld);
        for (site, left_out) in &record.left_out {
            let attendance = self.sites.entry(site.clone()).or_default();
            attendance.left_out += 1;
            attendance.cause.clone_from(&left_out.cause);
            attendance.weight = left_out.weight.or(attendance.weight);
        }
    }

    pub(crate) fn add_evaluation(&mut self, record: &EvaluationRecord) {
        remember(&mut self.evaluation_seconds, record.seconds, &record.timing);
        for (site, cause) in &record.left_out {
            self.sites
                .entry(site.clone())
                .or_default()
                .cause
                .clone_from(cause);
        }
        self.traffic += record.traffic;
        self.add_withheld(&record.withheld);
    }

    fn add_withheld(&mut self, by_site: &BTreeMap<String, u64>) {
        for (site, count) in by_site {
            let total = &mut self.sites.entry(site.clone()).or_default().withheld;
            *total = total.saturating_add(*count);
        }
    }

    /// Notes the weight that a site's trainer has given to a result.
    pub(crate) fn note_weight(&mut self, site: &str, weight: f64) {
        if weight.is_finite() && weight >= 0.0 {
            let attendance = self.sites.entry(site.into()).or_default();
            attendance.weight = Some(weight);
            attendance.is_weight_given = true;
        }
    }

    /// That of the site's latest result, if its trainer has given one.
    pub(crate) fn given_weight(&self, site: &str) -> Option<f64> {
        self.sites.get(site).filter(|it| it.is_weight_given)?.weight
    }

    /// Whether no result of the site has counted, while the weights of others have.
    pub(crate) fn has_yet_to_weigh_in(&self, site: &str) -> bool {
        let has_counted = self.sites.get(site).is_some_and(|it| it.counted > 0);
        !has_counted && self.sites.values().any(|it| it.is_weight_given)
    }

    /// The median time of the latest steps of this kind.
    pub(crate) fn usual_seconds(&self, kind: StepKind) -> Option<f64> {
        let mut recent = Vec::from(match kind {
            StepKind::Train => self.round_seconds.clone(),
            StepKind::Evaluate => self.evaluation_seconds.clone(),
            StepKind::DeliverBest | StepKind::Deliver => return None,
        });
        recent.sort_by(f64::total_cmp);
        // The lower of two, since a first round is slower for its caches too.
        recent.get(recent.len().saturating_sub(1) / 2).copied()
    }

    /// For the rest of the job, at the usual pace, when `step` has taken `elapsed` seconds so far.
    pub(crate) fn seconds_left(&self, plan: &Plan, step: PlannedStep, elapsed: f64) -> Option<f64> {
        let round = self.usual_seconds(StepKind::Train)?;
        let evaluation = self.usual_seconds(StepKind::Evaluate).unwrap_or(0.0);
        let later_rounds = plan.rounds.saturating_sub(step.round + 1);
        let rounds_to_evaluate = later_rounds + u64::from(step.kind == StepKind::Train);
        let evaluations = plan
            .evaluate_every
            .map_or(0, |every| rounds_to_evaluate.div_ceil(every));
        let of_this_step = (self.usual_seconds(step.kind).unwrap_or(0.0) - elapsed).max(0.0);
        Some(of_this_step + later_rounds as f64 * round + evaluations as f64 * evaluation)
    }

    /// Of the latest weights of all sites, from 0 to 1.
    pub(crate) fn share_of_weight(&self, site: &str) -> Option<f64> {
        let total: f64 = self.sites.values().filter_map(|site| site.weight).sum();
        Some(self.sites.get(site)?.weight? / total).filter(|share| share.is_finite())
    }

    /// What the user should know of a site, if most of the rounds that asked it have left it out.
    pub(crate) fn warning_of(&self, site: &str) -> Option<String> {
        let Attendance {
            counted: times,
            left_out,
            cause,
            ..
        } = self.sites.get(site).filter(|it| it.left_out > it.counted)?;
        let share = match self.share_of_weight(site) {
            Some(share) => format!("It has {:.0}% of the weight", 100.0 * share),
            None => "Its share of the weight is unknown, as it has finished no round".into(),
        };
        Some(format!(
            "{site} was left out of {left_out} of its {}, so the model has learnt little from its data. {share}. \
             The latest cause: {cause}. If it is slow, raise `grace` or set it to inf; to wait for every site, leave out `min_sites`",
            counted(left_out + times, "round")
        ))
    }
}

fn remember(recent: &mut VecDeque<f64>, seconds: f64, timing: &Option<Timing>) {
    let starting = timing.as_ref().and_then(|timing| timing.starting);
    recent.push_front(seconds - starting.unwrap_or(0.0));
    recent.truncate(RECENT);
}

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
                    "{site} has withheld {}; the report counts all that it withholds. Only single numbers leave a site, unless its policy has metric_kinds, only those under metrics if it has that, and none beside a privacy budget unless the dataset has scores = true",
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn tally_of(rounds: &[serde_json::Value]) -> Tally {
        let mut tally = Tally::default();
        for round in rounds {
            tally.add_round(&serde_json::from_value(round.clone()).unwrap());
        }
        tally
    }

    #[test]
    fn the_time_left_follows_the_usual_pace_and_not_one_slow_round() {
        let mut tally = tally_of(
            &[10, 900, 10].map(|seconds| json!({"round": 0, "seconds": seconds, "sites": []})),
        );
        tally.evaluation_seconds.push_back(1.0);
        let plan = Plan {
            rounds: 8,
            evaluate_every: Some(2),
            ..Plan::default()
        };
        assert_eq!(
            tally.seconds_left(&plan, PlannedStep::train(3), 4.0),
            Some(6.0 + 40.0 + 3.0)
        );
        assert_eq!(
            tally.seconds_left(&plan, PlannedStep::train(7), 99.0),
            Some(1.0)
        );
        assert_eq!(
            Tally::default().seconds_left(&plan, PlannedStep::train(0), 4.0),
            None
        );
    }

    #[test]
    fn the_time_left_leaves_out_the_trainers_start() {
        let timing = json!({"slowest": "a", "down": 0, "training": 25, "up": 0, "aggregating": 0, "starting": 15});
        let tally = tally_of(&[json!({"round": 0, "seconds": 25, "sites": [], "timing": timing})]);
        assert_eq!(tally.usual_seconds(StepKind::Train), Some(10.0));
    }

    #[test]
    fn a_site_is_warned_of_only_if_most_of_its_rounds_left_it_out() {
        let without = json!({"round": 0, "seconds": 1, "sites": ["a"], "weights": {"a": 1}, "left_out": {"b": {"cause": "it is late"}}});
        let with =
            json!({"round": 0, "seconds": 1, "sites": ["a", "b"], "weights": {"a": 1, "b": 3}});
        assert_eq!(
            tally_of(&[without.clone(), with.clone()]).warning_of("b"),
            None
        );
        let warning = tally_of(&[without.clone(), with, without])
            .warning_of("b")
            .unwrap();
        assert!(
            warning.contains("2 of its 3 rounds") && warning.contains("75% of the weight"),
            "{warning}"
        );
    }
}
