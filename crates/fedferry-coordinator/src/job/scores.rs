//! The scores that sites send with their answers, and their weighted means.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use fedferry_core::{Map, Value};
use fedferry_job::support::{a_few, counted, printable};
use fedferry_pipe::Pooled;
use serde::{Deserialize, Serialize};

use super::site_score::{Score, SiteScore, combined};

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
pub(crate) struct Scores {
    /// One that is pooled has the site's own value here.
    values: Vec<(String, Value)>,
    pub(crate) pooled: BTreeMap<String, Pooled>,
}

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
            let nested = value.as_map().filter(|nested| !nested.is_empty());
            match (Pooled::in_value(value), nested) {
                (Some(pooled), _) => {
                    self.values.push((tag.clone(), pooled.value().into()));
                    self.pooled
                        .extend(pooled.can_be_pooled().then_some((tag, pooled)));
                }
                (None, Some(nested)) => self.add(nested, &format!("{tag}/"), bytes)?,
                (None, None) => self.values.push((tag, value.clone())),
            }
        }
        Ok(())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.values.iter().map(|(tag, value)| (tag, value))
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
        if self.values.len() > LISTED {
            tags.push(format!("and {} more", self.values.len() - LISTED));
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

/// The weighted means of one step's scores, or their pooled values.
#[derive(Default)]
pub(crate) struct Means {
    /// A mean is NaN if no site has a number for it.
    pub(crate) values: Numbers,
    pub(crate) partial: BTreeMap<String, Partial>,
    /// Those that a whole mean is of.
    pub(crate) sites: Vec<String>,
    /// By tag and site: what each mean is made of.
    pub(crate) parts: BTreeMap<String, BTreeMap<String, SiteScore>>,
}

impl Means {
    /// Each tag's mean over the sites that have a weight above 0 and a number for it. A NaN is none, since a score such
    /// as an AUC is not defined for all data. Where some site's score is pooled, only those of its kind count.
    pub(crate) fn of<'a>(sites: impl IntoIterator<Item = (&'a String, &'a Scores, f64)>) -> Self {
        let mut means = Self::default();
        for (site, scores, weight) in sites {
            means.sites.push(site.clone());
            for (tag, number) in scores.numbers().into_iter().filter(|_| weight > 0.0) {
                let value = scores.pooled.get(&tag).cloned().map(Score::Pooled);
                let value = value.or((!number.is_nan()).then_some(Score::Number(number)));
                let part = value.map(|value| (site.clone(), SiteScore { value, weight }));
                means.parts.entry(tag).or_default().extend(part);
            }
        }
        for (tag, parts) in &mut means.parts {
            let first = parts.values().find_map(SiteScore::pooled).cloned();
            parts.retain(|_, part| part.goes_with(first.as_ref()));
            if (1..means.sites.len()).contains(&parts.len()) {
                let partial = Partial {
                    sites: parts.keys().cloned().collect(),
                    weight: parts.values().map(|part| part.weight).sum(),
                };
                means.partial.insert(tag.clone(), partial);
            }
            means
                .values
                .insert(tag.clone(), combined(parts.values().cloned()));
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

/// To four digits, or to a whole number if that has more.
pub(crate) fn rounded(value: f64) -> String {
    if (1e3..1e15).contains(&value.abs()) {
        return format!("{value:.0}");
    }
    format!("{:?}", format!("{value:.3e}").parse().unwrap_or(value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pooled_score_is_of_every_site_that_has_a_part_in_it() {
        let sites = [
            ("a", Pooled::Ratio(9.0, 10.0).into()),
            ("b", Pooled::Ratio(0.0, 0.0).into()),
            ("c", Pooled::Ratio(1.0, 30.0).into()),
            ("d", Value::from(0.9)),
        ]
        .map(|(site, score)| {
            (
                site.to_owned(),
                Scores::new(&Map::new().with("recall", score)).unwrap(),
            )
        });
        let means = Means::of(sites.iter().map(|(site, scores)| (site, scores, 1.0)));
        assert_eq!(means.values["recall"], 0.25);
        assert_eq!(means.partial["recall"].sites, ["a", "b", "c"]);
    }

    #[test]
    fn a_count_keeps_its_digits() {
        assert_eq!(
            [12345.0, 0.123456, 2e20].map(rounded),
            ["12345", "0.1235", "2e20"]
        );
    }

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
