//! The terms of a regression at a site.

use super::complete::Complete;
use crate::level::Level;

/// How a row becomes terms.
pub(super) struct Design {
    has_intercept: bool,
    /// For each of a row's first numbers that is a term: what is taken from it.
    centres: Vec<f64>,
    /// Where a row's levels begin.
    first_category: usize,
    /// For each category and level: its term. A reference has none.
    terms_of_levels: Vec<Vec<Option<usize>>>,
    pub(super) len: usize,
}

impl Design {
    pub(super) fn new(
        complete: &Complete,
        has_intercept: bool,
        centres: Vec<f64>,
        levels: &[Vec<Level>],
    ) -> Self {
        let mut len = usize::from(has_intercept) + centres.len();
        let mut terms_of_levels = Vec::new();
        for (places, levels) in complete.places_among(levels).iter().zip(levels) {
            let term_of = |place: &usize| Some(len + place.checked_sub(1)?);
            terms_of_levels.push(places.iter().map(term_of).collect());
            len += levels.len().saturating_sub(1);
        }
        Self {
            has_intercept,
            centres,
            first_category: complete.tallies.len(),
            terms_of_levels,
            len,
        }
    }

    pub(super) fn fill(&self, row: &[f64], terms: &mut [f64]) {
        let (intercept, others) = terms.split_at_mut(self.has_intercept.into());
        intercept.fill(1.0);
        let (numbers, levels) = others.split_at_mut(self.centres.len());
        for ((term, value), centre) in numbers.iter_mut().zip(row).zip(&self.centres) {
            *term = value - centre;
        }
        levels.fill(0.0);
        for (of_levels, level) in self.terms_of_levels.iter().zip(&row[self.first_category..]) {
            if let Some(term) = of_levels[*level as usize] {
                terms[term] = 1.0;
            }
        }
    }
}

/// The sums of one step, and those of its rows' weights.
pub(super) struct Weighed {
    pub(super) sums: Vec<f64>,
    pub(super) weights: f64,
    pub(super) squared_weights: f64,
}
