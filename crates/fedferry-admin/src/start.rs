//! Starting a job: allocate, consume, start.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};

use fedferry_core::Map;
use fedferry_resource::{LeaseError, Token};

use crate::processors::{requirement, unless_panicking};
use crate::{AdminMessage, Consumer, Engine, Refusal, Start, header};

/// How many starts are remembered, so that a repeat after a lost reply gets the same answer.
const REMEMBERED: usize = 256;

type Outcome = Result<(), Refusal>;

pub(crate) struct Starter {
    consumer: Box<dyn Consumer>,
    /// By token and job. Locked throughout a start, so that a repeat waits for the first one's end.
    outcomes: Mutex<VecDeque<(Token, String, Outcome)>>,
}

impl Starter {
    pub(crate) fn new(consumer: impl Consumer + 'static) -> Self {
        Self {
            consumer: Box::new(consumer),
            outcomes: Mutex::default(),
        }
    }

    pub(crate) fn start<R: Into<Refusal>>(
        &self,
        engine: &impl Engine<R>,
        request: &AdminMessage,
    ) -> Outcome {
        let (job, token) = (
            request.required(header::JOB_ID)?,
            Token::from(request.required(header::TOKEN)?),
        );
        let (resources, mut outcomes) = (
            engine.resources(),
            self.outcomes.lock().unwrap_or_else(PoisonError::into_inner),
        );
        if let Some((.., outcome)) = outcomes
            .iter()
            .find(|earlier| (&earlier.0, earlier.1.as_str()) == (&token, job))
        {
            return outcome.clone();
        }
        let is_its_hold = resources.hold_of(job).as_ref() == Some(&token);
        let outcome = unless_panicking(|| self.attempt(engine, request, job, &token));
        // Any other lease is not this start's to end.
        if is_its_hold {
            if outcome.is_err() {
                _ = resources.cancel(&token).or_else(|_| resources.free(&token)); // its guard may have done that
            }
            outcomes.truncate(REMEMBERED - 1);
            outcomes.push_front((token, job.into(), outcome.clone()));
        }
        outcome
    }

    fn attempt<R: Into<Refusal>>(
        &self,
        engine: &impl Engine<R>,
        request: &AdminMessage,
        job_id: &str,
        token: &Token,
    ) -> Outcome {
        let allocation = match engine
            .resources()
            .allocate(token, job_id, &requirement(request)?)
        {
            Err(LeaseError::Allocated) => return Ok(()), // a repeat of a start that is forgotten by now
            other => other.map_err(|error| error.to_string())?,
        };
        let (environment, none) = (
            self.consumer.consume(job_id, allocation.shares())?,
            Map::new(),
        );
        let job_meta = request.headers.map(header::JOB_META).unwrap_or(&none);
        engine
            .start_job(Start {
                job_id,
                job_meta,
                allocation,
                environment,
            })
            .map_err(Into::into)
    }
}
