//! A job's processes: one group, which ends as a whole.

use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;
use std::{fmt, io};

use fedferry_resource::Token;
use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, test_kill_process_group, waitpgid};
use tokio::process::{Child, Command};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::strays::{self, Strays};
use crate::files;

/// Between SIGTERM and SIGKILL.
pub(super) const GRACE: Duration = Duration::from_secs(5);
const REAP_EVERY: Duration = Duration::from_secs(10);

/// How a group's leader ended.
#[derive(Debug, Clone, Copy)]
pub(super) struct Exit(Option<ExitStatus>);

impl Exit {
    pub(super) fn is_success(self) -> bool {
        self.0.is_some_and(|status| status.success())
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.map(|status| (status.code(), status.signal())) {
            Some((Some(code), _)) => write!(f, "exited with status {code}"),
            Some((_, Some(9))) => f.write_str("was killed by signal 9 (SIGKILL), perhaps for lack of memory"),
            Some((_, Some(signal))) => write!(f, "was killed by signal {signal}"),
            _ => f.write_str("ended in an unknown way"),
        }
    }
}

/// A command and all that it starts. When the command itself ends, the rest is ended too.
#[derive(Clone)]
pub(super) struct ProcessGroup {
    /// Its log, and how long that was before.
    log: (PathBuf, u64),
    terminating: CancellationToken,
    exit: watch::Receiver<Option<Exit>>,
}

impl ProcessGroup {
    /// Starts `command` under the lease `token`, with all that it prints added to the file `path`.
    pub(super) fn spawn(command: &mut Command, token: &Token, path: &Path) -> io::Result<Self> {
        let log = File::options().create(true).append(true).open(path)?;
        let earlier = log.metadata()?.len();
        let strays = Strays::mark(command, token);
        let leader = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).process_group(0).spawn()?;
        let group = leader.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)).ok_or(io::ErrorKind::NotFound)?;
        let (terminating, (exited, exit)) = (CancellationToken::new(), watch::channel(None));
        let asked = terminating.clone();
        tokio::spawn(async move { exited.send_replace(Some(watch_over(leader, group, strays, &asked).await)) });
        Ok(Self { log: (path.into(), earlier), terminating, exit })
    }

    /// Where the end of what it printed is, and that end, unless it printed nothing.
    pub(super) fn last_words(&self) -> Option<String> {
        let (path, earlier) = &self.log;
        let tail = Some(files::tail(path, *earlier, 15)).filter(|tail| !tail.is_empty())?;
        Some(format!("{} ends with:\n{tail}", path.display()))
    }

    /// Waits until the whole group is gone. Cancel-safe.
    pub(super) async fn gone(&self) -> Exit {
        self.exit.clone().wait_for(Option::is_some).await.ok().and_then(|exit| *exit).unwrap_or(Exit(None))
    }

    /// Ends the group, by force if it must.
    pub(super) async fn terminate(&self) -> Exit {
        self.terminating.cancel();
        self.gone().await
    }
}

async fn watch_over(mut leader: Child, group: Pid, mut strays: Strays, terminating: &CancellationToken) -> Exit {
    while timeout(REAP_EVERY, terminating.run_until_cancelled(leader.wait())).await.is_err() {
        strays::reap(group);
    }
    _ = kill_process_group(group, Signal::TERM); // fails if the group is empty already
    let mut signal = Signal::TERM;
    while timeout(GRACE, emptied(&mut leader, group, &mut strays, signal)).await.is_err() {
        signal = Signal::KILL;
        _ = kill_process_group(group, Signal::KILL);
        _ = leader.start_kill(); // in case it has left its own group
    }
    Exit(leader.wait().await.ok())
}

/// No event tells of a group's last member, so this polls. It runs only while a job is ending.
async fn emptied(leader: &mut Child, group: Pid, strays: &mut Strays, signal: Signal) {
    _ = leader.wait().await;
    loop {
        while let Ok(Some(_)) = waitpgid(group, WaitOptions::NOHANG) {}
        // In this order, since it is the end of a member that makes its children ours.
        let is_empty = test_kill_process_group(group) == Err(rustix::io::Errno::SRCH);
        if strays.end(group, signal) && is_empty {
            return;
        }
        sleep(Duration::from_millis(20)).await;
    }
}
