//! The ways in which a change can be rounded.

use super::{dense, sparse};
use crate::Error;

/// How a model's change is rounded.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Rounding {
    /// Every value moves by whole steps. Each group of 128 values has a step of its own.
    Steps(Bits),
    /// Of each group of 4,096 values, only this share moves, and at least one: those with the largest changes. Each
    /// moves up or down by one of the group's two sizes. The share is above 0, and at most 1.
    Largest(f64),
}

impl From<Bits> for Rounding {
    fn from(bits: Bits) -> Self {
        Self::Steps(bits)
    }
}

impl Rounding {
    pub(super) fn check(self) -> Result<(), Error> {
        match self {
            Self::Largest(share) if !(share > 0.0 && share <= 1.0) => Err(Error::Invalid(format!(
                "the share that is kept must be above 0 and at most 1, not {share}"
            ))),
            _ => Ok(()),
        }
    }

    pub(super) fn is_sparse(self) -> bool {
        matches!(self, Self::Largest(_))
    }

    /// The values of one group.
    pub(super) fn group(self) -> u64 {
        match self {
            Self::Steps(_) => dense::GROUP,
            Self::Largest(_) => sparse::GROUP,
        }
    }
}

/// How many bits the change of one value takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Bits {
    /// From -7 to 7 steps.
    Four,
    /// From -100 to 100 steps, so that a coded value takes less than 8 bits with its share of the step.
    Eight,
}

impl Bits {
    pub(super) fn most_steps(self) -> f64 {
        match self {
            Self::Four => 7.0,
            Self::Eight => 100.0,
        }
    }
}
