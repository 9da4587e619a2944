//! What the machine is told of sites, what it wants done, and what it tells the user.

use std::time::Duration;

use fedferry_admin::Refusal;

#[derive(Debug, Clone)]
pub(crate) enum SiteEvent {
    /// It has been given a new token.
    Registered,
    /// `instance` changes when the site is restarted.
    Heartbeat {
        instance: String,
    },
    LinkLost,
    Quit,
    /// Its process has ended, and nothing will start it again.
    Gone {
        cause: String,
    },
    /// It may not take part with the certificate that it has.
    Barred {
        cause: String,
    },
    /// Its answer to the latest command.
    Replied(CommandOutcome),
    AskedForTask,
    /// It trains no more in this job, since its privacy budget is spent.
    Withdrawn {
        cause: String,
    },
    JobDone,
    /// The job has failed there, as when its trainer crashes.
    JobFailed {
        cause: String,
    },
    /// The site has ended the job through no fault of the job's, as when it is stopped.
    JobLost {
        cause: String,
    },
}

#[derive(Debug, Clone)]
pub(crate) enum CommandOutcome {
    /// The site holds the job's resources under this token.
    Held {
        token: String,
    },
    Done,
    /// The job that was to be aborted did not run there, so no report of its end will come.
    NotRunning,
    Refused(Refusal),
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Action {
    /// To be answered by one `Replied`. A site is given one command at a time.
    Command {
        site: String,
        command: Command,
    },
    /// A site is starting afresh or repeats a task, and will log again what it has logged after the present exchange.
    /// Unless it `is_done` with that one, that goes for the present one too.
    ForgetMetrics {
        site: String,
        is_done: bool,
    },
    /// Answers a site that asks for a task with the open exchange's request.
    Assign {
        site: String,
    },
    /// Answers a site that asks for a task that the job has no more for it.
    Dismiss {
        site: String,
    },
    /// Stops whatever of a request is still on its way to a site.
    CancelSend {
        site: String,
    },
    Say(Notice),
    /// The last action.
    End(Result<(), JobError>),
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
pub(crate) enum JobError {
    #[error("too few sites have what [resources] asks for; ask for less, or add to the sites' local/resources.json\n{}", sites.join("\n"))]
    NoResources { sites: Vec<String> },
    #[error("the job could not start at {}", sites.join("\nand at "))]
    NotStarted { sites: Vec<String> },
    #[error("{exchange} failed: {cause}")]
    Exchange { exchange: String, cause: String },
    /// The coordinator's own cause, before or after the exchanges.
    #[error("{cause}")]
    Stopped { cause: String },
}

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub(crate) enum Notice {
    #[error("waiting for {} to join", sites.join(", "))]
    WaitingToJoin { sites: Vec<String> },
    #[error("going on without {}, which did not join", sites.join(", "))]
    DidNotJoin { sites: Vec<String> },
    #[error("waiting for resources: {}", sites.join("\n"))]
    WaitingForResources { sites: Vec<String> },
    #[error("{site} is waiting for approval: {cause}")]
    AwaitsApproval { site: String, cause: String },
    #[error("going on without {site}: {cause}")]
    GoingOnWithout { site: String, cause: String },
    #[error("{site} has started its trainer")]
    Started { site: String },
    #[error("{site} cannot join yet: {cause}; next attempt in {pause:?}")]
    CannotJoinYet {
        site: String,
        cause: String,
        pause: Duration,
    },
    #[error("the link to {site} is down; waiting up to {limit:?} for it")]
    LinkDown { site: String, limit: Duration },
    #[error("{site} has left the job: {cause}")]
    Left { site: String, cause: String },
    #[error("the trainer of {site} is started again ({number} of {limit}), since {cause}")]
    Restarting {
        site: String,
        cause: String,
        number: u32,
        limit: u32,
    },
    #[error("{exchange} lacks {site}: {cause}; waiting up to {limit:.0?} for it to come back")]
    WaitingForAbsent {
        exchange: String,
        site: String,
        cause: String,
        limit: Duration,
    },
    #[error("the update of {site} is refused; waiting for other sites")]
    ResultRefused { site: String },
    #[error("left out {site}: {cause}")]
    LeftOut { site: String, cause: String },
    #[error("{site} is still busy with {exchange}, which is over; its trainer is ended")]
    StillBusy { site: String, exchange: String },
    #[error("{site} has ended its trainer and freed its lease")]
    Ended { site: String },
    #[error("{site}: {cause}")]
    EndedBadly { site: String, cause: String },
    #[error("{site} has not said that its trainer has ended")]
    NoWordOfEnd { site: String },
    #[error("cannot abort the job at {site}: {cause}")]
    CannotAbort { site: String, cause: String },
}

impl Notice {
    pub(crate) fn is_warning(&self) -> bool {
        !matches!(
            self,
            Self::WaitingToJoin { .. }
                | Self::WaitingForResources { .. }
                | Self::AwaitsApproval { .. }
                | Self::Started { .. }
                | Self::Ended { .. }
        )
    }
}
