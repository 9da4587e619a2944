//! Recording a step that has closed, and logging its round's line. All of it blocks.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use fedferry_job::privacy::PrivacyReport;
use fedferry_job::software::Versions;
use fedferry_job::support::names::SERVER;
use fedferry_job::support::{counted, linux, size};
use parking_lot::{Mutex, MutexGuard};

use super::checkpoint::{
    Commit, EvaluationLine, EvaluationRecord, LeftOut, Made, OutputFolder, RoundRecord, StoredRun,
};
use super::plan::{PlannedStep, StepKind};
use super::setup::Study;
use super::tally::{Remarks, Tally};
use crate::job::metrics::MetricsLog;
use crate::job::scores::Means;
use crate::job::snapshot::{BestRound, Label, Snapshot, Work};
use crate::job::step::{Results, Traffic, are_unweighted, weights_of};
use crate::job::steps::{Observer, TooFew};

impl Results {
    /// A site that has given the weight 0 is not missed in them.
    pub(crate) fn means(&self) -> Means {
        let weights = weights_of(&self.sites);
        let expected = self
            .sites
            .iter()
            .filter(|(_, answer)| answer.weight != Some(0.0));
        Means::of(expected.map(|(site, answer)| (site, &answer.scores, weights[site])))
    }

    fn withheld(&self) -> BTreeMap<String, u64> {
        let answers = self.sites.iter();
        let counts = answers.map(|(site, answer)| (site.clone(), answer.withheld.values));
        counts.filter(|(_, count)| *count > 0).collect()
    }
}

pub(crate) struct Recorder {
    pub(crate) study: Arc<Study>,
    pub(crate) output: Arc<OutputFolder>,
    pub(crate) metrics: Arc<MetricsLog>,
    /// That of a round whose evaluation is still to come.
    waiting_line: Mutex<Option<RoundLine>>,
    tally: Mutex<Tally>,
    remarks: Mutex<Remarks>,
}

#[derive(Default)]
struct RoundLine {
    sites: usize,
    seconds: f64,
    traffic: Traffic,
    numbers: Means,
}

impl Recorder {
    pub(crate) fn open(
        study: Arc<Study>,
        output: Arc<OutputFolder>,
        metrics: Arc<MetricsLog>,
    ) -> Result<Self> {
        let mut tally = Tally::default();
        let mut earlier = StoredRun::open(output.files().folder())?;
        earlier.new_rounds(|record| tally.add_round(&record))?;
        earlier.new_evaluations(|record| tally.add_evaluation(&record))?;
        for (site, weight) in study.job.scored_study.iter().flat_map(|it| &it.weights) {
            tally.note_weight(site, *weight);
        }
        Ok(Self {
            study,
            output,
            metrics,
            waiting_line: Mutex::default(),
            tally: Mutex::new(tally),
            remarks: Mutex::default(),
        })
    }

