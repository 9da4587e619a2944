use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use fedferry_core::Map;
use fedferry_resource::{Allocation, Manager};

use crate::{AdminMessage, Policy, header, processors, topic};

/// What the standard processors need of a site.
pub trait Engine {
    /// The site's leases.
    fn resources(&self) -> &Manager;
    /// Starts a deployed job, and returns without waiting for its end. The engine keeps `allocation` for as long as
    /// anything of the job runs; dropping it frees the resources.
    fn start_job(&self, job_id: &str, job_meta: &Map, allocation: Allocation) -> Result<(), String>;
    /// Begins to end a job, and says whether it was running.
    fn abort_job(&self, job_id: &str) -> bool;
}

type Processor<E> = Box<dyn Fn(&E, &AdminMessage) -> AdminMessage + Send + Sync>;

/// Checks each command against the site's policy, and hands it to the processor for its topic.
pub struct Dispatcher<E> {
    processors: HashMap<String, Processor<E>>,
    policy: Policy,
}

impl<E: Engine + 'static> Dispatcher<E> {
    /// A dispatcher that checks, cancels and reports resources, and starts and aborts jobs. It allows everyone.
    pub fn standard() -> Self {
        // One start at a time, so that a repeat learns how the first one ended.
        let starting = Mutex::new(());
        let start = move |engine: &E, request: &AdminMessage| {
            let _turn = starting.lock().unwrap_or_else(PoisonError::into_inner);
            processors::start_job(engine, request)
        };
        Self { processors: HashMap::new(), policy: Policy::allow_all() }
            .with(topic::CHECK_RESOURCE, processors::check_resource)
            .with(topic::CANCEL_RESOURCE, processors::cancel_resource)
            .with(topic::REPORT_RESOURCES, processors::report_resources)
            .with(topic::START_JOB, start)
            .with(topic::ABORT, processors::abort)
    }
}

impl<E> Dispatcher<E> {
    /// This with `processor` serving `topic`.
    pub fn with(
        mut self,
        topic: &str,
        processor: impl Fn(&E, &AdminMessage) -> AdminMessage + Send + Sync + 'static,
    ) -> Self {
        self.processors.insert(topic.into(), Box::new(processor));
        self
    }

    /// This with commands checked against `policy`.
    pub fn with_policy(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }

    /// Processes one command. Several threads may call this at once.
    pub fn dispatch(&self, engine: &E, request: &AdminMessage) -> AdminMessage {
        match (self.processors.get(&request.topic), self.authorize(request)) {
            (Some(processor), Ok(())) => processor(engine, request),
            (Some(_), Err(reason)) => processors::refusal(request, reason),
            (None, _) => request.outcome(Err(format!("invalid_request: this site has no command {}", request.topic))),
        }
    }

    fn authorize(&self, request: &AdminMessage) -> Result<(), String> {
        if request.headers.str(header::REQUIRE_AUTHZ) != Some("true") {
            return Ok(());
        }
        let right = request.required(header::RIGHT)?;
        self.policy.check(right, &request.person("user"), &request.person("submitter"))
    }
}
