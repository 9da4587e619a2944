//! The order in which a server's jobs get resources.
//!
//! - A job waits behind an earlier one that wants the same kind of resource at one of its sites. So two jobs never take
//!   turns at spoiling each other's start, and small jobs cannot starve a large one.
//! - A job that waits for an absent site, for approval, or behind another job, holds nobody up.
//! - A running job that has lost a site comes before all others there, and so does one that a restart has interrupted.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fedferry_job::spec::JobSpec;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::machine::Claim;

pub(crate) struct Line {
    most_running: usize,
    state: Mutex<State>,
    changes: watch::Sender<()>,
}

#[derive(Default)]
struct State {
    /// In the order in which they have joined.
    jobs: BTreeMap<u64, Entry>,
    joined: u64,
    present: BTreeSet<String>,
}

struct Entry {
    name: String,
    sites: BTreeSet<String>,
    /// The kinds of resources that it needs.
    kinds: BTreeSet<String>,
    claim: Claim,
    has_turn: bool,
    has_script: bool,
    /// Whether it stays in line at the sites that are there, while others are not.
    is_kept_ahead: bool,
}

impl Entry {
    fn is_running(&self) -> bool {
        matches!(self.claim, Claim::Running { .. })
    }

    /// Whether this and `other` want the same resources at a site that is `present`.
    fn competes_with(&self, other: &Self, present: &BTreeSet<String>) -> bool {
        let sites = match &self.claim {
            Claim::Running { lost } => lost,
            _ => &self.sites,
        };
        let mut shared = sites.intersection(&other.sites);
        !self.kinds.is_disjoint(&other.kinds) && shared.any(|site| present.contains(site))
    }
}

impl State {
    /// What the turn of the job with this `number` waits for, if anything.
    fn obstacle(&self, number: u64, most_running: usize) -> Option<String> {
        let present = &self.present;
        let has_lost_sites =
            |job: &&Entry| matches!(&job.claim, Claim::Running { lost } if !lost.is_empty());
        let mut firsts: Vec<_> = self.jobs.values().filter(has_lost_sites).collect();
        let ahead_of = |job: &Entry, firsts: &[&Entry]| {
            let ahead = firsts.iter().find(|it| it.competes_with(job, present));
            ahead.map(|it| format!("its turn, after the job {}", it.name))
        };
        let others = self.jobs.iter().filter(|(it, _)| **it != number);
        let mut running = others
            .filter(|(_, job)| job.has_turn || job.is_running())
            .count();
        for job in self.jobs.range(..number).map(|(_, job)| job) {
            let is_in_line = match job.claim {
                Claim::Resources => true,
                // It is about to be, and a later job must not slip in meanwhile.
                Claim::Gathering => job.is_kept_ahead || job.sites.is_subset(present),
                Claim::Approval | Claim::Running { .. } => false,
            };
            if is_in_line && ahead_of(job, &firsts).is_none() {
                running += usize::from(!job.has_turn);
                firsts.extend(Some(job).filter(|job| !job.kinds.is_empty()));
            }
        }
        ahead_of(self.jobs.get(&number)?, &firsts).or_else(|| {
            let limit =
                format!("another job to end, since the server has --limit running={most_running}");
            (running >= most_running).then_some(limit)
        })
    }
}

impl Line {
    pub(crate) fn new(most_running: u64) -> Arc<Self> {
        Arc::new(Self {
            most_running: most_running as usize,
            state: Mutex::default(),
            changes: watch::Sender::default(),
        })
    }

    /// Gives a job the last place. Others are told of it by `name`.
    pub(crate) fn join(self: &Arc<Self>, name: &str, job: &JobSpec) -> Place {
        let wanted = job.resources.iter().filter(|(_, amount)| **amount > 0.0);
        let entry = Entry {
            name: name.into(),
            sites: job.sites.iter().cloned().collect(),
            kinds: wanted.map(|(kind, _)| kind.clone()).collect(),
            claim: Claim::Gathering,
            has_turn: false,
            has_script: job.runs_workflow(),
            is_kept_ahead: false,
        };
        let mut state = self.state.lock();
        state.joined += 1;
        let number = state.joined;
        state.jobs.insert(number, entry);
        Place {
            line: self.clone(),
            number,
            changes: self.changes.subscribe(),
            started: CancellationToken::new(),
        }
    }

    fn keep_ahead(&self, number: u64, is_kept: bool) {
        if let Some(job) = self.state.lock().jobs.get_mut(&number) {
            job.is_kept_ahead = is_kept;
        }
        self.changes.send_replace(());
    }

    pub(crate) fn note_presence(&self, site: &str, is_present: bool) {
        let present = &mut self.state.lock().present;
        let is_news = if is_present {
            present.insert(site.into())
        } else {
            present.remove(site)
        };
        if is_news {
            self.changes.send_replace(());
        }
    }
}

/// A job's place in the line, which it leaves when this is dropped.
pub(crate) struct Place {
    line: Arc<Line>,
    number: u64,
    changes: watch::Receiver<()>,
    /// Cancelled once the job has its resources.
    pub(crate) started: CancellationToken,
}

/// While it lasts, no later job takes the resources of its job, even if some of that one's sites are away.
pub(crate) struct KeptAhead {
    line: Arc<Line>,
    number: u64,
}

impl Drop for KeptAhead {
    fn drop(&mut self) {
        self.line.keep_ahead(self.number, false);
    }
}

