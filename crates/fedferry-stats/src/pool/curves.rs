//! Kaplan-Meier curves on the finest grid that every site accepts, and the log-rank test.

use itertools::Itertools;
use nalgebra::DVector;
use statrs::distribution::{ChiSquared, ContinuousCDF, Normal};

use super::asker::{Asker, Totals};
use super::grid::{round_step, tidy};
use crate::error::{Error, Result};
use crate::level::Level;
use crate::matrix::{inverse, triangle_len, unfolded};
use crate::messages::{Ask, MAX_INTERVALS, SumReader, TimeGrid};
use crate::outcome::{Curve, Curves};

/// The group of curves without `by`.
const ALL: &str = "all";
/// Without `interval`, the finest grid has about this many up to the mean time.
const USUAL_INTERVALS: f64 = 25.0;
/// No grid is tried that is finer or coarser than the mean time by more than these.
const FINEST: f64 = 1.0 / 2000.0;
const COARSEST: f64 = 100.0;
/// One early dropout can leave a single interval. Past this share of the mean time, deferring is the smaller error.
const COARSEST_EXACT: f64 = 0.5;

pub(super) fn estimate(asker: &mut Asker<'_>) -> Result<Curves> {
    let Totals { rows, means } = asker.totals()?;
    let grid = find_grid(asker, means[0])?;
    let sums = asker.ask(Ask::Curves(grid))?.pooled;
    let mut reader = SumReader(&sums);
    let groups = asker
        .levels
        .first()
        .cloned()
        .unwrap_or(vec![Level::new(ALL)]);
    let mut curves = Vec::new();
    for group in &groups {
        let ended = reader.take(2 * grid.intervals)?.as_chunks().0;
        curves.push(curve(group, grid.width, ended, reader.number()?));
    }
    // Every site has accepted any number of empty intervals after its last row.
    let len_of = |curve: &Curve| curve.at_risk.iter().filter(|rows| **rows > 0).count();
    let len = curves.iter().map(len_of).max().unwrap_or(0);
    for curve in &mut curves {
        for counts in [&mut curve.at_risk, &mut curve.events] {
            counts.truncate(len);
        }
        for numbers in [
            &mut curve.times,
            &mut curve.survival,
            &mut curve.low,
            &mut curve.high,
        ] {
            numbers.truncate(len);
        }
    }
    Ok(Curves {
        n: rows.pooled.used,
        interval: grid.width,
        defers_censoring: grid.defers_censoring,
        log_rank_p: log_rank(&mut reader, groups.len())?,
        curves,
        rows,
    })
}

/// The finest width, and the most intervals of it that all sites accept.
fn find_grid(asker: &mut Asker<'_>, rough_mean_time: f64) -> Result<TimeGrid> {
    let scale = Some(rough_mean_time)
        .filter(|it| it.is_normal() && *it > 0.0)
        .unwrap_or(1.0);
    let finest = asker
        .analysis
        .interval
        .unwrap_or(round_step(scale / USUAL_INTERVALS));
    let mut multiple = (scale * FINEST / finest).ceil().max(1.0);
    let mut deferring = None;
    loop {
        let width = tidy(finest * multiple);
        let refusals = asker.ask(Ask::Width { width })?;
        let mut reader = SumReader(&refusals.pooled);
        let mut accepted = |defers_censoring| {
            let refusing = reader.take(MAX_INTERVALS)?;
            let last = refusing.iter().rposition(|sites| *sites == 0.0);
            Ok(last.map(|last| TimeGrid {
                width,
                intervals: last + 1,
                defers_censoring,
            }))
        };
        let is_coarse = width > scale * COARSEST_EXACT;
        let exact = accepted(false)?;
        if let Some(grid) = deferring.filter(|_| is_coarse).or(exact) {
            return Ok(grid);
        }
        deferring = deferring.or(accepted(true)?);
        if width > scale * COARSEST {
            let refusing = refusals.by_site.iter().filter(|(_, it)| !it.contains(&0.0));
            let sites = refusing.map(|(site, _)| site).join(", ");
            let analysis = asker.analysis;
            let within = analysis
                .by
                .as_ref()
                .map(|by| format!(" in some group of {by:?}"));
            return Err(Error::disclosure(format!(
                "{}: the column {:?} has fewer events or censored rows{} than min_count, however coarse the grid; use fewer groups, or leave the site out",
                if sites.is_empty() {
                    "some site"
                } else {
                    &sites
                },
                analysis.event.as_deref().unwrap_or_default(),
                within.unwrap_or_default()
            )));
        }
        // Every multiple at first, and then few enough for the limit on steps.
        multiple = if multiple < 16.0 {
            multiple + 1.0
        } else {
            (multiple * 1.2).round()
        };
    }
}

/// `ended` has the events and the censored rows of each interval.
fn curve(group: &Level, width: f64, ended: &[[f64; 2]], beyond: f64) -> Curve {
    let reach = Normal::standard().inverse_cdf(0.975);
    let mut curve = Curve {
        group: group.to_string(),
        times: Vec::new(),
        at_risk: Vec::new(),
        events: Vec::new(),
        survival: Vec::new(),
        low: Vec::new(),
        high: Vec::new(),
        median: None,
        beyond: beyond as u64,
    };
    let mut at_risk = ended.as_flattened().iter().sum::<f64>() + beyond;
    let (mut survival, mut greenwood) = (1.0_f64, 0.0_f64);
    for (&[events, censored], interval) in ended.iter().zip(1_u32..) {
        if events > 0.0 {
            survival *= (1.0 - events / at_risk).clamp(0.0, 1.0);
            greenwood += events / (at_risk * (at_risk - events));
        }
        let is_certain = survival == 0.0 || survival == 1.0;
        let spread = if is_certain {
            0.0
        } else {
            reach * greenwood.sqrt() / -survival.ln()
        };
        let time = tidy(width * f64::from(interval));
        curve.times.push(time);
        curve.at_risk.push(at_risk as u64);
        curve.events.push(events as u64);
        curve.survival.push(survival);
        curve.low.push(survival.powf(spread.exp()));
        curve.high.push(survival.powf((-spread).exp()));
        curve.median = curve.median.or((survival <= 0.5 + 1e-12).then_some(time));
        at_risk -= events + censored;
    }
    curve
}

fn log_rank(reader: &mut SumReader<'_>, groups: usize) -> Result<Option<f64>> {
    let excess = reader.take(groups)?;
    let covariance = reader.take(triangle_len(groups))?;
    // The last group follows from the others.
    let free = groups.saturating_sub(1);
    let p = || {
        let distribution = ChiSquared::new(free as f64).ok()?;
        let excess = DVector::from_column_slice(&excess[..free]);
        let statistic = excess.dot(&(inverse(&unfolded(covariance, free)).ok()? * &excess));
        statistic
            .is_finite()
            .then(|| distribution.sf(statistic.max(0.0)))
    };
    Ok(p())
}
