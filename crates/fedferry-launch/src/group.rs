//! Processes on this machine: one group, which ends as a whole.

use std::io;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use fedferry_resource::Token;
use rustix::process::{
    Pid, Signal, WaitOptions, kill_process_group, test_kill_process_group, waitpgid,
};
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::exit::Exit;
use crate::orphans::{self, Escaped, Mark, Orphans};
use crate::printed::Printed;
use crate::processes::Processes;
use crate::watchdog::Watchdog;

/// Between SIGTERM and SIGKILL.
pub const GRACE: Duration = Duration::from_secs(5);
const REAP_EVERY: Duration = Duration::from_secs(10);
const POLL_EVERY: Duration = Duration::from_millis(20);
const LAST_WORDS: Duration = Duration::from_secs(1);

/// Starts `command`, with all that it prints added to the file `log`.
pub fn spawn_group(
    command: &mut Command,
    mark: &Mark,
    log: &Path,
    log_limit: u64,
) -> io::Result<Processes> {
    let (reader, writer) = io::pipe()?;
    let printed = Printed::collect(reader, log, log_limit)?;
    let escaped = Escaped::mark(command, mark);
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
    let closed = printed.closed.clone();
    Ok(Processes::under(
        Some(group),
        printed,
        |terminating| async move {
            let exit = supervise(leader, group, escaped, &terminating).await;
            watchdog.dismiss().await;
            _ = timeout(LAST_WORDS, closed.cancelled()).await; // a process that has escaped may keep the pipe open
            exit
        },
    ))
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
    leader.wait().await.map_or(Exit::Unknown, Exit::from)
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
pub async fn end_orphans_of(lease: &Token) {
    let began = Instant::now();
    let mut orphans = Orphans::of(Mark::of(lease));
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
