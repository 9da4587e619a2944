//! Whether some combination of a model's columns picks out one row, as two do that differ in only that row. Their
//! cross-products would then hold all its values.

use nalgebra::{DMatrix, DVector};

use super::design::Design;
use super::tally::MAX_LEVERAGE;
use crate::error::{Error, Result};
use crate::matrix::{Scaled, add_products, dot, triangle_len, unfolded};
use crate::rows::Rows;

/// The term that does most to pick out a row, if any row is. It is never the intercept, which `design` begins with.
pub(super) fn term_that_shows_a_row(
    rows: &Rows,
    design: &Design,
    unused: Option<usize>,
) -> Result<Option<usize>> {
    let size = design.len;
    let mut terms = vec![0.0; size];
    let fill = |row: &[f64], terms: &mut [f64]| {
        design.fill(row, terms);
        unused.into_iter().for_each(|term| terms[term] = 0.0);
    };
    let products = rows.sum(triangle_len(size), |row, sums| {
        fill(row, &mut terms);
        add_products(sums, 1.0, &terms);
    })?;
    let scaled = Scaled::of(&unfolded(&products, size));
    let unknown =
        || Error::disclosure("the site cannot tell whether the model's sums would show a row");
    let factored = scaled.factored().ok_or_else(unknown)?;
    // Each column of this, times a row's terms, is one of that row's uncorrelated coordinates.
    let whitening = factored
        .l()
        .solve_lower_triangular(&DMatrix::from_diagonal(&scaled.factors));
    let whitening = whitening.ok_or_else(unknown)?.transpose();

    let mut shown = None;
    rows.scan(|row| {
        fill(row, &mut terms);
        let lines = whitening.as_slice().chunks(size).enumerate();
        let leverage: f64 = lines
            .map(|(index, line)| dot(&line[..=index], &terms).powi(2))
            .sum();
        if leverage > MAX_LEVERAGE {
            shown = Some(DVector::from_column_slice(&terms));
        }
    })?;
    Ok(shown.map(|terms| {
        let mut combination = factored.solve(&terms.component_mul(&scaled.factors));
        combination[0] = 0.0;
        combination.iamax().max(1)
    }))
}
