//! The data of the latest step. Its rules are the machine's.

use std::collections::BTreeMap;
use std::time::Instant;

use fedferry_tensor::Model;

use super::checkpoint::{Checkpoint, Timing, Traffic};
use super::inbox::Answer;
use super::plan::{Step, StepKind};
use super::recorder::ClosedStep;
use crate::proto::task::{DELIVER, TRAIN, Task, VALIDATE};

pub(super) struct StepData {
    pub(super) step: Step,
    pub(super) task_id: String,
    pub(super) model: Model,
    /// The model of the step before, which the sites are likely to have.
    pub(super) previous: Option<Model>,
    pub(super) traffic: Traffic,
    /// By site, with the cause.
    pub(super) left_out: BTreeMap<String, String>,
    opened: Instant,
    aggregating_since: Option<Instant>,
    /// By site: the task whose local tensors it is to use.
    local_from: BTreeMap<String, String>,
    answers: BTreeMap<String, Answer>,
    /// In the order in which the sites have answered.
    timings: Vec<Timing>,
}

impl StepData {
    pub(super) fn open(
        step: Step,
        model: Model,
        before: Option<Self>,
        local_from: BTreeMap<String, String>,
    ) -> Self {
        Self {
            step,
            task_id: uuid::Uuid::new_v4().to_string(),
            model,
            previous: before.map(|before| before.model),
            traffic: Traffic::default(),
            left_out: BTreeMap::new(),
            opened: Instant::now(),
            aggregating_since: None,
            local_from,
            answers: BTreeMap::new(),
            timings: Vec::new(),
        }
    }

    pub(super) fn seconds(&self) -> f64 {
        self.opened.elapsed().as_secs_f64()
    }

    pub(super) fn task_for(&self, site: &str, total_rounds: u64) -> Task {
        let name = match self.step.kind {
            StepKind::Train => TRAIN,
            StepKind::Evaluate => VALIDATE,
            StepKind::Deliver => DELIVER,
        };
        Task {
            local_from: self.local_from.get(site).cloned(),
            ..Task::new(&self.task_id, name, self.step.round, total_rounds)
        }
    }

    pub(super) fn accept(&mut self, site: String, answer: Answer, timing: Option<Timing>) {
        self.traffic.received += answer
            .tensors
            .as_ref()
            .map_or(0, |tensors| tensors.bytes_received);
        self.timings.extend(timing);
        self.answers.insert(site, answer);
    }

    /// Returns the answers of `sites`.
    pub(super) fn begin_aggregating(&mut self, sites: &[String]) -> BTreeMap<String, Answer> {
        self.aggregating_since = Some(Instant::now());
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
        ClosedStep {
            step: self.step,
            task_id: self.task_id.clone(),
            seconds: self.seconds(),
            answers,
            left_out: std::mem::take(&mut self.left_out),
            traffic: self.traffic,
            timing: slowest.map(|timing| Timing {
                aggregating,
                ..timing
            }),
            checkpoint,
        }
    }
}
