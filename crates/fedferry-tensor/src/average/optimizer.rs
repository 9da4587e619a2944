//! The server optimisers of Reddi et al., Adaptive Federated Optimization, without bias correction.

use std::collections::HashSet;

use crate::Error;

/// Moves a model by a step that it derives from d, the average of the inputs less that model.
///
/// The moments m and v start at 0. [`Average::write_step`](crate::Average::write_step) applies it.
#[derive(Debug, Clone, PartialEq)]
pub struct Optimizer {
    rule: Rule,
    learning_rate: f64,
    plain: HashSet<String>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Rule {
    Plain,
    Momentum(f64),
    Adaptive {
        beta1: f64,
        tau: f64,
        variance: Variance,
    },
}

/// How v follows d squared.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Variance {
    Adam { beta2: f64 },
    Yogi { beta2: f64 },
    Adagrad,
}

impl Optimizer {
    /// FedAvg: the step is d. Its state is only the `f32` copies of 16-bit tensors, without which those would not learn
    /// from small steps.
    pub fn plain() -> Self {
        Self::new(1.0, Rule::Plain)
    }

    /// FedAvgM: `m = momentum·m + d`, and the step is `learning_rate·m`.
    pub fn momentum(learning_rate: f64, momentum: f64) -> Self {
        Self::new(learning_rate, Rule::Momentum(momentum))
    }

    /// FedAdam: `m = beta1·m + (1-beta1)·d`, `v = beta2·v + (1-beta2)·d²`, and the step is `learning_rate·m / (√v + tau)`.
    pub fn adam(learning_rate: f64, beta1: f64, beta2: f64, tau: f64) -> Self {
        Self::adaptive(learning_rate, beta1, tau, Variance::Adam { beta2 })
    }

    /// FedYogi: as [`adam`](Self::adam), with `v = v - (1-beta2)·d²·sign(v - d²)`.
    pub fn yogi(learning_rate: f64, beta1: f64, beta2: f64, tau: f64) -> Self {
        Self::adaptive(learning_rate, beta1, tau, Variance::Yogi { beta2 })
    }

    /// FedAdagrad: as [`adam`](Self::adam), with `v = v + d²`.
    pub fn adagrad(learning_rate: f64, beta1: f64, tau: f64) -> Self {
        Self::adaptive(learning_rate, beta1, tau, Variance::Adagrad)
    }

    /// This with tensors that get the plain average, as integers always do. Name batch norm's running statistics here,
    /// since they are measured and not learnt.
    pub fn with_plain(mut self, names: impl IntoIterator<Item = String>) -> Self {
        self.plain.extend(names);
        self
    }

    fn adaptive(learning_rate: f64, beta1: f64, tau: f64, variance: Variance) -> Self {
        Self::new(
            learning_rate,
            Rule::Adaptive {
                beta1,
                tau,
                variance,
            },
        )
    }

    fn new(learning_rate: f64, rule: Rule) -> Self {
        Self {
            rule,
            learning_rate,
            plain: HashSet::new(),
        }
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        check_positive("learning_rate", self.learning_rate)?;
        match self.rule {
            Rule::Plain => Ok(()),
            Rule::Momentum(momentum) => check_decay("momentum", momentum),
            Rule::Adaptive {
                beta1,
                tau,
                variance,
            } => {
                check_decay("beta1", beta1)?;
                check_positive("tau", tau)?;
                match variance {
                    Variance::Adam { beta2 } | Variance::Yogi { beta2 } => {
                        check_decay("beta2", beta2)
                    }
                    Variance::Adagrad => Ok(()),
                }
            }
        }
    }

    pub(super) fn leaves_plain(&self, name: &str) -> bool {
        self.rule == Rule::Plain || self.plain.contains(name)
    }

    pub(super) fn keeps_variance(&self) -> bool {
        matches!(self.rule, Rule::Adaptive { .. })
    }

    /// Updates the moments of one value, and returns its step. Every operation is exactly rounded, so all processors agree.
    #[inline(always)]
    pub(super) fn step(&self, d: f64, m: &mut f64, v: &mut f64) -> f64 {
        match self.rule {
            Rule::Plain => d,
            Rule::Momentum(momentum) => {
                *m = momentum * *m + d;
                self.learning_rate * *m
            }
            Rule::Adaptive {
                beta1,
                tau,
                variance,
            } => {
                *m = beta1 * *m + (1.0 - beta1) * d;
                *v = variance.next(*v, d * d);
                self.learning_rate * *m / (v.sqrt() + tau)
            }
        }
    }
}

impl Variance {
    #[inline(always)]
    fn next(self, v: f64, square: f64) -> f64 {
        match self {
            Self::Adam { beta2 } => beta2 * v + (1.0 - beta2) * square,
            Self::Yogi { beta2 } => {
                // Unlike `signum`, this is 0 at 0.
                let sign = f64::from(v > square) - f64::from(v < square);
                v - (1.0 - beta2) * square * sign
            }
            Self::Adagrad => v + square,
        }
    }
}

fn check_positive(name: &str, value: f64) -> Result<(), Error> {
    if value.is_finite() && value > 0.0 {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "{name} must be above 0, not {value}"
    )))
}

fn check_decay(name: &str, value: f64) -> Result<(), Error> {
    if (0.0..1.0).contains(&value) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "{name} must be from 0 to below 1, not {value}"
    )))
}
