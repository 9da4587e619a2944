//! Putting questions to the sites, with the levels of all of them.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use crate::analysis::Analysis;
use crate::error::{Error, Result};
use crate::level::{Level, MAX_LEVELS, MAX_NAME};
use crate::matrix::add_scaled;
use crate::messages::{Answers, Ask, Question, SumReader, misfit};
use crate::outcome::{RowCounts, RowUse};

pub(super) struct Asker<'a> {
    pub(super) analysis: &'a Analysis,
    ask: &'a mut dyn FnMut(&Question) -> Result<Answers>,
    /// In the order of their names.
    pub(super) sites: Vec<String>,
    pub(super) is_masked: bool,
    /// For each category, and then for `by`. A reference comes first.
    pub(super) levels: Vec<Vec<Level>>,
}

/// The answers to one question.
pub(super) struct Sums {
    pub(super) pooled: Vec<f64>,
    /// It is empty under masks.
    pub(super) by_site: BTreeMap<String, Vec<f64>>,
}

/// Those of the whole rows.
pub(super) struct Totals {
    pub(super) rows: RowUse,
    /// For each used number.
    pub(super) means: Vec<f64>,
}

impl<'a> Asker<'a> {
    pub(super) fn begin(
        analysis: &'a Analysis,
        ask: &'a mut dyn FnMut(&Question) -> Result<Answers>,
    ) -> Result<Self> {
        let answers = ask(&Question {
            levels: Vec::new(),
            ask: Ask::Levels,
        })?;
        if answers.by_site.is_empty() {
            return Err(Error::other("no site has answered"));
        }
        let mut levels = Vec::new();
        for (index, name) in analysis.grouping().enumerate() {
            let mut all = BTreeSet::new();
            for answer in answers.by_site.values() {
                let own = answer.levels.get(index);
                let own = own.filter(|own| own.iter().all(|it| it.as_str().len() <= MAX_NAME));
                for level in own.ok_or_else(misfit)? {
                    all.insert(level.clone());
                }
            }
            if all.len() > MAX_LEVELS {
                return Err(Error::data(format!(
                    "the column {name:?} is past the limit of {MAX_LEVELS} levels at all sites together; have them use the same codes, with recode"
                )));
            }
            levels.push(with_reference_first(
                analysis,
                name,
                all.into_iter().collect(),
            )?);
        }
        Ok(Self {
            analysis,
            ask,
            sites: answers.by_site.into_keys().collect(),
            is_masked: answers.total.is_some(),
            levels,
        })
    }

    pub(super) fn ask(&mut self, ask: Ask) -> Result<Sums> {
        let levels = self.levels.clone();
        let answers = (self.ask)(&Question { levels, ask })?;
        if !answers.by_site.keys().eq(&self.sites) || answers.total.is_some() != self.is_masked {
            return Err(Error::other("not the same sites have answered each step"));
        }
        let mut by_site = BTreeMap::new();
        let mut pooled = answers.total.unwrap_or_default();
        for (site, answer) in answers.by_site.into_iter().filter(|_| !self.is_masked) {
            if by_site.is_empty() {
                pooled = vec![0.0; answer.sums.len()];
            }
            if answer.sums.len() != pooled.len() {
                return Err(misfit());
            }
            add_scaled(&mut pooled, 1.0, &answer.sums);
            by_site.insert(site, answer.sums);
        }
        if !pooled.iter().all(|sum| sum.is_finite()) {
            return Err(misfit());
        }
        Ok(Sums { pooled, by_site })
    }

    /// For a model or curves.
    pub(super) fn totals(&mut self) -> Result<Totals> {
        let sums = self.ask(Ask::Totals)?;
        let mut reader = SumReader(&sums.pooled);
        let pooled = self.row_counts(&mut reader)?;
        let of_numbers = reader.take(self.analysis.numbers().count())?;
        let means = of_numbers
            .iter()
            .map(|sum| sum / pooled.used as f64)
            .collect();
        if pooled.used == 0 {
            return Err(misfit());
        }
        let mut by_site = BTreeMap::new();
        for (site, sums) in &sums.by_site {
            by_site.insert(site.clone(), self.row_counts(&mut SumReader(sums))?);
        }
        Ok(Totals {
            rows: RowUse { pooled, by_site },
            means,
        })
    }

    fn row_counts(&self, reader: &mut SumReader<'_>) -> Result<RowCounts> {
        let mut count = || reader.number().map(|count| count as u64);
        let (used, left_out) = (count()?, count()?);
        let missing = self
            .analysis
            .used_columns()
            .map(|name| Ok((name.into(), count()?)));
        Ok(RowCounts {
            used,
            left_out,
            missing: missing.collect::<Result<_>>()?,
        })
    }
}

pub(super) fn with_reference_first(
    analysis: &Analysis,
    category: &str,
    mut levels: Vec<Level>,
) -> Result<Vec<Level>> {
    let Some(reference) = analysis.reference_of(category) else {
        return Ok(levels);
    };
    let Some(place) = levels.iter().position(|level| level == reference) else {
        return Err(Error::in_key(
            "reference",
            format!(
                "the reference {:?} is no level of {category:?}; choose one of {}",
                reference.as_str(),
                levels
                    .iter()
                    .map(|it| format!("{:?}", it.as_str()))
                    .join(", ")
            ),
        ));
    };
    levels[..=place].rotate_right(1);
    Ok(levels)
}
