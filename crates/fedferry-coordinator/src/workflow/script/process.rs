//! A script's process: where it runs, what it prints, and why it has ended.

use std::io::{BufRead, BufReader, PipeReader, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use fedferry_job::app::{self, CUSTOM};
use fedferry_job::support::{Limits, blocking, files, first_line, printable, size};
use fedferry_launch::{
    Confinement, Connections, Console, Exception, Exit, GRACE, Script, StartedScript,
};
use fedferry_pipe::Pipe;
use futures_util::StreamExt;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::file::ScriptFile;
use super::session::LastWord;
use crate::job::line::ScriptTurn;
use crate::workflow::study::recorder::Recorder;

const LOG: &str = "workflow.log";
const LOOK_EVERY: Duration = Duration::from_millis(500);
/// A longer line of what a script prints is logged in pieces.
const MAX_LINE: u64 = 4096;

pub(crate) enum ScriptSource {
    /// It is the user's own, and runs in the app's folder. If it `is_debugged`, it gets the terminal.
    Own {
        is_debugged: bool,
    },
    Submitted(SubmittedScript),
}

pub(crate) struct SubmittedScript {
    pub(crate) file: Option<ScriptFile>,
    /// The app's, whose files the script may import.
    pub(crate) zip: PathBuf,
    /// The server's.
    pub(crate) kit: PathBuf,
    pub(crate) turn: ScriptTurn,
}

pub(super) struct ScriptProcess {
    started: StartedScript,
    /// Where its own files are.
    folder: PathBuf,
    /// For a submitted one: the copy of its app, and how many bytes it may have in memory.
    confined: Option<(PathBuf, u64)>,
    /// Cancelled once the job has ended.
    ended: CancellationToken,
    has_outgrown: CancellationToken,
}

pub(super) enum Ending {
    Well,
    /// It has not caught a step's lack of answers.
    TooFew(anyhow::Error),
}

impl ScriptProcess {
    pub(super) async fn start(
        source: ScriptSource,
        recorder: &Recorder,
        limits: Limits,
        ended: CancellationToken,
    ) -> Result<(Self, Connections)> {
        let (job, out) = (&recorder.study.job, recorder.output.files());
        let logs = out.folder().join("logs");
        files::create_private_folder(&logs)?;
        let beside_job_file = job.file.parent().unwrap_or(Path::new("")).join(".");
        let mut script = Script {
            command: job.workflow.clone().unwrap_or_default(),
            folder: job.app.clone().unwrap_or(beside_job_file),
            own_folder: None,
            log: logs.join(LOG),
            log_limit: limits.log,
            console: Console::None,
            seed: job.seed,
            confinement: None,
        };
        let is_debugged = matches!(source, ScriptSource::Own { is_debugged: true });
        let mut confined = None;
        if let ScriptSource::Submitted(submitted) = source {
            submitted.turn.wait().await;
            let copy = out.app_copy();
            script.folder = copy.join(CUSTOM);
            script.own_folder = Some(PathBuf::new());
            script.confinement = Some(Confinement {
                kit: submitted.kit.clone(),
                memory: limits.workflow_memory,
            });
            confined = Some((copy.clone(), limits.workflow_memory));
            blocking(move || submitted.unpack(&copy, limits.app)).await?;
        }
        script.console = if is_debugged {
            terminal()?
        } else {
            logged_output(limits.log)?
        };
        let folder = script.folder.clone();
        let (started, connections) = script.start().await?;
        let process = Self {
            started,
            folder,
            confined,
            ended,
            has_outgrown: CancellationToken::new(),
        };
        Ok((process, connections))
    }

    /// Waits for the script's first call. No other process can connect after that.
    pub(super) async fn connection(&self, mut connections: Connections) -> Result<Box<dyn Pipe>> {
        let connecting = async {
            tokio::select! {
                biased;
                Some(pipe) = connections.next() => pipe.context("cannot open the workflow's pipe"),
                exit = self.started.processes.gone() => Err(match exit.is_success() {
                    true => anyhow!("the workflow has ended without connecting; begin it with job = fedferry.workflow.init()"),
                    false => self.failure(&exit),
                }),
            }
        };
        self.watching(connecting).await
    }

    /// Waits for `work`, and meanwhile ends the script if the job ends or the script takes too much memory.
    pub(super) async fn watching<T>(&self, work: impl Future<Output = T>) -> T {
        let watch = async {
            self.ended.run_until_cancelled(self.outgrown()).await;
            self.started.processes.terminate().await;
            std::future::pending().await
        };
        tokio::select! {
            outcome = work => outcome,
            never = watch => never,
        }
    }

    async fn outgrown(&self) {
        let Some((_, most)) = self.confined else {
            return std::future::pending().await;
        };
        loop {
            sleep(LOOK_EVERY).await;
            let processes = self.started.processes.clone();
            let bytes = blocking(move || Ok(processes.resident_bytes())).await;
            if bytes.is_ok_and(|bytes| bytes > most) {
                return self.has_outgrown.cancel();
            }
        }
    }

    /// Once the script makes no more calls: how it has ended, unless by a fault of its own.
    pub(super) async fn verdict(&self, last_word: LastWord) -> Result<Ending> {
        let processes = &self.started.processes;
        if let LastWord::Fatal(error) = last_word {
            // Its traceback shows which of its lines has met this.
            _ = timeout(GRACE, processes.gone()).await;
            bail!("{error:#}{}", self.place());
        }
        let exit = self.watching(processes.gone()).await;
        match last_word {
            _ if exit.is_success() && !self.has_outgrown.is_cancelled() => Ok(Ending::Well),
            LastWord::TooFew(cause) if processes.printed_end().contains(&first_line(&cause)) => {
                Ok(Ending::TooFew(anyhow!("{cause}{}", self.place())))
            }
            _ => Err(self.failure(&exit)),
        }
    }

    fn exception(&self) -> Option<Exception> {
        Exception::last_in(&self.started.processes.printed_end(), &self.folder)
    }

    fn place(&self) -> String {
        let place = self
            .exception()
            .map(|it| format!("\nThe workflow was at {}", it.place()));
        place.unwrap_or_default()
    }

    fn failure(&self, exit: &Exit) -> anyhow::Error {
        let mut text = format!("the workflow {exit}");
        if let Some(exception) = self.exception() {
            text += &format!(": {exception}");
        }
        let processes = &self.started.processes;
        let lacks_memory =
            self.has_outgrown.is_cancelled() || processes.printed_end().contains("MemoryError");
        if let Some((_, most)) = self.confined.as_ref().filter(|_| lacks_memory) {
            text += &format!(
                "; it may have {} of memory on this server, unless its operator raises --limit workflow-memory",
                size(*most)
            );
        }
        match processes.log_tail() {
            Some(tail) => anyhow!("{text}; {tail}"),
            None => anyhow!(text),
        }
    }

    /// Returns once nothing of it is left.
    pub(super) async fn end(self) {
        self.started.processes.terminate().await;
        if let Some((copy, _)) = &self.confined {
            files::discard_folder(copy);
        }
    }
}

impl SubmittedScript {
    fn unpack(&self, folder: &Path, most_bytes: u64) -> Result<()> {
        files::fresh_folder(folder)?;
        app::unpack(&std::fs::read(&self.zip)?, folder, most_bytes)?;
        let own = folder.join(CUSTOM);
        files::create_folder(&own)?;
        self.file.iter().try_for_each(|file| file.write_in(&own))
    }
}

fn terminal() -> Result<Console> {
    let input = std::io::stdin().as_fd().try_clone_to_owned()?;
    // Standard output is for the command's own result.
    let output = std::io::stderr().as_fd().try_clone_to_owned()?;
    Ok(Console::terminal(input, output))
}

/// One whose output goes into the job's log, where the script's author sees it.
fn logged_output(most_bytes: u64) -> Result<Console> {
    let (reader, writer) = std::io::pipe()?;
    let span = tracing::Span::current();
    std::thread::Builder::new().spawn(move || span.in_scope(|| log_lines(reader, most_bytes)))?;
    Ok(Console::Output(Arc::new(writer.into())))
}

/// It logs only a share of what a job's log holds, so that a script can neither fill the server's nor push warnings out.
fn log_lines(reader: PipeReader, log_limit: u64) {
    /// About what the log adds to a line.
    const LINE_OVERHEAD: u64 = 100;
    let (mut reader, mut line) = (BufReader::new(reader), Vec::new());
    let mut room = log_limit / 4;
    while let Ok(1..) = (&mut reader).take(MAX_LINE).read_until(b'\n', &mut line) {
        let text = printable(String::from_utf8_lossy(&line).trim_end());
        let Some(left) = room.checked_sub(text.len() as u64 + LINE_OVERHEAD) else {
            tracing::warn!(
                "the workflow prints more than --limit log allows here; the rest is only in logs/{LOG}"
            );
            _ = std::io::copy(&mut reader, &mut std::io::sink()); // or the script would block
            return;
        };
        tracing::info!("workflow: {text}");
        room = left;
        line.clear();
    }
}
