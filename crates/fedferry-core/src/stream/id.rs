use std::fmt;

use uuid::Uuid;

/// Tells one of a cell's streams from its others.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct StreamId(pub(super) u64);

impl StreamId {
    /// A new id: 62 random bits, so that no thread, process, fork or restart shares a counter or a clock.
    pub fn unique() -> Self {
        Self(Uuid::new_v4().as_u64_pair().1 & (u64::MAX >> 2))
    }
}

impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
