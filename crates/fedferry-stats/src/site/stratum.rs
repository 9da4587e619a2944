//! Some rows of a description, and what of them may leave.
//!
//! A row is in one stratum, and the figures of all rows are only the sum of what the strata give. So nothing follows
//! from subtracting one figure from another.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::tally::{Tally, is_rare};
use crate::level::Level;
use crate::messages::{Bounds, Presence};

/// No two edges that count are closer than this share of the rows' standard deviation.
const FINEST: f64 = 0.02;

#[derive(Clone)]
pub(super) struct Stratum {
    min_count: u64,
    pub(super) rows: u64,
    /// For each of `columns`.
    pub(super) numbers: Vec<Tally>,
    /// For each of `categories`: the rows of each level.
    counts: Vec<Vec<u64>>,
    /// Whether it stands for a group of which the site may have a few rows, or none.
    is_unknown: bool,
    /// The places of the columns that would show rows beside another.
    twins: BTreeSet<usize>,
}

impl Stratum {
    pub(super) fn new(numbers: usize, levels: &[Vec<Level>], min_count: u64) -> Self {
        Self {
            min_count,
            rows: 0,
            numbers: vec![Tally::default(); numbers],
            counts: levels.iter().map(|it| vec![0; it.len()]).collect(),
            is_unknown: false,
            twins: BTreeSet::new(),
        }
    }

    pub(super) fn unknown_if(self, is_unknown: bool) -> Self {
        Self { is_unknown, ..self }
    }

    pub(super) fn add(&mut self, row: &[f64]) {
        self.rows += 1;
        let (numbers, levels) = row.split_at(self.numbers.len());
        for (tally, value) in self.numbers.iter_mut().zip(numbers) {
            if !value.is_nan() {
                tally.add(*value);
            }
        }
        for (counts, level) in self.counts.iter_mut().zip(levels) {
            if !level.is_nan() {
                counts[*level as usize] += 1;
            }
        }
    }

    /// Of the column at this place in a row, only the number of values will leave.
    pub(super) fn hold_back(&mut self, column: usize) {
        self.twins.insert(column);
    }

    pub(super) fn categories(&self) -> usize {
        self.counts.len()
    }

    /// Those whose level of a category is held back.
    pub(super) fn hidden_rows(&self, category: usize) -> u64 {
        let shown: u64 = self.shown_counts(category).into_iter().flatten().sum();
        self.counts[category].iter().sum::<u64>() - shown
    }

    fn is_hidden(&self) -> bool {
        self.is_unknown || is_rare(self.rows, self.min_count)
    }

    fn few(&self) -> Bounds {
        Bounds::between(0, self.min_count - 1)
    }

    /// For a column that `n` rows have a value in.
    fn presence(&self, n: u64, is_held_back: bool) -> Presence {
        let (n, missing) = if self.is_hidden() {
            (self.few(), self.few())
        } else if is_rare(n, self.min_count) {
            let missing = Bounds::between(self.rows - (self.min_count - 1), self.rows);
            (self.few(), missing)
        } else {
            (Bounds::exactly(n), Bounds::exactly(self.rows - n))
        };
        Presence {
            is_held_back: is_held_back || n.least < n.most,
            n,
            missing,
        }
    }

    /// That of one of `columns`, if it has values whose figures may leave.
    pub(super) fn shown(&self, column: usize) -> Option<&Tally> {
        let (tally, min_count) = (&self.numbers[column], self.min_count);
        let tells_too_much = tally.is_nearly_constant(min_count)
            || self.twins.contains(&column)
            || tally.most_bins(min_count) == 0
            || (min_count > 1 && tally.has_outlier());
        (tally.n >= min_count && !tells_too_much).then_some(tally)
    }

    /// For each level of a category: its rows, if that may leave. The least of the common levels stay back as well, until
    /// the rows that stay are not rare together.
    pub(super) fn shown_counts(&self, category: usize) -> Vec<Option<u64>> {
        let counts = &self.counts[category];
        let mut shown: Vec<_> = counts.iter().copied().map(Some).collect();
        let is_twin = self.twins.contains(&(self.numbers.len() + category));
        let mut hidden = 0;
        for (level, count) in counts
            .iter()
            .enumerate()
            .sorted_by_key(|(_, count)| **count)
        {
            if is_twin || *count < self.min_count || is_rare(hidden, self.min_count) {
                shown[level] = None;
                hidden += count;
            }
        }
        shown
    }

