//! The trainer's process: its start, its tasks, and why it has failed.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use fedferry_job::app::{ClientApi, Waits};
use fedferry_job::proto::outcome::{ExitReport, MISSES_A_FILE, code, tells_of_missing_file};
use fedferry_job::support::{duration, files, spawn};
use fedferry_launch::{Exception, Exit, Launcher, Processes, Program, Queued};
use fedferry_pipe::{Event, Handler, Outcome, Task};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::metrics::MetricsQueue;
use super::pipe::Pipe;
use super::script::RAISED;
use crate::egress::Privacy;

/// How long a trainer may go on after its last task, to save its own state for instance.
const WIND_DOWN: Duration = Duration::from_secs(60);
/// How long a pipe and its process may outlive each other before that counts as a fault of its own.
const EXIT_GRACE: Duration = Duration::from_secs(8);

/// What is needed to start a job's trainer, once or for each task.
pub(super) struct Setup {
    pub(super) launcher: Arc<dyn Launcher>,
    pub(super) queued: Queued,
    /// After how long a silence each end of its pipe gives the other up.
    pub(super) silence: Duration,
    /// Whether the trainer's own words for a failure may leave the site.
    pub(super) may_tell_cause: bool,
    pub(super) program: Program,
    /// Where its own scripts are, which a failure may name.
    pub(super) scripts: PathBuf,
    pub(super) client_api: Option<ClientApi>,
    pub(super) metrics: Arc<MetricsQueue>,
    pub(super) privacy: Arc<Privacy>,
}

pub(super) struct Trainer {
    setup: Arc<Setup>,
    /// Tells the job's supervisor of each start.
    latest: watch::Sender<Processes>,
    /// How many were started before it.
    number: u64,
    started: Instant,
    processes: Processes,
    /// A task of its own, since a trainer needs heartbeats however long its first task takes to come.
    opening: Option<AbortOnDropHandle<Result<Option<Pipe>>>>,
    pipe: Option<Pipe>,
    /// Why it may not answer the open task, in the library's words.
    cause: Option<String>,
    /// How long it has had the task that it answered last, by its own word.
    pub(super) seconds: Option<f64>,
    /// Cancelled once a second process has connected.
    contested: CancellationToken,
    /// Whether it has been ended before its job, which then starts another if it needs one.
    is_retired: bool,
}

impl Trainer {
    /// `number` counts those that were started before it.
    pub(super) fn spawn(setup: Arc<Setup>, number: u64) -> Result<Self> {
        files::create_folder(&setup.program.folder)?;
        let launched = setup
            .launcher
            .start(&setup.program, number, &setup.queued)?;
        let processes = launched.processes;
        let contested = CancellationToken::new();
        let opening = Pipe::open(
            launched.connections,
            setup.silence,
            processes.clone(),
            setup.metrics.clone(),
            setup.privacy.clone(),
            contested.clone(),
        );
        Ok(Self {
            setup,
            latest: watch::Sender::new(processes.clone()),
            number,
            started: Instant::now(),
            processes,
            opening: Some(AbortOnDropHandle::new(spawn(opening))),
            pipe: None,
            cause: None,
            seconds: None,
            contested,
            is_retired: false,
        })
    }

    pub(super) fn processes(&self) -> watch::Receiver<Processes> {
        self.latest.subscribe()
    }

    /// The folder that it writes its results into.
    pub(super) fn results(&self) -> PathBuf {
        self.setup.program.results()
    }

    /// Where the site is to read a result that it has `written`.
    pub(super) fn take_result(&self, written: &Path) -> Result<PathBuf> {
        let taken = self
            .setup
            .launcher
            .take_result(&self.setup.program, written);
        taken.context("the trainer's result is unusable")
    }

    fn is_queued(&self) -> bool {
        self.opening.is_some() && self.setup.queued.borrow().is_some()
    }

    fn client_api(&self) -> Option<&ClientApi> {
        self.setup.client_api.as_ref()
    }

    fn waits(&self) -> Option<Waits> {
        let waits = self.client_api()?.waits;
        let slack = self.setup.launcher.slack();
        Some(Waits {
            launch: waits.launch.map(|limit| limit.saturating_add(slack)),
            shutdown: waits.shutdown.saturating_add(slack),
            ..waits
        })
    }

