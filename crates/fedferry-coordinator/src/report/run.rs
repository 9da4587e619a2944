//! All that a page shows of one output folder, in bounded memory but for a few numbers a round.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::curve::{Curve, CurveSet, Detail, Pieces, Point};
use super::logged::LoggedMetrics;
use crate::job::metrics;
use crate::job::step::{Timing, Traffic};
use crate::workflow::study::checkpoint::{
    EvaluationLine, EvaluationRecord, RoundRecord, StoredRun,
};
use crate::workflow::study::tally::Tally;

pub(super) struct Run {
    pub(super) stored: StoredRun,
    pub(super) rounds: Rounds,
    pub(super) scores: Scores,
    pub(super) logged: LoggedMetrics,
    pub(super) detail: Detail,
}

#[derive(Default)]
pub(super) struct Rounds {
    pub(super) list: Vec<Round>,
    pub(super) tally: Tally,
    /// Where each round is in `list`, by its number. A workflow may leave numbers out, and have several steps in one.
    places: BTreeMap<u64, usize>,
    /// By site and then by place in `list`: its weight, or NaN if it has not taken part. Formats 1 and 2 get 1.
    pub(super) weights: BTreeMap<String, Vec<f32>>,
}

/// A round together with its evaluation.
#[derive(Default)]
pub(super) struct Round {
    pub(super) number: u64,
    pub(super) sites: usize,
    pub(super) seconds: f64,
    pub(super) traffic: Option<Traffic>,
    /// Where its seconds went, apart from those of `evaluating`.
    pub(super) timing: Option<Timing>,
    pub(super) evaluating: f64,
}

impl Round {
    /// The seconds that no other part accounts for.
    pub(super) fn waiting(&self) -> f64 {
        let at_work = |it: &Timing| it.down + it.training + it.up + it.aggregating;
        (self.seconds - self.timing.as_ref().map_or(0.0, at_work) - self.evaluating).max(0.0)
    }
}

pub(super) struct Scores {
    pub(super) of_sites: CurveSet,
    /// Of the same tags.
    pub(super) means: BTreeMap<String, Mean>,
    /// The lines of the best round's evaluation, and of the latest.
    pub(super) best: Vec<EvaluationLine>,
    pub(super) latest: Vec<EvaluationLine>,
}

/// A score of all sites, round by round.
#[derive(Default)]
pub(super) struct Mean {
    pub(super) curve: Curve,
    /// Those of its values that are of fewer sites than the job had.
    pub(super) partial: Curve,
    /// The sites that those lack.
    pub(super) without: BTreeSet<String>,
    /// The first of its lowest values, and of its highest.
    pub(super) extremes: Option<[Point; 2]>,
}

impl Run {
    pub(super) fn read(folder: &Path, detail: Detail) -> Result<Self> {
        let mut stored = StoredRun::open(folder)?;
        let mut rounds = Rounds::default();
        for period in &stored.periods {
            let sites = period.sites().into_iter();
            rounds.weights.extend(sites.map(|site| (site, Vec::new())));
        }
        stored.new_rounds(|record| rounds.add(&record))?;
        let sites = rounds.weights.len();
        let scores = Scores {
            of_sites: CurveSet::for_sites(sites, detail),
            means: BTreeMap::new(),
            best: Vec::new(),
            latest: Vec::new(),
        };
        let mut run = Self {
            stored,
            rounds,
            scores,
            logged: LoggedMetrics::for_sites(sites, detail),
            detail,
        };
        run.read_new_records()?;
        Ok(run)
    }

    /// Reads what a running job has added.
    pub(super) fn catch_up(&mut self) -> Result<()> {
        self.stored.catch_up()?;
        self.read_new_records()
    }

    fn read_new_records(&mut self) -> Result<()> {
        let best_round = self.stored.best().map(|best| best.round);
        let deciding = self.stored.deciding_metric();
        self.stored.new_rounds(|record| self.rounds.add(&record))?;
        self.stored
            .new_evaluations(|record| self.rounds.add_evaluation(&record))?;
        let periods = self.stored.periods.iter();
        let sites_from: BTreeMap<_, _> = periods.map(|it| (it.from_round, it.sites())).collect();
        self.stored.new_scores(|line| {
            if line.site.is_some() {
                self.scores.add_of_site(&line, deciding.as_deref());
            } else {
                let sites = sites_from.range(..=line.round).next_back();
                self.scores.add_mean(&line, sites.map_or(&[], |it| it.1));
            }
            if best_round == Some(line.round) {
                add_to_its_round(&mut self.scores.best, line.clone());
            }
            add_to_its_round(&mut self.scores.latest, line);
        })?;
        let path = self.stored.files.folder().join(metrics::LINES);
        self.logged
            .catch_up(&path)
            .with_context(|| format!("cannot read {}", path.display()))
    }

    pub(super) fn seconds(&self) -> f64 {
        self.rounds
            .list
            .iter()
            .fold(0.0, |sum, round| sum + round.seconds)
    }

