//! What `--baselines` has found: how each site scores the federated model, and each site's own.

use anyhow::Result;
use fedferry_job::support::columns;
use itertools::Itertools;
use maud::{Markup, html};
use serde_json::{Value as Json, json};

use super::document::{Row, in_natural_order, name, text, wide_table};
use super::run::add_to_its_round;
use super::scores::{self, ALL_SITES, score};
use crate::workflow::study::checkpoint::{EvaluationLine, FEDERATED, StoredRun, is_output};

/// The federated model comes first. It is empty unless some site's own model has been scored after the run's rounds.
#[derive(Default)]
pub(super) struct CrossSite(pub(super) Vec<Scored>);

pub(super) struct Scored {
    /// A site's name, or `federated`.
    pub(super) model: String,
    pub(super) lines: Vec<EvaluationLine>,
}

impl Scored {
    pub(super) fn label(&self) -> String {
        match self.model.as_str() {
            FEDERATED => FEDERATED.into(),
            site => format!("{site} alone"),
        }
    }

    /// `None` stands for all sites.
    fn score(&self, site: Option<&String>, tag: &str) -> String {
        let line = self.lines.iter().find(|line| line.site.as_ref() == site);
        let value = score(line.and_then(|line| line.metrics.get(tag)));
        match line.and_then(|line| line.partial.get(tag)) {
            Some(_) => format!("{value} (partial)"),
            None => value,
        }
    }
}

impl CrossSite {
    /// `latest` is the run's own latest evaluation.
    pub(super) fn read(run: &StoredRun, latest: &[EvaluationLine]) -> Result<Self> {
        let mut models = vec![Scored {
            model: FEDERATED.into(),
            lines: latest.into(),
        }];
        let sites = run.periods.last().map(|it| it.sites()).unwrap_or_default();
        for site in in_natural_order(sites, |site| site) {
            let folder = run.files.baseline_scores(&site, run.rounds_done());
            let mut lines = Vec::new();
            if is_output(&folder) {
                StoredRun::open(&folder)?.new_scores(|line| add_to_its_round(&mut lines, line))?;
            }
            if !lines.is_empty() {
                models.push(Scored { model: site, lines });
            }
        }
        Ok(if models.len() > 1 {
            Self(models)
        } else {
            Self::default()
        })
    }

    pub(super) fn json(&self) -> Option<Json> {
        let of_model = |it: &Scored| {
            let lines = it.lines.iter();
            let by_site: Json = lines
                .filter_map(|line| Some((line.site.clone()?, json!(line.metrics))))
                .collect();
            (it.model.clone(), by_site)
        };
        (!self.0.is_empty()).then(|| self.0.iter().map(of_model).collect())
    }

    /// The headings, and a row for each model.
    fn cells(&self, tag: &str) -> (Vec<&str>, Vec<Vec<String>>) {
        let sites = self
            .0
            .iter()
            .flat_map(|it| &it.lines)
            .filter_map(|line| line.site.as_ref());
        let sites = in_natural_order(sites.unique(), |site| site);
        let scorers = [None]
            .into_iter()
            .chain(sites.into_iter().map(Some))
            .collect_vec();
        let mut headings = vec!["Model"];
        headings.extend(
            scorers
                .iter()
                .map(|site| site.map_or(ALL_SITES, String::as_str)),
        );
        let row = |it: &Scored| {
            let scores = scorers.iter().map(|site| it.score(*site, tag));
            [it.label()].into_iter().chain(scores).collect()
        };
        (headings, self.0.iter().map(row).collect())
    }

    /// Of the `deciding` metric, or else of the first.
    pub(super) fn as_text(&self, deciding: Option<&String>) -> Option<String> {
        let tag = deciding.or(self.0.first()?.lines.last()?.metrics.keys().next())?;
        let (headings, rows) = self.cells(tag);
        let table = columns(&headings, rows.into_iter());
        Some(format!(
            "The {} of each final model, by the site that has scored it:\n{table}",
            text(tag)
        ))
    }

    pub(super) fn section(&self, tags: &[&String]) -> Markup {
        let table = |tag: &str| {
            let (headings, rows) = self.cells(tag);
            let row = |(place, cells): (usize, Vec<String>)| Row {
                heading: name(&cells[0]),
                cells: cells[1..]
                    .iter()
                    .map(|cell| html! { td { (cell) } })
                    .collect(),
                stands_out: place == 0,
            };
            wide_table(
                &headings,
                &rows.into_iter().enumerate().map(row).collect_vec(),
            )
        };
        html! {
            @if !self.0.is_empty() {
                section #cross-site {
                    h2 { "Each site alone, and together" }
                    p.note { "A row is a model after the last round, and a column is the site that has scored it on its own data." }
                    @for tag in tags.iter().take(scores::MAX_COLUMNS) { p { strong { (text(tag)) } } (table(tag)) }
                }
            }
        }
    }
}
