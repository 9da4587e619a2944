//! The result of an analysis. Its serialised form is a stored format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::analysis::Analysis;

/// What an analysis has found.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// It was [`FORMAT_VERSION`](Self::FORMAT_VERSION) when this was written.
    pub format_version: u32,
    /// What was asked for.
    pub analysis: Analysis,
    /// How many sites have taken part.
    pub site_count: usize,
    /// Whether only the total of their sums was learnt.
    pub secure_aggregation: bool,
    /// Those of its kind.
    #[serde(flatten)]
    pub figures: Figures,
}

impl Outcome {
    /// The version that this release writes.
    pub const FORMAT_VERSION: u32 = 1;
}

/// The figures of each kind of analysis.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[allow(clippy::exhaustive_enums, reason = "whoever shows them must show all")]
pub enum Figures {
    /// Table 1.
    Describe(Description),
    /// A generalised linear model.
    Glm(Fit),
    /// Cox's regression.
    Cox(Fit),
    /// Curves of survival.
    KaplanMeier(Curves),
}

/// Table 1.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Description {
    /// Of all rows.
    #[serde(flatten)]
    pub all: Tables,
    /// Of each level of `by`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub groups: BTreeMap<String, Tables>,
}

/// By column.
pub type Table = BTreeMap<String, Summary>;

/// Some rows, pooled and by site. Under masks there is nothing by site.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tables {
    /// How many there are.
    pub rows: Count,
    /// How many each site has.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub rows_by_site: BTreeMap<String, Count>,
    /// Of all sites.
    pub pooled: Table,
    /// Of each.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub sites: BTreeMap<String, Table>,
}

/// A number of rows.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
#[allow(clippy::exhaustive_enums, reason = "whoever shows them must show all")]
pub enum Count {
    /// Nothing of it was held back.
    Exact(u64),
    /// A part of it was.
    Range {
        /// It is at least this.
        low: u64,
        /// And at most this.
        high: u64,
    },
    /// Its site has held it back.
    HeldBack,
}

/// One column of a table.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
#[allow(clippy::exhaustive_enums, reason = "whoever shows them must show all")]
pub enum Summary {
    /// One of `categories`.
    Categories(Categories),
    /// One of `columns`.
    Numbers(Numbers),
}

impl Summary {
    /// That of a column of numbers, unless it has none.
    pub fn mean(&self) -> Option<f64> {
        match self {
            Self::Numbers(numbers) => numbers.mean,
            Self::Categories(_) => None,
        }
    }
}

/// A column of levels.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Categories {
    /// The rows that have a value.
    pub n: Count,
    /// Those that have none.
    pub missing: Count,
    /// By each level that some site has named.
    pub counts: BTreeMap<String, Count>,
    /// Whether a site has held back any count, perhaps of a level that is not named.
    pub held_back: bool,
}

/// A column of numbers.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Numbers {
    /// The rows that have a value.
    pub n: Count,
    /// Those that have none.
    pub missing: Count,
    /// Of the rows that are used. There is none if more than a twentieth are held back.
    pub mean: Option<f64>,
    /// The sample standard deviation of those.
    pub sd: Option<f64>,
    /// Their lower quartile, median and upper quartile.
    pub quartiles: Option<[Quartile; 3]>,
    /// Whether a site has held back any rows.
    pub held_back: bool,
    /// How many rows the figures are of. It is `n` unless some are held back.
    pub used: u64,
}

/// One that is known from counts on a grid. A bound is `None` where the grid is open.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Quartile {
    /// By interpolation, if it has both bounds.
    pub estimate: Option<f64>,
    /// The true one is at least this.
    pub low: Option<f64>,
    /// And at most this.
    pub high: Option<f64>,
}

/// A regression.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Fit {
    /// The rows that are used.
    pub n: u64,
    /// Those with an outcome or an event of 1, if that is 0 or 1.
    pub events: Option<u64>,
    /// At the estimates. That of Cox's regression is the partial one.
    pub log_likelihood: f64,
    /// Any intercept, then the numbers, the levels, and any sites.
    pub coefficients: Vec<Coefficient>,
    /// By category: the level that its others are compared with.
    pub references: BTreeMap<String, String>,
    /// Which rows were left out.
    pub rows: RowUse,
}

/// One term of a regression, on the scale of the linear predictor.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Coefficient {
    /// Such as `intercept`, `age` or `cp=2`.
    pub name: String,
    /// By maximum likelihood.
    pub estimate: f64,
    /// Its standard error.
    pub se: f64,
    /// The lower end of Wald's 95% interval.
    pub low: f64,
    /// The upper end.
    pub high: f64,
    /// Two-sided, against 0.
    pub p: f64,
}

/// The rows of a regression or of curves. Under masks there is nothing by site.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RowUse {
    /// Of all sites.
    #[serde(flatten)]
    pub pooled: RowCounts,
    /// Of each.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub by_site: BTreeMap<String, RowCounts>,
}

/// A row is left out if any used column is missing in it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RowCounts {
    /// The whole rows.
    pub used: u64,
    /// The others.
    pub left_out: u64,
    /// By column: the rows that lack it. One row may lack several.
    pub missing: BTreeMap<String, u64>,
}

/// Survival by group.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Curves {
    /// The rows that are used.
    pub n: u64,
    /// The width of the grid that every site has accepted.
    pub interval: f64,
    /// Whether rows that are censored stay at risk until enough have been at their site, so that the grid is finer.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub defers_censoring: bool,
    /// One for each level of `by`, or else one named `all`.
    pub curves: Vec<Curve>,
    /// Stratified by site, from the exact times. There is none if the sites cannot compare all groups.
    pub log_rank_p: Option<f64>,
    /// Which rows were left out.
    pub rows: RowUse,
}

/// The Kaplan-Meier estimate of one group, with each row's time rounded up to the grid.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Curve {
    /// Its level.
    pub group: String,
    /// The end of each interval.
    pub times: Vec<f64>,
    /// The rows at risk when it begins.
    pub at_risk: Vec<u64>,
    /// The events within it.
    pub events: Vec<u64>,
    /// At its end.
    pub survival: Vec<f64>,
    /// The lower end of the 95% interval, by Greenwood's formula on the log-log scale.
    pub low: Vec<f64>,
    /// The upper end.
    pub high: Vec<f64>,
    /// The first of `times` at which survival is a half or less.
    pub median: Option<f64>,
    /// The rows that are still at risk after the last interval.
    pub beyond: u64,
}

impl Curve {
    /// The true median is after this time: the start of its interval, or else the curve's end.
    pub fn median_after(&self) -> f64 {
        let before = self.times.iter().take_while(|it| Some(**it) != self.median);
        before.last().copied().unwrap_or(0.0)
    }
}
