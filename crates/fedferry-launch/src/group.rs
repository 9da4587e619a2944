//! Processes on this machine: one group, which ends as a whole. A watchdog ends it if its site is killed, which the site
//! itself cannot do.

use std::io::{self, PipeWriter, Write};
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{
    Pid, Signal, WaitOptions, kill_process_group, test_kill_process_group, waitpgid,
};
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::console::Console;
use crate::orphans::{self, Escaped, Mark};
use crate::printed::{Log, Printed};
use crate::processes::{Exit, GRACE, POLL_EVERY, Processes};

const REAP_EVERY: Duration = Duration::from_secs(10);
const LAST_WORDS: Duration = Duration::from_secs(1);

/// Starts `command`, with all that it prints added to `log` unless its `console` takes that.
pub fn spawn_group(
    command: &mut Command,
    mark: &Mark,
    log: Log,
    console: &Console,
) -> io::Result<Processes> {
    let (reader, writer) = io::pipe()?;
    command
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer);
    let printed = Printed::collect(reader, log, console.attach(command)?)?;
    let escaped = Escaped::mark(command, mark);
    let mut watchdog = Watchdog::start();
    let leader = command.spawn();
    command.stdout(Stdio::null()).stderr(Stdio::null()); // closes our ends of the pipe
    let leader = leader?;
    let group = leader
        .id()
        .and_then(|id| Pid::from_raw(id.try_into().ok()?))
        .ok_or(io::ErrorKind::NotFound)?;
    watchdog.watch(group);
    let closed = printed.closed.clone();
    let until_gone = |terminating| async move {
        let exit = supervise(leader, group, escaped, &terminating).await;
        watchdog.dismiss().await;
        _ = timeout(LAST_WORDS, closed.cancelled()).await; // a process that has escaped may keep the pipe open
        exit
    };
    Ok(Processes::under(Some(group), printed, until_gone))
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

/// Its input names the group, and closes when the site's process ends, however that happens.
const SCRIPT: &str = r#"read -r group || exit; read -r _; kill -TERM "-$group" && sleep "$1" && kill -KILL "-$group""#;

struct Watchdog(Option<(Child, PipeWriter)>);

impl Watchdog {
    /// Call it before the job's processes are started, so that they never run for long unwatched.
    fn start() -> Self {
        let started = io::pipe().and_then(|(reader, input)| {
            let shell = Command::new("/bin/sh")
                .args(["-c", SCRIPT, "fedferry-watchdog"])
                .arg(GRACE.as_secs().to_string())
                .stdin(reader)
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .process_group(0)
                .spawn()?;
            Ok((shell, input))
        });
        if let Err(error) = &started {
            tracing::warn!(
                "if the site is killed, this job will run on until its next start: cannot start /bin/sh: {error}"
            );
        }
        Self(started.ok())
    }

    fn watch(&mut self, group: Pid) {
        if let Some((_, input)) = &mut self.0
            && let Err(error) = input.write_all(format!("{group}\n").as_bytes())
        {
            tracing::warn!(
                "if the site is killed, this job will run on until its next start: its watchdog has ended: {error}"
            );
        }
    }

    /// Once the group is gone, since its id may be given to another.
    async fn dismiss(self) {
        if let Some((mut shell, _input)) = self.0 {
            _ = shell.kill().await; // fails if it has ended already
        }
    }
}
