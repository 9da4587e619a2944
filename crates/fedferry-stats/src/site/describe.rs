//! A site's part in a description: its rows in a stratum for each group, and one for the rest.

use itertools::Itertools;

use super::stratum::Stratum;
use super::tally::is_rare;
use super::twins;
use crate::analysis::Analysis;
use crate::dataset::UsedColumns;
use crate::error::{Error, Result};
use crate::level::Level;
use crate::matrix::add_scaled;
use crate::messages::{Ask, MAX_EDGES, Question};
use crate::rows::Rows;

pub(super) struct Cohort {
    rows: Rows,
    /// Of each of `categories`.
    levels: Vec<Vec<Level>>,
    groups: Groups,
    /// One for each common group. Then one for the other rows, and an empty one for a group that is not among those.
    strata: Vec<Stratum>,
}

/// The levels of `by`.
#[derive(Default)]
struct Groups {
    /// The place of `by` in a row.
    column: Option<usize>,
    common: Vec<Level>,
    /// For each level: its stratum.
    strata: Vec<usize>,
    has_rare: bool,
}

impl Groups {
    fn new(column: usize, levels: Vec<Level>, rows: &Rows, min_count: u64) -> Result<Self> {
        let mut counts = vec![0; levels.len()];
        rows.scan(|row| {
            if !row[column].is_nan() {
                counts[row[column] as usize] += 1;
            }
        })?;
        let common = levels
            .iter()
            .zip(&counts)
            .filter(|(_, count)| **count >= min_count);
        let common = common
            .map(|(level, _)| level.clone())
            .sorted()
            .collect_vec();
        let stratum_of = |level| {
            common
                .iter()
                .position(|it| it == level)
                .unwrap_or(common.len())
        };
        Ok(Self {
            column: Some(column),
            strata: levels.iter().map(stratum_of).collect(),
            has_rare: counts.iter().any(|count| is_rare(*count, min_count)),
            common,
        })
    }

    fn stratum_of(&self, row: &[f64]) -> usize {
        match self.column.map(|column| row[column]) {
            Some(level) if !level.is_nan() => self.strata[level as usize],
            _ => self.common.len(),
        }
    }
}

impl Cohort {
    pub(super) fn new(analysis: &Analysis, used: UsedColumns, min_count: u64) -> Result<Self> {
        let UsedColumns {
            rows, mut levels, ..
        } = used;
        if rows.count() < min_count {
            return Err(Error::disclosure(format!(
                "the dataset {:?} has fewer rows than its min_count of {min_count}; leave the site out of the job",
                analysis.dataset
            )));
        }
        let groups = match analysis.place_of(&analysis.by) {
            Some(column) => {
                Groups::new(column, levels.pop().unwrap_or_default(), &rows, min_count)?
            }
            None => Groups::default(),
        };
        let empty = Stratum::new(analysis.columns.len(), &levels, min_count);
        let mut strata = vec![empty.clone(); groups.common.len() + 1];
        rows.scan(|row| strata[groups.stratum_of(row)].add(row))?;
        twins::hold_back(&mut strata, &rows, |row| groups.stratum_of(row), min_count)?;
        strata.push(empty.unknown_if(groups.has_rare));
        Ok(Self {
            rows,
            levels,
            groups,
            strata,
        })
    }

    /// Those whose count some stratum gives.
    pub(super) fn shown_levels(&self) -> Vec<Vec<Level>> {
        let of_category = |(category, levels): (usize, &Vec<Level>)| {
            let shown = self
                .strata
                .iter()
                .map(|it| it.shown_counts(category))
                .collect_vec();
            let is_shown = |place: &usize| shown.iter().any(|counts| counts[*place].is_some());
            (0..levels.len())
                .filter(is_shown)
                .map(|place| levels[place].clone())
                .collect()
        };
        let of_by = self.groups.column.map(|_| self.groups.common.clone());
        self.levels
            .iter()
            .enumerate()
            .map(of_category)
            .chain(of_by)
            .collect()
    }

    /// `None` for a question that makes no sense here.
    pub(super) fn sums(&self, question: &Question) -> Result<Option<Vec<f64>>> {
        let strata = self.strata.iter();
        let numbers = self.strata[0].numbers.len();
        let blocks: Vec<_> = match &question.ask {
            Ask::Totals => strata
                .map(|it| it.totals(&self.levels, &question.levels))
                .collect(),
            Ask::Spread { centres } if centres.len() == numbers => {
                strata.map(|it| it.spread(centres)).collect()
            }
            Ask::Grid { edges } if edges.len() == numbers && edges.iter().all(|it| is_grid(it)) => {
                let cells = self.count_cells(edges)?;
                strata
                    .zip(&cells)
                    .map(|(it, cells)| it.grid(edges, cells))
                    .collect()
            }
            _ => return Ok(None),
        };

        let stand_in = blocks.len() - 1;
        let mut sums = vec![0.0; blocks[0].len()];
        for block in &blocks[..stand_in] {
            add_scaled(&mut sums, 1.0, block);
        }
        for level in question.levels.get(self.levels.len()).into_iter().flatten() {
            let place = self.groups.common.iter().position(|it| it == level);
            sums.extend(&blocks[place.unwrap_or(stand_in)]);
        }
        Ok(Some(sums))
    }

    /// By stratum, column and cell.
    fn count_cells(&self, edges: &[Vec<f64>]) -> Result<Vec<Vec<Vec<u64>>>> {
        let empty = edges.iter().map(|it| vec![0; it.len() + 1]).collect_vec();
        let mut cells = vec![empty; self.strata.len()];
        self.rows.scan(|row| {
            let of_stratum = &mut cells[self.groups.stratum_of(row)];
            for ((cells, edges), value) in of_stratum.iter_mut().zip(edges).zip(row) {
                cells[edges.partition_point(|edge| edge < value)] += u64::from(!value.is_nan());
            }
        })?;
        Ok(cells)
    }
}

fn is_grid(edges: &[f64]) -> bool {
    edges.len() <= MAX_EDGES && edges.is_sorted_by(|a, b| a < b)
}
