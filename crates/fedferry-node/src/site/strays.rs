//! Processes that have left their job's group, as NVFlare's external trainers do, and outlived their parent.
//!
//! The site adopts such orphans, and knows whose they are by a mark in their environment.

use std::collections::HashSet;
use std::fs;

use rustix::process::{Pid, Signal, WaitOptions, getpid, getsid, kill_process, waitpid};
use tokio::process::Command;

const MARK: &str = "FEDFERRY_GROUP";

/// Makes this process the parent of its jobs' orphans. In a container nobody else may reap them, and a group with a
/// zombie in it never counts as gone.
pub(super) fn adopt() {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_child_subreaper(Some(getpid()));
}

/// The strays of one command.
pub(super) struct Strays {
    entry: String,
    /// Found, and not yet reaped. A process that is dying no longer shows its environment.
    known: HashSet<Pid>,
}

impl Strays {
    pub(super) fn mark(command: &mut Command) -> Self {
        let id = uuid::Uuid::new_v4().to_string();
        command.env(MARK, &id);
        Self { entry: format!("{MARK}={id}"), known: HashSet::new() }
    }

    /// Signals those outside `group`, SIGTERM only once each, and says whether none is left.
    pub(super) fn end(&mut self, group: Pid, signal: Signal) -> bool {
        self.known.retain(|pid| matches!(waitpid(Some(*pid), WaitOptions::NOHANG), Ok(None)));
        for child in children().filter(|child| child.group != group) {
            let is_marked = || {
                let environment = fs::read(format!("/proc/{}/environ", child.pid)).unwrap_or_default();
                environment.split(|byte| *byte == 0).any(|entry| entry == self.entry.as_bytes())
            };
            if self.known.contains(&child.pid) || is_marked() {
                if self.known.insert(child.pid) || signal == Signal::KILL {
                    _ = kill_process(child.pid, signal);
                }
            } else if child.is_zombie && getsid(None).is_ok_and(|ours| ours != child.session) {
                _ = waitpid(Some(child.pid), WaitOptions::NOHANG); // nothing that we started has a session of its own
            }
        }
        self.known.is_empty()
    }
}

struct Child {
    pid: Pid,
    group: Pid,
    session: Pid,
    is_zombie: bool,
}

fn children() -> impl Iterator<Item = Child> {
    let id = |text: &str| Pid::from_raw(text.parse().ok().filter(|id| *id > 0)?);
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(move |entry| {
        let (pid, stat) = (id(entry.file_name().to_str()?)?, fs::read(entry.path().join("stat")).ok()?);
        // The program's name comes first, in brackets, and may hold anything.
        let stat = String::from_utf8_lossy(&stat);
        let [state, parent, group, session, ..] = stat.rsplit_once(") ")?.1.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        (id(parent)? == getpid()).then_some(Child {
            pid,
            group: id(group)?,
            session: id(session)?,
            is_zombie: state == "Z",
        })
    })
}
