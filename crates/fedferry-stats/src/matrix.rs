//! Symmetric matrices. Among sums, one is its lower triangle, row after row.

use nalgebra::{Cholesky, DMatrix, DVector, Dyn};

/// Past this sum of the variances' inflations, an inverse would lack the sixth digit.
const MAX_INFLATION: f64 = 1e9;
/// Each is added to the diagonal in turn, until a matrix with collinear columns can be factored.
const RIDGES: [f64; 4] = [1e-11, 1e-9, 1e-6, 1e-3];

pub(crate) fn triangle_len(size: usize) -> usize {
    size * (size + 1) / 2
}

/// Adds `weight` times the product of each pair of `values`.
pub(crate) fn add_products(mut triangle: &mut [f64], weight: f64, values: &[f64]) {
    for (index, value) in values.iter().enumerate() {
        let (line, rest) = triangle.split_at_mut(index + 1);
        add_scaled(line, weight * value, values);
        triangle = rest;
    }
}

pub(crate) fn add_scaled(sums: &mut [f64], factor: f64, values: &[f64]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += factor * value;
    }
}

pub(crate) fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(a, b)| a * b).sum()
}

pub(crate) fn unfolded(triangle: &[f64], size: usize) -> DMatrix<f64> {
    DMatrix::from_fn(size, size, |row, column| {
        triangle[triangle_len(row.max(column)) + row.min(column)]
    })
}

/// A matrix brought to a diagonal of ones, so that the units of its columns do not matter.
pub(crate) struct Scaled {
    /// What each column was multiplied by. It is 0 for one that is all 0.
    pub(crate) factors: DVector<f64>,
    matrix: DMatrix<f64>,
}

impl Scaled {
    pub(crate) fn of(matrix: &DMatrix<f64>) -> Self {
        let factor = |square: f64| {
            if square > 0.0 {
                1.0 / square.sqrt()
            } else {
                0.0
            }
        };
        let factors = matrix.diagonal().map(factor);
        Self {
            matrix: times_both(matrix, &factors),
            factors,
        }
    }

    /// That of a matrix so near it that only collinear columns would notice.
    pub(crate) fn factored(&self) -> Option<Cholesky<f64, Dyn>> {
        let size = self.factors.len();
        let with = |ridge| Cholesky::new(&self.matrix + DMatrix::identity(size, size) * ridge);
        RIDGES.into_iter().find_map(with)
    }
}

fn times_both(matrix: &DMatrix<f64>, factors: &DVector<f64>) -> DMatrix<f64> {
    matrix.map_with_location(|row, column, value| value * factors[row] * factors[column])
}

/// The error has the columns that are collinear.
pub(crate) fn inverse(matrix: &DMatrix<f64>) -> Result<DMatrix<f64>, Vec<usize>> {
    let scaled = Scaled::of(matrix);
    let exact = Cholesky::new(scaled.matrix.clone()).map(|it| it.inverse());
    if let Some(inverse) = exact.filter(|it| it.trace() <= MAX_INFLATION) {
        return Ok(times_both(&inverse, &scaled.factors));
    }
    let all = 0..matrix.nrows();
    let Some(inflations) = scaled.factored().map(|it| it.inverse().diagonal()) else {
        return Err(all.collect());
    };
    let least = inflations.max() * 1e-5;
    Err(all.filter(|column| inflations[*column] >= least).collect())
}