    /// `own` are the site's levels of each category, and `asked` those that the sums are for.
    pub(super) fn totals(&self, own: &[Vec<Level>], asked: &[Vec<Level>]) -> Vec<f64> {
        let mut sums = Vec::new();
        let rows = if self.is_hidden() {
            self.few()
        } else {
            Bounds::exactly(self.rows)
        };
        rows.write(&mut sums);
        for (column, tally) in self.numbers.iter().enumerate() {
            let shown = self.shown(column);
            self.presence(tally.n, tally.n > 0 && shown.is_none())
                .write(&mut sums);
            sums.extend(shown.map_or([0.0; 3], |it| {
                [it.n as f64, it.sum(), it.has_fraction.into()]
            }));
        }
        for (category, counts) in self.counts.iter().enumerate() {
            let shown = self.shown_counts(category);
            let n = counts.iter().sum();
            let hidden = self.hidden_rows(category);
            let presence = self.presence(n, hidden > 0);
            presence.write(&mut sums);
            // A level that the site lacks looks like a hidden one, or asking for a name would tell whether it is there.
            let unshown = match presence.n.least < presence.n.most {
                true => self.few(),
                false => Bounds::between(0, hidden),
            };
            for level in &asked[category] {
                let place = own[category].iter().position(|it| it == level);
                let count = place.and_then(|place| shown[place]);
                count.map_or(unshown, Bounds::exactly).write(&mut sums);
            }
        }
        sums
    }

    pub(super) fn spread(&self, centres: &[f64]) -> Vec<f64> {
        let of_column = |(column, centre): (usize, &f64)| {
            self.shown(column).map_or([0.0; 3], |tally| {
                let (n, distance) = (tally.n as f64, tally.mean_from(*centre));
                [n * distance, n * distance * distance, tally.squares]
            })
        };
        centres.iter().enumerate().flat_map(of_column).collect()
    }

    /// `cells` has for each column the rows up to each of its edges and beyond the one before.
    pub(super) fn grid(&self, edges: &[Vec<f64>], cells: &[Vec<u64>]) -> Vec<f64> {
        let mut sums = Vec::new();
        for (column, edges) in edges.iter().enumerate() {
            let Some(tally) = self.shown(column) else {
                sums.extend(vec![0.0; 3 * edges.len()]);
                continue;
            };
            let cuts = self.cuts(tally, edges, &cells[column]);
            for edge in 0..edges.len() {
                // The ends are open, and count as if they lay just outside the grid.
                let before = cuts.iter().rfind(|cut| cut.edge <= edge);
                let after = cuts.iter().find(|cut| cut.edge >= edge);
                let (from, least) = before.map_or((-1.0, 0), |it| (it.edge as f64, it.rows));
                let (to, most) = after.map_or((edges.len() as f64, tally.n), |it| {
                    (it.edge as f64, it.rows)
                });
                let share = (edge as f64 - from) / (to - from).max(1.0);
                Bounds::between(least, most).write(&mut sums);
                sums.push(least as f64 + share * (most - least) as f64);
            }
        }
        sums
    }

    /// The edges that leave enough rows in each bin, the two open ones too.
    fn cuts(&self, tally: &Tally, edges: &[f64], cells: &[u64]) -> Vec<Cut> {
        let mut cuts: Vec<Cut> = Vec::new();
        let mut rows = 0;
        let mut last_tried = f64::NEG_INFINITY;
        for (edge, value) in edges.iter().enumerate() {
            rows += cells[edge];
            if value - last_tried < FINEST * tally.sd() {
                continue;
            }
            last_tried = *value;
            let in_bin = rows - cuts.last().map_or(0, |cut| cut.rows);
            // If all rows have one value, their mean has told it.
            if tally.squares == 0.0 || in_bin.min(tally.n - rows) >= self.min_count {
                cuts.push(Cut { edge, rows });
            }
        }
        // The outer ones matter least to quartiles.
        while !cuts.is_empty() && cuts.len() >= tally.most_bins(self.min_count) {
            cuts.remove(if cuts.len().is_multiple_of(2) {
                0
            } else {
                cuts.len() - 1
            });
        }
        cuts
    }
}

/// An edge whose count leaves.
struct Cut {
    edge: usize,
    /// Up to it.
    rows: u64,
}