    /// The site with the worst value of the deciding metric, in the best evaluation or else the latest.
    pub(super) fn worst_site(&self) -> Option<&String> {
        let goal = self.stored.goal()?;
        let lines = self.scores.best_or_latest().iter();
        let scores =
            lines.filter_map(|line| Some((line.site.as_ref()?, line.number(&goal.metric)?)));
        let ranked = scores.sorted_by(|a, b| goal.rank(b.1, a.1)).collect_vec();
        match ranked[..] {
            [(site, worst), (_, next), ..] if worst != next => Some(site),
            _ => None,
        }
    }

    /// The mean over the sites of a logged tag.
    pub(super) fn logged_mean(&self, tag: &str) -> Option<Pieces> {
        let weight = |site: &str, round: u64| {
            let weights = self.rounds.weights.get(site)?;
            let weight = *weights.get(*self.rounds.places.get(&round)?)?;
            weight.is_finite().then_some(f64::from(weight))
        };
        Some(self.logged.curves.by_tag.get(tag)?.mean(weight))
    }
}

impl Rounds {
    fn add(&mut self, record: &RoundRecord) {
        self.tally.add_round(record);
        let place = *self.places.entry(record.round).or_insert(self.list.len());
        self.list
            .resize_with(self.list.len().max(place + 1), Round::default);
        for site in &record.sites {
            let weights = self.weights.entry(site.clone()).or_default();
            weights.resize(weights.len().max(place + 1), f32::NAN);
            let weight = record.weights.get(site).copied().unwrap_or(1.0) as f32;
            self.list[place].sites += usize::from(weights[place].is_nan());
            weights[place] = weight;
        }
        let round = &mut self.list[place];
        round.number = record.round;
        round.seconds += record.seconds;
        if let Some(traffic) = record.traffic {
            *round.traffic.get_or_insert_default() += traffic;
        }
        if let Some(timing) = &record.timing {
            let sum = round.timing.get_or_insert_default();
            sum.slowest.clone_from(&timing.slowest);
            sum.down += timing.down;
            sum.training += timing.training;
            sum.up += timing.up;
            sum.aggregating += timing.aggregating;
        }
    }

    fn add_evaluation(&mut self, record: &EvaluationRecord) {
        self.tally.add_evaluation(record);
        let place = self.places.get(&record.round);
        let Some(round) = place.and_then(|place| self.list.get_mut(*place)) else {
            return;
        };
        round.seconds += record.seconds;
        *round.traffic.get_or_insert_default() += record.traffic;
        if let Some(timing) = &mut round.timing {
            // An evaluated model travels for its evaluation, and the next round finds it there.
            let down = record.timing.as_ref().map_or(0.0, |timing| timing.down);
            timing.down += down;
            round.evaluating += record.seconds - down;
        }
    }
}

impl Scores {
    pub(super) fn best_or_latest(&self) -> &[EvaluationLine] {
        if self.best.is_empty() {
            &self.latest
        } else {
            &self.best
        }
    }

    fn add_of_site(&mut self, line: &EvaluationLine, deciding: Option<&str>) {
        let site = line.site.as_deref().unwrap_or_default();
        // The deciding metric goes first, so that there is room for its chart.
        let scores = line
            .metrics
            .iter()
            .sorted_by_key(|(tag, _)| Some(tag.as_str()) != deciding);
        for (tag, value) in scores.filter(|(_, it)| it.is_null() || it.is_number()) {
            self.of_sites
                .add(tag, site, line.round, Some(line.round), value.as_f64());
        }
    }

    /// `sites` are those of the job in that round. Their lines have come before.
    fn add_mean(&mut self, line: &EvaluationLine, sites: &[String]) {
        for tag in self.of_sites.by_tag.keys() {
            let mean = self.means.entry(tag.clone()).or_insert_with(|| Mean {
                curve: self.of_sites.curve_for_mean(),
                partial: self.of_sites.curve_for_mean(),
                ..Mean::default()
            });
            mean.curve.add_score(line.round, line.number(tag));
            let Some(y) = line.number(tag) else {
                continue;
            };
            let point = Point {
                x: line.round as f64,
                y,
            };
            let [least, greatest] = mean.extremes.get_or_insert([point; 2]);
            if y < least.y {
                *least = point;
            }
            if y > greatest.y {
                *greatest = point;
            }
            let parts = EvaluationLine::parts_in(&self.latest, tag);
            let without = sites
                .iter()
                .filter(|it| !parts.contains_key(*it))
                .collect_vec();
            if !without.is_empty() {
                mean.partial.add_score(line.round, Some(y));
                mean.without.extend(without.into_iter().cloned());
            }
        }
    }
}

/// `lines` then holds only those of that line's round.
pub(super) fn add_to_its_round(lines: &mut Vec<EvaluationLine>, line: EvaluationLine) {
    if lines.last().is_some_and(|last| last.round != line.round) {
        lines.clear();
    }
    lines.push(line);
}
