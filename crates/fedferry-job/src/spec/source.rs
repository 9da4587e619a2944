//! The text of a job file and its overrides, as one table in which each key knows where it was written.

use std::fmt::Display;

use anyhow::{Error, Result, anyhow};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::overrides::Override;

pub(super) struct Source<'a> {
    text: &'a str,
    overrides: Vec<Line<'a>>,
}

/// An override as TOML. It is indented to begin where the text before it ends, so a position says which text it is in.
struct Line<'a> {
    of: &'a Override,
    start: usize,
    text: String,
}

/// A key whose value is wrong.
pub(super) struct Mistake {
    /// With dots between its parts.
    key: String,
    message: String,
}

impl Mistake {
    pub(super) fn new(key: &str, message: impl Display) -> Self {
        Self {
            key: key.into(),
            message: format!("{message:#}"),
        }
    }
}

pub(super) fn require(holds: bool, key: &str, message: impl Display) -> Result<(), Mistake> {
    if holds {
        Ok(())
    } else {
        Err(Mistake::new(key, message))
    }
}

impl<'a> Source<'a> {
    pub(super) fn new(text: &'a str, overrides: &'a [Override]) -> Self {
        let mut end = text.len();
        let lines = overrides.iter().map(|of| {
            let start = end + 1;
            let text = " ".repeat(start) + &of.to_line();
            end = text.len();
            Line { of, start, text }
        });
        Self {
            text,
            overrides: lines.collect(),
        }
    }

    pub(super) fn parse(&self) -> Result<Spanned<DeTable<'_>>, toml::de::Error> {
        let mut table = DeTable::parse(self.text)?;
        for line in &self.overrides {
            set(
                table.get_mut(),
                DeTable::parse(&line.text)?.into_inner(),
                line.of.path.len(),
            );
        }
        Ok(table)
    }

    fn override_at(&self, position: usize) -> Option<&Override> {
        Some(
            self.overrides
                .iter()
                .rfind(|line| line.start <= position)?
                .of,
        )
    }

    fn line_number(&self, position: usize) -> usize {
        1 + self
            .text
            .bytes()
            .take(position)
            .filter(|byte| *byte == b'\n')
            .count()
    }

    /// Such as `line 4` or `--set rounds=0`.
    pub(super) fn place(&self, position: usize) -> String {
        match self.override_at(position) {
            Some(set) => set.to_string(),
            None => format!("line {}", self.line_number(position)),
        }
    }

    /// The file's line at `position`, unless that is in an override.
    pub(super) fn line(&self, position: usize) -> Option<&str> {
        let line = self
            .text
            .lines()
            .nth(self.line_number(position) - 1)
            .unwrap_or_default();
        self.override_at(position).is_none().then_some(line.trim())
    }

    /// Where a dotted `key` is written, or else the innermost of its tables that is.
    pub(super) fn place_of(&self, top: &DeTable<'_>, key: &str) -> Option<String> {
        let mut table = Some(top);
        let mut position = None;
        for part in key.split('.') {
            let Some((key, value)) = table.and_then(|table| table.get_key_value(part)) else {
                break;
            };
            position = Some(key.span().start);
            table = value.get_ref().as_table();
        }
        position.map(|position| self.place(position))
    }

    pub(super) fn explain(&self, top: &DeTable<'_>, mistake: Mistake) -> Error {
        match self.place_of(top, &mistake.key) {
            Some(place) => anyhow!("{place}: {}", mistake.message),
            None => anyhow!(mistake.message),
        }
    }
}

/// Puts into `table` the one key that lies `depth` keys deep in `change`.
fn set<'a>(table: &mut DeTable<'a>, change: DeTable<'a>, depth: usize) {
    for (key, value) in change {
        let span = value.span();
        match (
            table.get_mut(&key).map(Spanned::get_mut),
            value.into_inner(),
        ) {
            (Some(DeValue::Table(inner)), DeValue::Table(change)) if depth > 1 => {
                set(inner, change, depth - 1)
            }
            (_, value) => {
                table.remove(&key); // or the old key would stay, with its place
                table.insert(key, Spanned::new(span, value));
            }
        }
    }
}
