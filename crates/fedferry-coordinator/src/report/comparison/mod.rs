//! The comparison of several runs: which of their groups is best, and by how much.

mod charts;
mod common;
mod groups;
mod page;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use fedferry_job::support::{columns, printable};
use itertools::Itertools;
use serde_json::{Value as Json, json};

use super::cross_site::{CrossSite, Scored};
use super::curve::Curve;
use super::document::number;
use super::labels::{Labels, is_seed};
use super::run::Run;
use super::scores::note_on_estimate;
use super::scores_table;
use crate::workflow::study::checkpoint::Goal;
use common::CommonSites;
use groups::{Group, Spread};

pub(super) const SUMMARY_COLUMNS: &str = "group,model,metric,n,mean,sd";
const NO_SCORE: &str = "no score";

pub(super) struct Comparison<'a> {
    runs: &'a [Run],
    labels: Labels<'a>,
    /// The best comes first, if there is a goal.
    groups: Vec<Group>,
    /// Unless no run has one, or they differ.
    goal: Option<Goal>,
    /// By tag, in the best and the latest evaluation of every run.
    common: BTreeMap<String, CommonSites>,
    /// These two are of each run.
    curves: Vec<BTreeMap<String, Curve>>,
    baselines: Vec<CrossSite>,
}

impl<'a> Comparison<'a> {
    pub(super) fn of(runs: &'a [Run]) -> Result<Self> {
        let tags: BTreeSet<_> = runs
            .iter()
            .flat_map(|run| run.scores.means.keys())
            .collect();
        let common_in = |tag: &String| {
            let evaluations = runs
                .iter()
                .flat_map(|run| [&run.scores.best[..], &run.scores.latest]);
            (tag.clone(), CommonSites::of(tag, evaluations))
        };
        let common = tags.into_iter().map(common_in).collect();
        let labels = Labels::of(runs);
        let mut comparison = Self {
            groups: Vec::new(),
            goal: runs
                .iter()
                .filter_map(|run| run.stored.goal())
                .all_equal_value()
                .ok(),
            curves: runs
                .iter()
                .map(|run| common::curves_of(run, &common))
                .try_collect()?,
            baselines: runs
                .iter()
                .map(|run| CrossSite::read(&run.stored, &run.scores.latest))
                .try_collect()?,
            runs,
            labels,
            common,
        };
        let mut groups = groups::of(runs, &comparison.labels)?;
        if let Some(goal) = &comparison.goal {
            groups.sort_by(|a, b| match [a, b].map(|it| comparison.spread(it)) {
                [Some(a), Some(b)] => goal.rank(a.mean, b.mean),
                [a, b] => a.is_none().cmp(&b.is_none()),
            });
        }
        comparison.groups = groups;
        Ok(comparison)
    }

    /// The score that groups are listed with: the goal's, or else the first.
    fn metric(&self) -> Option<&String> {
        let of_goal = self.goal.as_ref().map(|goal| &goal.metric);
        of_goal.or(self.common.keys().next())
    }

    /// Of each run's best model, or of its last if it has not chosen one by the goal.
    fn spread(&self, group: &Group) -> Option<Spread> {
        let metric = self.metric()?;
        group.spread(|run| {
            let scores = &self.runs[run].scores;
            let lines = if self.goal.is_some() {
                scores.best_or_latest()
            } else {
                &scores.latest
            };
            self.common.get(metric)?.mean(metric, lines)
        })
    }

    fn last_spread(&self, group: &Group, tag: &str) -> Option<Spread> {
        group.spread(|run| {
            self.common
                .get(tag)?
                .mean(tag, &self.runs[run].scores.latest)
        })
    }

    /// Of the metric over all sites, for the model that `site` has trained alone.
    fn spread_alone(&self, group: &Group, site: &str) -> Option<Spread> {
        let metric = self.metric()?;
        group.spread(|run| {
            let scored = self.baselines[run].0.iter().find(|it| it.model == site)?;
            self.common.get(metric)?.mean(metric, &scored.lines)
        })
    }

    /// One of each name, from any run's baselines.
    fn final_models(&self) -> impl Iterator<Item = &Scored> {
        let all = self.baselines.iter().flat_map(|it| &it.0);
        all.unique_by(|it| &it.model)
    }

    /// The headings, and a row for each model with a cell for each group. `None` if no run has baselines.
    fn baselines_table(&self) -> Option<(Vec<&str>, Vec<Vec<String>>)> {
        let rows = self.final_models().map(|scored| {
            let cells = self
                .groups
                .iter()
                .map(|group| in_words(self.spread_alone(group, &scored.model)));
            [scored.label()].into_iter().chain(cells).collect()
        });
        let rows = Some(rows.collect_vec()).filter(|rows| !rows.is_empty())?;
        let labels = self.groups.iter().map(|group| group.label.as_str());
        Some((["Model"].into_iter().chain(labels).collect(), rows))
    }

    /// The groups down to the last that is within the best one's spread, or has that within its own.
    fn leaders(&self) -> Vec<&Group> {
        let scored = self
            .groups
            .iter()
            .filter_map(|it| Some((it, self.spread(it)?)))
            .collect_vec();
        let [(_, best), _, ..] = scored[..] else {
            return Vec::new();
        };
        let last = scored.iter().rposition(|(_, spread)| spread.overlaps(best));
        let near = scored.into_iter().take(1 + last.unwrap_or(0));
        near.filter(|_| self.goal.is_some())
            .map(|(group, _)| group)
            .collect()
    }

