//! How much of a dataset's privacy DP-SGD has spent, and how much it may.

mod ledger;
mod renyi;

pub use ledger::{Charged, Ledger};

const MAX_STEPS: u64 = 1_000_000_000;

/// Why some numbers are no [`Charge`] or no [`Budget`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct PrivacyError(String);

fn require(holds: bool, rule: &str, given: impl std::fmt::Display) -> Result<(), PrivacyError> {
    match holds {
        true => Ok(()),
        false => Err(PrivacyError(format!("{rule}, not {given}"))),
    }
}

/// Some steps of DP-SGD. Each takes every row with the chance `sample_rate`, clips each row's gradient, and adds
/// Gaussian noise to their sum whose deviation is `noise_multiplier` times the clipping norm.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Charge {
    noise_multiplier: f64,
    sample_rate: f64,
    steps: u64,
}

impl Charge {
    /// The noise must be from 1e-6 to 1e6, the rate above 0 and at most 1, and the steps from 1 to a billion.
    pub fn new(noise_multiplier: f64, sample_rate: f64, steps: u64) -> Result<Self, PrivacyError> {
        require(
            (1e-6..=1e6).contains(&noise_multiplier),
            "noise_multiplier must be from 1e-6 to 1e6",
            noise_multiplier,
        )?;
        require(
            sample_rate > 0.0 && sample_rate <= 1.0,
            "sample_rate is the batch's size over the number of rows, and must be above 0 and at most 1",
            sample_rate,
        )?;
        require(
            (1..=MAX_STEPS).contains(&steps),
            "steps must be from 1 to a billion",
            steps,
        )?;
        Ok(Self {
            noise_multiplier,
            sample_rate,
            steps,
        })
    }
}

/// The most that may be spent of a dataset, as (ε, δ)-differential privacy.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Budget {
    epsilon: f64,
    delta: f64,
}

impl Budget {
    /// It refuses nothing, and counts at δ = 1e-5.
    pub const UNLIMITED: Self = Self {
        epsilon: f64::INFINITY,
        delta: 1e-5,
    };

    /// `epsilon` must be finite and 0 or more, and `delta` between 0 and 1.
    pub fn new(epsilon: f64, delta: f64) -> Result<Self, PrivacyError> {
        require(
            epsilon.is_finite() && epsilon >= 0.0,
            "epsilon must be a finite number, 0 or more",
            epsilon,
        )?;
        require(
            delta > 0.0 && delta < 1.0,
            "delta must be above 0 and below 1, such as 1e-5",
            delta,
        )?;
        Ok(Self { epsilon, delta })
    }

    /// `None` if it is unlimited.
    pub fn epsilon(self) -> Option<f64> {
        self.epsilon.is_finite().then_some(self.epsilon)
    }

    /// The δ at which ε is counted.
    pub fn delta(self) -> f64 {
        self.delta
    }
}
