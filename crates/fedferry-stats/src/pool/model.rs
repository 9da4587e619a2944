//! A regression: its terms, where its fit starts, and its table.

use std::collections::BTreeMap;
use std::f64::consts::TAU;

use itertools::Itertools;
use nalgebra::{DMatrix, DVector};
use statrs::distribution::{ContinuousCDF, Normal, StudentsT};

use super::asker::{Asker, Totals, with_reference_first};
use super::newton::{self, Failure, Maximum, Point};
use crate::analysis::{Analysis, Family, SITE};
use crate::error::{Error, ErrorKind, Result};
use crate::level::Level;
use crate::matrix::{triangle_len, unfolded};
use crate::messages::{Ask, MAX_TERMS, Step, SumReader};
use crate::outcome::{Coefficient, Fit};

const INTERCEPT: &str = "intercept";
/// From here on Student's distribution is the normal one to seven digits.
const MANY_DEGREES: f64 = 1e7;

struct Term {
    name: String,
    /// The intercept has none.
    column: Option<String>,
}

struct Terms {
    /// Those that a site has, and then one for each of `sites`.
    all: Vec<Term>,
    /// Those with an effect of their own.
    sites: Vec<String>,
    references: BTreeMap<String, String>,
    /// For each of `columns`, in a generalised linear model: its pooled mean.
    centres: Vec<f64>,
}

pub(super) fn fit(asker: &mut Asker<'_>) -> Result<Fit> {
    let analysis = asker.analysis;
    let mut terms = Terms::of(asker)?;
    let Totals { rows, means } = asker.totals()?;
    let n = rows.pooled.used as f64;
    let mean_of = |role| analysis.place_of(role).map(|place| means[place]);
    let outcome = mean_of(&analysis.outcome)
        .or(mean_of(&analysis.event))
        .unwrap_or_default();
    let is_binary = matches!(analysis.family, None | Some(Family::Binomial));
    let events = (outcome * n).round();

    let mut start = DVector::zeros(terms.all.len());
    if let Some(family) = analysis.family {
        terms.centres = means[..analysis.columns.len()].into();
        start[0] = link(family, outcome) - mean_of(&analysis.offset).unwrap_or(0.0);
    }
    let is_constant = match analysis.family {
        Some(Family::Gaussian) => false,
        Some(Family::Binomial) => events <= 0.0 || events >= n,
        Some(Family::Poisson) | None => events <= 0.0,
    };
    if is_constant {
        let name = explained(analysis);
        return Err(Error::fit(format!(
            "the column {name:?} is the same in every row, so there is nothing to explain"
        )));
    }

    let evaluate = &mut |coefficients: &DVector<f64>| terms.evaluate(asker, coefficients);
    let explain = |failure| terms.explain(failure, analysis);
    let (maximum, degrees) = match analysis.family {
        Some(Family::Gaussian) => {
            let (maximum, at_start) = newton::solve(start, evaluate).map_err(explain)?;
            let degrees = n - terms.all.len() as f64;
            (
                with_variance(maximum, at_start, n, degrees, analysis)?,
                degrees,
            )
        }
        family => {
            let weight_of = |point: &Point| family.map_or(events, |_| point.information[(0, 0)]);
            (
                newton::maximise(start, weight_of, evaluate).map_err(explain)?,
                f64::INFINITY,
            )
        }
    };
    Ok(Fit {
        n: rows.pooled.used,
        events: is_binary.then_some(events as u64),
        log_likelihood: maximum.log_likelihood,
        coefficients: terms.table(maximum, degrees)?,
        references: terms.references,
        rows,
    })
}

fn explained(analysis: &Analysis) -> &str {
    let name = analysis.outcome.as_ref().or(analysis.event.as_ref());
    name.map_or("", String::as_str)
}

fn link(family: Family, mean: f64) -> f64 {
    match family {
        Family::Gaussian => mean,
        Family::Binomial => (mean / (1.0 - mean)).ln(),
        Family::Poisson => mean.ln(),
    }
}

