//! The trainer's process: its start, its tasks, and why it has failed.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use fedferry_admin::Start;
use fedferry_pipe::{Event, Handler, Outcome, Task};
use tokio::process::Command;

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::metrics::MetricsQueue;
use super::pipe::{Pipe, silence_limit};
use crate::app::Native;
use crate::proto::outcome::{Ending, code};
use crate::site::launch::{Exception, Exit, ProcessGroup, job_path};
use crate::support::files;
use crate::support::socket::Listener;

/// How long a trainer may go on after its last task, to save its own state for instance.
const WIND_DOWN: Duration = Duration::from_secs(60);
/// How long a pipe and its process may outlive each other before that counts as a fault of its own.
const EXIT_GRACE: Duration = Duration::from_secs(8);
/// How long after connecting a trainer may take to say what it accepts. A later word counts from the next task on.
const FIRST_WORDS: Duration = Duration::from_millis(200);

pub(super) struct TrainerSettings<'a> {
    pub(super) site: &'a str,
    pub(super) native: &'a Native,
    /// That of the app, with any variables filled in.
    pub(super) command: Vec<String>,
    /// Where it runs.
    pub(super) folder: PathBuf,
    /// The file of its settings.
    pub(super) config: PathBuf,
    pub(super) socket: PathBuf,
    pub(super) log: PathBuf,
    pub(super) python: &'a Path,
}

pub(super) struct Trainer {
    processes: ProcessGroup,
    /// A task of its own, since a trainer needs heartbeats however long its first task takes to come.
    opening: Option<AbortOnDropHandle<Result<Option<Pipe>>>>,
    pipe: Option<Pipe>,
    /// Where its app is.
    folder: PathBuf,
    /// Why it may not answer the open task, in the library's words.
    cause: Option<String>,
    /// Cancelled once a second process has connected.
    contested: CancellationToken,
}

impl Trainer {
    pub(super) fn spawn(
        settings: &TrainerSettings<'_>,
        order: &Start<'_>,
        metrics: Arc<MetricsQueue>,
    ) -> Result<Self> {
        let TrainerSettings {
            site,
            native,
            command,
            folder,
            config,
            socket,
            log,
            python,
        } = settings;
        files::create_folder(folder)?;
        let listener = Listener::bind(socket)?;
        let (program, arguments) = command
            .split_first()
            .context("the trainer's command is empty")?;
        // As a shell would have it: a bare name is looked up on PATH, and a path starts in the trainer's folder.
        let mut command = Command::new(if program.contains('/') {
            folder.join(program)
        } else {
            program.into()
        });
        command
            .args(arguments)
            .current_dir(folder)
            .env(fedferry_pipe::Trainer::PIPE_VARIABLE, socket)
            .env(fedferry_pipe::Trainer::CONFIG_VARIABLE, config)
            .env(fedferry_pipe::Trainer::SITE_VARIABLE, site)
            .env(fedferry_pipe::Trainer::JOB_VARIABLE, order.job_id)
            .env(
                fedferry_pipe::Trainer::FORMAT_VARIABLE,
                native.format.name(),
            )
            .env("PATH", job_path(python)?)
            .env("PYTHONUNBUFFERED", "1") // or its log would lag, and lose its end in a crash
            .env(
                fedferry_pipe::Trainer::SILENCE_VARIABLE,
                silence_limit().as_secs().to_string(),
            )
            .envs(order.environment.clone());
        reset_rank(&mut command);
        let processes =
            ProcessGroup::spawn(&mut command, order.allocation.token(), log).map_err(|error| {
                anyhow!(
                    "cannot start the trainer {program:?}: {error}; {}",
                    remedy(program, folder, &error)
                )
            })?;
        let contested = CancellationToken::new();
        let opening = AbortOnDropHandle::new(tokio::spawn(Pipe::open(
            listener,
            processes.clone(),
            metrics,
            contested.clone(),
        )));
        Ok(Self {
            processes,
            opening: Some(opening),
            pipe: None,
            folder: folder.clone(),
            cause: None,
            contested,
        })
    }

    pub(super) fn processes(&self) -> ProcessGroup {
        self.processes.clone()
    }

    /// Waits until the trainer has failed. One that ends well has not, unless a task is left for it.
    pub(super) async fn failed(&self) -> anyhow::Error {
        let exit = self.processes.gone().await;
        if self.has_ended_well(exit) {
            return std::future::pending().await;
        }
        self.failure(exit, "")
    }

    fn has_ended_well(&self, exit: Exit) -> bool {
        exit.is_success() && !self.contested.is_cancelled()
    }

