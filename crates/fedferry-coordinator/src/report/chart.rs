//! A chart of lines, as SVG. Its axes are placed in percent, so that its text keeps its size at any width.

use std::fmt::Write;

use maud::{Markup, html};

use super::curve::Point;
use super::document::text;

/// The lines' own coordinates run from 0 to this, in both directions.
const GRID: f64 = 999.0;
const TICKS: f64 = 4.0;
/// How many lines can each have a colour and a dash of their own.
pub(super) const STYLES: usize = 8;
/// A line of no more points than this also gets dots.
const FEW_POINTS: usize = 15;

pub(super) struct Chart {
    pub(super) title: String,
    pub(super) notes: Vec<String>,
    pub(super) x_label: &'static str,
    pub(super) lines: Vec<Line>,
    /// The round of the best model.
    pub(super) best: Option<u64>,
}

pub(super) struct Line {
    pub(super) label: String,
    pub(super) style: Style,
    pub(super) points: Vec<Point>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Style {
    /// The colour and dash with this number.
    Own(usize),
    /// One of too many lines to tell apart.
    Crowd,
    Mean,
}

impl Style {
    /// For an area in the line's colour.
    pub(super) fn band_class(self) -> String {
        match self {
            Self::Own(index) => format!("band c{}", index % STYLES),
            Self::Crowd | Self::Mean => "band c7".into(),
        }
    }

    pub(super) fn class(self) -> String {
        match self {
            Self::Own(index) => format!(
                "line c{} d{}",
                index % STYLES,
                (index + index / STYLES) % STYLES
            ),
            Self::Crowd => "line crowd".into(),
            Self::Mean => "line mean".into(),
        }
    }
}

pub(super) struct Axis {
    least: f64,
    greatest: f64,
    /// Between two ticks.
    step: f64,
}

impl Axis {
    pub(super) fn over(values: impl Iterator<Item = f64> + Clone, least_step: f64) -> Self {
        let mut least = values.clone().fold(f64::MAX, f64::min);
        let mut greatest = values.fold(least, f64::max);
        // Halves cannot overflow.
        if greatest / 2.0 - least / 2.0 <= least.abs() * 1e-9 + 1e-300 {
            let is_whole = least_step > 0.0;
            let mut margin = least.abs() / 100.0;
            if is_whole || least.abs() < 1e-290 {
                margin = margin.max(1.0);
            }
            greatest = (greatest + margin).min(f64::MAX);
            if !is_whole {
                least = (least - margin).max(f64::MIN);
            }
        }
        let rough = greatest / TICKS - least / TICKS;
        let power = 10f64.powf(rough.log10().floor());
        let step = [1.0, 2.0, 5.0]
            .into_iter()
            .find(|factor| factor * power * 1.3 >= rough)
            .unwrap_or(10.0)
            * power;
        Self {
            least,
            greatest,
            step: step.max(least_step),
        }
    }

    /// From 0 to 1.
    pub(super) fn place(&self, value: f64) -> f64 {
        (value / 2.0 - self.least / 2.0) / (self.greatest / 2.0 - self.least / 2.0)
    }

    /// Each as its place in percent, and its label.
    pub(super) fn ticks(&self) -> Vec<(f64, String)> {
        let first = (self.least / self.step).ceil();
        let values =
            (0..3 * TICKS as u32).map(|index| (first + f64::from(index)) * self.step + 0.0);
        let within = values.take_while(|value| self.place(*value) <= 1.0 + 1e-9);
        within
            .map(|value| (100.0 * self.place(value), self.label(value)))
            .collect()
    }

