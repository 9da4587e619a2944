//! One step of Cox's regression at a site, which is a stratum of its own. Ties are Efron's.

use super::design::{Design, Weighed};
use super::tally::Tally;
use crate::analysis::Analysis;
use crate::error::Result;
use crate::matrix::{add_products, add_scaled, dot, triangle_len};
use crate::rows::Rows;

pub(super) struct Survival {
    /// Their places in a row.
    pub(super) time: usize,
    pub(super) event: usize,
    /// The site's own, since a stratum's sums do not depend on them.
    pub(super) centres: Vec<f64>,
}

impl Survival {
    pub(super) fn of(analysis: &Analysis, rows: &Rows) -> Result<Self> {
        let [time, event] =
            [&analysis.time, &analysis.event].map(|it| analysis.place_of(it).unwrap_or(0));
        let mut first_event = f64::INFINITY;
        rows.scan(|row| {
            if row[event] == 1.0 {
                first_event = first_event.min(row[time]);
            }
        })?;
        // Only of rows that are ever at risk, so that a column which is constant among those is exactly 0.
        let mut tallies = vec![Tally::default(); analysis.columns.len()];
        rows.scan(|row| {
            if row[time] >= first_event || first_event.is_infinite() {
                tallies
                    .iter_mut()
                    .zip(row)
                    .for_each(|(it, value)| it.add(*value));
            }
        })?;
        Ok(Self {
            time,
            event,
            centres: tallies.iter().map(Tally::mean).collect(),
        })
    }
}

/// Over some rows: the sum of their risks, of their terms times those, and of the terms' products times those.
struct Moments {
    risk: f64,
    terms: Vec<f64>,
    products: Vec<f64>,
}

impl Moments {
    fn new(size: usize) -> Self {
        Self {
            risk: 0.0,
            terms: vec![0.0; size],
            products: vec![0.0; triangle_len(size)],
        }
    }

    fn add(&mut self, risk: f64, terms: &[f64]) {
        self.risk += risk;
        add_scaled(&mut self.terms, risk, terms);
        add_products(&mut self.products, risk, terms);
    }

    fn clear(&mut self) {
        self.risk = 0.0;
        self.terms.fill(0.0);
        self.products.fill(0.0);
    }
}

/// The partial likelihood, from the latest time down.
struct Sweep {
    at_risk: Moments,
    /// The events of the present time, which are among those at risk too.
    tied: Moments,
    events: u64,
    log_likelihood: f64,
    gradient: Vec<f64>,
    information: Vec<f64>,
}

impl Sweep {
    /// Each of a time's events sees those at risk less a growing share of the tied ones.
    fn close_time(&mut self) {
        if self.events == 0 {
            return;
        }
        let Self { at_risk, tied, .. } = self;
        // By power of that share: its sums over the risk that is left, and over the square of that.
        let (mut once, mut twice) = ([0.0; 2], [0.0; 3]);
        for event in 0..self.events {
            let share = event as f64 / self.events as f64;
            let risk = at_risk.risk - share * tied.risk;
            self.log_likelihood -= risk.ln();
            let powers = [1.0, share, share * share];
            add_scaled(&mut once, 1.0 / risk, &powers);
            add_scaled(&mut twice, 1.0 / (risk * risk), &powers);
        }
        add_scaled(&mut self.gradient, -once[0], &at_risk.terms);
        add_scaled(&mut self.gradient, once[1], &tied.terms);
        add_scaled(&mut self.information, once[0], &at_risk.products);
        add_scaled(&mut self.information, -once[1], &tied.products);
        let mut information = &mut self.information[..];
        for (index, (all, own)) in at_risk.terms.iter().zip(&tied.terms).enumerate() {
            let (line, rest) = information.split_at_mut(index + 1);
            add_scaled(line, twice[1] * own - twice[0] * all, &at_risk.terms);
            add_scaled(line, twice[1] * all - twice[2] * own, &tied.terms);
            information = rest;
        }
        self.events = 0;
        self.tied.clear();
    }
}

/// The `rows` have their latest time first.
pub(super) fn sums(
    rows: &Rows,
    design: &Design,
    survival: &Survival,
    coefficients: &[f64],
) -> Result<Weighed> {
    let size = design.len;
    let mut sweep = Sweep {
        at_risk: Moments::new(size),
        tied: Moments::new(size),
        events: 0,
        log_likelihood: 0.0,
        gradient: vec![0.0; size],
        information: vec![0.0; triangle_len(size)],
    };
    let mut terms = vec![0.0; size];
    let mut time = f64::INFINITY;
    let mut squared_weights = 0.0;
    rows.scan(|row| {
        if row[survival.time] != time {
            sweep.close_time();
            time = row[survival.time];
        }
        design.fill(row, &mut terms);
        let predictor = dot(coefficients, &terms);
        let risk = predictor.exp();
        squared_weights += risk * risk;
        sweep.at_risk.add(risk, &terms);
        if row[survival.event] == 1.0 {
            sweep.events += 1;
            sweep.tied.add(risk, &terms);
            sweep.log_likelihood += predictor;
            add_scaled(&mut sweep.gradient, 1.0, &terms);
        }
    })?;
    sweep.close_time();
    Ok(Weighed {
        sums: [
            vec![sweep.log_likelihood],
            sweep.gradient,
            sweep.information,
        ]
        .concat(),
        weights: sweep.at_risk.risk,
        squared_weights,
    })
}
