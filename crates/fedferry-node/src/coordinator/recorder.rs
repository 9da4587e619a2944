//! Recording a step that has closed, and logging its round's line. All of it blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use indicatif::DecimalBytes;
use parking_lot::{Mutex, MutexGuard};

use super::checkpoint::{
    Checkpoint, EvaluationLine, EvaluationRecord, LeftOut, OutputFolder, RoundRecord, SiteScore,
    StoredRun, Timing, Traffic,
};
use super::inbox::Answer;
use super::metrics::MetricsLog;
use super::plan::{Progress, Step, StepKind};
use super::scores::{self, Numbers};
use super::study::Study;
use super::tally::Tally;
use crate::support::names::SERVER;
use crate::support::{counted, linux};

/// While a job runs, a site is warned of only once it has been left out this often.
const LEFT_OUT_TO_WARN: u64 = 3;

pub(super) struct ClosedStep {
    pub(super) step: Step,
    pub(super) task_id: String,
    pub(super) seconds: f64,
    /// Those that count, by site.
    pub(super) answers: BTreeMap<String, Answer>,
    /// The other sites that were asked, each with the cause.
    pub(super) left_out: BTreeMap<String, String>,
    pub(super) traffic: Traffic,
    pub(super) timing: Option<Timing>,
    /// As of the step's end.
    pub(super) checkpoint: Checkpoint,
}

impl ClosedStep {
    /// Those of the sites that have a say in the mean.
    fn scores_in(&self, metric: Option<&str>) -> BTreeMap<String, SiteScore> {
        let score_of = |(site, answer): (&String, &Answer)| {
            let value = *answer.scores.numbers().get(metric?)?;
            (answer.weight > 0.0).then(|| {
                (
                    site.clone(),
                    SiteScore {
                        value,
                        weight: answer.weight,
                    },
                )
            })
        };
        self.answers.iter().filter_map(score_of).collect()
    }

    fn means(&self) -> Numbers {
        scores::weighted_means(
            self.answers
                .values()
                .map(|answer| (&answer.scores, answer.weight)),
        )
    }
}

pub(super) struct Recorder {
    study: Arc<Study>,
    output: Arc<OutputFolder>,
    metrics: Arc<MetricsLog>,
    /// That of a round whose evaluation is still to come.
    waiting_line: Mutex<Option<RoundLine>>,
    tally: Mutex<Tally>,
    /// The sites of which the user has been told that they are mostly left out.
    warned_of: Mutex<BTreeSet<String>>,
}

#[derive(Default)]
struct RoundLine {
    sites: usize,
    seconds: f64,
    traffic: Traffic,
    numbers: Numbers,
}

impl Recorder {
    pub(super) fn open(
        study: Arc<Study>,
        output: Arc<OutputFolder>,
        metrics: Arc<MetricsLog>,
    ) -> Result<Self> {
        let mut tally = Tally::default();
        let mut earlier = StoredRun::open(output.files().folder())?;
        earlier.new_rounds(|record| tally.add_round(&record))?;
        earlier.new_evaluations(|record| tally.add_evaluation(&record))?;
        Ok(Self {
            study,
            output,
            metrics,
            waiting_line: Mutex::default(),
            tally: Mutex::new(tally),
            warned_of: Mutex::default(),
        })
    }