    /// What the scores are, and who has won.
    fn verdict(&self) -> Vec<String> {
        let Some(metric) = self.metric() else {
            return vec!["No run has scores; add [evaluate] to the job.".into()];
        };
        let Some(goal) = &self.goal else {
            return vec![format!(
                "The score is the last {metric}. The runs do not name one metric and mode under [evaluate], so none is called best."
            )];
        };
        let have_best = self
            .runs
            .iter()
            .map(|run| run.stored.best().is_some())
            .all_equal_value();
        let model = match have_best {
            Ok(true) => "best model",
            Ok(false) => "last model",
            Err(_) => "best model, or of its last if it has chosen none",
        };
        let better = if goal.is_lower_better {
            "lower"
        } else {
            "higher"
        };
        let mut sentences = vec![format!(
            "The score is the {metric} of each run's {model}, and {better} is better."
        )];
        let mut latest = self.runs.iter().map(|run| &run.scores.latest);
        sentences.extend(latest.find_map(|lines| note_on_estimate(lines, metric)));
        match &self.leaders()[..] {
            [] => {}
            [winner] if winner.finished.len() == 1 => sentences.push(format!(
                "The winner is {}, on one run, so its spread is not known.",
                winner.label
            )),
            [winner] => sentences.push(format!("The winner is {}.", winner.label)),
            leaders => sentences.push(format!(
                "There is no clear winner: the first {} groups are within each other's spread.",
                leaders.len()
            )),
        }
        sentences
    }

    /// Its n, mean and SD.
    fn figures(&self, group: &Group) -> [String; 3] {
        let spread = self.spread(group);
        let count = match [group.finished.len(), group.runs.len()] {
            [finished, all] if finished == all => all.to_string(),
            [finished, all] => format!("{finished} of {all}"),
        };
        let mean = spread.map_or(NO_SCORE.into(), |it| number(it.mean));
        [
            count,
            mean,
            spread.and_then(|it| it.sd).map(number).unwrap_or_default(),
        ]
    }

    pub(super) fn as_text(&self) -> String {
        let row = |group: &Group| {
            [group.label.clone()]
                .into_iter()
                .chain(self.figures(group))
                .collect()
        };
        let mut parts = vec![columns(
            &["Group", "n", "Mean", "SD"],
            self.groups.iter().map(row),
        )];
        let sentences = self
            .verdict()
            .into_iter()
            .chain(self.groups.iter().filter_map(Group::sameness));
        parts.push(sentences.map(|it| printable(&it)).join("\n"));
        if let Some((headings, rows)) = self.baselines_table() {
            let headings = headings.into_iter().map(printable).collect_vec();
            let table = columns(
                &headings.iter().map(String::as_str).collect_vec(),
                rows.into_iter(),
            );
            parts.push(format!(
                "The same score of each final model, over all sites:\n{table}"
            ));
        }
        parts.join("\n\n")
    }

    /// For each group: its score, and with baselines that of each final model.
    pub(super) fn summary_table(&self) -> Result<Vec<u8>> {
        let mut table = csv::Writer::from_writer(Vec::new());
        table.write_record(SUMMARY_COLUMNS.split(','))?;
        let metric = self.metric().map_or("", String::as_str);
        let chosen = if self.goal.is_some() { "best" } else { "final" };
        for group in &self.groups {
            let mut models = vec![(chosen.to_owned(), self.spread(group))];
            for scored in self.final_models() {
                let spread = self.spread_alone(group, &scored.model);
                models.push((format!("final, {}", scored.label()), spread));
            }
            for (model, spread) in models {
                let words = [&group.label, &model, metric].map(scores_table::as_text);
                let count = group.finished.len() as f64;
                let numbers = [
                    Some(count),
                    spread.map(|it| it.mean),
                    spread.and_then(|it| it.sd),
                ];
                let numbers = numbers.map(|it| it.map(|it| it.to_string()).unwrap_or_default());
                table.write_record([words, numbers].concat())?;
            }
        }
        Ok(scores_table::for_excel(table.into_inner()?))
    }

    pub(super) fn groups_json(&self) -> Json {
        let of_group = |group: &Group| {
            let history = &self.labels.histories[group.runs[0]];
            let keys = self.labels.telling.iter().filter(|key| !is_seed(key));
            let settings: Json = keys
                .filter_map(|key| Some((key, history.get(key)?.to_json(key))))
                .collect();
            let folders = group
                .runs
                .iter()
                .map(|it| self.runs[*it].stored.files.folder().to_string_lossy());
            let spread = self.spread(group);
            json!({
                "settings": settings,
                "runs": folders.collect_vec(),
                "n": group.finished.len(),
                "metric": self.metric(),
                "mean": spread.map(|it| it.mean),
                "sd": spread.and_then(|it| it.sd),
            })
        };
        self.groups.iter().map(of_group).collect()
    }
}

fn in_words(spread: Option<Spread>) -> String {
    spread.map_or(NO_SCORE.into(), |it| it.to_string())
}
