//! What the program tells its user, as values and plain text. Only the command line prints.

use std::fmt::Display;
use std::sync::Arc;

use itertools::Itertools;
use tracing::Span;
use unit_prefix::NumberPrefix;

/// A command's result, for people and for programs.
pub struct Summary {
    pub text: String,
    pub json: serde_json::Value,
}

impl Summary {
    /// Of a command that has ended well. `json` is an object, which gets `"ok": true`.
    pub fn ok(text: String, mut json: serde_json::Value) -> Self {
        json["ok"] = true.into();
        Self { text, json }
    }

    /// For a command that has nothing to say but that it has ended well.
    pub fn done() -> Self {
        Self::ok(String::new(), serde_json::json!({}))
    }
}

/// Work that has stopped, and can be gone on with. The advice is shown after Ctrl-C too.
#[derive(Debug, thiserror::Error)]
#[error("{cause:#}\n{advice}")]
pub struct Unfinished {
    pub cause: anyhow::Error,
    pub advice: String,
}

/// Is told how many bytes of some long work are done, and of how many. A total of 0 is one that is not known.
pub type Meter = Box<dyn FnMut(u64, u64) + Send>;

/// Makes a [`Meter`] for each piece of long work. By default nobody watches.
#[derive(Clone)]
pub struct Meters(Arc<dyn Fn(&str) -> Meter + Send + Sync>);

impl Default for Meters {
    fn default() -> Self {
        Self::new(|_| Box::new(|_, _| {}))
    }
}

impl Meters {
    pub fn new(make: impl Fn(&str) -> Meter + Send + Sync + 'static) -> Self {
        Self(Arc::new(make))
    }

    /// One that works within the `span` of its job, on whichever thread it is told.
    pub fn begin(&self, label: &str, span: &Span) -> Meter {
        let mut meter = (self.0)(label);
        let span = span.clone();
        Box::new(move |done, total| span.in_scope(|| meter(done, total)))
    }
}

/// Each line that is logged within it names this job. Its level is the highest, so that no log level drops it.
pub fn job_span(id: &str, name: &str) -> Span {
    tracing::error_span!(parent: None, "job", id, name)
}

/// Such as `1 round` or `2 rounds`.
pub fn counted(number: impl Display, noun: &str) -> String {
    match number.to_string() {
        number if number == "1" => format!("1 {noun}"),
        number => format!("{number} {noun}s"),
    }
}

/// Such as `512 B` or `1.25 MB`.
pub fn size(bytes: u64) -> String {
    match NumberPrefix::decimal(bytes as f64) {
        NumberPrefix::Standalone(count) => format!("{count} B"),
        NumberPrefix::Prefixed(prefix, count) => format!("{count:.2} {prefix}B"),
    }
}

/// The first few of `names`, with a count of the rest.
pub fn a_few(names: impl IntoIterator<Item = impl Display>) -> String {
    const SHOWN: usize = 5;
    let mut names = names.into_iter();
    let shown = names.by_ref().take(SHOWN).join(", ");
    match names.count() {
        0 => shown,
        rest => format!("{shown} and {rest} more"),
    }
}

/// Such as `0.25 s`, `42 s`, `3 min` or `2 h 5 min`.
pub fn duration(seconds: f64) -> String {
    let minutes = (seconds / 60.0).round() as u64;
    match seconds {
        ..1.0 => format!("{:.2} s", seconds.max(0.0)),
        ..10.0 => format!("{seconds:.1} s"),
        ..120.0 => format!("{seconds:.0} s"),
        _ if minutes < 120 => format!("{minutes} min"),
        _ => format!("{} h {} min", minutes / 60, minutes % 60),
    }
}

/// As much of a cause as fits into a table.
pub fn first_line(text: &str) -> String {
    let line = text.lines().next().unwrap_or_default();
    match line.char_indices().nth(200) {
        Some((end, _)) => format!("{}…", &line[..end]),
        None => line.into(),
    }
}

/// As much of a cause as is passed on or stored, since a peer has chosen its length.
pub fn bounded_cause(text: &str) -> String {
    const MAX_BYTES: usize = 16 << 10;
    text[..text.floor_char_boundary(MAX_BYTES)].into()
}

/// Text from a file or a peer, with its control characters spelt out so that it cannot steer a terminal.
pub fn printable(text: &str) -> String {
    // Some viewers also break lines at the first two of these, and the others turn text around.
    let steers = |char: char| {
        char.is_control() || matches!(char, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.chars()
        .map(|char| {
            if steers(char) {
                char.escape_default().to_string()
            } else {
                char.into()
            }
        })
        .collect()
}

/// A table for a terminal. Each row has a cell for each heading.
pub fn columns(headings: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    /// A longer cell pushes only its own row aside.
    const WIDEST: usize = 40;
    let mut all = vec![headings.iter().map(|it| it.to_string()).collect_vec()];
    all.extend(rows.map(|row| row.iter().map(|cell| printable(cell)).collect()));
    let width_of = |column: usize| all.iter().map(|row| row[column].chars().count()).max();
    let widths = (0..headings.len()).map(|column| width_of(column).unwrap_or(0).min(WIDEST));
    let widths = widths.collect_vec();
    let line = |row: &Vec<String>| {
        let mut cells = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| format!("{cell:width$}"));
        cells.join("  ").trim_end().to_owned()
    };
    all.iter().map(line).join("\n")
}
