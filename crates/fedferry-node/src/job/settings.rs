//! A job's settings as a flat list, which an output folder records and two runs are compared by.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use toml::{Table, Value};

use super::Job;

/// Keys are looked up one by one when tables are laid over each other.
const MAX_SETTINGS: usize = 20_000;
/// Of a dotted key, in bytes. Each value within a table repeats the table's key.
const MAX_KEY: usize = 1024;

/// Values in TOML, by their dotted keys. The name and the paths of the model and the app are not among them.
pub(crate) type Settings = BTreeMap<String, String>;

impl Job {
    pub(crate) fn settings(&self) -> Settings {
        let mut settings = Settings::new();
        let mut add = |key: &str, value: Option<String>| {
            settings.extend(value.map(|value| (key.to_owned(), value)))
        };
        let text = |text: &str| Value::from(text).to_string();
        add("rounds", Some(self.rounds.to_string()));
        add("sites", Some(Value::from(self.sites.clone()).to_string()));
        add("min_sites", self.min_sites.map(|count| count.to_string()));
        add(
            "sites_per_round",
            self.sites_per_round.map(|count| count.to_string()),
        );
        add("seed", self.sites_per_round.map(|_| self.seed.to_string()));
        add("grace", self.grace.map(|seconds| seconds.to_string()));
        add("deadline", self.deadline.map(|seconds| seconds.to_string()));
        add(
            "restarts",
            (self.restarts > 0).then(|| self.restarts.to_string()),
        );
        add(
            "trainer",
            Some(Value::from(self.trainer.clone()).to_string()),
        );
        add("format", Some(text(self.format.name())));
        for (key, amount) in &self.resources {
            add(&format!("resources.{key}"), Some(amount.to_string()));
        }
        if let Some(evaluate) = &self.evaluate {
            add("evaluate.metric", evaluate.metric.as_deref().map(text));
            add("evaluate.mode", evaluate.mode.as_deref().map(text));
            add("evaluate.every", Some(evaluate.every().to_string()));
            add(
                "evaluate.patience",
                evaluate.patience.map(|count| count.to_string()),
            );
            add(
                "evaluate.min_delta",
                evaluate.min_delta.map(|delta| delta.to_string()),
            );
        }
        add("strategy.name", Some(text(self.strategy.name())));
        for (key, number) in self.strategy.numbers() {
            add(&format!("strategy.{key}"), Some(number.to_string()));
        }
        add(
            "secure_aggregation.range",
            self.secure_aggregation.map(|it| it.range().to_string()),
        );
        add(
            "transfer.bits",
            self.transfer.bit_count().map(|count| count.to_string()),
        );
        for (key, patterns) in self.patterns() {
            add(key, Some(patterns.to_toml()));
        }
        add_table(&mut settings, "config", &self.config);
        for (site, config) in &self.site_config {
            add_table(&mut settings, &format!("site_config.{site}"), config);
        }
        settings
    }
}

/// A trainer's settings, each under a key such as `config.lr`.
pub(crate) fn of_config(config: &Table) -> Settings {
    let mut settings = Settings::new();
    add_table(&mut settings, "config", config);
    settings
}

/// Checks that these tables are small enough for [`of_config`].
pub(crate) fn check_size<'a>(tables: impl IntoIterator<Item = &'a Table>) -> Result<()> {
    let mut count = 0;
    let mut waiting: Vec<_> = tables.into_iter().map(|table| (0, table)).collect();
    while let Some((prefix_len, table)) = waiting.pop() {
        for (key, value) in table {
            let len = prefix_len + key.len();
            ensure!(
                len <= MAX_KEY,
                "the key that ends in {key:.40} is past the limit of {MAX_KEY} bytes; shorten it"
            );
            match value {
                Value::Table(inner) if !inner.is_empty() => waiting.push((len + 1, inner)),
                _ => count += 1,
            }
        }
    }
    ensure!(
        count <= MAX_SETTINGS,
        "the job is past the limit of {MAX_SETTINGS} settings; put large tables into a file of the app"
    );
    Ok(())
}

/// Adds each value within `table`, under its dotted key.
fn add_table(settings: &mut Settings, prefix: &str, table: &Table) {
    for (key, value) in table {
        // In quotes if it could pass for two keys.
        let key = if key.contains(['.', '"']) {
            format!("{prefix}.{key:?}")
        } else {
            format!("{prefix}.{key}")
        };
        match value {
            Value::Table(inner) if !inner.is_empty() => add_table(settings, &key, inner),
            _ => drop(settings.insert(key, value.to_string())),
        }
    }
}