/// The sites' sums are for a variance of 1, so a linear regression's own is put in afterwards.
fn with_variance(
    maximum: Maximum,
    at_start: f64,
    n: f64,
    degrees: f64,
    analysis: &Analysis,
) -> Result<Maximum> {
    let squares = -2.0 * maximum.log_likelihood;
    if squares <= -2.0 * at_start * 1e-24 || degrees < 1.0 {
        return Err(Error::fit(format!(
            "the column {:?} is constant or follows exactly from the others, so the model has no standard errors; leave out the column that gives it",
            explained(analysis)
        )));
    }
    Ok(Maximum {
        log_likelihood: -n / 2.0 * ((TAU * squares / n).ln() + 1.0),
        covariance: maximum.covariance * (squares / degrees),
        coefficients: maximum.coefficients,
    })
}

impl Terms {
    fn of(asker: &Asker<'_>) -> Result<Self> {
        let analysis = asker.analysis;
        let intercept = analysis.family.map(|_| Term {
            name: INTERCEPT.into(),
            column: None,
        });
        let numbers = analysis.columns.iter().map(|name| Term {
            name: name.clone(),
            column: Some(name.clone()),
        });
        let mut terms = Self {
            all: intercept.into_iter().chain(numbers).collect(),
            sites: Vec::new(),
            references: BTreeMap::new(),
            centres: Vec::new(),
        };
        for (name, levels) in analysis.categories.iter().zip(&asker.levels) {
            terms.add_category(name, &levels.iter().map(Level::to_string).collect_vec())?;
        }
        if analysis.site_effects {
            if asker.is_masked {
                return Err(Error::in_key(
                    "site_effects",
                    "site_effects needs each site's own sums, which masks hide",
                ));
            }
            let mut sites = asker.sites.clone();
            let first = with_reference_first(
                analysis,
                SITE,
                sites.iter().map(|it| Level::new(it)).collect(),
            )?;
            let place = sites.iter().position(|it| Level::new(it) == first[0]);
            sites[..=place.unwrap_or(0)].rotate_right(1);
            terms.add_category(SITE, &sites)?;
            terms.sites = sites.split_off(1);
        }
        if terms.all.len() > MAX_TERMS {
            let message = format!(
                "the model is past the limit of {MAX_TERMS} terms; use fewer columns or levels"
            );
            return Err(Error::in_key("categories", message));
        }
        Ok(terms)
    }

    fn add_category(&mut self, name: &str, levels: &[String]) -> Result<()> {
        let [reference, others @ ..] = levels else {
            return Ok(());
        };
        if others.is_empty() {
            return Err(Error::fit(format!(
                "{name:?} has only one level, so it explains nothing; leave it out"
            )));
        }
        self.references.insert(name.into(), reference.clone());
        self.all.extend(others.iter().map(|level| Term {
            name: format!("{name}={level}"),
            column: Some(name.into()),
        }));
        Ok(())
    }

    fn evaluate(&self, asker: &mut Asker<'_>, coefficients: &DVector<f64>) -> Result<Point> {
        let (len, shared) = (self.all.len(), self.all.len() - self.sites.len());
        let (of_all, of_sites) = coefficients.as_slice().split_at(shared);
        let sums = asker.ask(Ask::Step(Step {
            centres: self.centres.clone(),
            coefficients: of_all.into(),
            site_effects: self
                .sites
                .iter()
                .cloned()
                .zip(of_sites.iter().copied())
                .collect(),
        }))?;
        let point_in = |sums: &[f64]| {
            let mut reader = SumReader(sums);
            Ok(Point {
                log_likelihood: reader.number()?,
                gradient: DVector::from_column_slice(reader.take(shared)?),
                information: unfolded(reader.take(triangle_len(shared))?, shared),
            })
        };
        let mut point: Point = point_in(&sums.pooled)?;
        point.gradient.resize_vertically_mut(len, 0.0);
        point.information.resize_mut(len, len, 0.0);
        // A site's term is the intercept in its own rows, and 0 in all others.
        for (site, term) in self.sites.iter().zip(shared..) {
            let own = point_in(&sums.by_site[site])?;
            point.gradient[term] = own.gradient[0];
            point.information[(term, term)] = own.information[(0, 0)];
            for other in 0..shared {
                point.information[(term, other)] = own.information[(0, other)];
                point.information[(other, term)] = own.information[(0, other)];
            }
        }
        Ok(point)
    }

