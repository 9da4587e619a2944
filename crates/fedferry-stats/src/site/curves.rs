//! A site's part in curves of survival: counts on a grid that it accepts, and the sums of the log-rank test.

use super::complete::Complete;
use super::tally::is_rare;
use crate::analysis::Analysis;
use crate::dataset::UsedColumns;
use crate::error::{Error, Result};
use crate::matrix::{add_products, add_scaled, triangle_len};
use crate::messages::{Ask, MAX_INTERVALS, Question, TimeGrid};
use crate::rows::Rows;

/// The share of its rows that a site wants the intervals to hold. To accept a shorter grid would tell when its first
/// event was.
const LEAST_COVERED: f64 = 0.75;
/// A time this near an edge, in intervals, is on it: 0.3 / 0.1 is not quite 3.
const SLACK: f64 = 1e-9;

pub(super) struct Lifetimes {
    pub(super) complete: Complete,
    /// The latest time first.
    rows: Rows,
}

/// A row has its time, its event, and then any group.
const TIME: usize = 0;
const EVENT: usize = 1;
const GROUP: usize = 2;

/// The groups of one question.
struct Groups {
    len: usize,
    /// For each of the site's levels: its group.
    places: Vec<usize>,
}

impl Groups {
    fn of_row(&self, row: &[f64]) -> usize {
        row.get(GROUP)
            .map_or(0, |level| self.places[*level as usize])
    }
}

/// The rows of one group that end in one interval.
#[derive(Clone, Copy, Default)]
struct Ended {
    events: u64,
    censored: u64,
}

impl Ended {
    fn rows(self) -> u64 {
        self.events + self.censored
    }
}

impl Lifetimes {
    pub(super) fn new(analysis: &Analysis, used: UsedColumns, min_count: u64) -> Result<Self> {
        let (complete, rows) = Complete::new(analysis, used, min_count)?;
        let rows = rows.falling_by(TIME)?;
        Ok(Self { complete, rows })
    }

    /// `None` for a question that makes no sense here.
    pub(super) fn sums(&self, question: &Question) -> Result<Option<Vec<f64>>> {
        let groups = Groups {
            len: question.levels.first().map_or(1, Vec::len),
            places: self.complete.places_among(&question.levels).concat(),
        };
        Ok(match question.ask {
            // The exact mean could show the one row that ends before all the others do.
            Ask::Totals => Some(self.complete.totals(|place, tally| match place {
                TIME => tally.n as f64 * tally.mean().log2().round().exp2(),
                _ => 0.0,
            })),
            Ask::Width { width } if width > 0.0 => {
                let counts = self.count(&groups, width)?;
                let accepted = [
                    self.accepted(&counts),
                    self.accepted(&self.deferred(counts)),
                ];
                Some(
                    accepted
                        .concat()
                        .into_iter()
                        .map(|it| f64::from(!it))
                        .collect(),
                )
            }
            Ask::Curves(grid) if (1..=MAX_INTERVALS).contains(&grid.intervals) => {
                Some(self.curves(&groups, grid)?)
            }
            _ => None,
        })
    }

    /// By group and interval. One more interval has all later times.
    fn count(&self, groups: &Groups, width: f64) -> Result<Vec<Vec<Ended>>> {
        let mut counts = vec![vec![Ended::default(); MAX_INTERVALS + 1]; groups.len];
        self.rows.scan(|row| {
            let interval = ((row[TIME] / width - SLACK).ceil() - 1.0) as usize;
            let ended = &mut counts[groups.of_row(row)][interval.min(MAX_INTERVALS)];
            ended.events += u64::from(row[EVENT] == 1.0);
            ended.censored += u64::from(row[EVENT] == 0.0);
        })?;
        Ok(counts)
    }

