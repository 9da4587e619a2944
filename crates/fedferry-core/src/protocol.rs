//! The one number by which fedferry's processes know that they understand each other.

use crate::Map;

/// The number of the protocol that a fedferry process speaks. It rises with each change to a message between such
/// processes, so no code asks what a peer can do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Protocol(u64);

impl Protocol {
    /// That of this release.
    pub const OURS: Self = Self(2);
    /// The key under which a message gives it.
    pub const KEY: &str = "fedferry_protocol";

    /// That of whoever has sent `fields`. The first protocol had no number in its messages.
    pub fn of(fields: &Map) -> Self {
        Self(fields.u64(Self::KEY).unwrap_or(1))
    }

    /// Its number.
    pub const fn number(self) -> u64 {
        self.0
    }

    /// Fails unless this, which `peer` speaks, is ours. `us` is what the message calls this process.
    pub fn check(self, peer: &str, us: &str) -> Result<(), OtherProtocol> {
        if self == Self::OURS {
            return Ok(());
        }
        Err(OtherProtocol {
            peer: peer.into(),
            theirs: self.0,
            us: us.into(),
        })
    }
}

/// A peer is of another release.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error(
    "{peer} speaks fedferry's protocol {theirs}, and {us} speaks {}; upgrade fedferry for {}",
    Protocol::OURS.0,
    self.older()
)]
pub struct OtherProtocol {
    peer: String,
    theirs: u64,
    us: String,
}

impl OtherProtocol {
    fn older(&self) -> &str {
        if self.theirs < Protocol::OURS.0 {
            &self.peer
        } else {
            &self.us
        }
    }
}
