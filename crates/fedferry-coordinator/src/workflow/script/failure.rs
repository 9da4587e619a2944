//! Why a script's call is not answered.

use std::collections::BTreeMap;

use fedferry_tensor::Error;
use serde::{Deserialize, Serialize};

use crate::job::steps::TooFew;

pub(super) type Outcome<T> = Result<T, Failure>;

pub(super) enum Failure {
    /// The script may catch this and go on.
    Caught(Refusal),
    /// The job ends, whatever the script does.
    Fatal(anyhow::Error),
}

/// The journal has these too.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Refusal {
    /// The call makes no sense, and would make none the next time.
    Invalid(String),
    TooFew {
        cause: String,
        failures: BTreeMap<String, String>,
    },
}

impl Failure {
    pub(super) fn invalid(cause: impl std::fmt::Display) -> Self {
        Self::Caught(Refusal::Invalid(format!("{cause:#}")))
    }
}

/// Refuses the call unless it `holds`.
pub(super) fn require(holds: bool, cause: impl FnOnce() -> String) -> Outcome<()> {
    match holds {
        true => Ok(()),
        false => Err(Failure::invalid(cause())),
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Caught(refusal)
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        match error.downcast() {
            Ok(TooFew {
                cause, failures, ..
            }) => Self::Caught(Refusal::TooFew { cause, failures }),
            Err(error) => Self::Fatal(error),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Invalid(_) | Error::Refused { .. } => Self::invalid(error),
            _ => Self::Fatal(error.into()),
        }
    }
}
