//! Kaplan-Meier curves with their bands, and the numbers at risk below them.

use fedferry_stats::{Analysis, Curve, Curves};
use itertools::Itertools;
use maud::html;

use super::forest::shortened;
use super::tables::group_name;
use crate::report::document::text;
use crate::report::drawing::{Drawing, Style};

const WIDTH: f64 = 760.0;
const LEFT: f64 = 230.0;
const RIGHT: f64 = 730.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = 290.0;
/// Where the numbers at risk begin.
const AT_RISK: f64 = BOTTOM + 62.0;
const ROW: f64 = 20.0;
const MAX_TICKS: usize = 8;

pub(super) fn draw(curves: &Curves, analysis: &Analysis) -> Option<Drawing> {
    let times = curves.curves.first().map_or(&[][..], |it| &it.times);
    let plot = Plot {
        end: *times.last()?,
    };
    let edges = [0.0].iter().chain(times).copied().enumerate();
    let ticks = edges.step_by(times.len().div_ceil(MAX_TICKS)).collect_vec();
    let height = AT_RISK + ROW * (curves.curves.len() as f64 + 0.5);
    let shapes = html! {
        @for survival in [0.0, 0.25, 0.5, 0.75, 1.0] {
            line x1=(LEFT) x2=(RIGHT) y1=(y(survival)) y2=(y(survival)) {}
            text x=(LEFT - 8.0) y=(y(survival) + 4.0) text-anchor="end" { (survival) }
        }
        @for (_, time) in &ticks {
            line x1=(plot.x(*time)) x2=(plot.x(*time)) y1=(TOP) y2=(BOTTOM + 4.0) {}
            text x=(plot.x(*time)) y=(BOTTOM + 18.0) text-anchor="middle" { (time) }
        }
        text x=((LEFT + RIGHT) / 2.0) y=(BOTTOM + 38.0) text-anchor="middle" { (text(analysis.time.as_deref().unwrap_or_default())) }
        text x="0" y=(AT_RISK) { "At risk" }
        @for (index, curve) in curves.curves.iter().enumerate() {
            @let style = Style::Own(index);
            @let name = group_name(&curve.group, analysis);
            @let row = AT_RISK + ROW * (index as f64 + 1.0);
            path class=(style.band_class()) d=(plot.band(curve)) {}
            path class=(style.class()) d={ "M" (plot.steps(curve, &curve.survival).join(" ")) } { title { (text(&name)) } }
            path class=(style.class()) d={ "M0 " (row - 4.0) "h28" } {}
            text x="34" y=(row) { (shortened(&name)) }
            @for (edge, time) in &ticks {
                text x=(plot.x(*time)) y=(row) text-anchor="middle" { (curve.at_risk.get(*edge).unwrap_or(&curve.beyond)) }
            }
        }
    };
    Some(Drawing {
        name: "curves".into(),
        title: "Survival, with 95% confidence bands".into(),
        note: String::new(),
        width: WIDTH,
        height,
        shapes,
    })
}

fn y(survival: f64) -> f64 {
    (BOTTOM - (BOTTOM - TOP) * survival).round()
}

struct Plot {
    end: f64,
}

impl Plot {
    fn x(&self, time: f64) -> f64 {
        (LEFT + (RIGHT - LEFT) * time / self.end).round()
    }

    /// The corners of a line that falls at each interval's end, for as long as any row is at risk.
    fn steps(&self, curve: &Curve, values: &[f64]) -> Vec<String> {
        let mut corners = vec![(0.0, 1.0)];
        let mut before = 1.0;
        for ((time, value), _) in curve
            .times
            .iter()
            .zip(values)
            .zip(&curve.at_risk)
            .take_while(|it| *it.1 > 0)
        {
            corners.extend([(*time, before), (*time, *value)]);
            before = *value;
        }
        let corners = corners.into_iter();
        corners
            .map(|(time, value)| format!("{} {}", self.x(time), y(value)))
            .dedup()
            .collect()
    }

    fn band(&self, curve: &Curve) -> String {
        let back = self.steps(curve, &curve.low).into_iter().rev();
        format!(
            "M{}Z",
            self.steps(curve, &curve.high)
                .into_iter()
                .chain(back)
                .join(" ")
        )
    }
}
