use std::env;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use crossbeam_channel::{Receiver, bounded};

use crate::{Error, Event, Handler, Liveness, Metric, MetricsSender, Outcome, Task, UnixPipe, lock};

const FLUSH_WITHIN: Duration = Duration::from_secs(10);

/// A trainer's end of the pipe to its site. Dropping it sends the metrics that are still queued.
pub struct Trainer {
    site: String,
    job: String,
    events: Receiver<Event>,
    round: Mutex<Option<u64>>,
    metrics: MetricsSender,
    handler: Handler,
}

impl Trainer {
    /// The environment variable in which a site names its socket.
    pub const PIPE_VARIABLE: &str = "FEDFERRY_PIPE";
    /// The environment variable in which a site names itself.
    pub const SITE_VARIABLE: &str = "FEDFERRY_SITE";
    /// The environment variable in which a site names the job.
    pub const JOB_VARIABLE: &str = "FEDFERRY_JOB";

    /// Connects to the site that started this process.
    pub fn connect() -> Result<Self, Error> {
        let path = env::var_os(Self::PIPE_VARIABLE).ok_or(Error::NotInJob)?;
        let text = |variable| env::var(variable).map_err(|_| Error::NotInJob);
        Self::connect_to(path.as_ref(), &text(Self::SITE_VARIABLE)?, &text(Self::JOB_VARIABLE)?)
    }

    /// Connects to a socket that was named some other way.
    pub fn connect_to(socket: &Path, site: &str, job: &str) -> Result<Self, Error> {
        // A site sends one task at a time, so the queue is never full and the pipe is always being read.
        let (heard, events) = bounded(16);
        let mut heard = Some(heard);
        let handler = Handler::start(UnixPipe::connect(socket)?, Liveness::default(), move |event| {
            // Let go with the last event, so that asking again after the end does not wait.
            let queue = if matches!(event, Event::Message(_)) { heard.clone() } else { heard.take() };
            queue.map(|queue| queue.send(event));
        });
        let metrics = MetricsSender::start(&handler);
        Ok(Self { site: site.into(), job: job.into(), events, round: Mutex::new(None), metrics, handler })
    }

    /// The site's name.
    pub fn site(&self) -> &str {
        &self.site
    }

    /// The job's id.
    pub fn job(&self) -> &str {
        &self.job
    }

    /// Waits for a task, or returns `None` once the job is over.
    pub fn next_task(&self) -> Result<Option<Task>, Error> {
        loop {
            match self.events.recv() {
                Ok(Event::Message(message)) if message.topic == Task::TOPIC => {
                    let task = Task::try_from(&message.data)?;
                    *lock(&self.round) = Some(task.round);
                    return Ok(Some(task));
                }
                Ok(Event::Message(_)) => {} // from a later release of the site
                Ok(Event::Broken(error)) => return Err(error),
                Ok(Event::End) | Err(_) => return Ok(None),
            }
        }
    }

    /// Answers a task, once its result file is whole. The metrics logged so far go first.
    pub fn submit(&self, task: &Task, outcome: Outcome) -> Result<(), Error> {
        self.metrics.flush(FLUSH_WITHIN);
        self.handler.send(outcome.into_message(task))
    }

    /// Logs a number. It never blocks.
    pub fn add_scalar(&self, tag: &str, value: f64, step: u64) {
        self.metrics.add(Metric { round: *lock(&self.round), ..Metric::scalar(tag, value, step) });
    }
}

impl Drop for Trainer {
    fn drop(&mut self) {
        self.metrics.flush(FLUSH_WITHIN);
    }
}
