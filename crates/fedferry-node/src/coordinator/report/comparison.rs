//! The page that compares several runs.

use std::collections::BTreeSet;

use maud::{Markup, html};

use super::chart::{Chart, Line, Style};
use super::curve::{CurveSet, Point};
use super::document::{self, table, text};
use super::page::score;
use super::run::Run;
use crate::coordinator::checkpoint::Outcome;
use crate::coordinator::scores::rounded;
use crate::job::Settings;
use crate::support::span;

const MAX_CHARTS: usize = 24;
const MAX_DIFFERENCES: usize = 200;
const KEYS_IN_LABEL: usize = 4;

struct Comparison<'a> {
    runs: &'a [Run],
    /// Of each run.
    settings: Vec<Settings>,
    differing: Vec<String>,
    labels: Vec<String>,
}

/// What tells each run from the others: its folder's name, and the settings that differ.
pub(super) fn labels(runs: &[Run]) -> Vec<String> {
    Comparison::of(runs).labels
}

pub(super) fn page(runs: &[Run]) -> String {
    let comparison = Comparison::of(runs);
    let title = format!("{} runs compared", runs.len());
    let evaluated = runs.iter().flat_map(|run| run.scores.means.keys());
    let logged = runs.iter().flat_map(|run| run.logged.curves.by_tag.keys());
    let sections = html! {
        section { h1 { (title) } (comparison.results()) }
        (comparison.charts("Evaluation", "round", evaluated.collect(), |run| &run.scores.of_sites, |run, tag| Some(run.scores.means.get(tag)?.points())))
        (comparison.charts("Logged metrics", "step", logged.collect(), |run| &run.logged.curves, Run::logged_mean))
        (comparison.differences())
    };
    document::whole(&title, html! {}, sections)
}

/// Its latest settings, with the start of the hashes of its app and its starting model.
fn settings_of(run: &Run) -> Settings {
    let mut settings = run.settings().cloned().unwrap_or_default();
    let short = |hash: &str| format!("{hash:.8}");
    settings.extend(
        run.stored
            .periods
            .last()
            .and_then(|period| Some(("app".into(), short(period.app.as_ref()?)))),
    );
    settings.insert("model".into(), short(run.stored.initial_model()));
    settings
}

impl<'a> Comparison<'a> {
    fn of(runs: &'a [Run]) -> Self {
        let settings: Vec<_> = runs.iter().map(settings_of).collect();
        // A run that recorded no settings would differ in every one.
        let recorded: Vec<_> = runs
            .iter()
            .zip(&settings)
            .filter(|(run, _)| run.settings().is_some())
            .map(|(_, it)| it)
            .collect();
        let keys: BTreeSet<_> = recorded
            .iter()
            .flat_map(|settings| settings.keys())
            .collect();
        let differs = |key: &&String| {
            recorded
                .windows(2)
                .any(|pair| pair[0].get(*key) != pair[1].get(*key))
        };
        let differing: Vec<_> = keys.into_iter().filter(differs).cloned().collect();
        // A number that differs only because other strategies lack it says no more than the strategy's name.
        let is_telling = |key: &&String| {
            let values: BTreeSet<_> = recorded
                .iter()
                .filter_map(|settings| settings.get(*key))
                .collect();
            values.len() > 1 || !key.starts_with("strategy.")
        };
        let telling: Vec<_> = differing.iter().filter(is_telling).collect();

        let label = |(run, settings): (&Run, &Settings)| {
            let own = telling
                .iter()
                .filter_map(|key| Some(format!("{key} = {:.30}", settings.get(*key)?)));
            match own.take(KEYS_IN_LABEL).collect::<Vec<_>>().join(", ") {
                own if own.is_empty() => name_of(run, runs),
                own => format!("{}: {own}{}", name_of(run, runs), since(run)),
            }
        };
        let labels = runs.iter().zip(&settings).map(label).collect();
        Self {
            runs,
            settings,
            differing,
            labels,
        }
    }

