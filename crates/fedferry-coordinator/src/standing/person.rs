//! Who asks something of a standing server.

use fedferry_job::kit::SUBMITTER_NAME;

use super::stored_job::StoredJob;

/// As the link's certificate has named them.
#[derive(Clone)]
pub(super) struct Person {
    pub(super) name: String,
}

impl Person {
    /// Whoever has the server's own kit.
    pub(super) fn operator() -> Self {
        Self {
            name: SUBMITTER_NAME.into(),
        }
    }

    /// And change.
    pub(super) fn may_manage(&self, job: &StoredJob) -> bool {
        self.name == SUBMITTER_NAME || job.is_of(&self.name)
    }
}
