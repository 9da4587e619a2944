//! A job's processes that its group does not account for: those that have left it, as NVFlare's external trainers
//! do, and those that outlived a killed site. Both are known by a mark in their environment, never by a stored id.

use std::collections::HashSet;

use fedferry_job::support::linux::{Process, processes};
use fedferry_resource::Token;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};
use serde::{Deserialize, Serialize};
use tokio::process::Command;
use tokio::time::{Instant, sleep};

use crate::processes::{GRACE, POLL_EVERY};

const MARK: &str = "FEDFERRY_GROUP";

/// Lets go of the orphans of a running group that have ended. Its leader is waited for elsewhere.
pub(super) fn reap(group: Pid) {
    let ended = processes().filter(|it| it.is_zombie && it.group == Some(group) && it.pid != group);
    for orphan in ended {
        reap_one(orphan.pid);
    }
}

fn reap_one(pid: Pid) {
    _ = waitpid(Some(pid), WaitOptions::NOHANG); // fails if its parent still lives, and then that reaps it
}

fn has_another_session(process: &Process) -> bool {
    Process::with_id(getpid()).is_some_and(|site| site.session != process.session)
}

fn send(pid: Pid, signal: Signal) {
    _ = kill_process(pid, signal); // fails if it has just ended; any other is found again by the next search
}

/// What a job's processes have in their environment. It follows from the job's lease, which the journal keeps.
#[derive(Clone, Serialize, Deserialize)]
pub struct Mark(String);

impl Mark {
    /// For processes that no site is to look for.
    pub(super) fn random() -> Self {
        Self(uuid::Uuid::new_v4().to_string())
    }

    pub(super) fn variable(&self) -> (&str, &str) {
        (MARK, &self.0)
    }

    pub fn of(lease: &Token) -> Self {
        Self(blake3::hash(lease.to_string().as_bytes()).to_hex()[..32].into())
    }
}

/// The processes of a running job that have left its group.
pub(super) struct Escaped {
    mark: String,
    /// Found, and not yet reaped. A process that is dying no longer shows its environment.
    known: HashSet<Pid>,
}

impl Escaped {
    pub(super) fn mark(command: &mut Command, mark: &Mark) -> Self {
        command.env(MARK, &mark.0);
        Self {
            mark: mark.0.clone(),
            known: HashSet::new(),
        }
    }

    /// Signals those outside `group`, SIGTERM only once each, and says whether none is left.
    pub(super) fn end(&mut self, group: Pid, signal: Signal) -> bool {
        self.known
            .retain(|pid| matches!(waitpid(Some(*pid), WaitOptions::NOHANG), Ok(None)));
        for child in processes()
            .filter(|process| process.parent == Some(getpid()) && process.group != Some(group))
        {
            if self.known.contains(&child.pid) || child.has_variable(MARK, &self.mark) {
                if self.known.insert(child.pid) || signal == Signal::KILL {
                    send(child.pid, signal);
                }
            } else if child.is_zombie && has_another_session(&child) {
                reap_one(child.pid); // nothing that we started has a session of its own
            }
        }
        self.known.is_empty()
    }
}

/// Ends what an earlier process of the site started under this lease, and returns once none of that is left.
///
/// It signals those with the mark and all in their groups, SIGTERM only once each.
pub async fn end_orphans_of(lease: &Token) {
    let began = Instant::now();
    let Mark(mark) = Mark::of(lease);
    // Each an id and a start time, which together are never used again.
    let mut known = HashSet::new();
    loop {
        let is_overdue = began.elapsed() >= GRACE;
        // The site itself has the mark if one of the job's processes restarted it.
        let mut living: Vec<_> = processes()
            .filter(|it| !it.is_zombie && it.pid != getpid())
            .collect();
        let groups: HashSet<_> = living
            .iter()
            .filter(|it| known.contains(&(it.pid, it.started)) || it.has_variable(MARK, &mark))
            .filter_map(|it| it.group)
            .collect();
        if groups.is_empty() {
            return;
        }
        living.retain(|it| it.group.is_some_and(|group| groups.contains(&group)));
        for process in living {
            let is_new = known.insert((process.pid, process.started));
            if is_overdue {
                send(process.pid, Signal::KILL);
            } else if is_new {
                send(process.pid, Signal::TERM);
            }
        }
        sleep(POLL_EVERY).await;
    }
}