    pub(super) fn is_for_one_task(&self) -> bool {
        self.client_api()
            .is_some_and(|api| !api.exchange.launch_once)
    }

    /// Ends a trainer that was for one task, or has met the end of its budget. Its answer stands, however it ends.
    pub(super) async fn retire(&mut self, may_wind_down: bool) {
        if may_wind_down && let Some(cause) = self.finish().await.reason {
            tracing::warn!("{cause}");
        }
        self.end_processes().await;
        self.is_retired = true;
    }

    /// Starts another in the place of one that has been retired.
    fn renew(&mut self) -> Result<()> {
        if self.is_retired {
            let next = Self::spawn(self.setup.clone(), self.number + 1)?;
            self.latest.send_replace(next.processes.clone());
            *self = Self {
                latest: self.latest.clone(),
                ..next
            };
        }
        Ok(())
    }

    /// Whether it is an in-process script that an exception has ended. It must have been stopped.
    pub(super) async fn has_raised(&self) -> bool {
        let is_in_process = self.client_api().is_some_and(|api| api.is_in_process);
        is_in_process && self.processes.gone().await.code() == Some(RAISED)
    }

    /// Waits until the trainer has failed. One that ends well has not, unless a task is left for it.
    pub(super) async fn failed(&self) -> anyhow::Error {
        let exit = self.processes.gone().await;
        if self.has_ended_well(&exit) || self.is_for_one_task() || self.is_retired {
            return std::future::pending().await;
        }
        self.failure(exit, "")
    }

    fn has_ended_well(&self, exit: &Exit) -> bool {
        exit.is_success() && !self.contested.is_cancelled()
    }

    /// All that is known of a failure, and can be said without quoting what the trainer has printed.
    fn failure(&self, exit: Exit, when: &str) -> anyhow::Error {
        if self.contested.is_cancelled() {
            return anyhow!(
                "two of the trainer's processes speak for the site; only rank 0 may, so give each its rank in RANK or in init(rank=...)"
            );
        }
        if let Some(reminder) = self.setup.launcher.reminder() {
            tracing::warn!("{reminder}");
        }
        let mut text = format!("the trainer {exit}{when}");
        // A traceback before any other end may be of an exception that was handled.
        let exception = Exception::last_in(&self.processes.printed_end(), &self.setup.scripts)
            .filter(|_| exit.code().is_some_and(|code| code != 0));
        let traceback = exception.map(|exception| format!("its last traceback is of {exception}"));
        if let Some(cause) = self.cause.clone().or(traceback) {
            text += &format!(": {cause}");
        }
        let tail = self.processes.log_tail();
        if tail.is_some_and(|tail| tells_of_missing_file(&tail)) {
            text += &format!("; {MISSES_A_FILE}");
        }
        anyhow!(
            "{text}; the site has its log in {}",
            self.processes.log().display()
        )
    }

    /// Also returns if it has ended without connecting.
    pub(super) async fn wait_until_connected(&mut self) -> Result<()> {
        self.renew()?;
        if self.is_queued() {
            let mut queued = self.setup.queued.subscribe();
            _ = queued.wait_for(Option::is_none).await; // this holds the sender
            self.started = Instant::now();
        }
        let Some(limit) = self.waits().and_then(|waits| waits.launch) else {
            return self.connected().await.map(drop);
        };
        let left = limit.saturating_sub(self.started.elapsed());
        match timeout(left, self.connected()).await {
            Ok(connected) => connected.map(drop),
            Err(_) => bail!(
                "the trainer did not call init() within {}, the app's launch_timeout",
                duration(limit.as_secs_f64())
            ),
        }
    }

    /// Has the trainer do one task, however long that takes unless the app has a limit.
    pub(super) async fn run(&mut self, task: &Task) -> Result<Outcome> {
        let Some(limit) = self.waits().and_then(|waits| waits.result) else {
            return self.ask(task).await;
        };
        timeout(limit, self.ask(task)).await.map_err(|_| {
            anyhow!(
                "the trainer did not answer round {} within {}, the app's result_wait_timeout",
                task.round,
                duration(limit.as_secs_f64())
            )
        })?
    }

