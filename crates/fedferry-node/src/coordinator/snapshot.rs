//! How a running job stands. The terminal, `status`, the page and Prometheus all show this and nothing else.

use serde::{Deserialize, Serialize};

use super::scores;
use crate::support::{counted, span};
use crate::ui::printable;

/// How many sites a sentence names.
const NAMED: usize = 8;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub(super) job: String,
    pub(super) phase: Phase,
    /// The round that the present step belongs to, if a step is open.
    pub(super) round: Option<u64>,
    pub(super) rounds: u64,
    pub(super) rounds_done: u64,
    /// How long the present step has taken so far, and how long such a step usually takes.
    pub(super) step_seconds: Option<f64>,
    pub(super) usual_seconds: Option<f64>,
    pub(super) seconds_left: Option<f64>,
    pub(super) sites: Vec<SiteStatus>,
    pub(super) best: Option<BestRound>,
    /// Of the models of finished steps.
    pub(super) sent_bytes: u64,
    pub(super) received_bytes: u64,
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
    Finishing,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct BestRound {
    pub(super) round: u64,
    pub(super) metric: String,
    pub(super) value: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct SiteStatus {
    pub(super) name: String,
    pub(super) state: SiteState,
    pub(super) cause: Option<String>,
    /// Of a transfer.
    pub(super) percent: Option<u8>,
    /// How long it has been receiving, at work or sending.
    pub(super) seconds: Option<f64>,
    /// Whether the job is waiting for it.
    pub(super) awaited: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum SiteState {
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
    Sending,
    Done,
    /// It was not drawn for this round.
    Idle,
    Failed,
    Ended,
}

impl SiteState {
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
    pub(super) fn describe(&self) -> String {
        let state = self.state.words();
        let doing = match (self.percent, self.seconds) {
            (Some(percent), _) => format!("{state} {percent}%"),
            (None, Some(seconds)) => format!("{state} for {}", span(seconds)),
            (None, None) => state.into(),
        };
        match &self.cause {
            Some(cause) => format!("{doing}: {}", printable(cause)),
            None => doing,
        }
    }
}

impl Snapshot {
    /// Such as `round 3 (4 of 10): training for 42 s, about 5 min left`.
    pub(super) fn headline(&self) -> String {
        let doing = match self.phase {
            Phase::Starting => "waiting for the sites to start",
            Phase::Training => "training",
            Phase::Aggregating => "aggregating the results",
            Phase::Evaluating => "evaluating",
            Phase::Delivering => "delivering the final model",
            Phase::Finishing => "finishing",
        };
        let mut line = match self.round.filter(|_| self.rounds > 0) {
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
            line += &format!(" for {}", span(seconds));
        }
        if self.is_slower_than_usual() {
            line += ", which is longer than usual";
        }
        // A step that is overdue may take any time.
        if let Some(seconds) = self.seconds_left.filter(|_| !self.is_slower_than_usual()) {
            line += &format!("; about {} left", span(seconds));
        }
        line
    }

    /// Whether the step has taken half as long again as usual, and some seconds more.
    pub(super) fn is_slower_than_usual(&self) -> bool {
        self.step_seconds
            .zip(self.usual_seconds)
            .is_some_and(|(taken, usual)| taken > 1.5 * usual + 5.0)
    }

    /// The sites that it waits for, each with what it is doing.
    pub(super) fn awaited(&self) -> Option<String> {
        let awaited: Vec<_> = self.sites.iter().filter(|site| site.awaited).collect();
        let mut named: Vec<_> = awaited
            .iter()
            .take(NAMED)
            .map(|site| format!("{} ({})", site.name, site.describe()))
            .collect();
        if awaited.len() > NAMED {
            named.push(format!("and {} more", awaited.len() - NAMED));
        }
        (!named.is_empty()).then(|| named.join(", "))
    }

    /// For a terminal. If there are more than `most_sites`, those that it waits for come first.
    pub(super) fn lines(&self, most_sites: usize) -> Vec<String> {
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
