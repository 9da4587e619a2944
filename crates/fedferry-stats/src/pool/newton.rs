//! Newton's method, with each step halved until the sites take it and the likelihood does not fall.

use nalgebra::{DMatrix, DVector};

use crate::error::{Error, ErrorKind};
use crate::matrix::inverse;

const MAX_STEPS: usize = 60;
const MAX_REFUSALS: usize = 12;

/// The sums of all sites at some coefficients.
pub(super) struct Point {
    pub(super) log_likelihood: f64,
    pub(super) gradient: DVector<f64>,
    pub(super) information: DMatrix<f64>,
}

pub(super) struct Maximum {
    pub(super) coefficients: DVector<f64>,
    pub(super) log_likelihood: f64,
    pub(super) covariance: DMatrix<f64>,
}

/// Why there is none.
pub(super) enum Failure {
    /// These terms are.
    Collinear(Vec<usize>),
    /// Some coefficients grow without end, or until the sites refuse to go on.
    Diverges {
        /// How far the latest step would move each term, in its standard deviations.
        moves: DVector<f64>,
        refusal: Option<Error>,
    },
    Other(Error),
}

pub(super) type Evaluate<'a> = dyn FnMut(&DVector<f64>) -> Result<Point, Error> + 'a;

/// For a likelihood that is quadratic. One step solves it, and a second takes out what rounding has left.
pub(super) fn solve(
    start: DVector<f64>,
    evaluate: &mut Evaluate<'_>,
) -> Result<(Maximum, f64), Failure> {
    let first = evaluate(&start).map_err(Failure::Other)?;
    let covariance = inverse(&first.information).map_err(Failure::Collinear)?;
    let coefficients = start + &covariance * first.gradient;
    let second = evaluate(&coefficients).map_err(Failure::Other)?;
    let step = &covariance * &second.gradient;
    let maximum = Maximum {
        log_likelihood: second.log_likelihood + step.dot(&second.gradient) / 2.0,
        coefficients: coefficients + step,
        covariance,
    };
    Ok((maximum, first.log_likelihood))
}

/// `weight_of` gives what all rows weigh together at the start.
pub(super) fn maximise(
    start: DVector<f64>,
    weight_of: impl Fn(&Point) -> f64,
    evaluate: &mut Evaluate<'_>,
) -> Result<Maximum, Failure> {
    let mut point = evaluate(&start).map_err(Failure::Other)?;
    let mut covariance = inverse(&point.information).map_err(Failure::Collinear)?;
    let deviations = (point.information.diagonal() / weight_of(&point)).map(f64::sqrt);
    let mut climb = Climb {
        evaluate,
        coefficients: start,
        steps: 1,
        refusals: Vec::new(),
    };
    let mut size_before = f64::INFINITY;
    loop {
        let step = &covariance * &point.gradient;
        let moves = step.component_mul(&deviations).abs();
        let size = moves.max();
        // Twice what the step would gain, and the square of its length in standard errors.
        let gain = step.dot(&point.gradient);
        if size <= 1e-10 || (size <= 1e-6 && gain <= 1e-16) {
            return Ok(Maximum {
                coefficients: climb.coefficients + step,
                log_likelihood: point.log_likelihood + gain / 2.0,
                covariance,
            });
        }
        // Near a true maximum, each step is far shorter than the one before.
        let is_on_plateau = gain <= 1e-8 && size > 1e-6 && size > size_before / 2.0;
        size_before = size;
        let next = if is_on_plateau {
            None
        } else {
            climb.take(step, &point)?
        };
        match next.and_then(|next| Some((inverse(&next.information).ok()?, next))) {
            Some(next) => (covariance, point) = next,
            None => {
                let refusal = climb.refusals.pop();
                return Err(Failure::Diverges { moves, refusal });
            }
        }
    }
}

struct Climb<'a, 'b> {
    evaluate: &'a mut Evaluate<'b>,
    coefficients: DVector<f64>,
    steps: usize,
    refusals: Vec<Error>,
}

impl Climb<'_, '_> {
    /// Takes as much of `step` as it can, unless it is out of steps.
    fn take(&mut self, mut step: DVector<f64>, from: &Point) -> Result<Option<Point>, Failure> {
        let lowest = from.log_likelihood - 1e-6 * (1.0 + from.log_likelihood.abs());
        let is_finite = step.iter().all(|it| it.is_finite());
        while is_finite && self.steps < MAX_STEPS && self.refusals.len() < MAX_REFUSALS {
            self.steps += 1;
            let coefficients = &self.coefficients + &step;
            match (self.evaluate)(&coefficients) {
                Ok(point) if point.log_likelihood >= lowest => {
                    self.coefficients = coefficients;
                    return Ok(Some(point));
                }
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::Step => self.refusals.push(error),
                Err(error) => return Err(Failure::Other(error)),
            }
            step /= 2.0;
        }
        Ok(None)
    }
}