    async fn ask(&mut self, task: &Task) -> Result<Outcome> {
        let mut broken = None;
        let mut cause = None;
        if let Some(pipe) = self.connected().await? {
            let message = task.into();
            pipe.tell(move |handler| handler.send(message)).await;
            loop {
                match pipe.next_event().await? {
                    Some(Event::Message(result)) if result.topic == Outcome::TOPIC => {
                        self.seconds = result.data.as_map().and_then(|it| it.f64(Outcome::SECONDS));
                        return Ok(Outcome::answering(task, &result.data)?);
                    }
                    Some(Event::Message(note))
                        if note.topic == fedferry_pipe::Trainer::CAUSE_TOPIC =>
                    {
                        cause = note.data.as_str().map(String::from);
                    }
                    Some(Event::Message(_)) => {}
                    Some(Event::Broken(error)) => {
                        broken = Some(error);
                        break;
                    }
                    _ => break,
                }
            }
        }
        if let Some(cause) = cause.take_if(|_| !self.setup.may_tell_cause) {
            tracing::warn!("the trainer says {cause:?}");
        }
        self.cause = cause;
        // A dying process closes its pipe first, and its exit status is the better explanation.
        let grace = EXIT_GRACE + self.setup.launcher.slack();
        match (timeout(grace, self.processes.gone()).await, broken) {
            (Ok(exit), _) => Err(self.failure(
                exit,
                &format!(" before it had answered round {}", task.round),
            )),
            (Err(_), Some(error)) => {
                Err(error).context("the trainer stopped answering within the site's --limit idle")
            }
            (Err(_), None) => bail!(
                "the trainer left the job before it had answered round {}",
                task.round
            ),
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

    /// Tells the trainer that the job is over, lets it end by itself, and says how that ends the job.
    pub(super) async fn finish(&mut self) -> ExitReport {
        if self.is_retired {
            return ExitReport::DONE;
        }
        if self.is_queued() {
            self.processes.terminate().await;
            return ExitReport::DONE;
        }
        let waits = self.waits();
        let limit = WIND_DOWN + self.setup.launcher.slack() + self.setup.program.console.slack();
        let wind_down = async {
            if let Some(pipe) = self.connected().await? {
                pipe.tell(Handler::end).await;
            }
            anyhow::Ok(self.processes.gone().await)
        };
        let ended = timeout(waits.map_or(limit, |waits| waits.shutdown), wind_down).await;
        // NVFlare ends such a script too, and does not count that as a failure.
        if let (Err(_), Some(waits)) = (&ended, waits) {
            tracing::warn!(
                "ending the trainer, which still runs {} after its last task; the app's shutdown_timeout can give it longer",
                duration(waits.shutdown.as_secs_f64())
            );
            self.processes.terminate_within(waits.stop).await;
            return ExitReport::DONE;
        }
        let failure = match ended {
            Ok(Ok(exit)) if self.has_ended_well(&exit) => return ExitReport::DONE,
            Ok(Ok(exit)) => self.failure(exit, " after its last task"),
            Ok(Err(error)) => error,
            Err(_) => anyhow!("the trainer still ran {limit:?} after the job's end"),
        };
        ExitReport::failed(code::LATE_FAILURE, failure)
    }

    /// Ends whatever is left of the trainer, and reads its last metrics.
    pub(super) async fn stop(&mut self, ending: &ExitReport) {
        let opening = self.opening.as_ref();
        if opening.is_some_and(AbortOnDropHandle::is_finished) {
            _ = self.connected().await; // a pipe that could not be opened has nothing to be read
        }
        if let Some(pipe) = &self.pipe {
            let handler = pipe.handler.clone();
            let reason = ending.reason.clone().unwrap_or_default();
            tokio::task::spawn_blocking(move || handler.abort(&reason));
        }
        self.end_processes().await;
    }

    async fn end_processes(&mut self) {
        self.processes.terminate().await;
        if let Some(pipe) = &mut self.pipe {
            let read_to_end = async { while pipe.events.recv().await.is_some() {} };
            if timeout(EXIT_GRACE, read_to_end).await.is_err() {
                tracing::debug!("the trainer's pipe is still open after its processes have ended");
            }
        }
    }
}
