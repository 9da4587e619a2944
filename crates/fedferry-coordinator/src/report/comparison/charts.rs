//! A comparison's charts: a line for each run, in the colour of its group.

use itertools::Itertools;

use super::Comparison;
use crate::report::curve::{CurveSet, Pieces};
use crate::report::document::{number, text};
use crate::report::drawing::{Chart, Line, Style};
use crate::report::run::Run;

pub(super) const MAX_CHARTS: usize = 24;
const MAX_NOTES: usize = 8;
/// A line has diverged if it goes this many times as far from zero as half of the lines or more do.
const DIVERGED: f64 = 10.0;

/// Those of one kind, and how many more there is no room for.
pub(super) struct Charts {
    pub(super) drawn: Vec<Chart>,
    pub(super) more: usize,
}

impl Comparison<'_> {
    pub(in crate::report) fn charts(&self) -> Vec<Chart> {
        [self.charts_of_scores(), self.charts_of_logged()]
            .into_iter()
            .flat_map(|it| it.drawn)
            .collect()
    }

    pub(super) fn charts_of_scores(&self) -> Charts {
        let mean = |run: usize, tag: &str| Some(self.curves[run].get(tag)?.pieces());
        self.charts_of("evaluation", "round", |run| &run.scores.of_sites, mean)
    }

    pub(super) fn charts_of_logged(&self) -> Charts {
        let mean = |run: usize, tag: &str| self.runs[run].logged_mean(tag);
        self.charts_of("logged", "step", |run| &run.logged.curves, mean)
    }

    fn charts_of(
        &self,
        kind: &'static str,
        x_label: &'static str,
        set: fn(&Run) -> &CurveSet,
        mean: impl Fn(usize, &str) -> Option<Pieces>,
    ) -> Charts {
        let tags = self
            .runs
            .iter()
            .flat_map(|run| set(run).by_tag.keys())
            .sorted()
            .dedup();
        let tags = tags
            .sorted_by_key(|tag| Some(*tag) != self.metric())
            .collect_vec();
        let chart = |tag: &&String| {
            let mut lines = self.lines(|run| mean(run, tag));
            let mut notes = cut_diverged(&mut lines);
            for run in self.runs {
                if set(run)
                    .by_tag
                    .get(*tag)
                    .is_some_and(|it| it.not_finite > 0)
                {
                    let name = text(&self.labels.name_of(run));
                    notes.push(format!(
                        "{name} has values that are NaN or infinite, and not drawn."
                    ));
                }
            }
            if notes.len() > MAX_NOTES {
                let more = notes.split_off(MAX_NOTES).len();
                notes.push(format!("So it is with {more} more."));
            }
            Chart {
                kind,
                title: (*tag).clone(),
                notes,
                x_label,
                lines,
                ..Chart::default()
            }
        };
        Charts {
            drawn: tags.iter().take(MAX_CHARTS).map(chart).collect(),
            more: tags.len().saturating_sub(MAX_CHARTS),
        }
    }

    fn lines(&self, pieces_of: impl Fn(usize) -> Option<Pieces>) -> Vec<Line> {
        let mut lines = Vec::new();
        for (place, group) in self.groups.iter().enumerate() {
            for run in &group.runs {
                let name = self.labels.name_of(&self.runs[*run]);
                lines.extend(pieces_of(*run).map(|pieces| Line {
                    group: Some(group.label.clone()),
                    ..Line::new(&name, Style::Own(place), pieces)
                }));
            }
        }
        lines
    }
}

/// Takes out the points that would flatten the other lines, and returns a note on each line that has lost some.
fn cut_diverged(lines: &mut [Line]) -> Vec<String> {
    let farthest = |line: &Line| {
        line.points()
            .map(|it| it.y)
            .max_by(|a, b| a.abs().total_cmp(&b.abs()))
    };
    let reaches = lines
        .iter()
        .filter_map(farthest)
        .map(f64::abs)
        .sorted_by(f64::total_cmp)
        .collect_vec();
    let mut pairs = reaches
        .iter()
        .tuple_windows()
        .skip(reaches.len().saturating_sub(1) / 2);
    let Some((usual, _)) = pairs.find(|(low, high)| **low > 0.0 && **high >= DIVERGED * **low)
    else {
        return Vec::new();
    };
    let mut notes = Vec::new();
    for line in lines {
        if let Some(reach) = farthest(line).filter(|it| it.abs() > *usual) {
            notes.push(format!(
                "{} leaves the chart, and reaches {}.",
                text(&line.label),
                number(reach)
            ));
            let within = line
                .pieces
                .iter()
                .flat_map(|piece| piece.split(|it| it.y.abs() > 1.5 * usual));
            line.pieces = within
                .filter(|piece| !piece.is_empty())
                .map(Vec::from)
                .collect();
        }
    }
    notes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::curve::Point;

    #[test]
    fn a_diverged_run_does_not_flatten_the_others() {
        let line = |ys: [f64; 3]| {
            Line::new(
                "run",
                Style::Mean,
                vec![ys.map(|y| Point { x: 0.0, y }).to_vec()],
            )
        };
        let mut lines = [line([0.7, 0.5, 0.4]), line([0.7, 90.0, 3e9])];
        assert_eq!(
            cut_diverged(&mut lines),
            ["run leaves the chart, and reaches 3000000000."]
        );
        assert_eq!(lines.map(|line| line.points().count()), [3, 1]);
        // One that is far better than the rest is no reason to cut those.
        let mut lines = [line([0.01; 3]), line([0.7; 3]), line([0.9; 3])];
        assert!(cut_diverged(&mut lines).is_empty());
    }
}
