//! What the machine wants done.

use std::time::Duration;

use super::Notice;
use crate::coordinator::plan::Step;

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Action {
    /// To be answered by one `Replied`. A site is given one command at a time.
    Command {
        site: String,
        command: Command,
    },
    /// A site is starting afresh or repeats a task, and will log the metrics of this round and later ones again.
    ForgetMetrics {
        site: String,
        from_round: u64,
    },
    Open(Step),
    /// Answers a site that asks for a task with the open step's, and sends it the model.
    Assign {
        site: String,
    },
    /// Answers a site that asks for a task that the job has no more for it.
    Dismiss {
        site: String,
    },
    /// The result that has just been reported is the site's one answer in this step.
    Accept {
        site: String,
    },
    /// Stops any model that is on its way to a site.
    CancelSend {
        site: String,
    },
    /// Opens the round's second step, whose task is the roster of these sites' announcements.
    Mask {
        sites: Vec<String>,
    },
    /// Combines these sites' answers. To be answered by `Averaged` or `UpdateRefused`.
    Average {
        sites: Vec<String>,
    },
    /// Records the average as the step's outcome. To be answered by `Committed`.
    Commit {
        sites: Vec<String>,
    },
    /// Writes the last checkpoint as the model. To be answered by `Published`.
    Publish,
    Say(Notice),
    /// The last action.
    End(Result<(), Failure>),
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Command {
    Reserve,
    /// Sends the app, and renews the hold, which a slow deploy may outlast.
    Deploy,
    Start {
        token: String,
    },
    Release {
        token: String,
    },
    Abort,
}

/// Why a job has stopped short. Each of `sites` is a site's name and its cause.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub(crate) enum Failure {
    #[error("too few sites have what [resources] asks for; ask for less, or add to the sites' local/resources.json\n{}", sites.join("\n"))]
    NoResources { sites: Vec<String> },
    #[error("the job could not start at {}", sites.join("\nand at "))]
    NotStarted { sites: Vec<String> },
    #[error("{step} failed: {}", sites.join("\n"))]
    TooFewResults { step: Step, sites: Vec<String> },
    #[error("{step} failed: its deadline of {deadline:?} has passed, and it lacks {}", sites.join("\nand "))]
    PastDeadline {
        step: Step,
        deadline: Duration,
        sites: Vec<String>,
    },
    #[error("{step} failed: the weights add up to 0; at least one must be above 0")]
    NoWeight { step: Step },
    #[error(
        "{step} failed: secure aggregation needs 3 sites with a weight above 0, and it has {count}"
    )]
    TooFewWeights { step: Step, count: usize },
    /// The coordinator's own cause, during a step.
    #[error("{step} failed: {cause}")]
    Step { step: Step, cause: String },
    /// The coordinator's own cause, before or after the rounds.
    #[error("{cause}")]
    Stopped { cause: String },
}
