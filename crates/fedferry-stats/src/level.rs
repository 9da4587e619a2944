//! The levels of a category, and the names of columns, however a site spells them.

use std::cmp::Ordering;
use std::fmt;

use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;

/// Of one column, at all sites together.
pub(crate) const MAX_LEVELS: usize = 40;
/// Of a level or a column's name, in bytes.
pub(crate) const MAX_NAME: usize = 200;
/// In any letter case.
const MISSING: [&str; 9] = ["", "NA", "?", "N/A", "#N/A", "<NA>", "NaN", "NULL", "."];
const EXACT_DIGITS: usize = 15;

/// One value of a category. `1.0` is `1`, and letter case does not count. Numbers sort by value, and before any text.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(from = "Written", into = "String")]
pub struct Level(String);

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a number, or a text in quotes")]
enum Written {
    Text(String),
    Number(f64),
    Truth(bool),
}

impl Level {
    /// The level that a cell with this text has.
    pub fn new(text: &str) -> Self {
        let text = unquoted(text);
        Self::of_text(text, number_in(text))
    }

    /// A code of more digits than a float has stays as it is written.
    pub(crate) fn of_text(text: &str, number: Option<f64>) -> Self {
        let is_long_code = text.len() > EXACT_DIGITS && text.bytes().all(|it| it.is_ascii_digit());
        let number = number.filter(|_| !is_long_code);
        number.map_or_else(|| Self(text.nfc().collect()), Self::of_number)
    }

    pub(crate) fn of_number(number: f64) -> Self {
        Self((number + 0.0).to_string()) // the sum makes 0 of -0
    }

    /// As it is shown.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn number(&self) -> Option<f64> {
        number_in(&self.0)
    }
}

/// Rust would also read `inf` and `nan`.
pub(crate) fn number_in(text: &str) -> Option<f64> {
    text.parse().ok().filter(|number: &f64| number.is_finite())
}

pub(crate) fn means_missing(text: &str) -> bool {
    MISSING.iter().any(|it| it.eq_ignore_ascii_case(text))
}

/// Without its spaces, and the quotes that a space after the delimiter has kept in it.
pub(crate) fn unquoted(cell: &str) -> &str {
    let cell = cell.trim();
    let inner = cell.strip_prefix('"').and_then(|it| it.strip_suffix('"'));
    inner.map_or(cell, str::trim)
}

/// What is the same in all spellings of a column's name.
pub(crate) fn column_key(name: &str) -> String {
    let letters = name.nfc().filter(|it| !it.is_whitespace() && *it != '_');
    letters.flat_map(char::to_lowercase).collect()
}

impl From<Written> for Level {
    fn from(written: Written) -> Self {
        match written {
            Written::Text(text) => Self::new(&text),
            Written::Number(number) => Self::of_number(number),
            Written::Truth(truth) => Self(truth.to_string()),
        }
    }
}

impl From<Level> for String {
    fn from(level: Level) -> Self {
        level.0
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl Ord for Level {
    fn cmp(&self, other: &Self) -> Ordering {
        match (self.number(), other.number()) {
            (Some(ours), Some(theirs)) => ours.total_cmp(&theirs).then(self.0.cmp(&other.0)),
            (Some(_), None) => Ordering::Less,
            (None, Some(_)) => Ordering::Greater,
            (None, None) => self.0.to_lowercase().cmp(&other.0.to_lowercase()),
        }
    }
}

impl PartialOrd for Level {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Level {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Level {}
