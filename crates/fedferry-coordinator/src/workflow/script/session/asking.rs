//! A script's steps and evaluations: answered from the journal, or else run, made durable and recorded.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, anyhow};
use fedferry_core::Map;
use fedferry_job::proto::bundle::BundleTerms;
use fedferry_job::proto::task::{MODEL, START_ROUND, TRAIN, VALIDATE};
use fedferry_job::support::spare;
use fedferry_pipe::workflow::wire::{self, Answers};
use fedferry_tensor::{Dtype, Model};
use tokio::runtime::Handle;

use super::Session;
use super::answers::{Start, StepResults, id_of_received};
use super::planning::{Planned, check_round};
use super::receiving::{Received, Receiver, ScriptJudge, outputs_in};
use crate::job::snapshot::{Label, Work};
use crate::job::step::{Collect, Each, Input, Inputs, Output, Results, Step, weights_of};
use crate::workflow::script::failure::{Failure, Outcome, Refusal};
use crate::workflow::script::journal::{Answered, Learnt, SiteAnswer, StepRecord, Values};
use crate::workflow::script::node::{Id, Node};
use crate::workflow::script::question::Given;
use crate::workflow::study::checkpoint::Made;
use crate::workflow::study::judge::StudyJudge;
use crate::workflow::study::plan::{PlannedStep, StepKind};

/// So many steps in a row may fail. A script that only catches and asks again would otherwise never end.
const MAX_FAILURES: u32 = 1000;

/// Whether `result` has just the tensors of `sent`, and none of those has 16 bits and so may lack a remainder.
fn is_whole(result: &Model, sent: &Model) -> bool {
    let tensors = sent.layout().tensors();
    let has_halves = tensors
        .iter()
        .any(|it| matches!(it.dtype, Dtype::F16 | Dtype::BF16));
    !has_halves && result.layout().tensors() == tensors
}

impl Session {
    pub(super) fn ask(&mut self, ask: wire::Ask) -> Outcome<Answers> {
        let mut planned = self.plan(ask)?;
        let question = planned.question.clone();
        let step = self.journal.steps();
        let id = Id::of([
            "ask",
            &serde_json::json!([question, planned.close.quorum]).to_string(),
        ]);
        if let Some(Learnt::Refused(refusal)) = self.journal.take(&id) {
            return Err(refusal.into());
        }
        let outcome = match self.journal.replay(&question)? {
            Some(recorded) => recorded.map_err(Failure::from),
            None => self.run_step(&mut planned, id),
        };
        self.round = question.round;
        let answered = outcome?;
        self.has_tensors |= answered.sites.values().any(|it| !it.outputs.is_empty());
        *self.asked.entry(question.task.clone()).or_default() += 1;

        let mut results = StepResults {
            step,
            starts: self.starts(&planned, answered.sites.keys())?,
            received: BTreeMap::new(),
            question,
            answered,
        };
        for (site, answer) in &results.answered.sites {
            for output in answer.files(results.answered.is_masked) {
                let node = self.store.find(&id_of_received(step, site, &output));
                results
                    .received
                    .extend(node.map(|it| ((site.clone(), output), it)));
            }
        }
        Ok(Answers {
            sites: results.for_script()?,
            failures: results.answered.failures.clone(),
            number: self.hold_results(results)?,
        })
    }

