//! A job's processes: one group, which ends as a whole.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;
use std::{fmt, io};

use fedferry_resource::Token;
use rustix::process::{
    Pid, Signal, WaitOptions, kill_process_group, test_kill_process_group, waitpgid,
};
use tokio::process::{Child, Command};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::orphans::{self, Escaped, Orphans};
use super::printed::Printed;
use super::watchdog::Watchdog;

/// Between SIGTERM and SIGKILL.
pub(in crate::site) const GRACE: Duration = Duration::from_secs(5);
const REAP_EVERY: Duration = Duration::from_secs(10);
const POLL_EVERY: Duration = Duration::from_millis(20);
const LAST_WORDS: Duration = Duration::from_secs(1);
const LOG_LINES_SHOWN: usize = 15;
const LOG_BYTES_SHOWN: usize = 8 << 10;

/// How a group's leader ended.
#[derive(Debug, Clone, Copy)]
pub(in crate::site) struct Exit(Option<ExitStatus>);

impl Exit {
    pub(in crate::site) fn is_by_signal(self) -> bool {
        self.0.is_some_and(|status| status.signal().is_some())
    }

    pub(in crate::site) fn code(self) -> Option<i32> {
        self.0?.code()
    }

    pub(in crate::site) fn is_success(self) -> bool {
        self.0.is_some_and(|status| status.success())
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.map(|status| (status.code(), status.signal())) {
            Some((Some(code), _)) => write!(f, "exited with status {code}"),
            Some((_, Some(9))) => {
                f.write_str("was killed by signal 9 (SIGKILL), perhaps for lack of memory")
            }
            Some((_, Some(signal))) => write!(f, "was killed by signal {signal}"),
            _ => f.write_str("ended in an unknown way"),
        }
    }
}

/// A command and all that it starts. When the command itself ends, the rest is ended too.
#[derive(Clone)]
pub(in crate::site) struct ProcessGroup {
    group: Pid,
    printed: Printed,
    terminating: CancellationToken,
    exit: watch::Receiver<Option<Exit>>,
}

impl ProcessGroup {
    /// Starts `command` under the lease `token`, with all that it prints added to the file `path`.
    pub(in crate::site) fn spawn(
        command: &mut Command,
        token: &Token,
        path: &Path,
    ) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        let printed = Printed::collect(reader, path)?;
        let escaped = Escaped::mark(command, token);
        let mut watchdog = Watchdog::start(GRACE);
        let leader = command
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .process_group(0)
            .spawn();
        command.stdout(Stdio::null()).stderr(Stdio::null()); // closes our ends of the pipe
        let leader = leader?;
        let group = leader
            .id()
            .and_then(|id| Pid::from_raw(id.try_into().ok()?))
            .ok_or(io::ErrorKind::NotFound)?;
        watchdog.watch(group);
        let terminating = CancellationToken::new();
        let (exited, exit) = watch::channel(None);
        let asked = terminating.clone();
        let closed = printed.closed.clone();
        tokio::spawn(async move {
            let exit = supervise(leader, group, escaped, &asked).await;
            watchdog.dismiss().await;
            _ = timeout(LAST_WORDS, closed.cancelled()).await; // a process that has escaped may keep the pipe open
            exited.send_replace(Some(exit));
        });
        Ok(Self {
            group,
            printed,
            terminating,
            exit,
        })
    }

    /// Where the end of what it printed is, and that end, unless it printed nothing.
    pub(in crate::site) fn log_tail(&self) -> Option<String> {
        let end = self.printed_end();
        let start = end.ceil_char_boundary(end.len().saturating_sub(LOG_BYTES_SHOWN));
        let lines: Vec<_> = end[start..].trim_end().lines().collect();
        let tail = lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n");
        (!tail.is_empty()).then(|| format!("{} ends with:\n{tail}", self.log().display()))
    }

    pub(in crate::site) fn log(&self) -> &Path {
        &self.printed.path
    }

    pub(in crate::site) fn printed_end(&self) -> String {
        self.printed.end()
    }

    /// Waits until the whole group is gone. Cancel-safe.
    pub(in crate::site) async fn gone(&self) -> Exit {
        self.exit
            .clone()
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|exit| *exit)
            .unwrap_or(Exit(None))
    }

    /// As [`terminate`](Self::terminate), with `grace` for the command itself between SIGTERM and SIGKILL.
    pub(in crate::site) async fn terminate_within(&self, grace: Duration) -> Exit {
        for (signal, wait) in [(Signal::TERM, grace), (Signal::KILL, GRACE)] {
            if self.exit.borrow().is_none() {
                _ = kill_process_group(self.group, signal); // fails if the group has just emptied
            }
            _ = timeout(wait, self.gone()).await;
        }
        self.terminate().await
    }

    /// Ends the group, by force if it must.
    pub(in crate::site) async fn terminate(&self) -> Exit {
        self.terminating.cancel();
        self.gone().await
    }
}

async fn supervise(
    mut leader: Child,
    group: Pid,
    mut escaped: Escaped,
    terminating: &CancellationToken,
) -> Exit {
    while timeout(REAP_EVERY, terminating.run_until_cancelled(leader.wait()))
        .await
        .is_err()
    {
        orphans::reap(group);
    }
    _ = kill_process_group(group, Signal::TERM); // fails if the group is empty already
    let mut signal = Signal::TERM;
    while timeout(GRACE, emptied(&mut leader, group, &mut escaped, signal))
        .await
        .is_err()
    {
        signal = Signal::KILL;
        _ = kill_process_group(group, Signal::KILL); // fails if only processes outside the group are left
        _ = leader.start_kill(); // in case it has left its own group
    }
    Exit(leader.wait().await.ok())
}

/// No event tells of a group's last member, so this polls. It runs only while a job is ending.
async fn emptied(leader: &mut Child, group: Pid, escaped: &mut Escaped, signal: Signal) {
    _ = leader.wait().await; // the caller reads its status
    loop {
        while let Ok(Some(_)) = waitpgid(group, WaitOptions::NOHANG) {}
        // In this order, since it is the end of a member that makes its children ours.
        let is_empty = test_kill_process_group(group) == Err(rustix::io::Errno::SRCH);
        if escaped.end(group, signal) && is_empty {
            return;
        }
        sleep(POLL_EVERY).await;
    }
}

/// Ends what an earlier process of the site started under this lease, and returns once none of that is left.
pub(in crate::site) async fn end_orphans_of(lease: &Token) {
    let began = Instant::now();
    let mut orphans = Orphans::of(lease);
    loop {
        let signal = if began.elapsed() < GRACE {
            Signal::TERM
        } else {
            Signal::KILL
        };
        if orphans.end(signal) {
            return;
        }
        sleep(POLL_EVERY).await;
    }
}