    fn label(&self, value: f64) -> String {
        let largest = self.least.abs().max(self.greatest.abs());
        let last_digit = self.step.log10().floor();
        match value {
            0.0 => "0".into(),
            _ if (1e-3..1e6).contains(&largest) => {
                format!("{value:.*}", (-last_digit).max(0.0) as usize)
            }
            _ => format!(
                "{value:.*e}",
                (value.abs().log10().floor() - last_digit).clamp(0.0, 12.0) as usize
            ),
        }
    }
}

fn percent(place: f64) -> String {
    format!("{place:.1}%")
}

impl Chart {
    pub(super) fn draw(&self) -> Markup {
        let points = self.lines.iter().flat_map(|line| &line.points);
        if points.clone().next().is_none() {
            return html! { figure { figcaption { (text(&self.title)) small { "There is nothing to draw: its values are NaN, infinite or images." } } } };
        }
        let x = Axis::over(points.clone().map(|point| point.x), 1.0);
        let y = Axis::over(points.map(|point| point.y), 0.0);
        html! {
            figure {
                figcaption {
                    (text(&self.title))
                    @if !self.notes.is_empty() { small { (self.notes.join(" ")) } }
                }
                div.plot {
                    svg role="img" aria-label={ (text(&self.title)) " by " (self.x_label) } {
                        (self.axes(&x, &y))
                        svg viewBox={ "0 0 " (GRID) " " (GRID) } preserveAspectRatio="none" {
                            @for line in &self.lines { (line.draw(&x, &y)) }
                        }
                    }
                }
                (self.legend())
            }
        }
    }

    fn axes(&self, x: &Axis, y: &Axis) -> Markup {
        html! {
            @for (place, label) in y.ticks() {
                @let height = percent(100.0 - place);
                line x1="0" x2="100%" y1=(height) y2=(height) {}
                text x="-8" y=(height) dy="4" text-anchor="end" { (label) }
            }
            @for (place, label) in x.ticks() {
                line x1=(percent(place)) x2=(percent(place)) y1="0" y2="100%" {}
                text x=(percent(place)) y="100%" dy="18" text-anchor="middle" { (label) }
            }
            text x="50%" y="100%" dy="33" text-anchor="middle" { (self.x_label) }
            @if let Some(round) = self.best {
                @let place = 100.0 * x.place(round as f64).clamp(0.0, 1.0);
                line.marker x1=(percent(place)) x2=(percent(place)) y1="0" y2="100%" {}
                text x=(percent(place)) y="-7" text-anchor=(if place < 50.0 { "start" } else { "end" }) { "best: round " (round) }
            }
        }
    }

    fn legend(&self) -> Markup {
        let crowd = self
            .lines
            .iter()
            .filter(|line| line.style == Style::Crowd)
            .count();
        let entry = |style: Style, label: String| {
            html! { li { svg aria-hidden="true" { path class=(style.class()) d="M0 5H34" {} } (label) } }
        };
        html! {
            ul.legend {
                @for line in self.lines.iter().filter(|line| line.style != Style::Crowd) { (entry(line.style, text(&line.label))) }
                @if crowd > 0 { (entry(Style::Crowd, format!("each of {crowd} sites; point at one for its name"))) }
            }
        }
    }
}

impl Line {
    fn draw(&self, x: &Axis, y: &Axis) -> Markup {
        let mut path = String::new();
        let mut dots = String::new();
        for point in &self.points {
            let place = format!(
                "{:.0} {:.0}",
                GRID * x.place(point.x),
                GRID * (1.0 - y.place(point.y))
            );
            // Writing to a string cannot fail.
            _ = write!(path, "{}{place}", if path.is_empty() { 'M' } else { ' ' });
            _ = write!(dots, "M{place}h0");
        }
        let has_dots = match self.style {
            Style::Crowd => self.points.len() <= 1,
            _ => self.points.len() <= FEW_POINTS,
        };
        html! {
            path class=(self.style.class()) d=(path) { title { (text(&self.label)) } }
            @if has_dots { path class={ (self.style.class()) " dots" } d=(dots) {} }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(values: [f64; 2]) -> Vec<String> {
        let axis = Axis::over(values.into_iter(), 0.0);
        assert!(
            values
                .iter()
                .all(|value| (0.0..=1.0).contains(&axis.place(*value))),
            "{values:?}"
        );
        axis.ticks().into_iter().map(|(_, label)| label).collect()
    }

    #[test]
    fn an_axis_has_round_ticks_for_any_numbers() {
        assert_eq!(labels([0.59, 0.95]), ["0.6", "0.7", "0.8", "0.9"]);
        assert_eq!(labels([-0.4, 2e7]), ["0", "5e6", "1.0e7", "1.5e7", "2.0e7"]);
        for values in [
            [0.0, 0.0],
            [3.0, 3.0],
            [f64::MIN, f64::MAX],
            [f64::MAX; 2],
            [1e-320, 2e-320],
        ] {
            assert!(labels(values).len() >= 2, "{values:?}");
        }
    }
}
