//! The text of a job file and each `--set KEY=VALUE`, as one table in which each key knows where it was written.

use std::fmt::{self, Display};
use std::str::FromStr;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use toml::de::{DeTable, DeValue};
use toml::{Spanned, Table, Value};

/// Each override is parsed as a text as long as all that comes before it.
const MAX_PARSED: usize = 256 << 20;

/// A job as its user has written it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct JobText {
    pub(super) text: String,
    /// Each `--set`, as it was typed.
    set: Vec<String>,
}

impl JobText {
    pub(super) fn new(text: &str, overrides: &[Override]) -> Self {
        Self {
            text: text.into(),
            set: overrides.iter().map(|it| it.typed.clone()).collect(),
        }
    }

    /// Whether both come from the same file's text, whatever their `--set`.
    pub fn has_text_of(&self, other: &Self) -> bool {
        self.text == other.text
    }

    /// This with nothing of a top `key`, which is not to leave the machine. A text that had it loses its comments too.
    pub(super) fn without(mut self, key: &str) -> Result<Self> {
        let mut table: Table = self.text.parse()?;
        if table.remove(key).is_some() {
            self.text = table.to_string();
        }
        let is_of_key = |typed: &String| typed.parse().is_ok_and(|it: Override| it.path[0] == key);
        self.set.retain(|typed| !is_of_key(typed));
        Ok(self)
    }

    pub(super) fn overrides(&self) -> Result<Vec<Override>> {
        let len = self.text.len() + self.set.iter().map(String::len).sum::<usize>();
        ensure!(
            len.saturating_mul(self.set.len()) <= MAX_PARSED,
            "a job file of this size cannot have so many --set; write them into the file"
        );
        self.set.iter().map(|typed| typed.parse()).collect()
    }
}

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
        let line = self.overrides.iter().rfind(|line| line.start <= position);
        line.map(|line| line.of)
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
        let line = self.text.lines().nth(self.line_number(position) - 1);
        let is_in_file = self.override_at(position).is_none();
        is_in_file.then(|| line.unwrap_or_default().trim())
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

/// One key of the job file, as the command line sets it.
#[derive(Debug, Clone)]
pub struct Override {
    /// The tables that lead to the key, and then the key.
    pub(super) path: Vec<String>,
    pub(super) value: Value,
    typed: String,
}

impl Override {
    /// As a line of TOML.
    pub(super) fn to_line(&self) -> String {
        let mut keys = self.path.iter().map(|key| serde_json::json!(key));
        format!("{} = {}", keys.join("."), self.value)
    }
}

impl fmt::Display for Override {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "--set {}", self.typed)
    }
}

impl FromStr for Override {
    type Err = Error;

    fn from_str(typed: &str) -> Result<Self> {
        let (key, value) = typed
            .split_once('=')
            .context("write KEY=VALUE, such as config.lr=0.1")?;
        Ok(Self {
            path: read_path(key).with_context(|| {
                format!("{key:?} is no key; write one such as rounds or config.lr")
            })?,
            value: read_value(value.trim())?,
            typed: typed.into(),
        })
    }
}

fn read_path(key: &str) -> Option<Vec<String>> {
    let mut value = Value::Table(format!("{key} = 0").parse::<Table>().ok()?);
    let mut path = Vec::new();
    while let Value::Table(table) = value {
        let (name, inner) = table.into_iter().exactly_one().ok()?;
        path.push(name);
        value = inner;
    }
    Some(path)
}

/// TOML, or else text whose quotes the shell has taken. What looks like a failed attempt at TOML is not taken for text.
fn read_value(text: &str) -> Result<Value> {
    if let Ok(value) = text.parse() {
        return Ok(value);
    }
    ensure!(
        !text.starts_with(['[', '{', '"', '\'']),
        r#"{text} is not TOML; put text in quotes and keep those from the shell, as in --set 'sites=["a", "b"]'"#
    );
    let lower = text.to_lowercase();
    let meant = match lower.replace(',', ".").parse::<f64>() {
        Ok(number) => format!("a number such as {number}"),
        Err(_) if ["true", "false"].contains(&lower.as_str()) => lower,
        Err(_) => return Ok(text.into()),
    };
    bail!(r#"{text} could be text or not; write {meant}, or '"{text}"' for text"#)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_toml_or_plain_text_and_never_a_guess() {
        let line = |typed: &str| typed.parse::<Override>().map(|it| it.to_line());
        assert_eq!(line("config.lr=1e-1").unwrap(), r#""config"."lr" = 0.1"#);
        assert_eq!(line("a = ~/x=y.csv").unwrap(), r#""a" = "~/x=y.csv""#);
        assert_eq!(line(r#"a."b.c"=[1]"#).unwrap(), r#""a"."b.c" = [1]"#);
        for (typed, remedy) in [
            ("lr=.1", "such as 0.1"),
            ("lr=0,1", "such as 0.1"),
            ("on=False", "write false"),
            ("sites=[a,b]", "in quotes"),
            ("lr", "KEY=VALUE"),
            ("=1", "is no key"),
        ] {
            let error = line(typed).unwrap_err().to_string();
            assert!(error.contains(remedy), "{error}");
        }
    }
}
