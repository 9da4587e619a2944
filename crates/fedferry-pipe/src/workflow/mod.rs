//! A researcher's own algorithm: a program that the coordinator starts, and that asks it for one step after another.
//!
//! ```no_run
//! use fedferry_pipe::workflow::{Ask, Workflow};
//!
//! let job = Workflow::connect()?;
//! let mut model = job.model().ok_or("the job file names no model")?;
//! for _ in 0..job.rounds().unwrap_or(1) {
//!     model = job.ask(Ask::new("train", Some(&model)))?.mean(None, true)?;
//! }
//! job.save(&model, "model")?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A job that goes on starts the program afresh, and answers its finished steps from a journal. So the program must ask
//! for the same things each time.

mod ask;
mod handle;
mod link;
#[doc(hidden)]
pub mod wire;

use std::collections::BTreeMap;
use std::env;
use std::sync::Arc;

use bytes::Bytes;
use fedferry_core::Map;

use crate::{Error, Pipe, Trainer, UnixPipe};
use link::{Link, unexpected};
use wire::{ArrayInfo, Call, JobFacts, PIECE, Reply};

pub use ask::{Ask, Inputs, Results, SiteResult};
pub use handle::{Array, Handle, Operand};
pub use wire::Operator;

/// A workflow's end of the pipe to its coordinator.
pub struct Workflow {
    link: Arc<Link>,
    facts: JobFacts,
    model: Option<Handle>,
}

impl Workflow {
    /// The environment variable in which a coordinator gives its workflow the job's seed.
    pub const SEED_VARIABLE: &str = "FEDFERRY_SEED";

    /// Connects to the coordinator that started this process.
    pub fn connect() -> Result<Self, Error> {
        let socket = env::var_os(Self::SEED_VARIABLE).and(env::var_os(Trainer::PIPE_VARIABLE));
        Self::over(UnixPipe::connect(
            socket.ok_or(Error::NotAWorkflow)?.as_ref(),
        )?)
    }

    /// A workflow on any pipe.
    pub fn over(pipe: impl Pipe + 'static) -> Result<Self, Error> {
        let link = Link::over(pipe);
        let Reply::Job(facts) = link.call(Call::Hello)? else {
            return Err(unexpected());
        };
        Ok(Self {
            model: facts.model.map(|number| Handle::new(&link, number)),
            facts,
            link,
        })
    }

    /// The starting model without its frozen tensors, if the job file names one.
    pub fn model(&self) -> Option<Handle> {
        self.model.clone()
    }

    /// The job's sites, sorted.
    pub fn sites(&self) -> &[String] {
        &self.facts.sites
    }

    /// The job file's `rounds`, if it has that.
    pub fn rounds(&self) -> Option<u64> {
        self.facts.rounds
    }

    /// The job file's `[config]`.
    pub fn config(&self) -> &Map {
        &self.facts.config.0
    }

    /// The job file's `seed`.
    pub fn seed(&self) -> i64 {
        self.facts.seed
    }

    /// Runs one step. If it fails with [`Error::TooFewAnswers`], the job can go on.
    pub fn ask(&self, ask: Ask) -> Result<Results, Error> {
        match self.link.call(Call::Ask(Box::new(ask.to_wire())))? {
            Reply::Results(answers) => Ok(Results::new(&self.link, answers)),
            _ => Err(unexpected()),
        }
    }

    /// Has every site score `model`, and returns the weighted means. `round` defaults to that of the latest step.
    pub fn evaluate(
        &self,
        model: &Handle,
        round: Option<u64>,
    ) -> Result<BTreeMap<String, f64>, Error> {
        let model = model.number();
        match self.link.call(Call::Evaluate { model, round })? {
            Reply::Means(means) => Ok(means),
            _ => Err(unexpected()),
        }
    }

    /// Adds a point to a curve. `round` defaults to that of the latest step.
    pub fn log(&self, tag: &str, value: f64, round: Option<u64>) -> Result<(), Error> {
        let tag = tag.into();
        self.link.call(Call::Log { tag, value, round }).map(drop)
    }

    /// Writes `NAME.safetensors` in the output folder.
    pub fn save(&self, model: &Handle, name: &str) -> Result<(), Error> {
        let (model, name) = (model.number(), name.into());
        self.link.call(Call::Save { model, name }).map(drop)
    }

    /// A model with these tensors.
    pub fn model_of(&self, arrays: Vec<Array>) -> Result<Handle, Error> {
        let mut turn = self.link.turn()?;
        let described = arrays.iter().map(ArrayInfo::from).collect();
        let (Reply::Arrays(in_order), _) = turn.call(Call::Create(described), Bytes::new())? else {
            return Err(unexpected());
        };
        let by_name = arrays.into_iter().map(|array| (array.name, array.data));
        let mut by_name: BTreeMap<_, _> = by_name.collect();
        for info in in_order {
            let data = Bytes::from(by_name.remove(&info.name).ok_or_else(unexpected)?);
            for piece in data.chunks(PIECE as usize) {
                turn.call(Call::Write, data.slice_ref(piece))?;
            }
        }
        Handle::in_reply(&self.link, turn.call(Call::Finish, Bytes::new())?.0)
    }
}