    /// Censored rows wait for an interval in which they are enough together, or else for the end.
    fn deferred(&self, mut counts: Vec<Vec<Ended>>) -> Vec<Vec<Ended>> {
        for group in &mut counts {
            for interval in 0..MAX_INTERVALS {
                if is_rare(group[interval].censored, self.complete.min_count) {
                    group[interval + 1].censored += std::mem::take(&mut group[interval].censored);
                }
            }
        }
        counts
    }

    /// For each number of intervals from 1 up: whether no count of such curves is rare, nor the rows beyond them.
    fn accepted(&self, counts: &[Vec<Ended>]) -> Vec<bool> {
        let is_rare = |count| is_rare(count, self.complete.min_count);
        let rows_of = |group: &Vec<Ended>| group.iter().map(|it| it.rows()).sum();
        let mut beyond: Vec<u64> = counts.iter().map(rows_of).collect();
        let mut has_rare = false;
        let accepts = |interval: usize| {
            for (group, beyond) in counts.iter().zip(&mut beyond) {
                let ended = group[interval];
                has_rare |= is_rare(ended.events) || is_rare(ended.censored);
                *beyond -= ended.rows();
            }
            let covered = 1.0 - beyond.iter().sum::<u64>() as f64 / self.complete.n as f64;
            !has_rare && !beyond.iter().any(|rows| is_rare(*rows)) && covered >= LEAST_COVERED
        };
        (0..MAX_INTERVALS).map(accepts).collect()
    }

    fn curves(&self, groups: &Groups, grid: TimeGrid) -> Result<Vec<f64>> {
        let mut counts = self.count(groups, grid.width)?;
        if grid.defers_censoring {
            counts = self.deferred(counts);
        }
        if !self.accepted(&counts)[grid.intervals - 1] {
            return Err(Error::disclosure("the site has not accepted that grid"));
        }
        let mut sums = Vec::new();
        for group in &counts {
            let (within, beyond) = group.split_at(grid.intervals);
            sums.extend(
                within
                    .iter()
                    .flat_map(|it| [it.events as f64, it.censored as f64]),
            );
            sums.push(beyond.iter().map(|it| it.rows() as f64).sum());
        }
        sums.extend(self.log_rank(groups)?);
        Ok(sums)
    }

    fn log_rank(&self, groups: &Groups) -> Result<Vec<f64>> {
        let mut test = LogRank {
            at_risk: vec![0.0; groups.len],
            events: vec![0.0; groups.len],
            excess: vec![0.0; groups.len],
            covariance: vec![0.0; triangle_len(groups.len)],
        };
        let mut time = f64::INFINITY;
        self.rows.scan(|row| {
            if row[TIME] != time {
                test.close_time();
                time = row[TIME];
            }
            test.at_risk[groups.of_row(row)] += 1.0;
            test.events[groups.of_row(row)] += row[EVENT];
        })?;
        test.close_time();
        Ok([test.excess, test.covariance].concat())
    }
}

/// By group, from the latest time down.
struct LogRank {
    at_risk: Vec<f64>,
    /// Of the present time.
    events: Vec<f64>,
    /// The events less the expected ones.
    excess: Vec<f64>,
    covariance: Vec<f64>,
}

impl LogRank {
    fn close_time(&mut self) {
        let events: f64 = self.events.iter().sum();
        if events == 0.0 {
            return;
        }
        let at_risk: f64 = self.at_risk.iter().sum();
        // As shares, so that a group which is alone at risk adds exactly nothing.
        let shares: Vec<_> = self.at_risk.iter().map(|it| it / at_risk).collect();
        if !shares.contains(&1.0) {
            add_scaled(&mut self.excess, 1.0, &self.events);
            add_scaled(&mut self.excess, -events, &shares);
            let variance = events * (at_risk - events) / (at_risk - 1.0);
            add_products(&mut self.covariance, -variance, &shares);
            for (group, share) in shares.iter().enumerate() {
                self.covariance[triangle_len(group) + group] += variance * share;
            }
        }
        self.events.fill(0.0);
    }
}
