//! What a site answers a task with.

use fedferry_core::Map;
use fedferry_tensor::Model;

use crate::proto::task::TaskResult;
use crate::site::rounding::RoundingError;

/// A task's result, with its tensors if it has any.
pub(in crate::site) struct OutgoingResult {
    pub(in crate::site) result: TaskResult,
    pub(in crate::site) model: Option<Model>,
    /// From an app of NVFlare's Client API: its data. That and its meta then have stand-ins for the tensors in `model`.
    pub(in crate::site) outline: Option<Map>,
    /// If `model` is masked: the sites of its sum.
    pub(super) roster: Vec<String>,
    /// If `model` is quantised.
    pub(in crate::site) rounding_error: Option<RoundingError>,
}

impl OutgoingResult {
    pub(super) fn bare(result: TaskResult) -> Self {
        Self {
            result,
            model: None,
            outline: None,
            roster: Vec::new(),
            rounding_error: None,
        }
    }
}

/// Why a task could not be done.
pub(in crate::site) struct Failure {
    pub(in crate::site) cause: String,
    /// Whether an exception in an in-process script was the cause, for which NVFlare has a code of its own.
    pub(in crate::site) has_raised: bool,
}

impl Failure {
    pub(in crate::site) fn new(cause: String) -> Self {
        Self {
            cause,
            has_raised: false,
        }
    }
}
