//! Recording a step that has closed, and logging its round's line. All of it blocks.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use indicatif::DecimalBytes;
use parking_lot::Mutex;

use super::checkpoint::{
    Checkpoint, EvaluationLine, EvaluationRecord, OutputFolder, RoundRecord, Traffic,
};
use super::inbox::Answer;
use super::metrics::MetricsLog;
use super::plan::{Progress, Step, StepKind};
use super::scores::{self, Numbers};
use super::study::Study;
use crate::support::names::SERVER;
use crate::support::{counted, linux};

pub(super) struct ClosedStep {
    pub(super) step: Step,
    pub(super) task_id: String,
    pub(super) seconds: f64,
    /// Those that count, by site.
    pub(super) answers: BTreeMap<String, Answer>,
    pub(super) traffic: Traffic,
    /// As of the step's end.
    pub(super) checkpoint: Checkpoint,
}

impl ClosedStep {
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
}

#[derive(Default)]
struct RoundLine {
    sites: usize,
    seconds: f64,
    traffic: Traffic,
    numbers: Numbers,
}

impl Recorder {
    pub(super) fn new(
        study: Arc<Study>,
        output: Arc<OutputFolder>,
        metrics: Arc<MetricsLog>,
    ) -> Self {
        Self {
            study,
            output,
            metrics,
            waiting_line: Mutex::default(),
        }
    }

    /// Records the step for good, and returns how far the job has come with it.
    pub(super) fn commit(&self, closed: ClosedStep) -> Result<Progress> {
        self.output.result_files().recycle();
        match closed.step.kind {
            StepKind::Train => self.commit_round(&closed)?,
            StepKind::Evaluate => self.commit_evaluation(&closed)?,
            StepKind::Deliver => {
                self.output.commit_delivery()?;
                tracing::info!(
                    "{} saved the final model with their own local tensors",
                    counted(closed.answers.len(), "site")
                );
            }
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
            traffic: Some(closed.traffic),
        };
        self.output.commit_round(
            record,
            &closed.task_id,
            &closed.checkpoint,
            self.metrics.sync()?,
        )?;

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
        };
        let deciding = self
            .study
            .metric()
            .and_then(|metric| means.get(metric).copied());
        let is_best =
            self.output
                .commit_evaluation(record, &lines, deciding, self.metrics.sync()?)?;

        let training = self.waiting_line.lock().take().map(|mut line| {
            line.seconds += closed.seconds;
            line.traffic.sent += closed.traffic.sent;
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