    pub(crate) fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock()
    }

    /// Records the step for good, with what it has `made`.
    pub(crate) fn commit(&self, step: PlannedStep, closed: Results, made: Made<'_>) -> Result<()> {
        self.output.result_files().recycle();
        for (site, result) in &closed.sites {
            self.output.note_overridden(site, &result.overridden)?;
        }
        match step.kind {
            StepKind::Train => self.commit_round(step.round, &closed, made)?,
            StepKind::Evaluate => self.commit_evaluation(step.round, &closed, made)?,
            StepKind::DeliverBest | StepKind::Deliver => {
                self.commit_delivery(step.kind, &closed)?
            }
        }
        linux::release_free_memory();
        Ok(())
    }

    fn commit_of<'a>(&self, closed: &'a Results, made: Made<'a>) -> Result<Commit<'a>> {
        let states = closed.sites.iter();
        let states = states.filter_map(|(site, it)| Some((site.clone(), it.state.clone()?)));
        Ok(Commit {
            task_id: &closed.task_id,
            sum_of: closed.sum_of.clone(),
            states: states.collect(),
            metrics: self.metrics.sync()?,
            made,
        })
    }

    fn commit_round(&self, round: u64, closed: &Results, made: Made<'_>) -> Result<()> {
        let mut numbers = closed.means();
        for (tag, value) in self.metrics.take_latest() {
            numbers.values.entry(tag).or_insert(value);
        }
        let record = RoundRecord {
            round,
            seconds: closed.seconds,
            sites: closed.sites.keys().cloned().collect(),
            weights: weights_of(&closed.sites),
            is_unweighted: are_unweighted(&closed.sites),
            withheld: closed.withheld(),
            left_out: self.left_out_of(closed),
            traffic: Some(closed.traffic),
            timing: closed.timing.clone(),
        };
        self.output
            .commit_round(&record, self.commit_of(closed, made)?)?;
        self.tally.lock().add_round(&record);
        let mut remarks = self.remarks.lock();
        remarks.on_answers(&closed.sites);
        remarks.on_left_out(&record, &self.tally.lock());

        let line = RoundLine {
            sites: closed.sites.len(),
            seconds: closed.seconds,
            traffic: closed.traffic,
            numbers,
        };
        let next = self.study.plan().next_step(self.output.progress());
        let next = next.filter(|_| !self.study.job.runs_workflow());
        if next.is_some_and(|step| step.kind == StepKind::Evaluate) {
            *self.waiting_line.lock() = Some(line);
        } else {
            let text = self.text_of(round, &line);
            tracing::info!("{text}");
        }
        Ok(())
    }

    fn commit_evaluation(&self, round: u64, closed: &Results, made: Made<'_>) -> Result<()> {
        let means = closed.means();
        let weights = weights_of(&closed.sites);
        let mut lines = Vec::new();
        for (site, answer) in &closed.sites {
            self.metrics
                .show_evaluation(site, round, &answer.scores.numbers())?;
            lines.push(EvaluationLine {
                pooled: answer.scores.pooled.clone(),
                withheld: Some(answer.withheld.scores).filter(|count| *count > 0),
                ..EvaluationLine::new(round, Some(site), answer.scores.iter(), weights[site])
            });
        }
        self.metrics.show_evaluation(SERVER, round, &means.values)?;
        lines.push(EvaluationLine {
            partial: means.partial.clone(),
            ..EvaluationLine::new(round, None, means.values.iter(), weights.values().sum())
        });
        self.metrics.take_latest(); // what was logged while evaluating does not describe the next round

        let record = EvaluationRecord {
            round,
            seconds: closed.seconds,
            traffic: closed.traffic,
            timing: closed.timing.clone(),
            withheld: closed.withheld(),
            left_out: closed.left_out.clone(),
        };
        let deciding = self
            .study
            .metric()
            .and_then(|metric| means.parts.get(metric));
        let is_best = self.output.commit_evaluation(
            &record,
            &lines,
            deciding.cloned().unwrap_or_default(),
            self.commit_of(closed, made)?,
        )?;
        self.tally.lock().add_evaluation(&record);
        let mut remarks = self.remarks.lock();
        remarks.on_answers(&closed.sites);
        remarks.on_means(round, &means, &closed.sites);

        let training = self.waiting_line.lock().take().map(|mut line| {
            line.seconds += closed.seconds;
            line.traffic += closed.traffic;
            self.text_of(round, &line) + "; evaluated"
        });
        let mut shown = means.shown(self.study.metric()).join(", ");
        if shown.is_empty() {
            shown = "no score has left them".into();
        }
        tracing::info!(
            "{} at {}: {shown}{}",
            training.unwrap_or(format!("round {round} evaluated")),
            counted(means.sites.len(), "site"),
            if is_best { " (the best so far)" } else { "" }
        );
        Ok(())
    }

    fn commit_delivery(&self, kind: StepKind, closed: &Results) -> Result<()> {
        self.output
            .commit_delivery(kind, !closed.left_out.is_empty())?;
        let which = if kind == StepKind::Deliver {
            "final"
        } else {
            "best"
        };
        tracing::info!(
            "the {which} model is saved with the local tensors at {}",
            counted(closed.sites.len(), "site")
        );
        for site in closed.left_out.keys() {
            tracing::warn!(
                "{site} has no {which} model of its own; to give it one, run the job again with the same --out, or on a standing server resume it"
            );
        }
        Ok(())
    }

    fn left_out_of(&self, closed: &Results) -> BTreeMap<String, LeftOut> {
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

    /// Returns a step's `error`, unless the study can end well instead, with the model that it has.
    pub(crate) fn stop_if_out_of_budget(&self, error: anyhow::Error) -> Result<()> {
        let has_trained = self.output.progress().rounds_done > 0;
        let Some(too_few) = TooFew::for_budgets(&error).filter(|_| has_trained) else {
            return Err(error);
        };
        tracing::warn!("too few sites have a privacy budget left: {too_few}");
        self.output.note_out_of_budget(&too_few.cause)
    }

    /// At the job's end, where the user will see it.
    pub(crate) fn warn_of_left_out(&self) {
        let tally = self.tally.lock();
        for warning in tally.sites.keys().filter_map(|site| tally.warning_of(site)) {
            tracing::warn!("{warning}");
        }
    }

    fn text_of(&self, round: u64, line: &RoundLine) -> String {
        let mut parts = vec![
            counted(line.sites, "site"),
            format!("{:.2} s", line.seconds),
            format!("{} out", size(line.traffic.sent)),
            format!("{} in", size(line.traffic.received)),
        ];
        parts.extend(line.numbers.shown(None));
        let rounds = self.study.job.rounds;
        let count = (round < rounds).then(|| format!(" ({} of {rounds})", round + 1));
        format!(
            "round {round}{}: {}",
            count.unwrap_or_default(),
            parts.join(", ")
        )
    }
}

impl Observer for Recorder {
    fn describe(&self, step: Option<&Label>, snapshot: &mut Snapshot) {
        let tally = self.tally.lock();
        snapshot.rounds = self.study.job.rounds;
        snapshot.rounds_done = self.output.progress().rounds_done;
        snapshot.resumed = self.output.resumed().cloned();
        snapshot.sent_bytes = tally.traffic.sent;
        snapshot.received_bytes = tally.traffic.received;
        snapshot.best = self.output.best().map(|best| BestRound {
            round: best.round,
            metric: best.metric,
            value: best.value,
        });
        if let Some((label, seconds)) = step.zip(snapshot.step_seconds) {
            let kind = match label.work {
                Work::Training | Work::Sending => StepKind::Train,
                Work::Evaluating | Work::Analysing => StepKind::Evaluate,
                Work::Saving => StepKind::Deliver,
            };
            let step = PlannedStep {
                round: label.round,
                kind,
            };
            snapshot.usual_seconds = tally.usual_seconds(kind);
            // Nobody knows which steps a script has left.
            if !self.study.job.runs_workflow() {
                snapshot.seconds_left = tally.seconds_left(&self.study.plan(), step, seconds);
            }
        }
    }

    fn note_weight(&self, site: &str, weight: f64) {
        self.tally.lock().note_weight(site, weight);
    }

    fn note_privacy(&self, site: &str, report: PrivacyReport) {
        self.output.note_privacy(site, report);
    }

    fn note_software(&self, site: &str, versions: Versions) {
        self.output.note_software(site, versions);
    }
}
