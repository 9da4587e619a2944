//! What the machine tells the user.

use std::time::Duration;

use crate::coordinator::plan::Step;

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
    #[error("{step} lacks {site}: {cause}; waiting up to {limit:.0?} for it to come back")]
    WaitingForAbsent {
        step: Step,
        site: String,
        cause: String,
        limit: Duration,
    },
    #[error("the update of {site} is refused; waiting for other sites")]
    UpdateRefused { site: String },
    #[error(
        "{step} has lost {site} after its roster was sent, and is repeated with the same sites and their stored updates"
    )]
    Repeating { step: Step, site: String },
    #[error("left out {site}: {cause}")]
    LeftOut { site: String, cause: String },
    #[error("{site} is still busy with {step}, which is over; its trainer is ended")]
    StillBusy { site: String, step: Step },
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
