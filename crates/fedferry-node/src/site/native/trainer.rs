//! The trainer's process, and the site's end of its pipe.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use fedferry_admin::Start;
use fedferry_pipe::{Event, Handler, Liveness, MetricBatch, Outcome, Task};
use tokio::process::Command;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::metrics::Metrics;
use crate::app::{CUSTOM, Native};
use crate::site::paths::job_path;
use crate::site::process::ProcessGroup;
use crate::site::socket::Listener;
use crate::site::{JOB_LOG, Site};
use crate::{blocking, files};

/// How long a trainer may go on after its last task, to save its own state for instance.
const WIND_DOWN: Duration = Duration::from_secs(60);
/// How long a pipe and its process may outlive each other before that counts as a fault of its own.
const SAME_TIME: Duration = Duration::from_secs(8);
const REMIND_EVERY: Duration = Duration::from_secs(60);

pub(super) struct Trainer {
    processes: ProcessGroup,
    /// A task of its own, since a trainer needs heartbeats however long its first task takes to come.
    opening: Option<AbortOnDropHandle<Result<Option<Pipe>>>>,
    pipe: Option<Pipe>,
}

type Pipe = (Arc<Handler>, mpsc::Receiver<Event>);

/// The pipe, or `None` if the trainer ended without opening it. Loading data first may take hours, so only the
/// trainer's end ends the wait.
async fn open_pipe(listener: Listener, processes: ProcessGroup, metrics: Arc<Metrics>) -> Result<Option<Pipe>> {
    let pipe = loop {
        tokio::select! {
            biased;
            pipe = listener.accept() => break pipe.context("cannot open the trainer's pipe")?,
            _ = processes.gone() => return Ok(None),
            () = tokio::time::sleep(REMIND_EVERY) => tracing::info!("still waiting for the trainer to connect to its site"),
        }
    };
    let (heard, events) = mpsc::channel(16);
    let handler = Handler::start(pipe, Liveness::default(), move |event| match event {
        Event::Message(message) if message.topic == MetricBatch::TOPIC => metrics.add(&message.data),
        other => _ = heard.blocking_send(other),
    });
    Ok(Some((Arc::new(handler), events)))
}

impl Trainer {
    pub(super) fn spawn(
        site: &Site,
        app: &Path,
        native: &Native,
        order: &Start<'_>,
        scratch: &Path,
        metrics: Arc<Metrics>,
    ) -> Result<Self> {
        let (job, folder, socket) = (order.job_id, app.join(CUSTOM), scratch.join("pipe.sock"));
        files::create_folder(&folder)?;
        let listener = Listener::bind(&socket)?;
        let (program, arguments) = native.command.split_first().context("the trainer's command is empty")?;
        // As a shell would have it: a bare name is looked up on PATH, and a path starts in the trainer's folder.
        let mut command = Command::new(if program.contains('/') { folder.join(program) } else { program.into() });
        (command.args(arguments).current_dir(&folder))
            .env(fedferry_pipe::Trainer::PIPE_VARIABLE, &socket)
            .env(fedferry_pipe::Trainer::SITE_VARIABLE, &site.kit.name)
            .env(fedferry_pipe::Trainer::JOB_VARIABLE, job)
            .env(fedferry_pipe::Trainer::FORMAT_VARIABLE, native.format.name())
            .env("PATH", job_path(&site.options.python)?)
            .env("PYTHONUNBUFFERED", "1") // or its log would lag, and lose its end in a crash
            .envs(order.environment.clone());
        let log = site.options.trainer_log.clone().unwrap_or_else(|| site.job_folder(job).join(JOB_LOG));
        let processes = ProcessGroup::spawn(&mut command, order.allocation.token(), &log).map_err(|error| {
            let remedy = match error.kind() {
                ErrorKind::NotFound if program.contains(' ') => {
                    "give each word of the command as an item of its own".into()
                }
                ErrorKind::NotFound if !folder.join(program).exists() => {
                    "name a program on the site's PATH, or ./FILE in the app".into()
                }
                ErrorKind::NotFound if !program.contains('/') => format!("for the file in the app, write ./{program}"),
                ErrorKind::NotFound => "check its #! line, and that it has no Windows line ends".into(),
                _ => "make it executable, or put its interpreter first in the command".to_owned(),
            };
            anyhow!("cannot start the trainer {program:?}: {error}; {remedy}")
        })?;
        let opening = AbortOnDropHandle::new(tokio::spawn(open_pipe(listener, processes.clone(), metrics)));
        Ok(Self { processes, opening: Some(opening), pipe: None })
    }