/// When a job may start its workflow's script. That takes memory, and then only waits while the job is queued.
pub(crate) struct ScriptTurn {
    line: Arc<Line>,
    number: u64,
}

impl ScriptTurn {
    /// More scripts than can be running, so that some jobs can be shown to the sites for approval meanwhile.
    const AHEAD_OF_TURN: usize = 16;

    pub(crate) async fn wait(&self) {
        let mut changes = self.line.changes.subscribe();
        let is_turn = || {
            let state = self.line.state.lock();
            let earlier = state.jobs.range(..self.number);
            let scripts = earlier.filter(|(_, job)| job.has_script).count();
            scripts < self.line.most_running + Self::AHEAD_OF_TURN
        };
        while !is_turn() {
            _ = changes.changed().await; // the line, which has the sender, lives as long as this
        }
    }
}

impl Place {
    pub(crate) fn script_turn(&self) -> ScriptTurn {
        ScriptTurn {
            line: self.line.clone(),
            number: self.number,
        }
    }

    pub(crate) fn keep_ahead(&self) -> KeptAhead {
        self.line.keep_ahead(self.number, true);
        KeptAhead {
            line: self.line.clone(),
            number: self.number,
        }
    }

    pub(super) fn claim(&self, claim: Claim) {
        let mut state = self.line.state.lock();
        let Some(job) = state.jobs.get_mut(&self.number) else {
            return;
        };
        if job.claim != claim {
            job.claim = claim;
            job.has_turn = false;
            if job.is_running() {
                self.started.cancel();
            }
            self.line.changes.send_replace(());
        }
    }

    /// Takes the job's turn, or says what that waits for.
    pub(super) fn take_turn(&mut self) -> Result<(), String> {
        self.changes.mark_unchanged();
        let mut state = self.line.state.lock();
        let obstacle = state.obstacle(self.number, self.line.most_running);
        let turn = obstacle.map_or(Ok(()), Err);
        if let Some(job) = state.jobs.get_mut(&self.number)
            && std::mem::replace(&mut job.has_turn, turn.is_ok())
            && turn.is_err()
        {
            self.line.changes.send_replace(());
        }
        turn
    }

    /// Whether sites are to hold resources for the job.
    pub(super) fn may_reserve(&self) -> bool {
        let state = self.line.state.lock();
        let job = state.jobs.get(&self.number);
        job.is_some_and(|job| job.has_turn || job.is_running())
    }

    /// Waits until [`take_turn`](Self::take_turn) may have another answer. Cancel-safe.
    pub(super) async fn changed(&mut self) {
        _ = self.changes.changed().await; // the line, which has the sender, lives as long as this
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.line.state.lock().jobs.remove(&self.number);
        self.line.changes.send_replace(());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line_with(present: &str, most_running: u64) -> Arc<Line> {
        let line = Line::new(most_running);
        for site in present.chars() {
            line.note_presence(&site.to_string(), true);
        }
        line
    }

    fn join(line: &Arc<Line>, name: &str, sites: &str, gpus: f64) -> Place {
        let job = JobSpec {
            sites: sites.chars().map(String::from).collect(),
            resources: [("gpu".into(), gpus)].into(),
            ..JobSpec::default()
        };
        line.join(name, &job)
    }

    fn running(lost: &str) -> Claim {
        let lost = lost.chars().map(String::from).collect();
        Claim::Running { lost }
    }

    #[test]
    fn a_job_waits_only_behind_one_that_wants_the_same_and_could_start() {
        let line = line_with("abc", 64);
        let _absent = join(&line, "absent", "ax", 1.0);
        let unapproved = join(&line, "unapproved", "ab", 1.0);
        unapproved.claim(Claim::Approval);
        let mut first = join(&line, "first", "ab", 2.0);
        let mut second = join(&line, "second", "bc", 1.0);
        let mut elsewhere = join(&line, "elsewhere", "c", 1.0);
        let mut frugal = join(&line, "frugal", "abc", 0.0);
        let behind_first = Err("its turn, after the job first".into());
        assert_eq!(second.take_turn(), behind_first);
        for job in [&mut first, &mut elsewhere, &mut frugal] {
            assert_eq!(job.take_turn(), Ok(()));
        }
        first.claim(running(""));
        assert_eq!(second.take_turn(), Ok(()));
        first.claim(running("b"));
        assert_eq!(second.take_turn(), behind_first);
        assert!(first.may_reserve() && !second.may_reserve());
        line.note_presence("b", false);
        assert_eq!(second.take_turn(), Ok(()));
    }

    #[test]
    fn no_more_jobs_run_than_the_limit_and_those_in_order() {
        let line = line_with("a", 1);
        let [mut first, mut second, mut third] =
            ["1", "2", "3"].map(|name| join(&line, name, "a", 0.0));
        assert_eq!(first.take_turn(), Ok(()));
        assert!(second.take_turn().unwrap_err().contains("running=1"));
        drop(first);
        assert!(third.take_turn().is_err());
        assert_eq!(second.take_turn(), Ok(()));
    }

    #[test]
    fn a_job_that_is_kept_ahead_loses_nothing_while_its_sites_come_back() {
        let line = line_with("a", 64);
        let interrupted = join(&line, "interrupted", "ab", 1.0);
        let kept = interrupted.keep_ahead();
        let mut queued = join(&line, "queued", "a", 1.0);
        assert!(queued.take_turn().is_err());
        drop(kept);
        assert_eq!(queued.take_turn(), Ok(()));
    }
}