    fn columns_of(&self, terms: impl IntoIterator<Item = usize>) -> Vec<String> {
        let columns = terms
            .into_iter()
            .filter_map(|term| self.all[term].column.as_ref());
        columns.unique().map(|name| format!("{name:?}")).collect()
    }

    fn explain(&self, failure: Failure, analysis: &Analysis) -> Error {
        let outcome = explained(analysis);
        match failure {
            Failure::Collinear(terms) => Error::fit(match &self.columns_of(terms)[..] {
                [column] => format!(
                    "the column {column} is constant, or is so within each site of a model that tells sites apart, and so is collinear; leave it out"
                ),
                columns => format!(
                    "the columns {} are collinear, so the model cannot tell them apart; leave one out",
                    columns.join(", ")
                ),
            }),
            Failure::Diverges { moves, refusal } => {
                let with_column = (0..moves.len()).filter(|term| self.all[*term].column.is_some());
                let greatest = with_column
                    .clone()
                    .map(|term| moves[term])
                    .fold(0.0, f64::max);
                let growing = with_column.filter(|term| moves[*term] >= greatest / 3.0);
                let columns = self.columns_of(growing).join(" and ");
                let refusal = refusal.map(|it| format!("\n{it}")).unwrap_or_default();
                Error::fit(format!(
                    "the fit does not converge, since the coefficient of {columns} keeps growing. That is the sign of separation, where a column predicts {outcome:?} perfectly in some rows; leave it out, or have the sites join its levels with recode{refusal}"
                ))
            }
            Failure::Other(error) => match &analysis.offset {
                Some(offset) if error.kind() == ErrorKind::Step => Error::disclosure(format!(
                    "{error}\nThe offset {offset:?} gives a few rows all the weight. It is added as it is, so a time at risk must be its logarithm"
                )),
                _ => error,
            },
        }
    }

    /// With Student's distribution, unless the `degrees` of freedom are very many.
    fn table(&self, maximum: Maximum, degrees: f64) -> Result<Vec<Coefficient>> {
        // The intercept was that of centred columns.
        let mut uncentring = DMatrix::identity(self.all.len(), self.all.len());
        for (centre, term) in self.centres.iter().zip(1..) {
            uncentring[(0, term)] = -centre;
        }
        let estimates = &uncentring * maximum.coefficients;
        let variances = (&uncentring * maximum.covariance)
            .component_mul(&uncentring)
            .column_sum();

        let student = StudentsT::new(0.0, 1.0, degrees)
            .ok()
            .filter(|_| degrees < MANY_DEGREES);
        let normal = Normal::standard();
        let reach = student.map_or_else(|| normal.inverse_cdf(0.975), |it| reach_of(&it));
        let row = |((term, &estimate), variance): ((&Term, &f64), &f64)| {
            let se = variance.sqrt();
            let distance = (estimate / se).abs();
            if !distance.is_finite() || !se.is_finite() {
                return Err(Error::fit(format!(
                    "{:?} has no standard error; leave it out",
                    term.name
                )));
            }
            Ok(Coefficient {
                name: term.name.clone(),
                estimate,
                se,
                low: estimate - reach * se,
                high: estimate + reach * se,
                p: 2.0 * student.map_or_else(|| normal.sf(distance), |it| it.sf(distance)),
            })
        };
        self.all
            .iter()
            .zip(&estimates)
            .zip(&variances)
            .map(row)
            .collect()
    }
}

/// Of the 95% interval, by halving. The library's inverse loses its fifth digit at many degrees of freedom.
fn reach_of(student: &StudentsT) -> f64 {
    let (mut low, mut high) = (1.0, 13.0);
    while high - low > 1e-13 {
        let middle = f64::midpoint(low, high);
        if student.sf(middle) > 0.025 {
            low = middle;
        } else {
            high = middle;
        }
    }
    high
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interval_has_its_width_at_any_degrees_of_freedom() {
        for (degrees, reach) in [(1.0, 12.706204736), (500_000.0, 1.959968729)] {
            let student = StudentsT::new(0.0, 1.0, degrees).unwrap();
            assert!((reach_of(&student) - reach).abs() < 1e-7, "{degrees}");
        }
    }
}
