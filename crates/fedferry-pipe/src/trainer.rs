use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, fs};

use crossbeam_channel::{Receiver, RecvTimeoutError, bounded};
use fedferry_core::{Limits, Map, Protocol, Value, msgpack};

use crate::{
    DataType, Error, Event, Handler, Liveness, Message, Metric, MetricsSender, Outcome, Pipe,
    Spend, Task, UnixPipe, lock,
};

const FLUSH_WITHIN: Duration = Duration::from_secs(10);

/// A trainer's end of the pipe to its site. Dropping it sends the metrics that are still queued.
///
/// ```no_run
/// use fedferry_pipe::{Outcome, Trainer};
///
/// let trainer = Trainer::connect()?;
/// while let Some(task) = trainer.next_task()? {
///     // Read `task.open_model()`, train, and write the result to `task.result`.
///     trainer.add_scalar("loss", 0.25, task.round)?;
///     trainer.submit(&task, Outcome::weights(100.0))?;
/// }
/// # Ok::<(), fedferry_pipe::Error>(())
/// ```
pub struct Trainer {
    site: String,
    job: String,
    events: Receiver<Event>,
    round: Mutex<Option<u64>>,
    /// When it took its latest task.
    taken: Mutex<Option<Instant>>,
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
    /// The environment variable in which a site names what a Python trainer is handed: `numpy` or `pytorch`.
    pub const FORMAT_VARIABLE: &str = "FEDFERRY_FORMAT";
    /// The environment variable in which a site names the file of the job's settings, a msgpack map.
    pub const CONFIG_VARIABLE: &str = "FEDFERRY_CONFIG";
    /// The environment variable in which a site gives the job's datasets, each in a line `NAME=PATH`.
    pub const DATASETS_VARIABLE: &str = "FEDFERRY_DATASETS";
    /// The environment variable in which a site says for how many seconds it may be silent.
    pub const SILENCE_VARIABLE: &str = "FEDFERRY_SILENCE";
    /// Where launchers other than torchrun put a process's rank: those that set only a local one, Slurm, and MPI's.
    pub const RANK_VARIABLES: &[&str] = &[
        "LOCAL_RANK",
        "SLURM_PROCID",
        "OMPI_COMM_WORLD_RANK",
        "PMI_RANK",
        "PMIX_RANK",
        "MV2_COMM_WORLD_RANK",
        "HOROVOD_RANK",
    ];
    /// The topic of the message that [`explain`](Self::explain) sends.
    pub const CAUSE_TOPIC: &str = "cause";
    /// The topic of the first message after [`connect`](Self::connect), which gives the trainer's [`Protocol`].
    pub const HELLO_TOPIC: &str = "hello";

    /// The job's settings for this site: `[config]`, with the site's `[site_config]` and then its own `local/config.toml`
    /// laid over that. Any of a trainer's processes may ask, connected or not.
    pub fn job_config() -> Result<Map, Error> {
        let path = env::var_os(Self::CONFIG_VARIABLE).ok_or(Error::NotInJob)?;
        let bytes = fs::read(&path).map_err(Error::Config)?;
        let config = msgpack::decode(bytes.into(), Limits::default())
            .ok()
            .and_then(Value::into_map);
        config.ok_or_else(|| Error::Malformed("the job's settings are not a map".into()))
    }

    /// The path of one of the job's `datasets` at this site. Any of a trainer's processes may ask, connected or not.
    pub fn dataset(name: &str) -> Result<PathBuf, Error> {
        let lines = env::var(Self::DATASETS_VARIABLE).map_err(|_| Error::NotInJob)?;
        let mut datasets = lines.lines().filter_map(|line| line.split_once('='));
        let found = datasets.find(|(listed, _)| *listed == name);
        let (_, path) = found.ok_or_else(|| Error::UnlistedDataset(name.into()))?;
        Ok(path.into())
    }

    /// Whether this is the process that should connect, if a launcher has started several. A second one fails the job.
    ///
    /// torchrun's `RANK` decides if it is set. Otherwise none of the [`RANK_VARIABLES`](Self::RANK_VARIABLES) may be above 0.
    pub fn is_first_rank() -> bool {
        let rank = |name: &str| env::var(name).ok()?.trim().parse::<i64>().ok();
        match rank("RANK") {
            Some(rank) => rank <= 0,
            None => Self::RANK_VARIABLES
                .iter()
                .filter_map(|name| rank(name))
                .all(|rank| rank <= 0),
        }
    }

