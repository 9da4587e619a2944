use std::path::{Path, PathBuf};

/// Why a model could not be read, written, averaged or moved.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields are")]
pub enum Error {
    /// A file is missing, unreadable, or not a model.
    #[error("cannot read the model {}: {cause}", path.display())]
    #[non_exhaustive]
    Read { path: PathBuf, cause: String },
    /// A file could not be written. Whatever had that name before is untouched.
    #[error("cannot write {}: {cause}", path.display())]
    #[non_exhaustive]
    Write { path: PathBuf, cause: String },
    /// A layout or an argument makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// One input of an average cannot be used. The others may still be averaged without it.
    #[error("{input} is refused: {cause}")]
    #[non_exhaustive]
    Refused { input: String, cause: String },
    /// The caller asked to stop.
    #[error("the work was cancelled")]
    Cancelled,
    /// What a peer sent is not what it announced.
    #[error("the transfer is damaged: {0}")]
    Damaged(String),
    /// The network failed, or the peer refused.
    #[cfg(feature = "net")]
    #[error(transparent)]
    Net(#[from] fedferry_net::Error),
}

impl Error {
    /// [`Refused`](Self::Refused), for a caller that checks the inputs of an average further.
    pub fn refused(input: &str, cause: String) -> Self {
        let input = input.into();
        Self::Refused { input, cause }
    }

    pub(crate) fn read(path: &Path, cause: impl ToString) -> Self {
        Self::Read {
            path: path.into(),
            cause: cause.to_string(),
        }
    }

    pub(crate) fn write(path: &Path, cause: impl ToString) -> Self {
        Self::Write {
            path: path.into(),
            cause: cause.to_string(),
        }
    }

    /// Whether the same call may succeed once the link is back or the peer is up.
    #[cfg(feature = "net")]
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Net(error) if error.is_transient())
    }
}
