//! The scores that sites send with their answers, and their weighted means.

use std::collections::BTreeMap;

use fedferry_core::{Map, Value};

use crate::ui::printable;

/// How many numbers a log line shows, and how many tags an error lists.
pub(super) const SHOWN: usize = 4;
const LISTED: usize = 20;

/// Numbers by their tags.
pub(super) type Numbers = BTreeMap<String, f64>;

/// What is in a nested map has a tag such as `dice/liver`. Lists and text are kept as they are.
#[derive(Clone, Default)]
pub(super) struct Scores(Vec<(String, Value)>);

impl Scores {
    pub(super) fn new(map: &Map) -> Self {
        let mut scores = Self::default();
        scores.add(map, "");
        scores
    }

    fn add(&mut self, map: &Map, prefix: &str) {
        for (key, value) in map.iter() {
            let tag = format!("{prefix}{}", key.to_key());
            match value.as_map().filter(|nested| !nested.is_empty()) {
                Some(nested) => self.add(nested, &format!("{tag}/")),
                None => self.0.push((tag, value.clone())),
            }
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.0.iter().map(|(tag, value)| (tag, value))
    }

    pub(super) fn numbers(&self) -> Numbers {
        self.iter()
            .filter_map(|(tag, value)| Some((tag.clone(), value.as_f64()?)))
            .collect()
    }

    /// Its tags, for an error.
    pub(super) fn listed(&self) -> String {
        let describe = |(tag, value): (&String, &Value)| {
            let tag = &tag[..tag.floor_char_boundary(100)];
            let remark = if value.as_f64().is_some() {
                ""
            } else {
                " (not a number)"
            };
            format!("{tag:?}{remark}")
        };
        let mut tags: Vec<_> = self.iter().take(LISTED).map(describe).collect();
        if self.0.len() > LISTED {
            tags.push(format!("and {} more", self.0.len() - LISTED));
        }
        if tags.is_empty() {
            "no metrics".into()
        } else {
            format!("the metrics {}", tags.join(", "))
        }
    }
}

/// Each number's mean over the sites that have sent it. A site of weight 0 has no say, even with a NaN.
pub(super) fn weighted_means<'a>(sites: impl IntoIterator<Item = (&'a Scores, f64)>) -> Numbers {
    let mut values = BTreeMap::<_, Vec<_>>::new();
    for (scores, weight) in sites.into_iter().filter(|(_, weight)| *weight > 0.0) {
        for (tag, value) in scores.numbers() {
            values.entry(tag).or_default().push((value, weight));
        }
    }
    values
        .into_iter()
        .map(|(tag, values)| (tag, weighted_mean(&values)))
        .collect()
}

/// Of values with their weights. It is NaN if there are none.
pub(super) fn weighted_mean(values: &[(f64, f64)]) -> f64 {
    match values {
        // Exactly, so that a tie between two rounds does not hang on their weights.
        [(first, _), rest @ ..] if rest.iter().all(|(value, _)| value == first) => *first,
        _ => {
            let sum: f64 = values.iter().map(|(value, weight)| value * weight).sum();
            sum / values.iter().map(|(_, weight)| weight).sum::<f64>()
        }
    }
}

/// To four digits.
pub(super) fn rounded(value: f64) -> String {
    format!("{:?}", format!("{value:.3e}").parse().unwrap_or(value))
}

/// The first few, each as its tag and value, with the tag `first` before the others.
pub(super) fn shown(numbers: &Numbers, first: Option<&str>) -> Vec<String> {
    let mut numbers: Vec<_> = numbers.iter().collect();
    numbers.sort_by_key(|(tag, _)| Some(tag.as_str()) != first);
    let show = |(tag, value): (&String, &f64)| format!("{} {}", printable(tag), rounded(*value));
    numbers.into_iter().take(SHOWN).map(show).collect()
}
