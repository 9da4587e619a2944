//! `[transfer]`: a round's change travels in fewer bits.

use fedferry_tensor::Bits;
use serde::{Deserialize, Serialize};

use super::JobSpec;
use super::keys::{FlatSettings, Setting, keys};
use super::source::{Mistake, require};

keys! {
    #[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
    #[serde(deny_unknown_fields, expecting = "a table, [transfer]")]
    pub struct Transfer {
        bits: Option<BitCount>,
    }
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "i64")]
struct BitCount(i64);

impl TryFrom<i64> for BitCount {
    type Error = String;

    fn try_from(count: i64) -> Result<Self, String> {
        match count {
            4 | 8 => Ok(Self(count)),
            _ => Err(format!(
                "bits must be 8 or 4, not {count}; leave it out to send models exactly"
            )),
        }
    }
}

impl Setting for BitCount {
    fn store(&self, key: &str, into: &mut FlatSettings) {
        self.0.store(key, into);
    }
}

impl Transfer {
    pub fn is_exact(&self) -> bool {
        self.bits.is_none()
    }

    pub fn bits(self) -> Option<Bits> {
        self.bits.map(|count| {
            if count.0 == 4 {
                Bits::Four
            } else {
                Bits::Eight
            }
        })
    }
}

impl JobSpec {
    pub(super) fn check_transfer(&self) -> Result<(), Mistake> {
        require(
            self.transfer.is_exact() || self.secure_aggregation.is_none(),
            "transfer.bits",
            "bits cannot be used with [secure_aggregation], since a masked value needs all its bits; leave one of them out",
        )
    }

    /// Whether a site goes on from what it has kept of the last round in which it counted.
    pub fn has_state_at_sites(&self) -> bool {
        self.tensors.has_local() || !self.transfer.is_exact()
    }
}
