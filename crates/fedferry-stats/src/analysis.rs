//! What a researcher asks for.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::level::{Level, MAX_NAME, column_key};

const MAX_COLUMNS: usize = 200;
/// What the terms of `site_effects` are named after.
pub(crate) const SITE: &str = "site";

/// A kind of analysis.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Kind {
    /// Table 1.
    Describe,
    /// A generalised linear model.
    Glm,
    /// Cox's regression, with each site as a stratum.
    Cox,
    /// Curves of survival, and the log-rank test.
    KaplanMeier,
}

/// That of a generalised linear model. Each has its usual link.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Family {
    /// Linear regression.
    Gaussian,
    /// Logistic regression, of an outcome that is 0 or 1.
    Binomial,
    /// Poisson regression, of an outcome that is a count.
    Poisson,
}

/// One analysis of one dataset. A key that is not set is left out when it is serialised.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, [analysis]")]
#[non_exhaustive]
pub struct Analysis {
    /// It decides which of the other keys there may be.
    pub kind: Kind,
    /// The name that each site knows its table by.
    pub dataset: String,
    /// The columns that are numbers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub columns: Vec<String>,
    /// The columns that are categories.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub categories: Vec<String>,
    /// By category: the level that a model compares the others with, if not its first.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub reference: BTreeMap<String, Level>,
    /// The category whose levels are the groups of a table or of the curves.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by: Option<String>,
    /// What a generalised linear model explains.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outcome: Option<String>,
    /// How that is distributed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub family: Option<Family>,
    /// A column that is added to the linear predictor as it is, such as the logarithm of the time at risk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<String>,
    /// Whether each site but the first has a term of its own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub site_effects: bool,
    /// The column with the time until the event or the censoring.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<String>,
    /// The column that is 1 for an event and 0 for a censored row.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub event: Option<String>,
    /// The finest grid of the curves' times.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interval: Option<f64>,
}

impl Kind {
    /// As a job file has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Describe => "describe",
            Self::Glm => "glm",
            Self::Cox => "cox",
            Self::KaplanMeier => "kaplan_meier",
        }
    }

    fn needed_keys(self) -> &'static [&'static str] {
        match self {
            Self::Describe => &[],
            Self::Glm => &["outcome", "family"],
            Self::Cox | Self::KaplanMeier => &["time", "event"],
        }
    }

    fn optional_keys(self) -> &'static [&'static str] {
        match self {
            Self::Describe => &["columns", "categories", "by"],
            Self::Glm => &[
                "columns",
                "categories",
                "reference",
                "offset",
                "site_effects",
            ],
            Self::Cox => &["columns", "categories", "reference"],
            Self::KaplanMeier => &["by", "interval"],
        }
    }
}

impl Analysis {
    /// The names of its keys.
    pub const KEYS: [&str; 13] = [
        "kind",
        "dataset",
        "columns",
        "categories",
        "reference",
        "by",
        "outcome",
        "family",
        "offset",
        "site_effects",
        "time",
        "event",
        "interval",
    ];

    /// One with no other key.
    pub fn new(kind: Kind, dataset: &str) -> Self {
        Self {
            kind,
            dataset: dataset.into(),
            columns: Vec::new(),
            categories: Vec::new(),
            reference: BTreeMap::new(),
            by: None,
            outcome: None,
            family: None,
            offset: None,
            site_effects: false,
            time: None,
            event: None,
            interval: None,
        }
    }

    /// Every column that it reads: first the numbers, and then the categories.
    pub fn used_columns(&self) -> impl Iterator<Item = &str> {
        self.numbers().chain(self.grouping())
    }

    pub(crate) fn numbers(&self) -> impl Iterator<Item = &str> {
        let roles = [&self.outcome, &self.offset, &self.time, &self.event];
        let names = self.columns.iter().chain(roles.into_iter().flatten());
        names.map(String::as_str)
    }

    pub(crate) fn grouping(&self) -> impl Iterator<Item = &str> {
        self.categories.iter().chain(&self.by).map(String::as_str)
    }

    /// Where the column with some `role` is among the used ones.
    pub(crate) fn place_of(&self, role: &Option<String>) -> Option<usize> {
        self.used_columns()
            .position(|name| Some(name) == role.as_deref())
    }

    pub(crate) fn reference_of(&self, category: &str) -> Option<&Level> {
        let mut references = self.reference.iter();
        let found = references.find(|(name, _)| column_key(name) == column_key(category));
        found.map(|(_, level)| level)
    }

    /// Checks that its keys go together. The error names the [key](Error::key).
    pub fn check(&self) -> Result<()> {
        self.check_keys()?;
        self.check_columns()?;
        self.check_references()?;
        if self.interval.is_some_and(|it| !(1e-9..=1e12).contains(&it)) {
            let message = "interval must be from 1e-9 to 1e12, in the unit of the times";
            return Err(Error::in_key("interval", message));
        }
        Ok(())
    }

