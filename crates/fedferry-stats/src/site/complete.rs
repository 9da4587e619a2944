//! The rows that have every used column, which are those of a model or of curves.

use itertools::Itertools;

use super::tally::{Tally, is_rare};
use crate::analysis::{Analysis, Family};
use crate::dataset::UsedColumns;
use crate::error::{Error, Result};
use crate::level::Level;
use crate::rows::Rows;

/// All that is known of them but the rows themselves.
pub(super) struct Complete {
    pub(super) min_count: u64,
    pub(super) n: u64,
    left_out: u64,
    missing: Vec<u64>,
    /// For each number.
    pub(super) tallies: Vec<Tally>,
    /// For each category: its levels with their rows.
    levels: Vec<Vec<(Level, u64)>>,
}

impl Complete {
    /// It fails if they are too few, if one of their levels is, or if a column does not fit its role.
    pub(super) fn new(
        analysis: &Analysis,
        used: UsedColumns,
        min_count: u64,
    ) -> Result<(Self, Rows)> {
        let with_count = |levels: Vec<Level>| levels.into_iter().map(|it| (it, 0)).collect_vec();
        let mut levels = used.levels.into_iter().map(with_count).collect_vec();
        let mut tallies = vec![Tally::default(); analysis.numbers().count()];
        used.rows.scan(|row| {
            let (numbers, places) = row.split_at(tallies.len());
            for (tally, value) in tallies.iter_mut().zip(numbers) {
                tally.add(*value);
            }
            for (levels, place) in levels.iter_mut().zip(places) {
                levels[*place as usize].1 += 1;
            }
        })?;
        let complete = Self {
            min_count,
            n: used.rows.count(),
            left_out: used.left_out,
            missing: used.missing,
            tallies,
            levels,
        };
        complete.check_count(analysis)?;
        complete.check_roles(analysis)?;
        complete.check_levels(analysis)?;
        Ok((complete, used.rows))
    }

    fn check_count(&self, analysis: &Analysis) -> Result<()> {
        if self.n >= self.min_count {
            return Ok(());
        }
        let most_missing = analysis
            .used_columns()
            .zip(&self.missing)
            .max_by_key(|it| it.1);
        let remedy = match most_missing.filter(|it| *it.1 > 0) {
            Some((name, _)) => {
                format!("{name:?} is missing most often, so leave out that column or the site")
            }
            None => "leave the site out of the job".into(),
        };
        Err(Error::disclosure(format!(
            "fewer rows than its min_count of {} have a value in every used column; {remedy}",
            self.min_count
        )))
    }

    /// An error names no line, since that would tell something of one row's value.
    fn check_roles(&self, analysis: &Analysis) -> Result<()> {
        let check = |role: &Option<String>, fits: fn(&Tally) -> bool, wanted: &str| match analysis
            .place_of(role)
            .zip(role.as_ref())
        {
            Some((place, name)) if !fits(&self.tallies[place]) => Err(Error::data(format!(
                "the column {name:?} must be {wanted}, and has other values; the site can turn those into such with recode, or name them under missing, in the dataset's entry"
            ))),
            _ => Ok(()),
        };
        match analysis.family {
            Some(Family::Binomial) => check(&analysis.outcome, Tally::is_zero_or_one, "0 or 1")?,
            Some(Family::Poisson) => {
                let is_count = |it: &Tally| it.least >= 0.0 && !it.has_fraction;
                check(&analysis.outcome, is_count, "a whole number from 0")?;
            }
            Some(Family::Gaussian) | None => {}
        }
        check(
            &analysis.event,
            Tally::is_zero_or_one,
            "1 for an event and 0 for a censored row",
        )?;
        check(&analysis.time, |it| it.least >= 0.0, "0 or more")
    }

    fn check_levels(&self, analysis: &Analysis) -> Result<()> {
        for (name, levels) in analysis.grouping().zip(&self.levels) {
            if levels
                .iter()
                .any(|(_, rows)| is_rare(*rows, self.min_count))
            {
                return Err(Error::disclosure(format!(
                    "a level of the column {name:?} has fewer rows than the site's min_count of {}; leave out that column or the site, or have the site join levels with recode",
                    self.min_count
                )));
            }
        }
        Ok(())
    }

    pub(super) fn present_levels(&self) -> Vec<Vec<Level>> {
        let present = |levels: &Vec<(Level, u64)>| {
            let present = levels.iter().filter(|(_, rows)| *rows > 0);
            present.map(|(level, _)| level.clone()).collect()
        };
        self.levels.iter().map(present).collect()
    }

    /// For each category and each of its levels: the place of that among the `asked` ones, which have all that are present.
    pub(super) fn places_among(&self, asked: &[Vec<Level>]) -> Vec<Vec<usize>> {
        let places = |(own, asked): (&Vec<(Level, u64)>, &Vec<Level>)| {
            let place_of = |(level, _): &(Level, u64)| asked.iter().position(|it| it == level);
            own.iter().map(|it| place_of(it).unwrap_or(0)).collect()
        };
        self.levels.iter().zip(asked).map(places).collect()
    }

    /// `sum_of` gives what may leave of the number at each place.
    pub(super) fn totals(&self, sum_of: impl Fn(usize, &Tally) -> f64) -> Vec<f64> {
        let counts = [self.n, self.left_out]
            .into_iter()
            .chain(self.missing.clone());
        let sums = self
            .tallies
            .iter()
            .enumerate()
            .map(|(place, it)| sum_of(place, it));
        counts.map(|count| count as f64).chain(sums).collect()
    }
}