    fn results(&self) -> Markup {
        let rows = html! {
            @for (run, label) in self.runs.iter().zip(&self.labels) {
                @let best = run.stored.best();
                @let last = run.scores.latest.last().zip(best).map(|(mean, best)| score(mean.metrics.get(&best.metric)));
                tr {
                    th scope="row" { (text(label)) }
                    td { (ending(run.stored.outcome())) }
                    td { (run.rounds.list.len()) }
                    td { @if let Some(best) = best { (text(&best.metric)) " " strong { (rounded(best.value)) } " in round " (best.round) } @else { "–" } }
                    td { (last.as_deref().unwrap_or("–")) }
                    td { (span(run.seconds())) }
                }
            }
        };
        table(
            &[
                "Run",
                "Ending",
                "Rounds",
                "Best score",
                "Last score",
                "Time",
            ],
            rows,
        )
    }

    fn charts(
        &self,
        heading: &str,
        x_label: &'static str,
        tags: BTreeSet<&String>,
        set: fn(&Run) -> &CurveSet,
        mean: impl Fn(&Run, &str) -> Option<Vec<Point>>,
    ) -> Markup {
        let chart = |tag: &String| {
            let runs = self.runs.iter().zip(&self.labels).enumerate();
            let line = |(index, (run, label)): (usize, (&Run, &String))| {
                Some(Line {
                    label: label.clone(),
                    style: Style::Own(index),
                    points: mean(run, tag)?,
                })
            };
            let has_gaps = |run: &&Run| {
                set(run)
                    .by_tag
                    .get(tag)
                    .is_some_and(|curves| curves.not_finite > 0)
            };
            let note = |run| {
                format!(
                    "{} has values that are NaN or infinite, and not drawn.",
                    name_of(run, self.runs)
                )
            };
            Chart {
                title: tag.clone(),
                notes: self.runs.iter().filter(has_gaps).map(note).collect(),
                x_label,
                lines: runs.filter_map(line).collect(),
                best: None,
            }
        };
        html! {
            @if !tags.is_empty() {
                section {
                    h2 { (heading) }
                    p.note { "Each line is one run's weighted mean over its sites." }
                    div.charts { @for tag in tags.iter().take(MAX_CHARTS) { (chart(tag).draw()) } }
                    @if tags.len() > MAX_CHARTS { p.note { "There is no room for " (tags.len() - MAX_CHARTS) " more." } }
                }
            }
        }
    }

    fn differences(&self) -> Markup {
        let mut headings = vec!["Key".to_owned()];
        headings.extend(self.runs.iter().map(|run| name_of(run, self.runs)));
        let rows = html! {
            @for key in self.differing.iter().take(MAX_DIFFERENCES) {
                tr {
                    th scope="row" { (text(key)) }
                    @for settings in &self.settings { td.words { code { (text(settings.get(key).map_or("–", String::as_str))) } } }
                }
            }
        };
        html! {
            section {
                h2 { "Settings that differ" }
                @if self.differing.is_empty() { p { "None of the recorded settings differ." } } @else { (table(&headings, rows)) }
                @if self.differing.len() > MAX_DIFFERENCES { p.note { (self.differing.len() - MAX_DIFFERENCES) " more differ." } }
                @for run in self.runs.iter().filter(|run| run.settings().is_none()) {
                    p.note { (text(&name_of(run, self.runs))) " is from a release of fedferry that recorded no settings." }
                }
            }
        }
    }
}

/// From when its latest settings hold, unless that is from the start.
fn since(run: &Run) -> String {
    match run
        .stored
        .periods
        .last()
        .filter(|period| period.from_round > 0)
    {
        Some(period) => format!(" (these settings from round {} on)", period.from_round),
        None => String::new(),
    }
}

/// As much of the end of its folder's path as tells it from the others'.
fn name_of(run: &Run, all: &[Run]) -> String {
    let parts: Vec<_> = run.stored.files.folder().iter().collect();
    let endings = (0..parts.len())
        .rev()
        .map(|start| parts[start..].iter().collect::<std::path::PathBuf>());
    let mut unique = endings.filter(|ending| {
        all.iter()
            .filter(|other| other.stored.files.folder().ends_with(ending))
            .count()
            == 1
    });
    unique
        .next()
        .unwrap_or(run.stored.files.folder().into())
        .display()
        .to_string()
}

fn ending(outcome: Option<Outcome>) -> &'static str {
    match outcome {
        Some(Outcome::Finished) => "finished",
        Some(Outcome::StoppedEarly) => "stopped early",
        Some(Outcome::Failed(_)) => "did not finish",
        None => "has not ended",
    }
}
