//! A forest plot of a regression: of ratios on a logarithmic axis, or else of the estimates themselves.

use fedferry_stats::{Analysis, Fit};
use maud::html;

use super::figures::{self, effects, ratio_name};
use crate::report::document::text;
use crate::report::drawing::{Axis, Drawing};

const WIDTH: f64 = 760.0;
/// Where the axis is, between the names and the figures.
const LEFT: f64 = 190.0;
const RIGHT: f64 = 530.0;
const ROW: f64 = 24.0;
const NAME_CHARS: usize = 24;
/// Of the axis, between two labels.
const LEAST_GAP: f64 = 0.11;

pub(super) fn draw(fit: &Fit, analysis: &Analysis) -> Option<Drawing> {
    let terms = effects(&fit.coefficients, analysis);
    if terms.is_empty() {
        return None;
    }
    let ratio = ratio_name(analysis);
    let ends = terms.iter().flat_map(|it| [it.low, it.high]).chain([0.0]);
    let margin = ends.clone().map(f64::abs).fold(0.0, f64::max) / 20.0;
    let axis = Axis::over(ends.flat_map(|it| [it - margin, it + margin]), 0.0);
    let x = |value: f64| format!("{:.1}", LEFT + (RIGHT - LEFT) * axis.place(value));
    let ticks = match ratio {
        Some(_) => ticks_of_ratios(&axis),
        None => axis.ticks(),
    };
    let bottom = ROW * terms.len() as f64;
    let measure = ratio.unwrap_or("Estimate");
    let shapes = html! {
        @for (place, label) in ticks {
            @let at = format!("{:.1}", LEFT + (RIGHT - LEFT) * place / 100.0);
            line x1=(at) x2=(at) y1="0" y2=(bottom + 4.0) {}
            text x=(at) y=(bottom + 18.0) text-anchor="middle" { (label) }
        }
        line.marker x1=(x(0.0)) x2=(x(0.0)) y1="0" y2=(bottom + 4.0) {}
        text x=((LEFT + RIGHT) / 2.0) y=(bottom + 38.0) text-anchor="middle" { (measure) }
        @for (term, row) in terms.iter().zip(0_u32..) {
            @let y = ROW * (f64::from(row) + 0.5);
            text x="0" y=(y + 4.0) { (shortened(&term.name)) title { (text(&term.name)) } }
            path.line.c0 d={ "M" (x(term.low)) " " (y) "H" (x(term.high)) } {}
            path.line.mean.dots d={ "M" (x(term.estimate)) " " (y) "h0" } {}
            text x=(RIGHT + 20.0) y=(y + 4.0) { (ratio.map_or_else(|| figures::estimate(term), |_| figures::ratio(term))) }
        }
    };
    Some(Drawing {
        name: "forest".into(),
        title: format!("{measure}s, with 95% confidence intervals"),
        note: "That of a number is for one unit of it.".into(),
        width: WIDTH,
        height: bottom + 44.0,
        shapes,
    })
}

pub(super) fn shortened(name: &str) -> String {
    let name = text(name);
    match name.char_indices().nth(NAME_CHARS) {
        Some((end, _)) => format!("{}…", &name[..end]),
        None => name,
    }
}

/// For an axis of logarithms. The roundest ratios get their places first.
fn ticks_of_ratios(axis: &Axis) -> Vec<(f64, String)> {
    let decades = [1.0, 2.0, 5.0].into_iter().flat_map(|digit| {
        let powers = (0..=6).flat_map(|power| [power, -power]);
        powers.map(move |power| format!("{digit}e{power}").parse().unwrap_or(1.0))
    });
    let near_one = [500, 200, 100, 50, 20, 10, 5, 2, 1].into_iter();
    let near_one = near_one.flat_map(|step| [1000 + step, 1000 - step]);
    let mut ticks: Vec<(f64, f64)> = Vec::new();
    for ratio in decades.chain(near_one.map(|it| f64::from(it) / 1000.0)) {
        let place = axis.place(f64::ln(ratio));
        if (0.0..=1.0).contains(&place)
            && ticks
                .iter()
                .all(|(other, _)| (other - place).abs() >= LEAST_GAP)
        {
            ticks.push((place, ratio));
        }
    }
    ticks
        .into_iter()
        .map(|(place, ratio)| (100.0 * place, ratio.to_string()))
        .collect()
}
