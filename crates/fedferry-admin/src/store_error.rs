use std::fmt::Display;
use std::path::{Path, PathBuf};

/// Why an app, the approvals, a ledger or the audit record could not be read or written.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct StoreError {
    path: PathBuf,
    cause: String,
}

impl StoreError {
    pub(crate) fn new(path: &Path, cause: impl Display) -> Self {
        Self {
            path: path.into(),
            cause: cause.to_string(),
        }
    }
}

pub(crate) trait At<T> {
    /// Names the file that a failure is about.
    fn at(self, path: &Path) -> Result<T, StoreError>;
}

impl<T, E: Display> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T, StoreError> {
        self.map_err(|cause| StoreError::new(path, cause))
    }
}
