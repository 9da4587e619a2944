//! Why an analysis cannot be done.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// Its text quotes no cell and names no path, so it may leave a site.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    key: Option<String>,
}

/// What is at fault.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The keys of an analysis or a dataset.
    Settings,
    /// A site's table.
    Data,
    /// The answer would show too few rows.
    Disclosure,
    /// This step of a fit would, and a shorter one may not.
    Step,
    /// The model has no estimates.
    Fit,
    /// A peer, a disk, or whatever else is outside the analysis.
    Other,
}

impl Error {
    /// For a failure of the caller's own, such as a lost site.
    pub fn other(cause: impl Display) -> Self {
        Self::new(ErrorKind::Other, cause)
    }

    /// What is at fault.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The key that is wrong, if the settings are.
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self {
            kind,
            message: format!("{message:#}"),
            key: None,
        }
    }

    pub(crate) fn in_key(key: &str, message: impl Display) -> Self {
        Self {
            key: Some(key.into()),
            ..Self::new(ErrorKind::Settings, message)
        }
    }

    pub(crate) fn data(message: impl Display) -> Self {
        Self::new(ErrorKind::Data, message)
    }

    pub(crate) fn disclosure(message: impl Display) -> Self {
        Self::new(ErrorKind::Disclosure, message)
    }

    pub(crate) fn fit(message: impl Display) -> Self {
        Self::new(ErrorKind::Fit, message)
    }

    /// With the place that it was met at in front.
    pub(crate) fn at(self, place: impl Display) -> Self {
        Self {
            message: format!("{place}: {}", self.message),
            ..self
        }
    }
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;
