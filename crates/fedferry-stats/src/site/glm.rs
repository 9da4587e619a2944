//! One step of a generalised linear model at a site.

use statrs::function::factorial::ln_factorial;

use super::design::{Design, Weighed};
use crate::analysis::{Analysis, Family};
use crate::error::Result;
use crate::matrix::{add_products, add_scaled, dot, triangle_len};
use crate::rows::Rows;

/// What the model explains, by places in a row.
pub(super) struct Response {
    family: Family,
    outcome: usize,
    offset: Option<usize>,
}

/// What one row adds.
struct Contribution {
    /// For the Gaussian family: minus half the squared residual.
    log_likelihood: f64,
    residual: f64,
    weight: f64,
}

impl Response {
    pub(super) fn of(analysis: &Analysis) -> Option<Self> {
        Some(Self {
            family: analysis.family?,
            outcome: analysis.place_of(&analysis.outcome)?,
            offset: analysis.place_of(&analysis.offset),
        })
    }

    /// The linear predictor is `base` and `rest` together.
    fn contribution(&self, outcome: f64, base: f64, rest: f64) -> Contribution {
        let predictor = base + rest;
        match self.family {
            Family::Gaussian => {
                let residual = (outcome - base) - rest; // in this order, an outcome near 1e9 keeps its digits
                Contribution {
                    log_likelihood: -0.5 * residual * residual,
                    residual,
                    weight: 1.0,
                }
            }
            Family::Binomial => {
                let sign = 2.0 * outcome - 1.0;
                let lesser_odds = (-predictor.abs()).exp();
                let likelier = 1.0 / (1.0 + lesser_odds);
                let is_as_expected = sign * predictor >= 0.0;
                let of_other_outcome = if is_as_expected {
                    lesser_odds * likelier
                } else {
                    likelier
                };
                Contribution {
                    log_likelihood: (sign * predictor).min(0.0) - lesser_odds.ln_1p(),
                    residual: sign * of_other_outcome,
                    weight: lesser_odds * likelier * likelier,
                }
            }
            Family::Poisson => {
                let mean = predictor.exp();
                Contribution {
                    log_likelihood: outcome * predictor - mean - ln_factorial(outcome as u64),
                    residual: outcome - mean,
                    weight: mean,
                }
            }
        }
    }
}

pub(super) fn sums(
    rows: &Rows,
    design: &Design,
    response: &Response,
    coefficients: &[f64],
) -> Result<Weighed> {
    let size = design.len;
    let mut terms = vec![0.0; size];
    let (mut weights, mut squared_weights) = (0.0, 0.0);
    let sums = rows.sum(1 + size + triangle_len(size), |row, sums| {
        design.fill(row, &mut terms);
        let base = coefficients[0] + response.offset.map_or(0.0, |place| row[place]);
        let rest = dot(&coefficients[1..], &terms[1..]);
        let part = response.contribution(row[response.outcome], base, rest);
        sums[0] += part.log_likelihood;
        let (gradient, information) = sums[1..].split_at_mut(size);
        add_scaled(gradient, part.residual, &terms);
        add_products(information, part.weight, &terms);
        weights += part.weight;
        squared_weights += part.weight * part.weight;
    })?;
    Ok(Weighed {
        sums,
        weights,
        squared_weights,
    })
}
