//! `state.json`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use fedferry_tensor::Model;
use serde::{Deserialize, Serialize};

use crate::coordinator::metrics::Lengths;
use crate::coordinator::plan::Progress;
use crate::coordinator::scores::weighted_mean;
use crate::job::Job;
use crate::support::{counted, files, names};

const FORMAT_VERSION: u32 = 3;
pub(super) const AFRESH: &str = "to start afresh, use another --out";

/// Replacing this file is what finishes a step.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct State {
    pub(super) format_version: u32,
    pub(super) job_id: String,
    pub(super) attempt: u64,
    pub(super) name: String,
    /// BLAKE3 of the starting model's data.
    pub(super) initial_model: String,
    pub(super) rounds_done: u64,
    /// The fingerprint of the model after those rounds. Format 1 has none.
    pub(super) checkpoint: Option<String>,
    pub(super) rounds_bytes: u64,
    /// Whether the sites were told of the end after the last of those rounds.
    pub(super) closed: bool,
    #[serde(flatten)]
    pub(super) metrics: Lengths,
    /// The fingerprint of the optimiser's state after those rounds.
    pub(super) optimizer: Option<String>,
    /// And that of the rounding error, if the job has `bits`.
    pub(super) rounding_error: Option<String>,
    #[serde(default)]
    pub(super) evaluations: Evaluations,
    /// If the job has local tensors or `bits`: the latest task of each site whose result has counted.
    #[serde(default)]
    pub(super) local_from: BTreeMap<String, String>,
    /// Whether the sites have been given the model after those rounds as the final one.
    #[serde(default)]
    pub(super) delivered: bool,
    /// Whether some site has missed that, so that the next attempt delivers it again.
    #[serde(default)]
    pub(super) delivery_was_missed: bool,
    /// The names in the folder that only some jobs write, and that this one has found free.
    #[serde(default)]
    pub(super) claimed: BTreeSet<String>,
    /// How the latest attempt has ended, unless it still runs or was killed.
    pub(super) outcome: Option<Outcome>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Outcome {
    Finished,
    StoppedEarly,
    Failed(String),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Evaluations {
    pub(super) count: u64,
    /// Whether the last of them is of the latest model.
    pub(super) is_current: bool,
    pub(super) since_best: u64,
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
    /// The scores that `value` is the weighted mean of.
    #[serde(default)]
    pub(crate) by_site: BTreeMap<String, SiteScore>,
    /// The fingerprint of the checkpoint after that round, which is kept.
    pub(crate) checkpoint: Option<String>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct SiteScore {
    pub(crate) value: f64,
    pub(crate) weight: f64,
}

impl Best {
    /// Its own mean and that of `other`, over the sites that have scored both. A round must not win only because a site
    /// with hard data was late for its evaluation. If no site has, all that there is to go by is each one's own mean.
    pub(super) fn means_in_common(&self, other: &Self) -> [f64; 2] {
        if !self
            .by_site
            .keys()
            .any(|site| other.by_site.contains_key(site))
        {
            return [self.value, other.value];
        }
        [(self, other), (other, self)].map(|(own, other)| {
            let common = own
                .by_site
                .iter()
                .filter(|(site, _)| other.by_site.contains_key(*site));
            weighted_mean(
                &common
                    .map(|(_, score)| (score.value, score.weight))
                    .collect::<Vec<_>>(),
            )
        })
    }

    /// How many rounds had been run by then.
    pub(super) fn rounds(&self) -> u64 {
        self.round.saturating_add(1)
    }
}

impl State {
    pub(super) fn fresh(job: &Job, initial: &Model) -> Result<Self> {
        let mut hasher = blake3::Hasher::new();
        initial.scan(0, initial.layout().data_len(), |piece| {
            hasher.update(piece);
            anyhow::Ok(())
        })?;
        Ok(Self {
            format_version: FORMAT_VERSION,
            job_id: uuid::Uuid::new_v4().to_string(),
            attempt: 1,
            name: job.name.clone(),
            initial_model: hasher.finalize().to_string(),
            rounds_done: 0,
            checkpoint: None,
            rounds_bytes: 0,
            closed: false,
            metrics: Lengths::default(),
            optimizer: None,
            rounding_error: None,
            evaluations: Evaluations::default(),
            local_from: BTreeMap::new(),
            delivered: false,
            delivery_was_missed: false,
            claimed: BTreeSet::new(),
            outcome: None,
        })
    }

    pub(super) fn read(path: &Path) -> Result<Self> {
        let json = files::read_versioned(path, FORMAT_VERSION)?;
        let state: Self = serde_json::from_value(json)
            .with_context(|| format!("cannot use {}", path.display()))?;
        names::check_segment("a job's id", &state.job_id)?;
        ensure!(
            state.attempt < u64::MAX,
            "{} counts too many attempts",
            path.display()
        );
        Ok(state)
    }

    pub(super) fn steps_done(&self) -> u64 {
        self.rounds_done.saturating_add(self.evaluations.count)
    }

    pub(super) fn progress(&self) -> Progress {
        Progress {
            rounds_done: self.rounds_done,
            is_evaluated: self.evaluations.is_current,
            evaluations_since_best: self.evaluations.since_best,
            is_delivered: self.delivered,
        }
    }

    pub(super) fn check_same_job(&self, wanted: &Self, job: &Job) -> Result<()> {
        if self.steps_done() == 0 {
            return Ok(());
        }
        let done = self.rounds_done;
        let rounds = counted(done, "round");
        if done == 0 {
            let is_same = job.only_evaluates() && self.initial_model == wanted.initial_model;
            ensure!(
                is_same,
                "it holds the scores of an earlier --evaluate; use another --out"
            );
            return Ok(());
        }
        ensure!(
            !job.only_evaluates(),
            "it holds {rounds}, and --evaluate needs a folder of its own; use another --out"
        );
        ensure!(
            self.name == wanted.name,
            "it holds {rounds} of the job {:?}; {AFRESH}",
            self.name
        );
        ensure!(
            self.initial_model == wanted.initial_model,
            "its {rounds} started from another model; {AFRESH}"
        );
        ensure!(
            done <= job.rounds,
            "it holds {rounds}, more than the job's {}; {AFRESH}",
            job.rounds
        );
        if let (Some(Best { metric, mode, .. }), Some(evaluate)) =
            (&self.evaluations.best, &job.evaluate)
        {
            ensure!(
                (Some(metric), Some(mode)) == (evaluate.metric.as_ref(), evaluate.mode.as_ref()),
                "its best model was chosen by metric = {metric:?} and mode = {mode:?}, and the other rounds' models are gone; keep those two, or {AFRESH}"
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn best(scores: &[(&str, f64)]) -> Best {
        let score =
            |&(site, value): &(&str, f64)| (site.to_owned(), SiteScore { value, weight: 1.0 });
        let by_site = scores.iter().map(score).collect();
        Best {
            round: 0,
            metric: "accuracy".into(),
            mode: "max".into(),
            value: 0.0,
            by_site,
            checkpoint: None,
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
    fn rounds_with_no_site_in_common_are_compared_by_their_own_means() {
        let scored_by = |site: &str, value| Best {
            round: 0,
            metric: "accuracy".into(),
            mode: "max".into(),
            value,
            by_site: [(site.into(), SiteScore { value, weight: 1.0 })].into(),
            checkpoint: None,
        };
        assert_eq!(
            scored_by("a", 0.5).means_in_common(&scored_by("b", 0.75)),
            [0.5, 0.75]
        );
    }
}
