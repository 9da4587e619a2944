//! One run of a script: what it holds, and which part of the coordinator answers each of its calls. All of it blocks.

mod answers;
mod arithmetic;
mod arrays;
mod asking;
mod budgets;
mod planning;
mod receiving;
mod saving;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Once};
use std::time::Duration;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use fedferry_job::spec::{Role, config};
use fedferry_job::support::{Limits, Meters};
use fedferry_pipe::Pipe;
use fedferry_pipe::workflow::wire::{self, Call, JobFacts, Reply, Request, Values};

use super::failure::{Failure, Outcome, Refusal, require};
use super::journal::{Journal, Learnt};
use super::node::{Content, Id, Node};
use super::store::Store;
use crate::job::steps::Steps;
use crate::workflow::study::recorder::Recorder;
use answers::StepResults;
use arrays::Transfer;
use budgets::Spent;
use planning::check_round;
use saving::Saves;

/// A script may think for as long as it likes.
const FOREVER: Duration = Duration::from_secs(u32::MAX as u64);
/// Of the models and results that a script holds at once.
const MAX_HELD: usize = 100_000;

/// What a script has under a number.
enum Held {
    Model(Node),
    Results(Arc<StepResults>),
}

/// What a script was told last, if that may be why it has ended.
pub(super) enum LastWord {
    Nothing,
    TooFew(String),
    Fatal(anyhow::Error),
}

pub(super) struct Session {
    recorder: Arc<Recorder>,
    steps: Steps,
    journal: Journal,
    store: Store,
    limits: Limits,
    warning: Arc<Once>,
    saves: Saves,
    transfer: Transfer,
    /// By task: how many steps it has had, less those that have failed.
    asked: HashMap<String, u64>,
    /// That of the latest step.
    round: u64,
    /// That of the first step which was not replayed.
    start_round: Option<u64>,
    /// How many steps have failed since the last that did not.
    failures: u32,
    /// Whether any step has brought tensors.
    has_tensors: bool,
    /// If the job can end well though too few sites had a privacy budget left for its latest step.
    spent: Option<Spent>,
    held: BTreeMap<u64, Held>,
    numbers: u64,
}

impl Session {
    pub(super) fn open(
        recorder: Arc<Recorder>,
        steps: Steps,
        limits: Limits,
        meters: Meters,
    ) -> Result<Self> {
        let (files, mark) = (recorder.output.files(), recorder.output.journal());
        Ok(Self {
            journal: Journal::open(files.journal(), &mark)?,
            store: Store::open(files.held_models(), &mark.kept, meters, steps.ended())?,
            saves: Saves::new(&recorder.output),
            transfer: Transfer::None,
            warning: Arc::new(Once::new()),
            asked: HashMap::new(),
            round: 0,
            start_round: None,
            failures: 0,
            has_tensors: false,
            spent: None,
            held: BTreeMap::new(),
            numbers: 0,
            recorder,
            steps,
            limits,
        })
    }

    /// Answers calls until the script closes its pipe, or must not go on.
    pub(super) fn serve(&mut self, pipe: &dyn Pipe) -> LastWord {
        let mut last_word = LastWord::Nothing;
        loop {
            let outcome = match pipe.receive(FOREVER) {
                Err(fedferry_pipe::Error::Gone(_)) => return last_word,
                received => received
                    .and_then(|message| wire::decode(&message, "the workflow"))
                    .map_err(|error| Failure::Fatal(error.into()))
                    .and_then(|(request, data)| self.answer(request, data)),
            };
            last_word = LastWord::Nothing;
            let (reply, data) = outcome.unwrap_or_else(|failure| {
                let reply = match failure {
                    Failure::Caught(Refusal::Invalid(cause)) => Reply::Refused(cause),
                    Failure::Caught(Refusal::TooFew { cause, failures }) => {
                        last_word = LastWord::TooFew(cause.clone());
                        Reply::TooFew { cause, failures }
                    }
                    Failure::Fatal(error) => {
                        let cause = format!("{error:#}");
                        last_word = LastWord::Fatal(error);
                        Reply::Refused(cause)
                    }
                };
                (reply, Bytes::new())
            });
            match wire::encode(&reply, data).and_then(|message| pipe.send(message)) {
                Ok(()) if !matches!(last_word, LastWord::Fatal(_)) => {}
                Ok(()) | Err(fedferry_pipe::Error::Gone(_)) => return last_word,
                Err(error) => return LastWord::Fatal(error.into()),
            }
        }
    }

    fn answer(&mut self, request: Request, data: Bytes) -> Outcome<(Reply, Bytes)> {
        for number in request.released {
            self.held.remove(&number);
        }
        let reply = match request.call {
            Call::Hello => Reply::Job(self.facts()?),
            Call::Ask(ask) => Reply::Results(self.ask(*ask)?),
            Call::Evaluate { model, round } => {
                Reply::Means(self.evaluate(&self.node(model)?, round)?)
            }
            Call::Log { tag, value, round } => self.log(&tag, value, round)?,
            Call::Save { model, name } => self.save(&self.node(model)?, &name)?,
            Call::Take { results, name, how } => {
                self.hand_out(|it| it.take(&*it.results(results)?, name.as_deref(), how))?
            }
            Call::Calculate(left, operator, right) => {
                self.hand_out(|it| it.calculate(left, operator, right))?
            }
            Call::SquareRoot(model) => self.hand_out(|it| it.square_root(it.node(model)?))?,
            Call::ZerosLike(model) => self.hand_out(|it| it.zeros_like(it.node(model)?))?,
            Call::Select(model, patterns) => {
                self.hand_out(|it| it.select(it.node(model)?, patterns))?
            }
            Call::Norm(model) => self.norm(self.node(model)?)?,
            Call::Dot(a, b) => self.dot(self.node(a)?, self.node(b)?)?,
            Call::Create(arrays) => Reply::Arrays(self.create(arrays)?),
            Call::Write => self.transfer.write(&data)?,
            Call::Finish => self.hand_out(Self::finish_creating)?,
            Call::Open(model) => Reply::Arrays(self.open_arrays(self.node(model)?)?),
            Call::Read(len) => return Ok((Reply::Done, self.transfer.read(len)?)),
        };
        Ok((reply, Bytes::new()))
    }