    fn check_keys(&self) -> Result<()> {
        let kind = self.kind.name();
        let keys = [
            ("columns", !self.columns.is_empty()),
            ("categories", !self.categories.is_empty()),
            ("reference", !self.reference.is_empty()),
            ("by", self.by.is_some()),
            ("outcome", self.outcome.is_some()),
            ("family", self.family.is_some()),
            ("offset", self.offset.is_some()),
            ("site_effects", self.site_effects),
            ("time", self.time.is_some()),
            ("event", self.event.is_some()),
            ("interval", self.interval.is_some()),
        ];
        let (needed, optional) = (self.kind.needed_keys(), self.kind.optional_keys());
        for (key, is_set) in keys {
            if is_set && !needed.contains(&key) && !optional.contains(&key) {
                let own = needed.iter().chain(optional).join(", ");
                let message = format!("{kind} has no use for {key}; its keys are {own}");
                return Err(Error::in_key(key, message));
            }
            if !is_set && needed.contains(&key) {
                let example = match key {
                    "family" => r#""gaussian", "binomial" or "poisson""#,
                    _ => "the name of a column",
                };
                let message = format!("{kind} needs {key}; set it to {example}");
                return Err(Error::in_key("kind", message));
            }
        }
        let needs_columns = matches!(self.kind, Kind::Describe | Kind::Cox);
        if needs_columns && self.columns.is_empty() && self.categories.is_empty() {
            let message = format!(r#"{kind} needs columns or categories, as in columns = ["age"]"#);
            return Err(Error::in_key("kind", message));
        }
        Ok(())
    }

    fn check_columns(&self) -> Result<()> {
        let mistake = |message: String| Err(Error::in_key("columns", message));
        if self.used_columns().count() > MAX_COLUMNS {
            return mistake(format!(
                "the analysis is past the limit of {MAX_COLUMNS} columns; divide it into several"
            ));
        }
        let mut seen = BTreeSet::new();
        for name in self.used_columns() {
            let key = column_key(name);
            if key.is_empty() || name.len() > MAX_NAME {
                return mistake(format!(
                    "{name:.40?} cannot be a column's name, which has 1 to {MAX_NAME} bytes"
                ));
            }
            if self.site_effects && key == SITE {
                return mistake(format!(
                    "site_effects names its terms as the column {name:?} would; use only one of the two"
                ));
            }
            if !seen.insert(key) {
                return mistake(format!(
                    "the column {name:?} is used twice; give it one role, and list it once"
                ));
            }
        }
        Ok(())
    }

    fn check_references(&self) -> Result<()> {
        let categories = self.categories.iter().map(|name| column_key(name));
        let mut open: BTreeSet<_> = categories.collect();
        open.extend(self.site_effects.then(|| SITE.into()));
        match self
            .reference
            .keys()
            .find(|it| !open.remove(&column_key(it)))
        {
            Some(name) => Err(Error::in_key(
                "reference",
                format!("reference names {name:?}, which is not under categories; list it there"),
            )),
            None => Ok(()),
        }
    }

    /// Such as `logistic regression`.
    pub fn title(&self) -> &'static str {
        match (self.kind, self.family) {
            (Kind::Describe, _) => "description",
            (Kind::Glm, Some(Family::Binomial)) => "logistic regression",
            (Kind::Glm, Some(Family::Poisson)) => "Poisson regression",
            (Kind::Glm, _) => "linear regression",
            (Kind::Cox, _) => "Cox regression",
            (Kind::KaplanMeier, _) => "Kaplan-Meier analysis",
        }
    }

    /// What a site gives for it, in words.
    pub fn what_leaves(&self) -> &'static str {
        match self.kind {
            Kind::Describe => {
                "the names and counts of common levels, means, standard deviations, and counts between the edges of a grid"
            }
            Kind::Glm | Kind::Cox => {
                "the names of levels, counts of rows, and at each step the sums and cross-products of these columns over all rows"
            }
            Kind::KaplanMeier => {
                "the names of the groups, their counts of events and censored rows between the edges of a grid, and the sums of the log-rank test"
            }
        }
    }
}

/// In words, with each of its keys.
impl fmt::Display for Analysis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quoted = |names: &[String]| names.iter().map(|it| format!("{it:?}")).join(", ");
        let roles = [
            ("the outcome", self.outcome.as_slice()),
            ("the time", self.time.as_slice()),
            ("the event", self.event.as_slice()),
            ("the numbers", &self.columns),
            ("the categories", &self.categories),
            ("the offset", self.offset.as_slice()),
            ("groups by", self.by.as_slice()),
        ];
        let roles = roles.iter().filter(|(_, names)| !names.is_empty());
        let mut parts = roles
            .map(|(role, names)| format!("{role} {}", quoted(names)))
            .collect_vec();
        for (name, level) in &self.reference {
            parts.push(format!("{:?} as the reference of {name:?}", level.as_str()));
        }
        parts.extend(self.site_effects.then(|| "a term for each site".into()));
        parts.extend(self.interval.map(|it| format!("intervals of {it} or more")));
        let (title, dataset) = (self.title(), &self.dataset);
        write!(f, "a {title} of the dataset {dataset:?}, with ")?;
        f.write_str(&parts.join("; "))
    }
}
