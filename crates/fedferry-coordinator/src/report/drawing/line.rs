//! One line of a chart.

use itertools::Itertools;

use super::axis::Axis;
use crate::report::curve::{Pieces, Point};

/// How many lines can each have a colour and a dash of their own.
pub(in crate::report) const STYLES: usize = 8;
/// A line of no more points than this also gets dots.
const FEW_POINTS: usize = 15;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::report) enum Style {
    /// The colour and dash with this number.
    Own(usize),
    /// One of too many lines to tell apart.
    Crowd,
    Mean,
}

impl Style {
    /// For an area in the line's colour.
    pub(in crate::report) fn band_class(self) -> String {
        match self {
            Self::Own(index) => format!("band c{}", index % STYLES),
            Self::Crowd | Self::Mean => "band c7".into(),
        }
    }

    pub(in crate::report) fn class(self) -> String {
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

pub(in crate::report) struct Line {
    pub(in crate::report) label: String,
    /// What the legend calls it and the others of its style, if not by their labels.
    pub(in crate::report) group: Option<String>,
    pub(in crate::report) style: Style,
    pub(in crate::report) pieces: Pieces,
    /// Those of its points that are to be read with care.
    pub(in crate::report) hollow: Vec<Point>,
}

/// The area between a chart's axes, in the units that it is drawn in.
pub(super) struct Area {
    pub(super) x: Axis,
    pub(super) y: Axis,
    pub(super) width: f64,
    pub(super) height: f64,
    pub(super) decimals: usize,
}

impl Area {
    fn place(&self, point: &Point) -> String {
        let x = self.width * self.x.place(point.x);
        let y = self.height * (1.0 - self.y.place(point.y));
        format!("{x:.0$} {y:.0$}", self.decimals)
    }

    pub(super) fn dots<'a>(&self, points: impl IntoIterator<Item = &'a Point>) -> String {
        let dots = points.into_iter();
        dots.map(|point| format!("M{}h0", self.place(point)))
            .collect()
    }
}

impl Line {
    pub(in crate::report) fn new(label: &str, style: Style, pieces: Pieces) -> Self {
        Self {
            label: label.into(),
            group: None,
            style,
            pieces,
            hollow: Vec::new(),
        }
    }

    pub(in crate::report) fn points(&self) -> impl Iterator<Item = &Point> + Clone {
        self.pieces.iter().flatten()
    }

    pub(super) fn path(&self, area: &Area) -> String {
        let path_of =
            |piece: &Vec<Point>| format!("M{}", piece.iter().map(|it| area.place(it)).join(" "));
        self.pieces.iter().map(path_of).collect()
    }

    /// A point between two gaps always has one, or it could not be seen.
    pub(super) fn dots(&self, area: &Area) -> String {
        let has_few = self.style != Style::Crowd && self.points().count() <= FEW_POINTS;
        let dotted = self
            .pieces
            .iter()
            .filter(|piece| has_few || piece.len() == 1);
        area.dots(dotted.flatten())
    }
}
