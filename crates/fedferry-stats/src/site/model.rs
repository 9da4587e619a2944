//! A site's part in a regression: which models and which steps it refuses.

use super::complete::Complete;
use super::cox::{self, Survival};
use super::design::Design;
use super::glm::{self, Response};
use super::leverage;
use super::tally::Tally;
use crate::analysis::Analysis;
use crate::dataset::UsedColumns;
use crate::error::{Error, ErrorKind, Result};
use crate::level::Level;
use crate::messages::{Answer, Ask, MAX_TERMS, Question, Step};
use crate::rows::Rows;

const ROWS_PER_TERM: u64 = 3;

pub(super) struct Model {
    pub(super) complete: Complete,
    rows: Rows,
    /// How many of a row's first numbers are terms.
    columns: usize,
    form: Form,
}

enum Form {
    Glm(Response),
    Cox(Survival),
}

impl Model {
    pub(super) fn new(analysis: &Analysis, used: UsedColumns, min_count: u64) -> Result<Self> {
        let (complete, mut rows) = Complete::new(analysis, used, min_count)?;
        let columns = analysis.columns.len();
        let form = match Response::of(analysis) {
            Some(response) => Form::Glm(response),
            None => {
                let survival = Survival::of(analysis, &rows)?;
                rows = rows.falling_by(survival.time)?;
                Form::Cox(survival)
            }
        };
        let model = Self {
            complete,
            rows,
            columns,
            form,
        };
        model.design(vec![0.0; columns], &model.complete.present_levels())?;
        model.check_values(analysis)?;
        Ok(model)
    }

    /// Refuses columns whose sums and cross-products would show a few rows. Only the order of the times is used.
    fn check_values(&self, analysis: &Analysis) -> Result<()> {
        let Complete {
            tallies, min_count, ..
        } = &self.complete;
        let time = analysis.place_of(&analysis.time);
        for (place, name) in analysis.numbers().enumerate() {
            if Some(place) != time && tallies[place].is_nearly_constant(*min_count) {
                return Err(Error::disclosure(format!(
                    "in the column {name:?}, fewer rows than the site's min_count of {min_count} differ from its most common value; leave out that column or the site"
                )));
            }
        }
        if *min_count == 1 {
            return Ok(());
        }

        let levels = self.complete.present_levels();
        let means = tallies.iter().map(Tally::mean).collect();
        let design = Design::new(&self.complete, true, means, &levels);
        let Some(term) =
            leverage::term_that_shows_a_row(&self.rows, &design, time.map(|it| it + 1))?
        else {
            return Ok(());
        };
        let of_levels = analysis.grouping().zip(&levels);
        let of_levels =
            of_levels.flat_map(|(name, levels)| levels.iter().skip(1).map(move |_| name));
        let name = analysis
            .numbers()
            .chain(of_levels)
            .nth(term - 1)
            .unwrap_or_default();
        Err(Error::disclosure(format!(
            "one row stands so far apart in the column {name:?}, alone or beside the others, that the model's sums would show it; leave out that column or the site, or have the site look for a value that means missing"
        )))
    }

    fn design(&self, centres: Vec<f64>, levels: &[Vec<Level>]) -> Result<Design> {
        let has_intercept = matches!(self.form, Form::Glm(_));
        let design = Design::new(&self.complete, has_intercept, centres, levels);
        let terms = design.len;
        if terms > MAX_TERMS {
            let message = format!(
                "the model is past the limit of {MAX_TERMS} terms; use fewer columns or levels"
            );
            return Err(Error::in_key("categories", message));
        }
        if terms as u64 * ROWS_PER_TERM > self.complete.n {
            return Err(Error::disclosure(format!(
                "the model has {terms} terms, and may have at most a third as many as the site has whole rows; use fewer columns, or leave the site out"
            )));
        }
        Ok(design)
    }

    /// `None` for a question that makes no sense here.
    pub(super) fn sums(&self, question: &Question, site: &str) -> Result<Option<Vec<f64>>> {
        match &question.ask {
            Ask::Totals => {
                self.design(vec![0.0; self.columns], &question.levels)?;
                Ok(Some(self.complete.totals(
                    |place, tally| match &self.form {
                        Form::Cox(survival) if place != survival.event => 0.0,
                        _ => tally.sum(),
                    },
                )))
            }
            Ask::Step(step) => self.step(step, &question.levels, site),
            _ => Ok(None),
        }
    }

    fn step(&self, step: &Step, levels: &[Vec<Level>], site: &str) -> Result<Option<Vec<f64>>> {
        let centres = match &self.form {
            Form::Glm(_) => step.centres.clone(),
            Form::Cox(survival) => survival.centres.clone(),
        };
        let is_fitting = centres.len() == self.columns;
        let design = self.design(centres, levels)?;
        if !is_fitting || step.coefficients.len() != design.len {
            return Ok(None);
        }
        let weighed = match &self.form {
            Form::Glm(response) => {
                let mut coefficients = step.coefficients.clone();
                coefficients[0] += step.site_effects.get(site).unwrap_or(&0.0);
                glm::sums(&self.rows, &design, response, &coefficients)?
            }
            Form::Cox(survival) => cox::sums(&self.rows, &design, survival, &step.coefficients)?,
        };

        // Weights that have vanished or overflowed could hide how uneven they are.
        let is_in_range = (1e-200..=1e200).contains(&weighed.squared_weights)
            && weighed.sums.iter().all(|sum| sum.abs() <= Answer::LARGEST);
        let effective_rows = weighed.weights.powi(2) / weighed.squared_weights;
        let min_count = self.complete.min_count;
        if !is_in_range || effective_rows < min_count as f64 * (1.0 - 1e-9) {
            return Err(Error::new(
                ErrorKind::Step,
                format!(
                    "the step's effective rows are fewer than the site's min_count of {min_count}"
                ),
            ));
        }
        Ok(Some(weighed.sums))
    }
}
