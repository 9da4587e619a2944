//! What an exchange asks for, and what it reports.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use super::JobError;
use crate::job::snapshot::Label;

/// Weights other than 0. Within these, no sum of weights or of weighted `f32` values overflows or vanishes.
pub(super) const WEIGHTS: RangeInclusive<f64> = 1e-100..=1e100;

pub(crate) fn is_valid_weight(weight: f64) -> bool {
    weight == 0.0 || WEIGHTS.contains(&weight)
}

#[derive(Debug, Clone)]
pub(crate) struct Exchange<R> {
    /// No other exchange of the job has it.
    pub(crate) id: String,
    pub(crate) label: Label,
    pub(crate) sites: BTreeSet<String>,
    pub(crate) close: CloseRule,
    pub(crate) terms: Terms,
    pub(crate) request: R,
}

/// `Duration::MAX` never ends.
#[derive(Debug, Clone, Copy)]
pub(crate) struct CloseRule {
    /// How many usable results it needs.
    pub(crate) quorum: usize,
    /// How long the rest are waited for once those are in.
    pub(crate) grace: Option<Duration>,
    pub(crate) deadline: Duration,
}

/// What an exchange may ask beyond its quorum. A plain one asks none of it.
#[derive(Debug, Clone, Default)]
pub(crate) struct Terms {
    /// Otherwise one result with a weight above 0 is enough.
    pub(crate) least_weighted: Option<LeastWeighted>,
    /// Whether a result counts only while its site is there. One that is back in time is asked again.
    pub(crate) needs_presence: bool,
    /// It ends with [`Report::Lost`] as soon as such a site leaves the job.
    pub(crate) ends_at_loss: Option<Loss>,
    /// Whether it ends with [`Report::Failed`] if it has too few results. Otherwise the job ends.
    pub(crate) may_fail: bool,
    pub(crate) required: Option<RequiredSites>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Loss {
    /// Of a site that has yet to answer.
    BeforeAnswer,
    OfAnySite,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct LeastWeighted {
    pub(crate) count: usize,
    /// What needs that many, as the subject of a sentence.
    pub(crate) needed_by: &'static str,
}

/// An exchange can close only with all of these sites, and with no other.
#[derive(Debug, Clone)]
pub(crate) struct RequiredSites {
    pub(crate) sites: BTreeSet<String>,
    /// What follows the causes if it fails.
    pub(crate) why: &'static str,
    /// The cause for which each other site is left out.
    pub(crate) why_not_others: &'static str,
    /// The cause for which a result is refused that requires this, if that cannot be had.
    pub(crate) if_impossible: String,
}

/// A result, with all that the rules need to know of it.
#[derive(Debug, Clone)]
pub(crate) struct Usable<P> {
    pub(crate) weight: Option<f64>,
    /// If it counts only together with certain sites.
    pub(crate) required: Option<RequiredSites>,
    pub(crate) payload: P,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Report<P> {
    /// These results, by site, are enough. To be answered by `Close` or `Refuse`.
    Enough {
        results: BTreeMap<String, P>,
        opened: Instant,
    },
    /// With the cause for each site that was asked and does not count.
    Closed {
        left_out: BTreeMap<String, String>,
    },
    Failed {
        error: JobError,
        left_out: BTreeMap<String, String>,
        /// Whether it has too few sites left that have not withdrawn.
        is_out_of_budget: bool,
    },
    Lost {
        site: String,
    },
}
