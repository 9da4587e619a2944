//! Two columns of a description that tell the same but for a few rows, as `kg` and `lb` may. Each one's figures could
//! leave alone, and their difference would be those rows.

use itertools::{Itertools, iproduct};

use super::stratum::Stratum;
use super::tally::is_rare;
use crate::error::Result;
use crate::rows::Rows;

/// So many pairs are tested in one pass over the rows.
const PAIRS_AT_ONCE: usize = 20_000;

/// Holds back one column of each such pair, in the strata in which it is one.
pub(super) fn hold_back(
    strata: &mut [Stratum],
    rows: &Rows,
    stratum_of: impl Fn(&[f64]) -> usize,
    min_count: u64,
) -> Result<()> {
    let mut twins = Vec::new();
    let of_strata = strata.iter().enumerate();
    let pairs =
        of_strata.flat_map(|(index, it)| pairs_in(it, min_count).map(move |it| (index, it)));
    for batch in &pairs.chunks(PAIRS_AT_ONCE) {
        let mut by_stratum = vec![Vec::new(); strata.len()];
        batch.for_each(|(index, pair)| by_stratum[index].push(pair));
        // Nearly every pair is dropped after a few rows.
        rows.scan(|row| by_stratum[stratum_of(row)].retain_mut(|pair| pair.add(row, min_count)))?;
        for (index, pairs) in by_stratum.iter().enumerate() {
            let telling = pairs.iter().filter(|pair| pair.shows_rows(min_count));
            twins.extend(telling.map(|pair| (index, pair.held.column)));
        }
    }
    for (index, column) in twins {
        strata[index].hold_back(column);
    }
    Ok(())
}

/// A number, or whether a row has one level of a category.
#[derive(Clone, Copy)]
struct Figure {
    /// Its place in a row.
    column: usize,
    level: Option<usize>,
    /// The rows in which it is 1, if it is 0 or 1.
    ones: Option<u64>,
}

impl Figure {
    fn of(self, row: &[f64]) -> f64 {
        let value = row[self.column];
        self.level.map_or(value, |it| f64::from(value == it as f64))
    }
}

#[derive(Clone)]
struct Pair {
    kept: Figure,
    held: Figure,
    test: Test,
    /// The rows in which the test finds a difference.
    odd_rows: u64,
}

#[derive(Clone)]
enum Test {
    /// They are equal but for a few rows.
    Copy,
    /// One follows from the other, and a few rows have only one of them.
    Fit(Fit),
}

/// How well a number follows from another on a line, or from the levels of a category.
#[derive(Clone)]
struct Fit {
    /// One for a line, or one for each level.
    parts: Vec<Moments>,
    is_by_level: bool,
    /// Of the number. If less than this is left in all, the sum of the residuals hides no row.
    variance: f64,
    /// Whether the category holds back counts, which the number would give.
    has_hidden_levels: bool,
}

fn pairs_in(stratum: &Stratum, min_count: u64) -> impl Iterator<Item = Pair> {
    let numbers = (0..stratum.numbers.len()).filter_map(|column| {
        let tally = stratum.shown(column)?;
        let figure = Figure {
            column,
            level: None,
            ones: tally.is_zero_or_one().then(|| tally.sum().round() as u64),
        };
        Some((figure, tally.sd().powi(2)))
    });
    let numbers = numbers.collect_vec();
    let mut figures = numbers.iter().map(|(figure, _)| *figure).collect_vec();
    let mut fits = Vec::new();
    for ((kept, _), (held, variance)) in numbers.iter().tuple_combinations() {
        fits.push(Pair::new(*kept, *held, Fit::test(None, *variance, false)));
    }
    for category in 0..stratum.categories() {
        let column = stratum.numbers.len() + category;
        let counts = stratum.shown_counts(category);
        figures.extend(counts.iter().enumerate().filter_map(|(level, rows)| {
            Some(Figure {
                column,
                level: Some(level),
                ones: Some((*rows)?),
            })
        }));
        let whole = Figure {
            column,
            level: None,
            ones: None,
        };
        for (held, variance) in &numbers {
            let test = Fit::test(
                Some(counts.len()),
                *variance,
                stratum.hidden_rows(category) > 0,
            );
            fits.push(Pair::new(whole, *held, test));
        }
    }

    let may_be_copies = move |(a, b): &(Figure, Figure)| match (a.ones, b.ones) {
        _ if a.column >= b.column => false,
        (Some(a), Some(b)) => is_rare(a.abs_diff(b), min_count),
        _ => a.level.is_none() && b.level.is_none(),
    };
    let copies = iproduct!(figures.clone(), figures).filter(may_be_copies);
    let copies = copies.map(|(kept, held)| Pair::new(kept, held, Test::Copy));
    copies.chain(fits)
}

impl Pair {
    fn new(kept: Figure, held: Figure, test: Test) -> Self {
        Self {
            kept,
            held,
            test,
            odd_rows: 0,
        }
    }

    /// Says whether the two may still be twins.
    fn add(&mut self, row: &[f64], min_count: u64) -> bool {
        let (kept, held) = (self.kept.of(row), self.held.of(row));
        let has_only_one = kept.is_nan() != held.is_nan();
        let has_both = !kept.is_nan() && !held.is_nan();
        match &mut self.test {
            Test::Copy => {
                self.odd_rows += u64::from(has_only_one || (has_both && kept != held));
                self.odd_rows < min_count
            }
            Test::Fit(fit) => {
                self.odd_rows += u64::from(has_only_one);
                self.odd_rows < min_count && (!has_both || fit.add(kept, held))
            }
        }
    }

    /// For one that has lasted through all rows.
    fn shows_rows(&self, min_count: u64) -> bool {
        is_rare(self.odd_rows, min_count)
            || matches!(&self.test, Test::Fit(fit) if fit.has_hidden_levels)
    }
}

impl Fit {
    fn test(levels: Option<usize>, variance: f64, has_hidden_levels: bool) -> Test {
        Test::Fit(Self {
            parts: vec![Moments::default(); levels.unwrap_or(1)],
            is_by_level: levels.is_some(),
            variance,
            has_hidden_levels,
        })
    }

    /// Says whether it still fits.
    fn add(&mut self, x: f64, y: f64) -> bool {
        let part = if self.is_by_level { x as usize } else { 0 };
        self.parts[part].add(x, y);
        self.parts.iter().map(Moments::residue).sum::<f64>() < self.variance
    }
}

/// About the means, by Welford's method.
#[derive(Clone, Default)]
struct Moments {
    n: f64,
    mean_x: f64,
    mean_y: f64,
    xx: f64,
    xy: f64,
    yy: f64,
}

impl Moments {
    fn add(&mut self, x: f64, y: f64) {
        self.n += 1.0;
        let (from_x, from_y) = (x - self.mean_x, y - self.mean_y);
        self.mean_x += from_x / self.n;
        self.mean_y += from_y / self.n;
        self.xx += from_x * (x - self.mean_x);
        self.xy += from_x * (y - self.mean_y);
        self.yy += from_y * (y - self.mean_y);
    }

    /// The squares of y about its line on x.
    fn residue(&self) -> f64 {
        if self.xx > 0.0 {
            self.yy - self.xy * self.xy / self.xx
        } else {
            self.yy
        }
    }
}
