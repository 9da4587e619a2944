//! How a running job stands. The terminal, `status`, the page and Prometheus all show this and nothing else.

use std::fmt;

use fedferry_job::proto::outcome::before_quoted_log;
use fedferry_job::support::{counted, duration, printable};
use serde::{Deserialize, Serialize};

use super::scores;

/// How many sites a sentence names.
const NAMED: usize = 8;
const MAX_CAUSE: usize = 4000;

/// What people are told of a step.
#[derive(Debug, Clone)]
pub(crate) struct Label {
    /// Such as `round 3`.
    pub name: String,
    /// Trainers get it with the task, and their metrics stand under it.
    pub round: u64,
    pub work: Work,
}

/// What the sites do in a step.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Work {
    Training,
    /// What they have trained in an earlier exchange.
    Sending,
    Evaluating,
    Saving,
    Analysing,
}

impl Label {
    pub(super) fn phase(&self, is_collecting: bool) -> Phase {
        match self.work {
            Work::Training if is_collecting => Phase::Training,
            Work::Training | Work::Sending => Phase::Aggregating,
            Work::Evaluating => Phase::Evaluating,
            Work::Saving => Phase::Delivering,
            Work::Analysing => Phase::Analysing,
        }
    }

    pub(super) fn activity(&self) -> SiteActivity {
        match self.work {
            Work::Training => SiteActivity::Training,
            Work::Sending => SiteActivity::Sending,
            Work::Evaluating => SiteActivity::Evaluating,
            Work::Saving => SiteActivity::Saving,
            Work::Analysing => SiteActivity::Analysing,
        }
    }

    pub(super) fn result_noun(&self) -> &'static str {
        match self.work {
            Work::Training | Work::Sending => "update",
            Work::Evaluating | Work::Saving | Work::Analysing => "answer",
        }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Snapshot {
    pub(crate) job: String,
    pub(crate) phase: Phase,
    /// The round that the present step belongs to, if a step is open.
    pub(crate) round: Option<u64>,
    pub(crate) rounds: u64,
    pub(crate) rounds_done: u64,
    /// How long the present step has taken so far, and how long such a step usually takes.
    pub(crate) step_seconds: Option<f64>,
    pub(crate) usual_seconds: Option<f64>,
    pub(crate) seconds_left: Option<f64>,
    pub(crate) sites: Vec<SiteStatus>,
    /// What its turn for resources waits for, if other jobs come first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) behind: Option<String>,
    pub(crate) best: Option<BestRound>,
    /// Of the models of finished steps.
    pub(crate) sent_bytes: u64,
    pub(crate) received_bytes: u64,
    #[serde(default)]
    pub(crate) resumed: Option<Resumed>,
    /// Why it has failed or was stopped.
    #[serde(default)]
    pub(crate) error: Option<String>,
    /// The path of its report, once that is written on this machine.
    #[serde(default)]
    pub(crate) report: Option<String>,
}

/// How a job has gone on from an earlier attempt.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Resumed {
    pub(crate) rounds_done: u64,
    /// Why that had ended.
    pub(crate) cause: String,
}

/// How often a site's trainer has been started again.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Restarted {
    pub(crate) times: u32,
    /// Of the latest time.
    pub(crate) cause: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Phase {
    #[default]
    Starting,
    Training,
    Aggregating,
    Evaluating,
    Delivering,
    Analysing,
    Finishing,
    Finished,
    Failed,
    Stopped,
}