    pub(super) fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock()
    }

    /// Records the step for good, and returns how far the job has come with it.
    pub(super) fn commit(&self, closed: ClosedStep) -> Result<Progress> {
        self.output.result_files().recycle();
        match closed.step.kind {
            StepKind::Train | StepKind::Mask => self.commit_round(&closed)?,
            StepKind::Evaluate => self.commit_evaluation(&closed)?,
            StepKind::Deliver => self.commit_delivery(&closed)?,
        }
        linux::release_free_memory();
        Ok(self.output.progress())
    }

    fn commit_round(&self, closed: &ClosedStep) -> Result<()> {
        let mut numbers = self.metrics.take_latest();
        numbers.extend(closed.means());
        let record = RoundRecord {
            round: closed.step.round,
            seconds: closed.seconds,
            sites: closed.answers.keys().cloned().collect(),
            weights: closed
                .answers
                .iter()
                .map(|(site, answer)| (site.clone(), answer.weight))
                .collect(),
            left_out: self.left_out_of(closed),
            traffic: Some(closed.traffic),
            timing: closed.timing.clone(),
        };
        self.output.commit_round(
            &record,
            &closed.task_id,
            &closed.checkpoint,
            self.metrics.sync()?,
        )?;
        self.tally.lock().add_round(&record);
        self.warn_of_newly_left_out(&record);

        let line = RoundLine {
            sites: closed.answers.len(),
            seconds: closed.seconds,
            traffic: closed.traffic,
            numbers,
        };
        let next = self.study.plan().next_step(self.output.progress());
        if next.is_some_and(|step| step.kind == StepKind::Evaluate) {
            *self.waiting_line.lock() = Some(line);
        } else {
            let text = self.describe(closed.step.round, &line);
            tracing::info!("{text}");
        }
        Ok(())
    }

    fn commit_evaluation(&self, closed: &ClosedStep) -> Result<()> {
        let round = closed.step.round;
        let means = closed.means();
        let mut lines = Vec::new();
        for (site, answer) in &closed.answers {
            self.metrics
                .show_evaluation(site, round, &answer.scores.numbers())?;
            lines.push(EvaluationLine::new(
                round,
                Some(site),
                answer.scores.iter(),
                answer.weight,
            ));
        }
        self.metrics.show_evaluation(SERVER, round, &means)?;
        let total_weight = closed.answers.values().map(|answer| answer.weight).sum();
        lines.push(EvaluationLine::new(round, None, means.iter(), total_weight));
        self.metrics.take_latest(); // what was logged while evaluating does not describe the next round

        let record = EvaluationRecord {
            round,
            seconds: closed.seconds,
            traffic: closed.traffic,
            timing: closed.timing.clone(),
        };
        let deciding = closed.scores_in(self.study.metric());
        let is_best =
            self.output
                .commit_evaluation(&record, &lines, deciding, self.metrics.sync()?)?;
        self.tally.lock().add_evaluation(&record);

        let training = self.waiting_line.lock().take().map(|mut line| {
            line.seconds += closed.seconds;
            line.traffic += closed.traffic;
            self.describe(round, &line) + "; evaluated"
        });
        tracing::info!(
            "{} at {}: {}{}",
            training.unwrap_or(format!("round {round} evaluated")),
            counted(closed.answers.len(), "site"),
            scores::shown(&means, self.study.metric()).join(", "),
            if is_best { " (the best so far)" } else { "" }
        );
        Ok(())
    }

    fn commit_delivery(&self, closed: &ClosedStep) -> Result<()> {
        self.output.commit_delivery(!closed.left_out.is_empty())?;
        tracing::info!(
            "the final model is saved with the local tensors at {}",
            counted(closed.answers.len(), "site")
        );
        for site in closed.left_out.keys() {
            tracing::warn!(
                "{site} has no final model of its own; to give it one, run the job again with the same --out"
            );
        }
        Ok(())
    }

    fn left_out_of(&self, closed: &ClosedStep) -> BTreeMap<String, LeftOut> {
        let tally = self.tally.lock();
        let with_weight = |(site, cause): (&String, &String)| {
            let weight = tally.sites.get(site).and_then(|site| site.weight);
            (
                site.clone(),
                LeftOut {
                    cause: cause.clone(),
                    weight,
                },
            )
        };
        closed.left_out.iter().map(with_weight).collect()
    }

    fn warn_of_newly_left_out(&self, record: &RoundRecord) {
        let tally = self.tally.lock();
        for site in record.left_out.keys() {
            if tally
                .sites
                .get(site)
                .is_some_and(|it| it.left_out >= LEFT_OUT_TO_WARN)
                && let Some(warning) = tally.warning_of(site)
                && self.warned_of.lock().insert(site.clone())
            {
                tracing::warn!("{warning}");
            }
        }
    }

    /// At the job's end, where the user will see it.
    pub(super) fn warn_of_left_out(&self) {
        let tally = self.tally.lock();
        for warning in tally.sites.keys().filter_map(|site| tally.warning_of(site)) {
            tracing::warn!("{warning}");
        }
    }

    fn describe(&self, round: u64, line: &RoundLine) -> String {
        let mut parts = vec![
            counted(line.sites, "site"),
            format!("{:.2} s", line.seconds),
            format!("{} out", DecimalBytes(line.traffic.sent)),
            format!("{} in", DecimalBytes(line.traffic.received)),
        ];
        parts.extend(scores::shown(&line.numbers, None));
        format!(
            "round {round} ({} of {}): {}",
            round + 1,
            self.study.job.rounds,
            parts.join(", ")
        )
    }
}