    /// Connects to the site that started this process.
    pub fn connect() -> Result<Self, Error> {
        let path = env::var_os(Self::PIPE_VARIABLE).ok_or(Error::NotInJob)?;
        let text = |variable| env::var(variable).map_err(|_| Error::NotInJob);
        let mut liveness = Liveness::default();
        if let Some(seconds) = text(Self::SILENCE_VARIABLE)
            .ok()
            .and_then(|text| text.parse::<u32>().ok())
        {
            liveness.gone_after = Duration::from_secs(seconds.into());
        }
        let trainer = Self::start(
            UnixPipe::connect(path.as_ref())?,
            &text(Self::SITE_VARIABLE)?,
            &text(Self::JOB_VARIABLE)?,
            liveness,
        );
        let hello = Map::new().with(Protocol::KEY, Protocol::OURS.number());
        trainer
            .handler
            .send(Message::new(Self::HELLO_TOPIC, hello))?;
        Ok(trainer)
    }

    /// A trainer on any pipe.
    pub fn over(pipe: impl Pipe + 'static, site: &str, job: &str) -> Self {
        Self::start(pipe, site, job, Liveness::default())
    }

    fn start(pipe: impl Pipe + 'static, site: &str, job: &str, liveness: Liveness) -> Self {
        // A site sends one task at a time, so the queue is never full and the pipe is always being read.
        let (heard, events) = bounded(16);
        let mut heard = Some(heard);
        let handler = Handler::start(pipe, liveness, move |event| {
            // Let go with the last event, so that asking again after the end does not wait.
            let queue = if matches!(event, Event::Message(_)) {
                heard.clone()
            } else {
                heard.take()
            };
            if let Some(queue) = queue {
                _ = queue.send(event); // once the trainer is dropped, nobody listens
            }
        });
        let metrics = MetricsSender::start(&handler);
        Self {
            site: site.into(),
            job: job.into(),
            events,
            round: Mutex::new(None),
            taken: Mutex::new(None),
            metrics,
            handler,
        }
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
        self.next_task_within(Duration::MAX)
    }

    /// As [`next_task`](Self::next_task), but fails with [`Error::TimedOut`] after `limit`. It can then be called again.
    pub fn next_task_within(&self, limit: Duration) -> Result<Option<Task>, Error> {
        loop {
            match self.events.recv_timeout(limit) {
                Ok(Event::Message(message)) if message.topic == Task::TOPIC => {
                    let task = Task::try_from(&message.data)?;
                    *lock(&self.round) = Some(task.round);
                    *lock(&self.taken) = Some(Instant::now());
                    return Ok(Some(task));
                }
                Ok(Event::Message(_)) => {}
                Ok(Event::Broken(error)) => return Err(error),
                Err(RecvTimeoutError::Timeout) => return Err(Error::TimedOut(limit)),
                Ok(Event::End) | Err(_) => return Ok(None),
            }
        }
    }

    /// Answers a task, once its result file is whole. The metrics logged so far go first.
    pub fn submit(&self, task: &Task, outcome: Outcome) -> Result<(), Error> {
        self.metrics.flush(FLUSH_WITHIN);
        let seconds = lock(&self.taken).map(|taken| taken.elapsed().as_secs_f64());
        self.handler.send(outcome.into_message(task, seconds))
    }

    /// Charges the site's ledger for `steps` of DP-SGD on one of the job's datasets, before they are taken. It returns
    /// the ε spent so far, once the charge is on disk.
    ///
    /// After [`Error::BudgetSpent`] nothing is charged, and the site leaves the study unless a smaller charge follows.
    pub fn spend_privacy(
        &self,
        dataset: &str,
        noise_multiplier: f64,
        sample_rate: f64,
        steps: u64,
    ) -> Result<f64, Error> {
        let spend = Spend {
            dataset: dataset.into(),
            noise_multiplier,
            sample_rate,
            steps,
        };
        let request = Message::new(Spend::TOPIC, spend);
        Spend::read_answer(&self.handler.request(request, Duration::MAX)?.data)
    }

    /// Says why the open task may go unanswered. If the trainer then fails, `cause` goes to the server, so it must hold
    /// nothing private.
    pub fn explain(&self, cause: &str) -> Result<(), Error> {
        self.handler.send(Message::new(Self::CAUSE_TOPIC, cause))
    }

    /// Logs a number. It never waits for the site.
    pub fn add_scalar(&self, tag: &str, value: f64, step: u64) -> Result<(), Error> {
        Metric::new(tag, value, DataType::Scalar, Some(step)).map(|metric| self.log(metric))
    }

    /// Logs any metric, as one of the latest task's round. It never waits for the site.
    pub fn log(&self, metric: Metric) {
        if let Err(error) = MetricsSender::check_size(&metric) {
            _ = writeln!(io::stderr(), "fedferry: {error}"); // it is counted as dropped too
        }
        self.metrics.add_metric(Metric {
            round: *lock(&self.round),
            ..metric
        });
    }

    /// The sender of its metrics, to flush them or to count those that were dropped.
    pub fn metrics(&self) -> &MetricsSender {
        &self.metrics
    }
}

impl Drop for Trainer {
    fn drop(&mut self) {
        self.metrics.flush(FLUSH_WITHIN);
    }
}
