//! A chart of lines. Its axes are placed in percent, so that on a page its text keeps its size at any width.

use itertools::Itertools;
use maud::{Markup, html};

use super::Drawing;
use super::axis::Axis;
use super::line::{Area, Line, Style};
use crate::report::document::text;

/// On a page, the lines' own coordinates run from 0 to this, in both directions.
const GRID: f64 = 999.0;
/// In a file: the area between the axes, and where that is.
const WIDTH: f64 = 520.0;
const HEIGHT: f64 = 280.0;
const LEFT: f64 = 80.0;
const TOP: f64 = 24.0;
const LEGEND_ROW: f64 = 18.0;
/// How many characters fit into a row of its legend or notes.
const ROW_CHARS: usize = 76;

#[derive(Default)]
pub(in crate::report) struct Chart {
    /// Such as `evaluation`. With the title, it tells the chart from a page's others.
    pub(in crate::report) kind: &'static str,
    pub(in crate::report) title: String,
    pub(in crate::report) notes: Vec<String>,
    pub(in crate::report) x_label: &'static str,
    /// Whether both axes are of rates, where the one along is otherwise of rounds or steps.
    pub(in crate::report) is_of_rates: bool,
    pub(in crate::report) lines: Vec<Line>,
    pub(in crate::report) marks: Vec<Mark>,
}

/// A round that has an upright line.
#[derive(Clone, Copy)]
pub(in crate::report) enum Mark {
    Best(u64),
    /// From this round on, the job had other settings.
    Changed(u64),
}

fn percent(place: f64) -> String {
    format!("{place:.1}%")
}

impl Chart {
    /// `None` if there is no point.
    fn area(&self, width: f64, height: f64, decimals: usize) -> Option<Area> {
        let points = self.lines.iter().flat_map(Line::points);
        points.clone().next()?;
        let least_step = if self.is_of_rates { 0.0 } else { 1.0 };
        Some(Area {
            x: Axis::over(points.clone().map(|point| point.x), least_step),
            y: Axis::over(points.map(|point| point.y), 0.0),
            width,
            height,
            decimals,
        })
    }

    pub(in crate::report) fn on_page(&self) -> Markup {
        let hash = blake3::hash(format!("{} {}", self.kind, self.title).as_bytes());
        let id = format!("c{}", &hash.to_hex()[..8]);
        let Some(area) = self.area(GRID, GRID, 0) else {
            return html! { figure id=(id) { figcaption { (text(&self.title)) small { "There is nothing to draw: its values are NaN, infinite or images." } } } };
        };
        html! {
            figure id=(id) {
                figcaption { (text(&self.title)) }
                div.plot {
                    svg role="img" aria-label={ (text(&self.title)) " by " (self.x_label) } {
                        (self.axes(&area))
                        @for (index, line) in self.lines.iter().enumerate() { (named_line(line, &format!("{id}-{index}"), &area)) }
                    }
                }
                ul.legend {
                    @for (style, label) in self.legend() { li { svg aria-hidden="true" { path class=(style.class()) d="M0 5H34" {} } (label) } }
                    @if self.lines.iter().any(|line| line.style == Style::Crowd) { li.hint { "Tap a line for its name." } }
                }
                @if !self.notes.is_empty() { p.note { (self.notes.join(" ")) } }
            }
        }
    }

    /// `None` if there is nothing to draw.
    pub(in crate::report) fn drawing(&self) -> Option<Drawing> {
        let area = self.area(WIDTH, HEIGHT, 1)?;
        let legend = self.legend();
        let note = self.notes.join(" ");
        let note_rows = in_rows(&note);
        let row = |index: usize| TOP + HEIGHT + 58.0 + LEGEND_ROW * index as f64;
        let shapes = html! {
            text transform={ "translate(16 " (TOP + HEIGHT / 2.0) ") rotate(-90)" } text-anchor="middle" { (text(&self.title)) }
            svg x=(LEFT) y=(TOP) width=(WIDTH) height=(HEIGHT) overflow="visible" {
                (self.axes(&area))
                @for line in &self.lines {
                    g class=(line.style.class()) { path d=(line.path(&area)) {} (dots(line, &area)) }
                }
            }
            @for (index, (style, label)) in legend.iter().enumerate() {
                path class=(style.class()) d={ "M" (LEFT) " " (row(index) - 4.0) "h34" } {}
                text x=(LEFT + 42.0) y=(row(index)) { (format!("{label:.ROW_CHARS$}")) }
            }
            @for (index, words) in note_rows.iter().enumerate() {
                text x=(LEFT) y=(row(legend.len() + index)) { (words) }
            }
        };
        Some(Drawing {
            name: format!("{}-{}", self.kind, self.title),
            title: self.title.clone(),
            width: LEFT + WIDTH + 40.0,
            height: row(legend.len() + note_rows.len()),
            note,
            shapes,
        })
    }

    fn axes(&self, Area { x, y, .. }: &Area) -> Markup {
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
            @for mark in &self.marks {
                @let (Mark::Best(round) | Mark::Changed(round)) = *mark;
                @let place = 100.0 * x.place(round as f64).clamp(0.0, 1.0);
                line.marker.changed[matches!(mark, Mark::Changed(_))] x1=(percent(place)) x2=(percent(place)) y1="0" y2="100%" {}
                @if let Mark::Best(_) = mark {
                    text x=(percent(place)) y="-7" text-anchor=(if place < 50.0 { "start" } else { "end" }) { "best: round " (round) }
                }
            }
        }
    }

    fn legend(&self) -> Vec<(Style, String)> {
        let (crowd, others): (Vec<_>, Vec<_>) = self
            .lines
            .iter()
            .partition(|line| line.style == Style::Crowd);
        let entry = |line: &Line| (line.style, text(line.group.as_ref().unwrap_or(&line.label)));
        let mut legend = others.into_iter().map(entry).dedup().collect_vec();
        if !crowd.is_empty() {
            legend.push((Style::Crowd, format!("each of {} sites", crowd.len())));
        }
        legend
    }
}

/// A tap gives it the focus, which shows its name with no script. Its unseen copy is as wide as a finger needs.
fn named_line(line: &Line, id: &str, area: &Area) -> Markup {
    html! {
        g id={ (id) "g" } tabindex="-1" {
            svg class=(line.style.class()) viewBox={ "0 0 " (GRID) " " (GRID) } preserveAspectRatio="none" {
                path id=(id) d=(line.path(area)) {}
                use href={ "#" (id) } {}
                (dots(line, area))
            }
            text y="14" x="6" { (text(&line.label)) }
        }
    }
}

fn dots(line: &Line, area: &Area) -> Markup {
    let (full, hollow) = (line.dots(area), area.dots(&line.hollow));
    html! {
        @if !full.is_empty() { path.dots d=(full) {} }
        @if !hollow.is_empty() { path.dots.ring d=(hollow) {} path.dots.hole d=(hollow) {} }
    }
}

/// SVG does not wrap its text.
fn in_rows(text: &str) -> Vec<String> {
    let words = text.split_whitespace().map(String::from);
    let join = |row: String, word: String| match row.chars().count() + word.chars().count() {
        ..ROW_CHARS => Ok(format!("{row} {word}")),
        _ => Err((row, word)),
    };
    words.coalesce(join).collect()
}
