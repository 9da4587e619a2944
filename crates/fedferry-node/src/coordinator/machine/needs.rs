//! Which sites a job needs in order to get through its steps.

use std::collections::BTreeSet;

use super::site::Site;
use super::{Settings, Sites};

/// The rounds that are looked at have at most this many sites to draw from, taken together.
const MAX_CANDIDATES: usize = 100_000;

pub(super) struct Needs {
    /// For the step that needs the most.
    least: usize,
    /// If only some sites train in each round: those of the coming rounds, and how many of each round's must answer.
    draws: Vec<BTreeSet<String>>,
    least_of_draw: usize,
}

impl Needs {
    pub(super) fn of(settings: &Settings) -> Self {
        let Settings {
            sites,
            sampling,
            plan,
            progress,
            ..
        } = settings;
        let asks_all = plan.evaluate_every.is_some() || plan.delivers;
        let is_drawing = sampling.sites_per_round < sites.len() && !plan.stops_early(*progress);
        let rounds = (progress.rounds_done..plan.rounds).take(if is_drawing {
            MAX_CANDIDATES / sites.len()
        } else {
            0
        });
        Self {
            least: if asks_all {
                settings.min_of_all_sites
            } else {
                settings.min_sites
            },
            draws: rounds.map(|round| sampling.draw(sites, round)).collect(),
            least_of_draw: settings.min_sites,
        }
    }

    /// Whether the sites that `is_there` picks are enough for every step.
    pub(super) fn are_met(&self, sites: &Sites, is_there: impl Fn(&Site) -> bool) -> bool {
        let there = sites.values().filter(|site| is_there(site));
        let there: BTreeSet<_> = there.map(|site| &site.name).collect();
        let has_enough = |draw: &BTreeSet<String>| {
            draw.iter().filter(|site| there.contains(site)).count() >= self.least_of_draw
        };
        there.len() >= self.least && self.draws.iter().all(has_enough)
    }
}
