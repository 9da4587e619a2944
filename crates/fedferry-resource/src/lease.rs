//! What the manager says about leases.

use std::fmt;
use std::time::Duration;

use uuid::Uuid;

use crate::pool::listed;
use crate::{Misfit, Requirement, Share};

/// Names one lease, from its check until it is freed.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token(String);

impl Token {
    pub(crate) fn random() -> Self {
        Self(Uuid::new_v4().to_string())
    }

    /// The text that travels to the server and back.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<&str> for Token {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

/// One job's hold or allocation, at the time of a report.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Lease {
    /// Its token.
    pub token: Token,
    /// The job that has it.
    pub job: String,
    /// What it has.
    pub shares: Vec<Share>,
    /// How long the hold still lasts. An allocation has no end, and so `None`.
    pub expires_in: Option<Duration>,
}

/// Everything that a manager has, at one moment.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Report {
    /// What nobody has.
    pub free: Vec<Share>,
    /// Who has the rest, sorted by job.
    pub leases: Vec<Lease>,
}

/// Why a check failed.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Refusal {
    /// Whether waiting would help.
    pub cause: Misfit,
    /// What was asked.
    pub asked: Requirement,
    /// What is free, and who holds the rest.
    pub report: Report,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (asked: {}; free: {}", self.cause, self.asked, listed(&self.report.free))?;
        let mut holders = self.report.leases.iter().filter(|lease| !lease.shares.is_empty()).peekable();
        if holders.peek().is_some() {
            write!(
                f,
                "; {}",
                listed(holders.map(|lease| format!("job {} holds {}", lease.job, listed(&lease.shares))))
            )?;
        }
        f.write_str(")")
    }
}

impl std::error::Error for Refusal {}

/// Why a token could not be used.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum LeaseError {
    /// It names no lease.
    #[error("the token is unknown, or its lease has expired or ended; check the resources again")]
    Unknown,
    /// It was given to another job.
    #[error("the token belongs to job {0}")]
    OtherJob(String),
    /// It was given for other amounts.
    #[error("the token was given for {0}; ask for the same, or check the resources again")]
    OtherAmounts(Requirement),
    /// Its job has started.
    #[error("the lease is allocated to a running job")]
    Allocated,
    /// Its job has not started.
    #[error("the lease is only a hold; cancel it instead")]
    NotAllocated,
}
