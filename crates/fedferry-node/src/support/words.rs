//! Small helpers for messages.

use std::fmt::Display;

/// Such as `1 round` or `2 rounds`.
pub(crate) fn counted(number: impl Display, noun: &str) -> String {
    match number.to_string() {
        number if number == "1" => format!("1 {noun}"),
        number => format!("{number} {noun}s"),
    }
}

/// The first few of `names`, with a count of the rest.
pub(crate) fn a_few(names: impl IntoIterator<Item = impl Display>) -> String {
    const SHOWN: usize = 5;
    let mut names = names.into_iter();
    let shown = names.by_ref().take(SHOWN).map(|name| name.to_string());
    let shown = shown.collect::<Vec<_>>().join(", ");
    match names.count() {
        0 => shown,
        rest => format!("{shown} and {rest} more"),
    }
}

/// Such as `0.25 s`, `42 s`, `3 min` or `2 h 5 min`.
pub(crate) fn span(seconds: f64) -> String {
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
pub(crate) fn first_line(text: &str) -> String {
    let line = text.lines().next().unwrap_or_default();
    match line.char_indices().nth(200) {
        Some((end, _)) => format!("{}…", &line[..end]),
        None => line.into(),
    }
}
