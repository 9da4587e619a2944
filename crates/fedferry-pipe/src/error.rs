use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

/// Why a pipe could not do what was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A trainer was started by hand.
    #[error(
        "this program is a trainer and must be started by a site: name it under `trainer` in a job file, and start that with `fedferry run`"
    )]
    NotInJob,
    /// So was a workflow.
    #[error(
        "this program is a workflow and must be started by a coordinator: name it under `workflow` in a job file, and start that with `fedferry run`"
    )]
    NotAWorkflow,
    /// A trainer has asked for a dataset that its job does not list.
    #[error("the job does not list the dataset {0:?}; put that into datasets in its job file")]
    UnlistedDataset(String),
    /// A charge would pass a dataset's privacy budget, so nothing was charged.
    #[error("{0}")]
    BudgetSpent(String),
    /// The coordinator does not do what its workflow has called for, or a site what its trainer has.
    #[error("{0}")]
    Refused(String),
    /// A workflow has asked for a new norm or product amid its finished steps, whose models are no longer on disk. It
    /// can go on if it only meant to log that.
    #[error("{0}")]
    ModelIsGone(String),
    /// A workflow's step has closed without enough answers.
    #[error("{cause}")]
    #[non_exhaustive]
    TooFewAnswers {
        /// Which step it was, and why.
        cause: String,
        /// The sites that were asked and have not answered, each with the cause.
        failures: BTreeMap<String, String>,
    },
    /// The socket or folder could not be made or reached.
    #[error("cannot open the pipe {}: {cause}", path.display())]
    #[non_exhaustive]
    Open {
        /// Its path.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The other end has closed the pipe, or fallen silent.
    #[error("the other end of the pipe is gone: {0}")]
    Gone(String),
    /// The other end gave up on the job.
    #[error("the job was aborted: {0}")]
    Aborted(String),
    /// A message is malformed or too large.
    #[error("bad pipe message: {0}")]
    Malformed(String),
    /// The site is of another release.
    #[error(transparent)]
    Protocol(fedferry_core::OtherProtocol),
    /// The other end is alive, but what was awaited has not come yet.
    #[error("nothing came within {0:?}")]
    TimedOut(Duration),
    /// A value does not fit its data type.
    #[error("cannot log {tag:?}: {cause}")]
    #[non_exhaustive]
    Metric {
        /// The metric's tag.
        tag: String,
        /// What is wrong with it.
        cause: String,
    },
    /// The file of the job's settings could not be read.
    #[error("cannot read the job's settings: {0}")]
    Config(io::Error),
    /// A writer of metrics failed.
    #[error("cannot write the metrics: {0}")]
    Write(io::Error),
}

impl Error {
    pub(crate) fn closed() -> Self {
        Self::Gone("it closed the pipe".into())
    }

    pub(crate) fn silent(silence: Duration) -> Self {
        Self::Gone(format!("it was silent for {silence:?}"))
    }
}

impl From<fedferry_core::Error> for Error {
    fn from(error: fedferry_core::Error) -> Self {
        Self::Malformed(error.to_string())
    }
}
