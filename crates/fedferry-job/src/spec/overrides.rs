//! `--set KEY=VALUE`.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};
use toml::{Table, Value};

/// One key of the job file, as the command line sets it.
#[derive(Debug, Clone)]
pub struct Override {
    /// The tables that lead to the key, and then the key.
    pub(super) path: Vec<String>,
    value: Value,
    typed: String,
}

impl Override {
    /// As a line of TOML.
    pub(super) fn to_line(&self) -> String {
        let keys: Vec<_> = self
            .path
            .iter()
            .map(|key| format!("{}", serde_json::json!(key)))
            .collect();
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
        let [(name, inner)] = <[_; 1]>::try_from(Vec::from_iter(table)).ok()?;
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