    fn facts(&mut self) -> Outcome<JobFacts> {
        let study = self.recorder.study.clone();
        let (job, shared) = (&study.job, study.part(Role::Shared));
        let mut model = None;
        if !shared.layout().tensors().is_empty() {
            let id = Id::of(["initial", &shared.fingerprint()?]);
            let node = Node::new(id, Content::Initial(shared.clone()));
            model = Some(self.hold(Held::Model(node))?);
        }
        let mut sites = job.sites.clone();
        sites.sort();
        Ok(JobFacts {
            model,
            sites,
            rounds: (job.rounds > 0).then_some(job.rounds),
            config: Values(config::to_map(&job.config)),
            seed: job.seed,
        })
    }

    fn hold(&mut self, held: Held) -> Outcome<u64> {
        if self.held.len() >= MAX_HELD {
            return Err(Failure::Fatal(anyhow!(
                "the workflow is past the limit of {MAX_HELD} models that it holds at once"
            )));
        }
        self.numbers += 1;
        self.held.insert(self.numbers, held);
        Ok(self.numbers)
    }

    fn hand_out(&mut self, make: impl FnOnce(&mut Self) -> Outcome<Node>) -> Outcome<Reply> {
        let node = make(self)?;
        self.hold(Held::Model(node)).map(Reply::Handle)
    }

    fn hold_results(&mut self, results: StepResults) -> Outcome<u64> {
        self.hold(Held::Results(Arc::new(results)))
    }

    pub(super) fn node(&self, number: u64) -> Outcome<Node> {
        match self.held.get(&number) {
            Some(Held::Model(node)) => Ok(node.clone()),
            _ => Err(Failure::invalid("the workflow holds no such model")),
        }
    }

    fn results(&self, number: u64) -> Outcome<Arc<StepResults>> {
        match self.held.get(&number) {
            Some(Held::Results(results)) => Ok(results.clone()),
            _ => Err(Failure::invalid("the workflow holds no such results")),
        }
    }

    /// All that the script could still read.
    pub(super) fn held_nodes(&self) -> Vec<Node> {
        let of = |held: &Held| match held {
            Held::Model(node) => vec![node.clone()],
            Held::Results(results) => results.nodes(),
        };
        self.held.values().flat_map(of).collect()
    }

    pub(super) fn times_asked(&self, task: &str) -> u64 {
        self.asked.get(task).copied().unwrap_or(0)
    }

    /// Does `work`, unless it was refused the last time. A script that has caught a refusal must meet it again, even
    /// where the models are gone.
    pub(super) fn unless_refused<T>(
        &mut self,
        id: &Id,
        work: impl FnOnce(&mut Self) -> Outcome<T>,
    ) -> Outcome<T> {
        if let Some(Learnt::Refused(refusal)) = self.journal.recall(id) {
            return Err(refusal.clone().into());
        }
        let outcome = work(self);
        if let Err(Failure::Caught(refusal)) = &outcome {
            self.journal
                .learn(id.clone(), Learnt::Refused(refusal.clone()))?;
        }
        outcome
    }

    fn log(&mut self, tag: &str, value: f64, round: Option<u64>) -> Outcome<Reply> {
        let round = round.unwrap_or(self.round);
        check_round(round)?;
        require(!tag.is_empty(), || {
            "a curve's tag is empty; give it one".into()
        })?;
        let point = crate::job::metrics::own_point(tag, value, round).map_err(Failure::invalid)?;
        let id = Id::of(["log", tag, &round.to_string()]);
        if !self.journal.is_replaying() && self.journal.take(&id).is_none() {
            self.recorder.metrics.append_own(point)?;
            self.journal.note(id, Learnt::Logged)?;
        }
        Ok(Reply::Done)
    }

    /// The script has ended well.
    pub(super) fn finish(mut self) -> Result<()> {
        self.steps.finish();
        self.journal
            .check_is_replayed("ends before that, perhaps for fewer rounds")?;
        let output = self.recorder.output.clone();
        if self.start_round.is_none() {
            output.check_is_unchanged()?;
        }
        self.catch_up_on_saves().map_err(|failure| match failure {
            Failure::Fatal(error) => error,
            Failure::Caught(_) => anyhow!("a model cannot be saved"),
        })?;
        let mut mark = output.journal();
        self.journal.forget_failures();
        self.journal.write(&mut mark)?;
        mark.last_saved = self.saves.since_last_step();
        output.commit_end(mark, self.recorder.metrics.sync()?)?;
        output.publish()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // Or a failure of the script would be told as one of its last step.
        self.steps.finish();
        self.store.close();
    }
}
