//! The scores that sites send with their answers, and their weighted means.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use fedferry_core::{Map, Value};
use fedferry_job::support::{a_few, counted, printable};
use serde::{Deserialize, Serialize};

/// How many numbers a log line shows, and how many tags an error lists.
pub(crate) const SHOWN: usize = 4;
const LISTED: usize = 20;
/// In bytes, as for a logged metric. Each value in a nested map repeats that map's name in its tag.
const MAX_TAG: usize = 1024;
/// Of one answer with all its tags. Those of every site stay in memory until their step closes.
const MAX_BYTES: usize = 64 << 20;

/// Numbers by their tags.
pub(crate) type Numbers = BTreeMap<String, f64>;

/// What is in a nested map has a tag such as `dice/liver`. Lists and text are kept as they are.
#[derive(Clone, Default)]
pub(crate) struct Scores(Vec<(String, Value)>);

impl Scores {
    pub(crate) fn new(map: &Map) -> Result<Self> {
        let mut scores = Self::default();
        scores.add(map, "", &mut map.memory())?;
        Ok(scores)
    }

    fn add(&mut self, map: &Map, prefix: &str, bytes: &mut usize) -> Result<()> {
        for (key, value) in map.iter() {
            let tag = format!("{prefix}{}", key.to_key());
            ensure!(
                tag.len() <= MAX_TAG,
                "the name of its metric {:?}… is past the limit of {MAX_TAG} bytes; shorten it",
                &tag[..tag.floor_char_boundary(40)]
            );
            *bytes += prefix.len();
            ensure!(
                *bytes <= MAX_BYTES,
                "its metrics are past the limit of {} MiB",
                MAX_BYTES >> 20
            );
            match value.as_map().filter(|nested| !nested.is_empty()) {
                Some(nested) => self.add(nested, &format!("{tag}/"), bytes)?,
                None => self.0.push((tag, value.clone())),
            }
        }
        Ok(())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.0.iter().map(|(tag, value)| (tag, value))
    }

    pub(crate) fn numbers(&self) -> Numbers {
        self.iter()
            .filter_map(|(tag, value)| Some((tag.clone(), value.as_f64()?)))
            .collect()
    }

    /// Its tags, for an error.
    pub(crate) fn listed(&self) -> String {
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

/// The sites that a mean is of, if those are not all that have answered.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Partial {
    pub(crate) sites: Vec<String>,
    pub(crate) weight: f64,
}

/// The weighted means of one step's scores.
#[derive(Default)]
pub(crate) struct Means {
    /// A mean is NaN if no site has a number for it.
    pub(crate) values: Numbers,
    pub(crate) partial: BTreeMap<String, Partial>,
    /// Those that a whole mean is of.
    pub(crate) sites: Vec<String>,
}

impl Means {
    /// Each tag's mean over the sites that have a weight above 0 and a number for it. A NaN is none, since a score such
    /// as an AUC is not defined for all data. An infinity is one, or a model that is infinitely bad at one site could win.
    pub(crate) fn of<'a>(sites: impl IntoIterator<Item = (&'a String, &'a Scores, f64)>) -> Self {
        let mut means = Self::default();
        let mut by_tag = BTreeMap::<_, Vec<_>>::new();
        for (site, scores, weight) in sites {
            means.sites.push(site.clone());
            for (tag, value) in scores.numbers().into_iter().filter(|_| weight > 0.0) {
                let score = (!value.is_nan()).then_some((site, (value, weight)));
                by_tag.entry(tag).or_default().extend(score);
            }
        }
        for (tag, scores) in by_tag {
            let (sites, values): (Vec<_>, Vec<_>) = scores.into_iter().unzip();
            if (1..means.sites.len()).contains(&sites.len()) {
                let partial = Partial {
                    sites: sites.into_iter().cloned().collect(),
                    weight: values.iter().map(|(_, weight)| weight).sum(),
                };
                means.partial.insert(tag.clone(), partial);
            }
            means.values.insert(tag, weighted_mean(&values));
        }
        means
    }

    /// The first few, each as its tag and value, with the tag `first` before the others.
    pub(crate) fn shown(&self, first: Option<&str>) -> Vec<String> {
        let mut values: Vec<_> = self.values.iter().collect();
        values.sort_by_key(|(tag, _)| Some(tag.as_str()) != first);
        let show = |(tag, value): (&String, &f64)| {
            let remark = self.partial.get(tag).map_or(String::new(), |partial| {
                format!(" ({})", partial.describe(&self.sites))
            });
            format!("{} {}{remark}", printable(tag), rounded(*value))
        };
        values.into_iter().take(SHOWN).map(show).collect()
    }
}

impl Partial {
    /// Such as `only 3 sites, weight 20, without site-4`.
    pub(crate) fn describe(&self, all: &[String]) -> String {
        format!(
            "only {}, weight {}, without {}",
            counted(self.sites.len(), "site"),
            self.weight,
            a_few(all.iter().filter(|site| !self.has(site)))
        )
    }

    pub(crate) fn has(&self, site: &String) -> bool {
        self.sites.binary_search(site).is_ok()
    }
}

/// Of values with their weights. It is NaN if there are none.
pub(crate) fn weighted_mean(values: &[(f64, f64)]) -> f64 {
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
pub(crate) fn rounded(value: f64) -> String {
    format!("{:?}", format!("{value:.3e}").parse().unwrap_or(value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_would_fill_the_memory_are_refused() {
        let refusal = |name_len: usize, count: u64| {
            let numbers: Map = (0..count).map(|key| (key.to_string(), 1)).collect();
            let scores = Scores::new(&Map::new().with(&"x".repeat(name_len), numbers));
            scores.err().map(|error| error.to_string())
        };
        assert_eq!(refusal(1000, 5000), None);
        assert!(refusal(1 << 20, 5000).unwrap().contains("1024 bytes"));
        assert!(refusal(1000, 70_000).unwrap().contains("64 MiB"));
    }
}
