//! A site's side of an analysis. All its limits on disclosure are in this folder, and hold for any question.

mod complete;
mod cox;
mod curves;
mod describe;
mod design;
mod glm;
mod leverage;
mod model;
mod stratum;
mod tally;
mod twins;

use itertools::Itertools;

use crate::analysis::{Analysis, Kind};
use crate::dataset::{Dataset, UsedColumns};
use crate::error::{Error, Result};
use crate::level::{Level, MAX_LEVELS};
use crate::messages::{Answer, Ask, Question};
use crate::rows::Scratch;
use curves::Lifetimes;
use describe::Cohort;
use model::Model;

/// Of one analysis. A question that is repeated does not count.
const MAX_STEPS: usize = 100;
/// Two grids that differ by less could find one row's time between their edges.
const LEAST_WIDENING: f64 = 1.05;

/// One site's rows for one analysis.
pub struct Site {
    name: String,
    work: Work,
    /// For each category: those that the site may name.
    levels: Vec<Vec<Level>>,
    asked: Vec<Question>,
    latest: Option<(Question, Answer)>,
}

enum Work {
    Describe(Cohort),
    Model(Model),
    Curves(Lifetimes),
}

impl Site {
    /// Reads the columns that `analysis` uses, and fails if their sums would show too few rows.
    pub fn open(
        name: &str,
        analysis: &Analysis,
        dataset: &Dataset,
        scratch: &Scratch,
    ) -> Result<Self> {
        analysis.check()?;
        let used = UsedColumns::read(analysis, dataset, scratch)?;
        let min_count = dataset.min_count;
        let work = match analysis.kind {
            Kind::Describe => Work::Describe(Cohort::new(analysis, used, min_count)?),
            Kind::Glm | Kind::Cox => Work::Model(Model::new(analysis, used, min_count)?),
            Kind::KaplanMeier => Work::Curves(Lifetimes::new(analysis, used, min_count)?),
        };
        let mut levels = match &work {
            Work::Describe(cohort) => cohort.shown_levels(),
            Work::Model(model) => model.complete.present_levels(),
            Work::Curves(lifetimes) => lifetimes.complete.present_levels(),
        };
        // The order in which they came would tell of the first rows.
        levels.iter_mut().for_each(|levels| levels.sort());
        Ok(Self {
            name: name.into(),
            work,
            levels,
            asked: Vec::new(),
            latest: None,
        })
    }

    /// The answer and the error may both leave the site.
    pub fn answer(&mut self, question: &Question) -> Result<Answer> {
        if let Some((_, answer)) = self.latest.as_ref().filter(|it| it.0 == *question) {
            return Ok(answer.clone());
        }
        if !question.asks_for_sums() {
            let levels = self.levels.clone();
            let sums = Vec::new();
            return Ok(Answer { levels, sums });
        }
        self.check_levels(&question.levels)?;
        self.note(question)?;
        let sums = match &self.work {
            Work::Describe(cohort) => cohort.sums(question),
            Work::Model(model) => model.sums(question, &self.name),
            Work::Curves(lifetimes) => lifetimes.sums(question),
        };
        let sums = sums?.ok_or_else(senseless)?;
        if sums.len() > Answer::MAX_SUMS {
            return Err(Error::in_key(
                "columns",
                format!(
                    "the analysis is past the limit of {} sums in a step; give it fewer columns or groups",
                    Answer::MAX_SUMS
                ),
            ));
        }
        if !sums.iter().all(|sum| sum.abs() <= Answer::LARGEST) {
            return Err(senseless());
        }
        let levels = Vec::new();
        let answer = Answer { levels, sums };
        self.latest = Some((question.clone(), answer.clone()));
        Ok(answer)
    }

    fn check_levels(&self, asked: &[Vec<Level>]) -> Result<()> {
        let fits = |(own, asked): (&Vec<Level>, &Vec<Level>)| {
            asked.len() <= MAX_LEVELS
                && asked.iter().sorted().dedup().count() == asked.len()
                && own.iter().all(|level| asked.contains(level))
        };
        if asked.len() != self.levels.len() || !self.levels.iter().zip(asked).all(fits) {
            return Err(senseless());
        }
        Ok(())
    }

    /// Counts a new question, unless it and an earlier one together would show too much.
    fn note(&mut self, question: &Question) -> Result<()> {
        if self.asked.contains(question) {
            return Ok(());
        }
        if self.asked.len() == MAX_STEPS {
            return Err(Error::disclosure(format!(
                "the analysis is past the limit of {MAX_STEPS} steps"
            )));
        }
        let rules_out = |earlier: &Question| match (&earlier.ask, &question.ask) {
            (Ask::Grid { .. } | Ask::Curves(_), _) => true,
            (Ask::Width { width: before }, Ask::Width { width }) => {
                *width < before * LEAST_WIDENING
            }
            _ => false,
        };
        let is_untried = |width: f64| self.asked.iter().all(|it| it.ask != Ask::Width { width });
        if self.asked.iter().any(rules_out)
            || matches!(question.ask, Ask::Curves(grid) if is_untried(grid.width))
        {
            return Err(Error::disclosure(
                "a grid may only get coarser, and an analysis has the counts of only one; run it again",
            ));
        }
        self.asked.push(question.clone());
        Ok(())
    }
}

fn senseless() -> Error {
    Error::other("the question does not fit the analysis")
}