impl Phase {
    pub(crate) fn is_end(self) -> bool {
        matches!(self, Self::Finished | Self::Failed | Self::Stopped)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct BestRound {
    pub(crate) round: u64,
    pub(crate) metric: String,
    pub(crate) value: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct SiteStatus {
    pub(crate) name: String,
    pub(crate) state: SiteActivity,
    pub(crate) cause: Option<String>,
    /// Of a transfer.
    pub(crate) percent: Option<u8>,
    /// How long it has been receiving, at work or sending.
    pub(crate) seconds: Option<f64>,
    /// Whether the job is waiting for it.
    pub(crate) awaited: bool,
    #[serde(default)]
    pub(crate) restarted: Option<Restarted>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum SiteActivity {
    Away,
    /// It has joined, and the job has yet to start.
    Ready,
    WaitingForResources,
    WaitingForApproval,
    Starting,
    /// Its trainer waits for a compute node.
    Queued,
    Receiving,
    Training,
    Evaluating,
    /// The final model, with its local tensors.
    Saving,
    Analysing,
    Sending,
    Done,
    /// It was not drawn for this round.
    Idle,
    Failed,
    Ended,
}

impl SiteActivity {
    fn words(self) -> &'static str {
        match self {
            Self::Away => "away",
            Self::Ready => "ready",
            Self::WaitingForResources => "waiting for resources",
            Self::WaitingForApproval => "waiting for approval",
            Self::Starting => "starting",
            Self::Queued => "in Slurm's queue",
            Self::Receiving => "receiving",
            Self::Training => "training",
            Self::Evaluating => "evaluating",
            Self::Saving => "saving the final model",
            Self::Analysing => "analysing",
            Self::Sending => "sending",
            Self::Done => "done",
            Self::Idle => "not drawn for this round",
            Self::Failed => "failed",
            Self::Ended => "ended",
        }
    }
}

impl SiteStatus {
    /// Such as `receiving 40%`, `training for 3 min` or `away: it has shut down`.
    pub(crate) fn describe(&self) -> String {
        let state = self.state.words();
        let doing = match (self.percent, self.seconds) {
            (Some(percent), _) => format!("{state} {percent}%"),
            (None, Some(seconds)) => format!("{state} for {}", duration(seconds)),
            (None, None) => state.into(),
        };
        match &self.cause {
            Some(cause) => format!("{doing}: {}", printable(cause)),
            None => doing,
        }
    }
}

impl Snapshot {
    /// Whether it runs, or else how it has ended.
    pub(crate) fn state(&self) -> &'static str {
        match self.phase {
            Phase::Finished => "finished",
            Phase::Failed => "failed",
            Phase::Stopped => "stopped",
            _ => "running",
        }
    }

    /// As users get it.
    pub(crate) fn to_json(&self) -> serde_json::Value {
        let mut json = serde_json::json!(self);
        json["state"] = self.state().into();
        json
    }

    /// Makes it that of a job which has ended in `phase`. What a trainer has printed is left out of the `cause`.
    pub(crate) fn end(&mut self, phase: Phase, cause: Option<&str>) {
        let cause = cause.map(|cause| before_quoted_log(cause).unwrap_or(cause));
        self.error = cause.map(|cause| format!("{:.MAX_CAUSE$}", cause.trim_end()));
        self.phase = phase;
        self.round = None;
        self.behind = None;
        self.step_seconds = None;
        self.usual_seconds = None;
        self.seconds_left = None;
        for site in &mut self.sites {
            site.awaited = false;
            if !matches!(site.state, SiteActivity::Away | SiteActivity::Failed) {
                (site.state, site.cause) = (SiteActivity::Ended, None);
                (site.percent, site.seconds) = (None, None);
            }
        }
    }

    /// A sentence on each time that the job or a trainer has begun again.
    pub(crate) fn interruptions(&self) -> Vec<String> {
        let of_job = self.resumed.iter().map(|it| {
            let rounds = counted(it.rounds_done, "round");
            format!(
                "The job was resumed after {rounds}. Its earlier end: {}",
                it.cause
            )
        });
        let of_sites = self.sites.iter().filter_map(|site| {
            let Restarted { times, cause } = site.restarted.as_ref()?;
            let times = counted(times, "time");
            Some(format!(
                "The trainer of {} was restarted {times}. The latest cause: {cause}",
                site.name
            ))
        });
        of_job.chain(of_sites).map(|it| printable(&it)).collect()
    }

    /// Such as `round 3 (4 of 10): training for 42 s, about 5 min left`.
    pub(crate) fn headline(&self) -> String {
        if let Some(behind) = &self.behind {
            return format!("waiting for {}", printable(behind));
        }
        let doing = match self.phase {
            Phase::Starting => "waiting for the sites to start",
            Phase::Training => "training",
            Phase::Aggregating => "aggregating the results",
            Phase::Evaluating => "evaluating",
            Phase::Delivering => "delivering the final model",
            Phase::Analysing => "analysing",
            Phase::Finishing => "finishing",
            Phase::Finished => "finished",
            Phase::Failed => "failed",
            Phase::Stopped => "stopped",
        };
        let mut line = match self.round.filter(|round| *round < self.rounds) {
            Some(round) => format!(
                "round {round} ({} of {}): {doing}",
                round.saturating_add(1),
                self.rounds
            ),
            None if self.rounds_done > 0 => {
                format!("{doing}, after {}", counted(self.rounds_done, "round"))
            }
            None => doing.into(),
        };
        if let Some(seconds) = self
            .step_seconds
            .filter(|_| self.phase != Phase::Aggregating)
        {
            line += &format!(" for {}", duration(seconds));
        }
        if self.is_slower_than_usual() {
            line += ", which is longer than usual";
        }
        // A step that is overdue may take any time.
        if let Some(seconds) = self.seconds_left.filter(|_| !self.is_slower_than_usual()) {
            line += &format!("; about {} left", duration(seconds));
        }
        line
    }

    /// Whether the step has taken half as long again as usual, and some seconds more.
    pub(crate) fn is_slower_than_usual(&self) -> bool {
        self.step_seconds
            .zip(self.usual_seconds)
            .is_some_and(|(taken, usual)| taken > 1.5 * usual + 5.0)
    }

    /// The sites that it waits for, each with what it is doing.
    pub(crate) fn awaited(&self) -> Option<String> {
        named(self.sites.iter().filter(|site| site.awaited))
    }

    /// What it waits for, other than its sites' work. A site's cause may quote the job's settings.
    pub(crate) fn waiting(&self, with_causes: bool) -> Option<String> {
        let is_in_the_way = |site: &&SiteStatus| match site.state {
            SiteActivity::Away | SiteActivity::WaitingForApproval | SiteActivity::Queued => {
                site.awaited
            }
            SiteActivity::WaitingForResources => site.awaited && self.behind.is_none(),
            _ => false,
        };
        let mut sites: Vec<_> = self.sites.iter().filter(is_in_the_way).cloned().collect();
        for site in &mut sites {
            site.cause.take_if(|_| !with_causes);
        }
        named(sites.iter()).or(self.behind.clone())
    }

    /// For a terminal. If there are more than `most_sites`, those that it waits for come first.
    pub fn lines(&self, most_sites: usize) -> Vec<String> {
        let mut lines = vec![format!("{}, {}", printable(&self.job), self.headline())];
        let mut sites: Vec<_> = self.sites.iter().collect();
        if sites.len() > most_sites {
            sites.sort_by_key(|site| (!site.awaited, site.cause.is_none()));
            sites.truncate(most_sites);
        }
        let width = sites.iter().map(|site| site.name.len()).max().unwrap_or(0);
        lines.extend(
            sites
                .iter()
                .map(|site| format!("  {:width$}  {}", site.name, site.describe())),
        );
        if self.sites.len() > sites.len() {
            lines.push(format!("  and {} more", self.sites.len() - sites.len()));
        }
        if let Some(BestRound {
            round,
            metric,
            value,
        }) = &self.best
        {
            lines.push(format!(
                "  best so far: round {round}, with {} {}",
                printable(metric),
                scores::rounded(*value)
            ));
        }
        lines
    }
}

/// The first few of `sites`, each with what it is doing.
fn named<'a>(mut sites: impl Iterator<Item = &'a SiteStatus>) -> Option<String> {
    let describe = |site: &SiteStatus| format!("{} ({})", site.name, site.describe());
    let mut named: Vec<_> = sites.by_ref().take(NAMED).map(describe).collect();
    let rest = sites.count();
    if rest > 0 {
        named.push(format!("and {rest} more"));
    }
    (!named.is_empty()).then(|| named.join(", "))
}
