//! The handle by which a job's processes are watched and ended wherever they run, and how the first of them has ended.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::time::Duration;

use fedferry_job::proto::outcome::quote_log;
use fedferry_job::support::linux;
use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::printed::Printed;

/// Between SIGTERM and SIGKILL.
pub const GRACE: Duration = Duration::from_secs(5);
/// While processes are ending.
pub(super) const POLL_EVERY: Duration = Duration::from_millis(20);
/// For a group to go after SIGKILL.
const AFTER_KILL: Duration = Duration::from_secs(5);
const LOG_LINES_SHOWN: usize = 15;
const LOG_BYTES_SHOWN: usize = 8 << 10;

/// A command and all that it starts. When the command itself ends, the rest is ended too.
#[derive(Clone)]
pub struct Processes {
    /// If they are on this machine.
    group: Option<Pid>,
    printed: Printed,
    terminating: CancellationToken,
    exit: watch::Receiver<Option<Exit>>,
}

impl Processes {
    /// `supervise` lasts until all of them are gone, and ends them once its token is cancelled.
    pub(super) fn under<F: Future<Output = Exit> + Send + 'static>(
        group: Option<Pid>,
        printed: Printed,
        supervise: impl FnOnce(CancellationToken) -> F,
    ) -> Self {
        let terminating = CancellationToken::new();
        let (exited, exit) = watch::channel(None);
        let supervised = supervise(terminating.clone());
        fedferry_job::support::spawn(async move { exited.send_replace(Some(supervised.await)) });
        Self {
            group,
            printed,
            terminating,
            exit,
        }
    }

    /// The same processes, whose end is told by `translate`.
    pub(super) fn with_exit(self, translate: fn(Exit) -> Exit) -> Self {
        Self::under(self.group, self.printed.clone(), |terminating| async move {
            terminating.run_until_cancelled(self.gone()).await;
            translate(self.terminate().await)
        })
    }

    /// Where the end of what it printed is, and that end, unless it printed nothing.
    pub fn log_tail(&self) -> Option<String> {
        let end = self.printed_end();
        let start = end.ceil_char_boundary(end.len().saturating_sub(LOG_BYTES_SHOWN));
        let lines: Vec<_> = end[start..].trim_end().lines().collect();
        let tail = lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n");
        (!tail.is_empty()).then(|| quote_log(self.log(), &tail))
    }

    /// The bytes that the command and all its descendants have in memory, if they are on this machine. It blocks.
    pub fn resident_bytes(&self) -> u64 {
        self.group.map_or(0, linux::resident_bytes_from)
    }

    pub fn log(&self) -> &Path {
        &self.printed.path
    }

    pub fn printed_end(&self) -> String {
        self.printed.end()
    }

    /// Waits until the whole group is gone. Cancel-safe.
    pub async fn gone(&self) -> Exit {
        let mut exit = self.exit.clone();
        let told = exit.wait_for(Option::is_some).await.ok();
        told.and_then(|exit| exit.clone()).unwrap_or(Exit::Unknown)
    }

    /// As [`terminate`](Self::terminate), with `grace` for the command itself between SIGTERM and SIGKILL.
    pub async fn terminate_within(&self, grace: Duration) -> Exit {
        let Some(group) = self.group else {
            return self.terminate().await;
        };
        for (signal, wait) in [(Signal::TERM, grace), (Signal::KILL, AFTER_KILL)] {
            if self.exit.borrow().is_none() {
                _ = kill_process_group(group, signal); // fails if the group has just emptied
            }
            _ = timeout(wait, self.gone()).await;
        }
        self.terminate().await
    }

    /// Ends the group, by force if it must.
    pub async fn terminate(&self) -> Exit {
        self.terminating.cancel();
        self.gone().await
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Exit {
    Status(i32),
    Signal(i32),
    /// In words that follow "the trainer", such as "was pre-empted by Slurm".
    Told(String),
    Unknown,
}

impl Exit {
    pub fn code(&self) -> Option<i32> {
        match self {
            Self::Status(code) => Some(*code),
            _ => None,
        }
    }

    pub fn is_success(&self) -> bool {
        self.code() == Some(0)
    }
}

impl From<ExitStatus> for Exit {
    fn from(status: ExitStatus) -> Self {
        let by_signal = status.signal().map_or(Self::Unknown, Self::Signal);
        status.code().map_or(by_signal, Self::Status)
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(code) => write!(f, "exited with status {code}"),
            Self::Signal(9) => {
                f.write_str("was killed by signal 9 (SIGKILL), perhaps for lack of memory")
            }
            Self::Signal(signal) => write!(f, "was killed by signal {signal}"),
            Self::Told(words) => f.write_str(words),
            Self::Unknown => f.write_str("ended in an unknown way"),
        }
    }
}
