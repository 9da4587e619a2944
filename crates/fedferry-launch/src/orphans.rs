//! A job's processes that its group does not account for: those that have left it, as NVFlare's external trainers
//! do, and those that outlived a killed site. Both are known by a mark in their environment, never by a stored id.

use std::collections::HashSet;

use fedferry_job::support::linux::{Process, processes};
use fedferry_resource::Token;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};
use serde::{Deserialize, Serialize};
use tokio::process::Command;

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

/// What is left of a job that an earlier process of this site started.
pub(super) struct Orphans {
    mark: String,
    /// Each an id and a start time, which together are never used again.
    known: HashSet<(Pid, u64)>,
}

impl Orphans {
    pub(super) fn of(mark: Mark) -> Self {
        Self {
            mark: mark.0,
            known: HashSet::new(),
        }
    }

    /// Signals those with the mark and all in their groups, SIGTERM only once each, and says whether none is left.
    pub(super) fn end(&mut self, signal: Signal) -> bool {
        // The site itself has the mark if one of the job's processes restarted it.
        let living: Vec<_> = processes()
            .filter(|process| !process.is_zombie && process.pid != getpid())
            .collect();
        let is_job = |it: &&Process| {
            self.known.contains(&(it.pid, it.started)) || it.has_variable(MARK, &self.mark)
        };
        let groups: HashSet<_> = living
            .iter()
            .filter(is_job)
            .filter_map(|process| process.group)
            .collect();
        for process in living
            .iter()
            .filter(|process| process.group.is_some_and(|group| groups.contains(&group)))
        {
            if self.known.insert((process.pid, process.started)) || signal == Signal::KILL {
                send(process.pid, signal);
            }
        }
        groups.is_empty()
    }
}