    /// All that is known of a failure, and can be said without quoting what the trainer has printed.
    fn failure(&self, exit: Exit, when: &str) -> anyhow::Error {
        if self.contested.is_cancelled() {
            return anyhow!(
                "two of the trainer's processes speak for the site; only rank 0 may, so give each its rank in RANK or in init(rank=...)"
            );
        }
        let mut text = format!("the trainer {exit}{when}");
        // A traceback before any other end may be of an exception that was handled.
        let exception = Exception::last_in(&self.processes.printed_end(), &self.folder)
            .filter(|_| !exit.is_success() && !exit.is_by_signal());
        if let Some(cause) = self
            .cause
            .clone()
            .or(exception.map(|exception| format!("its last traceback is of {exception}")))
        {
            text += &format!(": {cause}");
        }
        anyhow!(
            "{text}; the site has its log in {}",
            self.processes.log().display()
        )
    }

    /// Also returns if it has ended without connecting.
    pub(super) async fn wait_until_connected(&mut self) -> Result<()> {
        self.connected().await.map(drop)
    }

    /// Whether it reads a task's frozen tensors from a file of their own. It waits for the trainer to connect.
    pub(super) async fn accepts_frozen(&mut self) -> Result<bool> {
        let patience = if self.opening.is_some() {
            FIRST_WORDS
        } else {
            Duration::ZERO
        };
        let Some(pipe) = self.connected().await? else {
            return Ok(false);
        };
        Ok(timeout(patience, pipe.accepts_frozen.cancelled())
            .await
            .is_ok())
    }

    /// Has the trainer do one task, however long that takes.
    pub(super) async fn run(&mut self, task: &Task) -> Result<Outcome> {
        let mut broken = None;
        let mut cause = None;
        if let Some(pipe) = self.connected().await? {
            let message = task.into();
            pipe.tell(move |handler| handler.send(message)).await;
            loop {
                match pipe.events.recv().await {
                    Some(Event::Message(result)) if result.topic == Outcome::TOPIC => {
                        return Ok(Outcome::answering(task, &result.data)?);
                    }
                    Some(Event::Message(note))
                        if note.topic == fedferry_pipe::Trainer::CAUSE_TOPIC =>
                    {
                        cause = note.data.as_str().map(String::from);
                    }
                    Some(Event::Message(_)) => {} // from a later release of the library
                    Some(Event::Broken(error)) => {
                        broken = Some(error);
                        break;
                    }
                    _ => break,
                }
            }
        }
        self.cause = cause;
        // A dying process closes its pipe first, and its exit status is the better explanation.
        match (timeout(EXIT_GRACE, self.processes.gone()).await, broken) {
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
    pub(super) async fn finish(&mut self) -> Ending {
        let wind_down = async {
            if let Some(pipe) = self.connected().await? {
                pipe.tell(Handler::end).await;
            }
            anyhow::Ok(self.processes.gone().await)
        };
        let ended = timeout(WIND_DOWN, wind_down).await;
        let failure = match ended {
            Ok(Ok(exit)) if self.has_ended_well(exit) => return Ending::DONE,
            Ok(Ok(exit)) => self.failure(exit, " after its last task"),
            Ok(Err(error)) => error,
            Err(_) => anyhow!("the trainer still ran {WIND_DOWN:?} after the job's end"),
        };
        Ending::failed(code::LATE_FAILURE, failure)
    }

    /// Ends whatever is left of the trainer, and reads its last metrics.
    pub(super) async fn stop(mut self, ending: &Ending) {
        if self
            .opening
            .as_ref()
            .is_some_and(AbortOnDropHandle::is_finished)
        {
            _ = self.connected().await; // a pipe that could not be opened has nothing to be read
        }
        if let Some(pipe) = &self.pipe {
            let handler = pipe.handler.clone();
            let reason = ending.reason.clone().unwrap_or_default();
            tokio::task::spawn_blocking(move || handler.abort(&reason));
        }
        self.processes.terminate().await;
        if let Some(pipe) = &mut self.pipe {
            let read_to_end = async { while pipe.events.recv().await.is_some() {} };
            if timeout(EXIT_GRACE, read_to_end).await.is_err() {
                tracing::debug!("the trainer's pipe is still open after its processes have ended");
            }
        }
    }
}

/// A site that runs under `srun` or `mpirun` has a rank of its own, which says nothing of its trainer.
fn reset_rank(command: &mut Command) {
    // Removed, since it would overrule the rank that the trainer's own launcher gives.
    command.env_remove("RANK");
    let inherited = fedferry_pipe::Trainer::RANK_VARIABLES
        .iter()
        .filter(|name| std::env::var_os(name).is_some());
    command.envs(inherited.map(|name| (name, "0")));
}

/// What to do about a program that could not be started in `folder`.
fn remedy(program: &str, folder: &Path, error: &io::Error) -> String {
    if error.kind() != ErrorKind::NotFound {
        "make it executable, or put its interpreter first in the command".into()
    } else if program.contains(' ') {
        "give each word of the command as an item of its own".into()
    } else if !folder.join(program).exists() {
        "name a program on the site's PATH, or ./FILE in the app".into()
    } else if !program.contains('/') {
        format!("for the file in the app, write ./{program}")
    } else {
        "check its #! line, and that it has no Windows line ends".into()
    }
}