    /// The main models of these `sites`, unless their results need not be like those.
    fn starts<'a>(
        &mut self,
        planned: &Planned,
        sites: impl Iterator<Item = &'a String>,
    ) -> Outcome<BTreeMap<String, Start>> {
        let mut starts = BTreeMap::new();
        let is_free = self.recorder.study.job.outputs().free.contains_key(MODEL);
        for site in sites.filter(|_| !is_free) {
            if let Some(exact) = planned.model_of(site).cloned() {
                let sent = self.as_main(&exact)?;
                starts.insert(site.clone(), Start { exact, sent });
            }
        }
        Ok(starts)
    }

    /// `id` is what the journal knows it by if it is refused before any site is asked.
    fn run_step(&mut self, planned: &mut Planned, id: Id) -> Outcome<Answered> {
        let prepared = self.prepare(planned);
        if let Err(Failure::Caught(refusal)) = &prepared {
            self.journal
                .note(id.clone(), Learnt::Refused(refusal.clone()))?;
        }
        let (step, mut needed) = prepared?;
        self.before_step(planned.question.round)?;
        self.leave_last_saves_behind()?;

        let main_of = |(site, inputs): (&String, &Inputs)| {
            Some((site.clone(), inputs.models.get(MODEL)?.model.clone()))
        };
        let sent: BTreeMap<_, _> = step.sites.iter().filter_map(main_of).collect();
        let receiver = Receiver {
            study: self.recorder.study.clone(),
            folder: self.recorder.output.result_files(),
            sent: sent.clone(),
        };
        needed.extend(self.held_nodes());
        // What the script holds is written while the sites are at work.
        let (ran, kept) = std::thread::scope(|scope| {
            let (store, span) = (&self.store, tracing::Span::current());
            let keeping = scope.spawn(move || span.in_scope(|| store.make_durable(&needed)));
            let ran = Handle::current().block_on(self.steps.run(step, receiver));
            (ran, keeping.join())
        });
        let mut kept =
            kept.map_err(|_| anyhow!("the workflow's models could not be written"))??;
        self.spent = None;
        if let Err(error) = &ran {
            let (output, round) = (&self.recorder.output, planned.question.round);
            let is_drawn = planned.question.sites.is_none();
            if is_drawn && output.can_draw_again(error, &planned.sites, round) {
                planned.sites = output.draw(round)?;
                return self.run_step(planned, id);
            }
            self.note_if_spent(error, planned)?;
        }
        let asked = planned.question.clone();
        let (results, received) = match self.count_failures(ran) {
            Err(Failure::Caught(refusal)) => {
                let outcome = Err(refusal.clone());
                self.journal.note_step(StepRecord { asked, outcome })?;
                return Err(refusal.into());
            }
            other => other?,
        };

        let answered = self.answered(&results, &received, &sent)?;
        for (site, outputs) in received {
            for (output, (model, file)) in outputs {
                let id = id_of_received(self.journal.steps(), &site, &output);
                kept.insert(id.to_string(), model.fingerprint()?);
                self.store.adopt(id, model, &file)?;
            }
        }
        self.store.sync_names()?;
        let outcome = Ok(answered.clone());
        self.journal.note_step(StepRecord { asked, outcome })?;
        let mut mark = self.recorder.output.journal();
        self.journal.write(&mut mark)?;
        mark.kept.clone_from(&kept);
        mark.rounds += 1;
        let round = PlannedStep::train(planned.question.round);
        self.recorder
            .commit(round, results, Made::Journal(mark, None))?;
        self.store.keep_only(&kept);
        Ok(answered)
    }

    fn count_failures<T>(&mut self, ran: anyhow::Result<T>) -> Outcome<T> {
        let outcome = ran.map_err(Failure::from);
        self.failures = if outcome.is_ok() {
            0
        } else {
            self.failures + 1
        };
        match outcome {
            Err(Failure::Caught(Refusal::TooFew { cause, .. }))
                if self.failures >= MAX_FAILURES =>
            {
                Err(anyhow!(
                    "{MAX_FAILURES} steps in a row have failed, and the last since {cause}"
                )
                .into())
            }
            other => other,
        }
    }

    fn answered(
        &self,
        results: &Results,
        received: &Received,
        sent: &BTreeMap<String, Model>,
    ) -> anyhow::Result<Answered> {
        let is_masked = self.recorder.study.job.secure_aggregation.is_some();
        let weights = weights_of(&results.sites);
        let mut sites = BTreeMap::new();
        for (site, result) in &results.sites {
            let models = received.get(site).context("a result is missing")?;
            let main = models.get(MODEL).zip(sent.get(site));
            let answer = SiteAnswer {
                weight: weights[site],
                is_difference: result.is_difference,
                is_whole: !result.is_difference
                    && main.is_some_and(|((it, _), sent)| is_whole(it, sent)),
                outputs: match models.get(MODEL) {
                    Some((bundle, _)) if is_masked => outputs_in(bundle),
                    _ => models.keys().cloned().collect(),
                },
                metrics: Values::of(result.metrics.clone())?,
                meta: Values::of(result.meta.clone())?,
                seed: result.seed,
            };
            sites.insert(site.clone(), answer);
        }
        Ok(Answered {
            sites,
            failures: results.left_out.clone(),
            is_masked,
        })
    }

    /// The first step that is not replayed is where this attempt begins.
    fn before_step(&mut self, round: u64) -> Outcome<()> {
        if self.start_round.is_none() {
            self.start_round = Some(round);
            self.recorder.metrics.redo_from(round)?;
            self.recorder.output.announce_changes(round);
        }
        self.catch_up_on_saves()
    }

    fn for_sites(&self, round: u64) -> Map {
        Map::new().with(START_ROUND, self.start_round.unwrap_or(round).min(round))
    }

    /// Works out what `given` has for `site`. The models that go are added to `sent`.
    fn inputs(&mut self, site: &str, given: Given, sent: &mut Vec<Node>) -> Outcome<Inputs> {
        let mut nodes = given.models;
        if let Some(exact) = &given.model {
            // So that its formula is not worked out again for the model in other types.
            self.store.settle(exact)?;
            nodes.insert(MODEL.into(), self.as_main(exact)?);
        }
        let mut inputs = self.recorder.study.fixed_inputs()?;
        for (name, node) in nodes {
            inputs.insert(name, Input::new(self.store.settle(&node)?)?);
            sent.push(node);
        }
        Ok(Inputs {
            models: inputs,
            values: given.meta,
            state: self.recorder.output.state_of(site),
            ..Inputs::default()
        })
    }

    /// Also returns the models that go with the step.
    fn prepare(&mut self, planned: &Planned) -> Outcome<(Step, Vec<Node>)> {
        let study = self.recorder.study.clone();
        planned.check(&study.job)?;
        let (mut sites, mut sent) = (BTreeMap::new(), Vec::new());
        for site in &planned.sites {
            sites.insert(
                site.clone(),
                self.inputs(site, planned.given_to(site), &mut sent)?,
            );
        }
        if let Some(bound) = self.bound_sites(planned, &sites) {
            sites.clear();
            for site in bound {
                let inputs = self.inputs(&site, planned.given_to(&site), &mut sent)?;
                sites.insert(site, inputs);
            }
        }
        let question = &planned.question;
        let mut outputs = self.outputs(&sites)?;
        let mut for_sites = self.for_sites(question.round);
        let mut collect = Collect::Plain;
        if study.job.secure_aggregation.is_some() {
            let unweighted = outputs.keys().filter(|it| !question.is_weighted(it));
            let terms = BundleTerms {
                step: self.journal.steps(),
                unweighted: unweighted.cloned().collect(),
            };
            terms.add_to(&mut for_sites);
            collect = Collect::Masked;
            Output::make_room_for_bundle(&mut outputs);
        }
        let step = Step {
            task: question.task.clone(),
            label: Label {
                name: match question.task.as_str() {
                    TRAIN => format!("round {}", question.round),
                    _ => question.to_string(),
                },
                round: question.round,
                work: Work::Training,
            },
            total_rounds: study.job.rounds,
            judge: Arc::new(ScriptJudge { sites: sites.len() }),
            close: planned.close,
            logs_scores: true,
            may_fail: true,
            sites,
            for_sites,
            outputs,
            collect,
        };
        Ok((step, sent))
    }

    /// Those that are asked in place of the `drawn`, unless the script has named its sites.
    fn bound_sites(
        &self,
        planned: &Planned,
        drawn: &BTreeMap<String, Inputs>,
    ) -> Option<BTreeSet<String>> {
        let inputs = drawn.values().next()?;
        let bound = self
            .recorder
            .output
            .bound_sites(inputs, planned.close.quorum);
        bound.filter(|_| planned.question.sites.is_none())
    }

    /// All that the job file lets a site return. Each gets a spare file to arrive in.
    fn outputs(&self, sites: &BTreeMap<String, Inputs>) -> Outcome<BTreeMap<String, Output>> {
        let mains = sites.values().filter_map(|inputs| inputs.models.get(MODEL));
        let largest = mains
            .map(|it| &it.model)
            .max_by_key(|it| it.layout().data_len());
        let like = largest.cloned().map_or_else(Model::empty, Ok)?;
        let listed = self.recorder.study.job.outputs();
        let folder = self.recorder.output.result_files();
        let mut outputs = BTreeMap::new();
        for name in [MODEL]
            .into_iter()
            .chain(listed.names().map(String::as_str))
        {
            let mut output = Output::like(like.clone(), folder.folder_for(name));
            if let Some(most) = listed.free.get(name) {
                output.most_bytes = *most;
            } else {
                let spares = std::iter::from_fn(|| self.store.take_spare(like.layout().data_len()));
                for (site, file) in sites.keys().zip(spares) {
                    spare::keep(&file, &folder.files_for(name, site).spare);
                }
            }
            outputs.insert(name.into(), output);
        }
        Ok(outputs)
    }

    pub(super) fn evaluate(
        &mut self,
        node: &Node,
        round: Option<u64>,
    ) -> Outcome<BTreeMap<String, f64>> {
        let round = round.unwrap_or(self.round);
        check_round(round)?;
        let id = Id::made_by(&format!("evaluate {round}"), std::slice::from_ref(node));
        let learnt = match self.journal.take(&id) {
            Some(learnt) => learnt,
            None => {
                let does = format!("first evaluates a model for round {round} that it did not");
                self.journal.check_is_replayed(&does)?;
                match self.run_evaluation(node, round, &id) {
                    Err(Failure::Caught(refusal)) => {
                        self.journal.note(id, Learnt::Refused(refusal.clone()))?;
                        Learnt::Refused(refusal)
                    }
                    other => other?,
                }
            }
        };
        match learnt {
            Learnt::Means(means) => Ok(means
                .into_iter()
                .map(|(tag, bits)| (tag, f64::from_bits(bits)))
                .collect()),
            Learnt::Refused(refusal) => Err(refusal.into()),
            _ => Err(anyhow!("the journal has no scores where it should").into()),
        }
    }

    fn run_evaluation(&mut self, node: &Node, round: u64, id: &Id) -> Outcome<Learnt> {
        let study = self.recorder.study.clone();
        let planned = PlannedStep {
            round,
            kind: StepKind::Evaluate,
        };
        let given = Given {
            model: Some(node.clone()),
            ..Given::default()
        };
        let (mut sites, mut sent) = (BTreeMap::new(), Vec::new());
        for site in &study.job.sites {
            sites.insert(site.clone(), self.inputs(site, given.clone(), &mut sent)?);
        }
        let scored = sent.first().context("the job has no site")?.model()?;
        self.before_step(round)?;
        let step = Step {
            task: VALIDATE.into(),
            label: Label {
                name: planned.to_string(),
                round,
                work: Work::Evaluating,
            },
            total_rounds: study.job.rounds,
            sites,
            for_sites: self.for_sites(round),
            outputs: BTreeMap::new(),
            collect: Collect::Plain,
            close: study.close_rule(planned.kind),
            logs_scores: false,
            may_fail: true,
            judge: Arc::new(StudyJudge {
                kind: planned.kind,
                metric: study.metric().map(String::from),
                most_tags: self.limits.tags,
                recorder: self.recorder.clone(),
                warning: self.warning.clone(),
            }),
        };
        let ran = Handle::current().block_on(self.steps.run(step, Each));
        let (results, ()) = self.count_failures(ran)?;
        let means = results.means().values.into_iter();
        let learnt = Learnt::Means(means.map(|(tag, mean)| (tag, mean.to_bits())).collect());
        self.journal.note(id.clone(), learnt.clone())?;
        let mut mark = self.recorder.output.journal();
        self.journal.write(&mut mark)?;
        self.recorder
            .commit(planned, results, Made::Journal(mark, Some(&scored)))?;
        self.store.sweep(&self.held_nodes());
        Ok(learnt)
    }
}
