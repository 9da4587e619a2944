//! A job's settings as a flat list, which an output folder records and two runs are compared by.

use std::collections::BTreeMap;

use toml::{Table, Value};

use super::Job;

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
        }
        add("strategy.name", Some(text(self.strategy.name())));
        for (key, number) in self.strategy.numbers() {
            add(&format!("strategy.{key}"), Some(number.to_string()));
        }
        add(
            "secure_aggregation.range",
            self.secure_aggregation.map(|it| it.range.to_string()),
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

/// Adds each value within `table`, under its dotted key.
pub(crate) fn add_table(settings: &mut Settings, prefix: &str, table: &Table) {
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
