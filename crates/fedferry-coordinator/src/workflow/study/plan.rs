//! The steps of a study, their order, and the sites that each is for.

use std::collections::BTreeSet;
use std::fmt;

#[derive(Debug, Clone, Copy)]
pub(crate) struct PlannedStep {
    pub(crate) round: u64,
    pub(crate) kind: StepKind,
}

/// In the order in which they come within a round.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum StepKind {
    Train,
    /// Every site scores the model that the round has made.
    Evaluate,
    /// Every site gets the best model, and saves it with the local tensors that it had then.
    DeliverBest,
    /// Likewise, the final model.
    Deliver,
}

impl StepKind {
    pub(crate) fn is_delivery(self) -> bool {
        matches!(self, Self::DeliverBest | Self::Deliver)
    }
}

impl PlannedStep {
    pub(crate) const fn train(round: u64) -> Self {
        Self {
            round,
            kind: StepKind::Train,
        }
    }
}

impl fmt::Display for PlannedStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            StepKind::Train => write!(f, "round {}", self.round),
            StepKind::Evaluate => write!(f, "the evaluation of round {}", self.round),
            StepKind::DeliverBest => f.write_str("the delivery of the best model"),
            StepKind::Deliver => f.write_str("the delivery of the final model"),
        }
    }
}

/// What a job is to do.
#[derive(Debug, Clone, Default)]
pub(crate) struct Plan {
    /// 0 if it only evaluates its model, which then counts as that of round 0.
    pub(crate) rounds: u64,
    pub(crate) evaluate_every: Option<u64>,
    pub(crate) patience: Option<u64>,
    pub(crate) delivers: bool,
}

/// What a job has done for good.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Progress {
    pub(crate) rounds_done: u64,
    /// Whether the model after those rounds has been evaluated.
    pub(crate) is_evaluated: bool,
    pub(crate) evaluations_since_best: u64,
    /// Whether too few sites have a privacy budget left.
    pub(crate) is_out_of_budget: bool,
    /// Whether the sites have that model.
    pub(crate) is_delivered: bool,
    /// Whether there is a best model that they can put together, and have yet to.
    pub(crate) is_best_due: bool,
}

impl Plan {
    /// `None` once the job is finished.
    pub(crate) fn next_step(&self, progress: Progress) -> Option<PlannedStep> {
        let done = progress.rounds_done;
        let is_last = done >= self.rounds || self.stops_early(progress);
        let has_model = done > 0 || self.rounds == 0;
        let is_due = self
            .evaluate_every
            .is_some_and(|every| is_last || done.is_multiple_of(every));
        let kind = if has_model && is_due && !progress.is_evaluated {
            StepKind::Evaluate
        } else if !is_last {
            return Some(PlannedStep::train(done));
        } else if self.delivers && progress.is_best_due {
            StepKind::DeliverBest
        } else if self.delivers && !progress.is_delivered {
            StepKind::Deliver
        } else {
            return None;
        };
        Some(PlannedStep {
            round: done.saturating_sub(1),
            kind,
        })
    }

    pub(crate) fn stops_early(&self, progress: Progress) -> bool {
        let is_out_of_patience = self
            .patience
            .is_some_and(|patience| progress.evaluations_since_best >= patience);
        progress.is_out_of_budget || (is_out_of_patience && progress.rounds_done < self.rounds)
    }
}

/// How the sites of each round are chosen.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Sampling {
    pub(crate) sites_per_round: usize,
    pub(crate) seed: i64,
}

impl Sampling {
    /// The sites with the least hashes of seed, round and name. So no earlier round matters, nor the order of `sites`.
    pub(crate) fn draw(self, sites: &[String], round: u64) -> BTreeSet<String> {
        let mut ranked = sites.to_vec();
        ranked.sort_by_cached_key(|site| {
            *blake3::hash(format!("{} {round} {site}", self.seed).as_bytes()).as_bytes()
        });
        ranked.into_iter().take(self.sites_per_round).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The steps as letters and rounds, if only the first evaluation improves.
    fn steps(plan: &Plan) -> String {
        let mut progress = Progress::default();
        let mut steps: Vec<String> = Vec::new();
        while let Some(PlannedStep { round, kind }) = plan.next_step(progress) {
            match kind {
                StepKind::Train => {
                    progress = Progress {
                        rounds_done: round + 1,
                        is_evaluated: false,
                        ..progress
                    }
                }
                StepKind::Evaluate => {
                    progress.evaluations_since_best += u64::from(steps.concat().contains('E'));
                    progress.is_evaluated = true;
                }
                StepKind::DeliverBest => progress.is_best_due = false,
                StepKind::Deliver => progress.is_delivered = true,
            }
            steps.push(format!("{kind:?}")[..1].to_owned() + &round.to_string());
        }
        steps.join(" ")
    }

    #[test]
    fn evaluations_come_when_due_and_after_the_last_round() {
        let plan = |rounds, evaluate_every, patience, delivers| Plan {
            rounds,
            evaluate_every,
            patience,
            delivers,
        };
        assert_eq!(steps(&plan(2, None, None, false)), "T0 T1");
        assert_eq!(steps(&plan(3, Some(2), None, true)), "T0 T1 E1 T2 E2 D2");
        assert_eq!(
            steps(&plan(9, Some(1), Some(2), true)),
            "T0 E0 T1 E1 T2 E2 D2"
        );
        assert_eq!(steps(&plan(0, Some(5), None, false)), "E0");
    }

    #[test]
    fn a_draw_is_fair_and_depends_on_seed_and_round_alone() {
        let sites = ["a", "b", "c", "d"].map(String::from);
        let draws = |seed, sites: &[String]| -> Vec<String> {
            let sampling = Sampling {
                sites_per_round: 2,
                seed,
            };
            (0..1000)
                .map(|round| sampling.draw(sites, round).into_iter().collect())
                .collect()
        };
        let drawn = draws(0, &sites);
        // Pinned, since a job that goes on under a later release must draw the same sites.
        assert_eq!(drawn[..4], ["cd", "bd", "ad", "ad"]);
        assert_eq!(drawn, draws(0, &["d", "b", "a", "c"].map(String::from)));
        assert_ne!(drawn, draws(1, &sites));
        for site in &sites {
            let count = drawn.iter().filter(|names| names.contains(site)).count();
            assert!((450..550).contains(&count), "{site}: {count}");
        }
    }
}