    pub(super) fn processes(&self) -> ProcessGroup {
        self.processes.clone()
    }

    /// Runs `work` unless the trainer fails first. One that ends well has failed only if a task is left.
    pub(super) async fn unless_failed<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            done = work => Ok(done),
            Some(exit) = async { Some(self.processes.gone().await).filter(|exit| !exit.is_success()) } => {
                bail!("the trainer {exit}")
            }
        }
    }

    /// Has the trainer do one task, however long that takes.
    pub(super) async fn run(&mut self, task: &Task) -> Result<Outcome> {
        let (processes, message) = (self.processes(), task.into());
        let mut broken = None;
        if let Some((handler, events)) = self.connected().await? {
            let handler = handler.clone();
            _ = blocking(move || Ok(handler.send(message)?)).await; // a closed pipe shows among the events
            loop {
                match events.recv().await {
                    Some(Event::Message(result)) if result.topic == Outcome::TOPIC => {
                        return Ok(Outcome::answering(task, &result.data)?);
                    }
                    Some(Event::Message(_)) => {} // from a later release of the library
                    Some(Event::Broken(error)) => break broken = Some(error),
                    _ => break,
                }
            }
        }
        // A dying process closes its pipe first, and its exit status is the better explanation.
        match (timeout(SAME_TIME, processes.gone()).await, broken) {
            (Ok(exit), _) => bail!("the trainer {exit} before it had answered round {}", task.round),
            (Err(_), Some(error)) => Err(error).context("the trainer stopped answering"),
            (Err(_), None) => bail!("the trainer left the job before it had answered round {}", task.round),
        }
    }

    /// Cancel-safe.
    async fn connected(&mut self) -> Result<Option<&mut Pipe>> {
        if let Some(opening) = &mut self.opening {
            let opened = opening.await;
            self.opening = None;
            self.pipe = opened??;
        }
        Ok(self.pipe.as_mut())
    }

    /// Tells the trainer that the job is over, and lets it end by itself.
    pub(super) async fn finish(&mut self) -> Result<()> {
        let processes = self.processes();
        let wind_down = async {
            if let Some((handler, _)) = self.connected().await? {
                let handler = handler.clone();
                _ = blocking(move || Ok(handler.end()?)).await; // it may have left after its last task
            }
            anyhow::Ok(processes.gone().await)
        };
        let exit = timeout(WIND_DOWN, wind_down)
            .await
            .map_err(|_| anyhow!("the trainer still ran {WIND_DOWN:?} after the job's end"))??;
        ensure!(exit.is_success(), "the trainer {exit} after its last task");
        Ok(())
    }

    /// Ends whatever is left of the trainer, and reads its last metrics.
    pub(super) async fn stop(mut self, reason: &str) {
        if self.opening.as_ref().is_some_and(AbortOnDropHandle::is_finished) {
            _ = self.connected().await;
        }
        if let Some((handler, _)) = &self.pipe {
            let (handler, reason) = (handler.clone(), reason.to_owned());
            tokio::task::spawn_blocking(move || handler.abort(&reason));
        }
        self.processes.terminate().await;
        if let Some((_handler, mut events)) = self.pipe {
            _ = timeout(SAME_TIME, async { while events.recv().await.is_some() {} }).await;
        }
    }
}
