//! What the machine is told.

use std::collections::BTreeSet;

use fedferry_admin::Refusal;

use crate::coordinator::plan::{Progress, Step};

#[derive(Debug, Clone)]
pub(crate) enum Event {
    /// A deadline may have passed.
    Tick,
    Site {
        site: String,
        event: SiteEvent,
    },
    /// A site's answer to a step's task.
    Result {
        site: String,
        step: Step,
        update: Update,
    },
    /// Averaging has given up, since it cannot use this site's update.
    UpdateRefused {
        site: String,
        cause: String,
    },
    Averaged,
    /// The step is on disk, and the job has come this far.
    Committed(Progress),
    Published,
    /// The coordinator cannot go on, for a cause of its own such as Ctrl-C or a full disk.
    Stop {
        cause: String,
    },
}

#[derive(Debug, Clone)]
pub(crate) enum Update {
    /// Its tensors are whole and on disk, or its scores are those that are needed.
    Stored {
        weight: Option<f64>,
    },
    /// It keeps its update for the roster. If it is `bound_to` any sites, it adds to a sum of just those.
    Announced {
        weight: Option<f64>,
        bound_to: BTreeSet<String>,
    },
    Unusable {
        cause: String,
    },
}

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
    Replied(Reply),
    AskedForTask,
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
pub(crate) enum Reply {
    /// The site holds the job's resources under this token.
    Held {
        token: String,
    },
    Done,
    /// The job that was to be aborted did not run there, so no report of its end will come.
    NotRunning,
    Refused(Refusal),
}
