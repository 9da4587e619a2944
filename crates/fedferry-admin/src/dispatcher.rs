use std::collections::HashMap;

use crate::processors::{self, Hook, unless_panicking};
use crate::start::Starter;
use crate::{
    AdminMessage, Check, Code, Consumer, Engine, GpuConsumer, Policy, Refusal, header, topic,
};

type Processor<E> = Box<dyn Fn(&E, &AdminMessage) -> AdminMessage + Send + Sync>;

/// Checks each command against the site's policy, and hands it to the processor for its topic.
pub struct Dispatcher<E, R = String> {
    processors: HashMap<String, Processor<E>>,
    hooks: Vec<Hook<E, R>>,
    starter: Starter,
    policy: Policy,
}

impl<E: Engine<R>, R: Into<Refusal>> Dispatcher<E, R> {
    /// A dispatcher that checks, cancels and reports resources, and starts and aborts jobs. It has a
    /// [`GpuConsumer`], and allows everyone.
    pub fn standard() -> Self {
        let starter = Starter::new(GpuConsumer);
        Self {
            processors: HashMap::new(),
            hooks: Vec::new(),
            starter,
            policy: Policy::allow_all(),
        }
    }

    /// This with `processor` serving `topic`, in place of any other.
    pub fn with(
        mut self,
        topic: &str,
        processor: impl Fn(&E, &AdminMessage) -> AdminMessage + Send + Sync + 'static,
    ) -> Self {
        self.processors.insert(topic.into(), Box::new(processor));
        self
    }

    /// This with one more hook. Hooks run in order before anything is reserved, and the first reason blocks the job.
    pub fn before_check(
        mut self,
        hook: impl Fn(&E, &Check<'_>) -> Result<(), R> + Send + Sync + 'static,
    ) -> Self {
        self.hooks.push(Box::new(hook));
        self
    }

    /// This with another consumer.
    pub fn with_consumer(self, consumer: impl Consumer + 'static) -> Self {
        Self {
            starter: Starter::new(consumer),
            ..self
        }
    }

    /// This with commands checked against `policy`.
    pub fn with_policy(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }

    /// Processes one command, and replies even if a processor panics. Several threads may call this at once.
    pub fn dispatch(&self, engine: &E, request: &AdminMessage) -> AdminMessage {
        let reply = self
            .authorize(request)
            .and_then(|()| unless_panicking(|| self.process(engine, request)));
        reply.unwrap_or_else(|refusal| request.refuse(&refusal))
    }

    fn process(&self, engine: &E, request: &AdminMessage) -> Result<AdminMessage, Refusal> {
        if let Some(processor) = self.processors.get(&request.topic) {
            return Ok(processor(engine, request));
        }
        match request.topic.as_str() {
            topic::CHECK_RESOURCE => processors::check_resource(engine, &self.hooks, request),
            topic::CANCEL_RESOURCE => processors::cancel_resource(engine, request),
            topic::REPORT_RESOURCES => Ok(processors::report_resources(engine, request)),
            topic::START_JOB => self
                .starter
                .start(engine, request)
                .map(|()| request.reply("the job has started")),
            topic::ABORT => processors::abort(engine, request),
            other => Err(format!("invalid_request: this site has no command {other}").into()),
        }
    }

    fn authorize(&self, request: &AdminMessage) -> Result<(), Refusal> {
        if request.headers.str(header::REQUIRE_AUTHZ) != Some("true") {
            return Ok(());
        }
        let right = request.required(header::RIGHT)?;
        self.policy
            .check(right, &request.person("user"), &request.person("submitter"))
            .map_err(|denied| Refusal::new(Code::Policy, denied))
    }
}
