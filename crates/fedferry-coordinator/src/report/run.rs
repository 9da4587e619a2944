//! All that a page shows of one output folder, in bounded memory but for a few numbers a round.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};

use super::curve::{Curve, CurveSet, Point};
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

pub(super) struct Scores {
    pub(super) of_sites: CurveSet,
    /// The weighted means of the same tags.
    pub(super) means: BTreeMap<String, Curve>,
    /// By those tags: the sites that have answered an evaluation and have no part in its mean.
    pub(super) left_out: BTreeMap<String, BTreeSet<String>>,
    /// The lines of the best round's evaluation, and of the latest.
    pub(super) best: Vec<EvaluationLine>,
    pub(super) latest: Vec<EvaluationLine>,
}

impl Run {
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let mut stored = StoredRun::open(folder)?;
        let mut rounds = Rounds::default();
        for period in &stored.periods {
            let sites = period.sites().into_iter();
            rounds.weights.extend(sites.map(|site| (site, Vec::new())));
        }
        stored.new_rounds(|record| rounds.add(&record))?;
        let sites = rounds.weights.len();
        let scores = Scores {
            of_sites: CurveSet::for_sites(sites),
            means: BTreeMap::new(),
            left_out: BTreeMap::new(),
            best: Vec::new(),
            latest: Vec::new(),
        };
        let mut run = Self {
            stored,
            rounds,
            scores,
            logged: LoggedMetrics::for_sites(sites),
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
        self.stored
            .new_scores(|line| self.scores.add(line, best_round, deciding.as_deref()))?;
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

    /// The mean over the sites of a logged tag.
    pub(super) fn logged_mean(&self, tag: &str) -> Option<Vec<Point>> {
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
    fn add(&mut self, line: EvaluationLine, best_round: Option<u64>, deciding: Option<&str>) {
        // The deciding metric goes first, so that there is room for its chart.
        let first = deciding.and_then(|tag| line.metrics.get_key_value(tag));
        let others = line
            .metrics
            .iter()
            .filter(|(tag, _)| Some(tag.as_str()) != deciding);
        for (tag, value) in first.into_iter().chain(others) {
            if line.site.is_some() && value.is_null() {
                self.of_sites.count_null(tag);
            }
            let Some(number) = value.as_f64() else {
                continue;
            };
            let curve = match &line.site {
                Some(site) => self.of_sites.curve(tag, site),
                None if self.of_sites.by_tag.contains_key(tag) => {
                    Some(self.means.entry(tag.clone()).or_default())
                }
                None => None,
            };
            if let Some(curve) = curve {
                curve.add(line.round, Some(line.round), number);
            }
        }
        for (tag, partial) in line
            .partial
            .iter()
            .filter(|(tag, _)| self.means.contains_key(*tag))
        {
            let answered = self.latest.iter().filter_map(|line| line.site.as_ref());
            let others = answered.filter(|site| !partial.has(site)).cloned();
            self.left_out.entry(tag.clone()).or_default().extend(others);
        }
        if best_round == Some(line.round) {
            add_to_its_round(&mut self.best, line.clone());
        }
        add_to_its_round(&mut self.latest, line);
    }
}

/// `lines` then holds only those of that line's round.
pub(super) fn add_to_its_round(lines: &mut Vec<EvaluationLine>, line: EvaluationLine) {
    if lines.last().is_some_and(|last| last.round != line.round) {
        lines.clear();
    }
    lines.push(line);
}
