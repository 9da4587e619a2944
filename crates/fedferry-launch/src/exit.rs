//! How a job's first process has ended.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Exit {
    Status(i32),
    Signal(i32),
    /// In words that follow "the trainer", such as "was pre-empted by Slurm".
    Told(String),
    Unknown,
}

impl Exit {
    pub fn code(&self) -> Option<i32> {
        match self {
            Self::Status(code) => Some(*code),
            _ => None,
        }
    }

    pub fn is_success(&self) -> bool {
        self.code() == Some(0)
    }
}

impl From<ExitStatus> for Exit {
    fn from(status: ExitStatus) -> Self {
        let by_signal = status.signal().map_or(Self::Unknown, Self::Signal);
        status.code().map_or(by_signal, Self::Status)
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(code) => write!(f, "exited with status {code}"),
            Self::Signal(9) => {
                f.write_str("was killed by signal 9 (SIGKILL), perhaps for lack of memory")
            }
            Self::Signal(signal) => write!(f, "was killed by signal {signal}"),
            Self::Told(words) => f.write_str(words),
            Self::Unknown => f.write_str("ended in an unknown way"),
        }
    }
}
