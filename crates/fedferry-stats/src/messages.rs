//! What a site is asked, and what it answers.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, Result};
use crate::level::Level;

/// Of a model.
pub(crate) const MAX_TERMS: usize = 500;
/// Of the grid for one column's quartiles.
pub(crate) const MAX_EDGES: usize = 200;
/// Of a curve.
pub(crate) const MAX_INTERVALS: usize = 2000;

/// One step of an analysis. It is the same for every site, and needs no earlier one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Question {
    /// For each category, and then for `by`: the levels of all sites. A model's reference comes first.
    pub(crate) levels: Vec<Vec<Level>>,
    pub(crate) ask: Ask,
}

/// A description has a block of sums for all rows, and then one for each group.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Ask {
    /// The names of the site's levels, and no sums.
    Levels,
    /// For a description: the [`Bounds`] of the rows; for each number its [`Presence`], the rows that are used, their
    /// sum, and whether any has a fraction; for each category its presence, and the bounds of each level.
    ///
    /// Otherwise: the rows that are used and left out, each column's missing values, and the sum of each number.
    Totals,
    /// For each number: how far the rows' mean is from its centre, the square of that, both times the rows, and their
    /// sum of squares about their own mean.
    Spread { centres: Vec<f64> },
    /// For each number and edge: the bounds of the rows up to it, and an estimate of those.
    Grid { edges: Vec<Vec<f64>> },
    /// The log-likelihood, its gradient, and the triangle of the information.
    Step(Step),
    /// For each number of intervals from 1 up: 1 if the site would refuse those curves, or else 0. Then the same for curves
    /// that defer censoring.
    Width { width: f64 },
    /// For each group, the events and the censored rows of each interval, and the rows beyond. Then the events less
    /// the expected ones of each group, and the triangle of their covariance.
    Curves(TimeGrid),
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct TimeGrid {
    pub(crate) width: f64,
    pub(crate) intervals: usize,
    /// Whether too few censored rows are counted in a later interval, together with others.
    pub(crate) defers_censoring: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Step {
    /// What is taken from each of `columns` in a generalised linear model.
    pub(crate) centres: Vec<f64>,
    /// Any intercept, then `columns`, and then each level but the references.
    pub(crate) coefficients: Vec<f64>,
    /// By site: what it adds to the intercept.
    pub(crate) site_effects: BTreeMap<String, f64>,
}

impl Question {
    /// Whether its answers have sums. Otherwise they have only the names of levels.
    pub fn asks_for_sums(&self) -> bool {
        self.ask != Ask::Levels
    }
}

/// What one site gives for a question.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Answer {
    /// For each category: the levels that the site may name.
    pub levels: Vec<Vec<Level>>,
    /// They mean the same at every site, and can be added.
    pub sums: Vec<f64>,
}

impl Answer {
    /// The most sums that it has.
    pub const MAX_SUMS: usize = 500_000;
    /// No sum is larger in size.
    pub const LARGEST: f64 = 1e70;
}

/// What all sites give for a question.
#[derive(Debug, Clone)]
pub struct Answers {
    pub(crate) by_site: BTreeMap<String, Answer>,
    /// If the sites' own sums are not known.
    pub(crate) total: Option<Vec<f64>>,
}

impl Answers {
    /// It fails if any site has, and names each such site with its cause.
    pub fn of_sites(replies: impl IntoIterator<Item = (String, Result<Answer>)>) -> Result<Self> {
        let mut by_site = BTreeMap::new();
        let mut refusals = Vec::new();
        for (site, reply) in replies {
            match reply {
                Ok(_) if by_site.contains_key(&site) => {
                    refusals.push((site, Error::data("two sites have this name")));
                }
                Ok(answer) => _ = by_site.insert(site, answer),
                Err(error) => refusals.push((site, error)),
            }
        }
        if refusals.is_empty() {
            let total = None;
            return Ok(Self { by_site, total });
        }
        let mut kinds = refusals.iter().map(|(_, error)| error.kind());
        let lasting = kinds.find(|kind| *kind != ErrorKind::Step);
        let mut by_cause = BTreeMap::<_, Vec<_>>::new();
        for (site, error) in refusals {
            by_cause.entry(error.to_string()).or_default().push(site);
        }
        let lines = by_cause.iter();
        let lines = lines.map(|(cause, sites)| format!("{}: {cause}", sites.join(", ")));
        let message = lines.sorted().join("\n");
        Err(Error::new(lasting.unwrap_or(ErrorKind::Step), message))
    }

    /// These with only the `total` of the sites' sums, as masks give it.
    pub fn summed(self, total: Vec<f64>) -> Self {
        Self {
            total: Some(total),
            ..self
        }
    }
}

/// A count as two sums. They are equal unless something is held back.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Bounds {
    pub(crate) least: f64,
    pub(crate) most: f64,
}

impl Bounds {
    pub(crate) fn exactly(count: u64) -> Self {
        Self::between(count, count)
    }

    pub(crate) fn between(least: u64, most: u64) -> Self {
        Self {
            least: least as f64,
            most: most as f64,
        }
    }

    pub(crate) fn write(self, sums: &mut Vec<f64>) {
        sums.extend([self.least, self.most]);
    }
}

/// How many of some rows have a value in one column.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Presence {
    pub(crate) n: Bounds,
    pub(crate) missing: Bounds,
    pub(crate) is_held_back: bool,
}

impl Presence {
    pub(crate) fn write(self, sums: &mut Vec<f64>) {
        self.n.write(sums);
        self.missing.write(sums);
        sums.push(self.is_held_back.into());
    }
}

/// Takes sums in their order.
pub(crate) struct SumReader<'a>(pub(crate) &'a [f64]);

pub(crate) fn misfit() -> Error {
    Error::other("the sites' answers do not fit the question")
}

impl<'a> SumReader<'a> {
    pub(crate) fn take(&mut self, count: usize) -> Result<&'a [f64]> {
        self.0.split_off(..count).ok_or_else(misfit)
    }

    pub(crate) fn number(&mut self) -> Result<f64> {
        Ok(self.take(1)?[0])
    }

    pub(crate) fn bounds(&mut self) -> Result<Bounds> {
        Ok(Bounds {
            least: self.number()?,
            most: self.number()?,
        })
    }

    pub(crate) fn presence(&mut self) -> Result<Presence> {
        Ok(Presence {
            n: self.bounds()?,
            missing: self.bounds()?,
            is_held_back: self.number()? > 0.0,
        })
    }
}
