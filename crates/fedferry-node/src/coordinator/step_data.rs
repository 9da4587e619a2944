//! The data of the latest step. Its rules are the machine's.

use std::collections::BTreeMap;
use std::time::Instant;

use fedferry_tensor::Model;

use super::checkpoint::{Checkpoint, LocalSources, Timing, Traffic};
use super::inbox::Answer;
use super::plan::{Step, StepKind};
use super::recorder::ClosedStep;
use super::study::Study;
use crate::proto::secure::Announcement;
use crate::proto::task::{DELIVER, DELIVER_BEST, MASK, TRAIN, Task, VALIDATE};

pub(super) struct StepData {
    pub(super) step: Step,
    /// The round's second step under secure aggregation has an id that follows from it.
    task_id: String,
    /// If this step repeats a round: the task whose masked updates are no longer wanted.
    pub(super) given_up: Option<String>,
    pub(super) model: Model,
    /// The model of the step before, which the sites are likely to have.
    pub(super) previous: Option<Model>,
    pub(super) traffic: Traffic,
    /// By site, with the cause.
    pub(super) left_out: BTreeMap<String, String>,
    opened: Instant,
    masking_since: Option<Instant>,
    roster: Vec<Announcement>,
    aggregating_since: Option<Instant>,
    local_sources: LocalSources,
    answers: BTreeMap<String, Answer>,
    /// In the order in which the sites have answered.
    timings: Vec<Timing>,
}

impl StepData {
    pub(super) fn open(
        step: Step,
        model: Model,
        before: Option<Self>,
        local_sources: LocalSources,
    ) -> Self {
        let is_repeated = |before: &&Self| {
            before.step.kind == StepKind::Mask && step == Step::train(before.step.round)
        };
        Self {
            step,
            task_id: uuid::Uuid::new_v4().to_string(),
            given_up: before.as_ref().filter(is_repeated).map(Self::task_id),
            model,
            previous: before.map(|before| before.model),
            traffic: Traffic::default(),
            left_out: BTreeMap::new(),
            opened: Instant::now(),
            masking_since: None,
            roster: Vec::new(),
            aggregating_since: None,
            local_sources,
            answers: BTreeMap::new(),
            timings: Vec::new(),
        }
    }

    pub(super) fn seconds(&self) -> f64 {
        self.opened.elapsed().as_secs_f64()
    }

    /// That of the task which is open.
    pub(super) fn task_id(&self) -> String {
        let ending = if self.step.kind == StepKind::Mask {
            "-masked"
        } else {
            ""
        };
        format!("{}{ending}", self.task_id)
    }

    /// Goes on to the round's second step, with the announcements of `sites`.
    pub(super) fn begin_masking(&mut self, sites: &[String]) {
        self.step.kind = StepKind::Mask;
        self.masking_since = Some(Instant::now());
        let announcement_of = |site: &String| self.answers.get_mut(site)?.announcement.take();
        self.roster = sites.iter().filter_map(announcement_of).collect();
    }

    pub(super) fn task_for(&self, site: &str, study: &Study) -> Task {
        let name = match self.step.kind {
            StepKind::Train => TRAIN,
            StepKind::Mask => MASK,
            StepKind::Evaluate => VALIDATE,
            StepKind::DeliverBest => DELIVER_BEST,
            StepKind::Deliver => DELIVER,
        };
        let latest = self.local_sources.latest.get(site).cloned();
        let best = self.local_sources.best.get(site).cloned();
        let (local_from, local_kept) = match self.step.kind {
            StepKind::DeliverBest => (best, latest),
            _ => (latest, best),
        };
        let is_quantised = !study.job.transfer.is_exact();
        let positive = study.positive.iter().filter(|_| is_quantised);
        Task {
            local_from,
            local_kept,
            positive: positive.cloned().collect(),
            roster: self.roster.clone(),
            ..Task::new(&self.task_id(), name, self.step.round, study.job.rounds)
        }
    }

    pub(super) fn accept(&mut self, site: String, answer: Answer, timing: Option<Timing>) {
        self.traffic.received += answer
            .tensors
            .as_ref()
            .map_or(0, |tensors| tensors.bytes_received);
        if self.step.kind != StepKind::Mask {
            self.timings.extend(timing);
            self.answers.insert(site, answer);
        } else if let Some(announced) = self.answers.get_mut(&site) {
            announced.tensors = answer.tensors;
        }
    }

    /// Returns the answers of `sites`.
    pub(super) fn begin_aggregating(&mut self, sites: &[String]) -> BTreeMap<String, Answer> {
        self.aggregating_since = Some(Instant::now());
        self.previous = None; // so that its file can be written over
        let answer_of = |site: &String| Some((site.clone(), self.answers.get(site)?.clone()));
        sites.iter().filter_map(answer_of).collect()
    }

    /// With the answers of `sites`, which are sorted, and the checkpoint that those have made.
    pub(super) fn close(&mut self, sites: &[String], checkpoint: Checkpoint) -> ClosedStep {
        let mut answers = std::mem::take(&mut self.answers);
        answers.retain(|site, _| sites.binary_search(site).is_ok());
        let slowest = self
            .timings
            .drain(..)
            .rfind(|timing| answers.contains_key(&timing.slowest));
        let aggregating = self
            .aggregating_since
            .map_or(0.0, |since| since.elapsed().as_secs_f64());
        let masking = self
            .masking_since
            .map_or(0.0, |since| since.elapsed().as_secs_f64() - aggregating);
        ClosedStep {
            step: self.step,
            task_id: self.task_id.clone(),
            seconds: self.seconds(),
            answers,
            left_out: std::mem::take(&mut self.left_out),
            traffic: self.traffic,
            timing: slowest.map(|timing| Timing {
                aggregating,
                up: timing.up + masking.max(0.0),
                ..timing
            }),
            checkpoint,
        }
    }
}
