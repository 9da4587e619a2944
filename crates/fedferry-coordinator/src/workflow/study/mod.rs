//! The built-in study: rounds of training and averaging, with evaluations between them and deliveries at the end.
//!
//! It goes on from the state in its output folder, since it may do so with other settings.

mod aggregation;
pub(crate) mod checkpoint;
pub(crate) mod judge;
pub(crate) mod plan;
pub(crate) mod recorder;
pub(crate) mod scored;
pub(crate) mod setup;
pub(crate) mod tally;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Once};

use anyhow::Result;
use fedferry_core::{Map, Value};
use fedferry_job::proto::task::{
    DELIVER, DELIVER_BEST, MODEL, POSITIVE, START_ROUND, TRAIN, VALIDATE,
};
use fedferry_job::support::{Limits, Meters, blocking};

use crate::job::machine::Need;
use crate::job::snapshot::{Label, Work};
use crate::job::step::{Collect, Each, Input, Inputs, Output, Step};
use crate::job::steps::{Observer, Steps, TooFew, Workflow};
use aggregation::Aggregation;
use checkpoint::{Checkpoint, Made, OutputFolder};
use judge::StudyJudge;
use plan::{PlannedStep, StepKind};
use recorder::Recorder;
use setup::Study;

#[derive(Clone)]
pub(crate) struct StudyWorkflow {
    study: Arc<Study>,
    output: Arc<OutputFolder>,
    recorder: Arc<Recorder>,
    /// The latest: what the attempt started from, and then what each round has made.
    checkpoint: Checkpoint,
    /// The first that this attempt trains.
    start_round: u64,
    limits: Limits,
    meters: Meters,
    warning: Arc<Once>,
}

impl Workflow for StudyWorkflow {
    fn needs(&self) -> Vec<Need> {
        self.study.needs(self.output.progress())
    }

    fn observer(&self) -> Arc<dyn Observer> {
        self.recorder.clone()
    }

    async fn run(mut self, mut steps: Steps) -> Result<()> {
        while let Some(planned) = self.study.plan().next_step(self.output.progress()) {
            let workflow = self.clone();
            let (step, drawn) = blocking(move || workflow.step(planned)).await?;
            let results = if planned.kind == StepKind::Train {
                let ran = steps.run(step, self.aggregation(planned.round)).await;
                let (results, checkpoint) = match ran {
                    Ok(made) => made,
                    Err(error) => {
                        let workflow = self.clone();
                        let going_on = move || workflow.go_on_after(error, &drawn, planned.round);
                        // Once the step is over, the error is not given its name a second time.
                        blocking(going_on).await.inspect_err(|error| {
                            if TooFew::for_budgets(error).is_some() {
                                steps.finish();
                            }
                        })?;
                        continue;
                    }
                };
                self.checkpoint = checkpoint;
                results
            } else {
                steps.run(step, Each).await?.0
            };
            let (recorder, checkpoint) = (self.recorder.clone(), self.checkpoint.clone());
            blocking(move || recorder.commit(planned, results, Made::Checkpoint(&checkpoint)))
                .await?;
        }
        // The model is published before any site is told of the end, or waited for.
        steps.finish();
        blocking(move || self.output.publish()).await
    }
}

impl StudyWorkflow {
    pub(crate) fn new(
        recorder: Arc<Recorder>,
        start: Checkpoint,
        limits: Limits,
        meters: Meters,
    ) -> Self {
        Self {
            study: recorder.study.clone(),
            output: recorder.output.clone(),
            start_round: recorder.output.progress().rounds_done,
            recorder,
            checkpoint: start,
            limits,
            meters,
            warning: Arc::new(Once::new()),
        }
    }

    fn aggregation(&self, round: u64) -> Aggregation {
        Aggregation {
            round,
            start: self.checkpoint.clone(),
            study: self.study.clone(),
            output: self.output.clone(),
            meters: self.meters.clone(),
        }
    }

    /// Returns a round's `error`, unless it can have other sites than the `drawn` or the study can end well. It blocks.
    fn go_on_after(
        &self,
        error: anyhow::Error,
        drawn: &BTreeSet<String>,
        round: u64,
    ) -> Result<()> {
        if !self.output.can_draw_again(&error, drawn, round) {
            return self.recorder.stop_if_out_of_budget(error);
        }
        let metrics = &self.recorder.metrics;
        drawn.iter().try_for_each(|it| metrics.forget(it, round))
    }

    /// Also returns the sites that were drawn for it. It blocks.
    fn step(&self, planned: PlannedStep) -> Result<(Step, BTreeSet<String>)> {
        let PlannedStep { round, kind } = planned;
        let drawn = match kind {
            StepKind::Train => self.output.draw(round)?,
            _ => self.study.sites_of(planned),
        };
        let job = &self.study.job;
        let (task, work) = match kind {
            StepKind::Train => (TRAIN, Work::Training),
            StepKind::Evaluate => (VALIDATE, Work::Evaluating),
            StepKind::DeliverBest => (DELIVER_BEST, Work::Saving),
            StepKind::Deliver => (DELIVER, Work::Saving),
        };
        let trains = kind == StepKind::Train;
        let folder = self.output.result_files().folder_for(MODEL);
        let output = Output::like(self.checkpoint.model.clone(), folder);
        let positive = self
            .study
            .positive
            .iter()
            .filter(|_| !job.transfer.is_exact());
        let step = Step {
            task: task.into(),
            label: Label {
                name: planned.to_string(),
                round,
                work,
            },
            total_rounds: job.rounds,
            sites: self.inputs(planned, drawn.clone())?,
            for_sites: Map::new()
                .with(POSITIVE, Value::from_iter(positive))
                .with(START_ROUND, self.start_round.min(round)),
            outputs: trains.then(|| (MODEL.into(), output)).into_iter().collect(),
            collect: match job.secure_aggregation {
                Some(_) if trains => Collect::Masked,
                _ => Collect::Plain,
            },
            close: self.study.close_rule(kind),
            logs_scores: trains,
            may_fail: false,
            judge: Arc::new(StudyJudge {
                kind,
                metric: self.study.metric().map(String::from),
                most_tags: self.limits.tags,
                recorder: self.recorder.clone(),
                warning: self.warning.clone(),
            }),
        };
        Ok((step, drawn))
    }

    fn inputs(
        &self,
        planned: PlannedStep,
        drawn: BTreeSet<String>,
    ) -> Result<BTreeMap<String, Inputs>> {
        let sources = self.output.local_sources();
        let (shared, after, kept) = match planned.kind {
            StepKind::DeliverBest => (self.output.best_checkpoint()?, sources.best, sources.latest),
            _ => (self.checkpoint.model.clone(), sources.latest, sources.best),
        };
        let mut models = self.study.fixed_inputs()?;
        models.insert(MODEL.into(), Input::new(shared)?);
        let common = Inputs {
            models,
            ..Inputs::default()
        };
        let quorum = self.study.close_rule(planned.kind).quorum;
        let bound = self.output.bound_sites(&common, quorum);
        let sites = match planned.kind {
            StepKind::Train => bound.unwrap_or(drawn),
            _ => drawn,
        };
        let inputs_of = |site: String| {
            let inputs = Inputs {
                after: after.get(&site).cloned(),
                kept: kept.get(&site).cloned(),
                state: self.output.state_of(&site),
                ..common.clone()
            };
            (site, inputs)
        };
        Ok(sites.into_iter().map(inputs_of).collect())
    }
}
