//! The page of a comparison.

use fedferry_job::support::{counted, duration, printable};
use itertools::Itertools;
use maud::{Markup, html};

use super::charts::{Charts, MAX_CHARTS};
use super::groups::Group;
use super::{Comparison, in_words};
use crate::report::document::{self, Row, name, number, some_of, text, wide_table};
use crate::report::drawing::Style;
use crate::report::run::Run;
use crate::report::scores::{MAX_COLUMNS, score};
use crate::workflow::study::checkpoint::{EvaluationLine, RunOutcome};

const MAX_DIFFERENCES: usize = 200;

fn cells(texts: impl IntoIterator<Item = String>) -> Vec<Markup> {
    texts
        .into_iter()
        .map(|text| html! { td { (text) } })
        .collect()
}

impl Comparison<'_> {
    pub(in crate::report) fn page(&self) -> String {
        let title = format!("{} compared", counted(self.runs.len(), "run"));
        let sections = html! {
            section #groups {
                h1 { (title) }
                p.headline { (printable(&self.verdict().join(" "))) }
                (self.results())
                @if self.groups.iter().any(|it| it.finished.len() < it.runs.len()) { p.note { "Only runs that have finished count." } }
                @for sentence in self.groups.iter().filter_map(Group::sameness) { p.warning { (printable(&sentence)) } }
                (self.notes_on_sites())
            }
            (self.last_scores())
            (self.alone())
            (charts("Evaluation", &self.charts_of_scores()))
            (charts("Logged metrics", &self.charts_of_logged()))
            section #runs { h2 { "Each run" } (self.each_run()) }
            (self.differences())
        };
        document::whole(&title, html! {}, sections)
    }

    fn results(&self) -> Markup {
        let has_winner = self.leaders().len() == 1;
        let row = |(place, group): (usize, &Group)| Row {
            heading: html! {
                svg.key aria-hidden="true" { path class=(Style::Own(place).class()) d="M0 5H34" {} } " "
                (name(&group.label))
                @if has_winner && place == 0 { " " span.note { "(winner)" } }
            },
            cells: cells(self.figures(group)),
            stands_out: has_winner && place == 0,
        };
        let rows = self.groups.iter().enumerate().map(row).collect_vec();
        wide_table(&["Group", "n", "Mean", "SD"], &rows)
    }

    fn last_scores(&self) -> Markup {
        let tags = self
            .common
            .keys()
            .sorted_by_key(|tag| Some(*tag) != self.metric());
        let tags = tags.take(MAX_COLUMNS).map(String::as_str).collect_vec();
        let row = |group: &Group| Row {
            heading: name(&group.label),
            cells: cells(
                tags.iter()
                    .map(|tag| in_words(self.last_spread(group, tag))),
            ),
            stands_out: false,
        };
        html! {
            @if !tags.is_empty() {
                section #last {
                    h2 { "Last scores" }
                    p.note { "They are of each run's last model. For repeats, they are the mean ± the SD." }
                    (wide_table(&[&["Group"], &tags[..]].concat(), &self.groups.iter().map(row).collect_vec()))
                }
            }
        }
    }

    fn alone(&self) -> Markup {
        let Some(((headings, rows), metric)) = self.baselines_table().zip(self.metric()) else {
            return html! {};
        };
        let row = |(place, row): (usize, Vec<String>)| Row {
            heading: name(&row[0]),
            cells: cells(row.into_iter().skip(1)),
            stands_out: place == 0,
        };
        html! {
            section #cross-site {
                h2 { "Each site alone, and together" }
                p.note { "The " (text(metric)) " of each model after the last round, over all sites. A run's own report has it by site." }
                (wide_table(&headings, &rows.into_iter().enumerate().map(row).collect_vec()))
            }
        }
    }

    fn each_run(&self) -> Markup {
        let mut headings = vec!["Run"];
        headings.extend(self.metric().map(|_| "Score"));
        headings.extend(["Ending", "Rounds", "Time"]);
        let row = |run: &Run| {
            let mut row = Vec::from_iter(self.metric().map(|metric| self.score_of(run, metric)));
            row.extend(cells([
                ending(run.stored.outcome()).into(),
                run.rounds.list.len().to_string(),
                duration(run.seconds()),
            ]));
            Row {
                heading: name(&self.labels.name_of(run)),
                cells: row,
                stands_out: false,
            }
        };
        let runs = self.groups.iter().flat_map(|group| &group.runs);
        wide_table(
            &headings,
            &runs.map(|it| row(&self.runs[*it])).collect_vec(),
        )
    }

    /// Its best, with the settings that made that if they have changed since, or else its last `metric`.
    fn score_of(&self, run: &Run, metric: &str) -> Markup {
        let Some(best) = run.stored.best() else {
            return html! { td.words { (text(metric)) " " strong { (self.score(metric, &run.scores.latest)) } } };
        };
        let [then, now] = [best.round, u64::MAX].map(|last| self.labels.settings_up_to(run, last));
        html! {
            td.words {
                (text(&best.metric)) " " strong { (self.score(&best.metric, &run.scores.best)) } " in round " (best.round)
                @if then != now { br; span.note { "with " (text(&then)) } }
            }
        }
    }

    fn score(&self, tag: &str, lines: &[EvaluationLine]) -> String {
        match self
            .common
            .get(tag)
            .and_then(|common| common.mean(tag, lines))
        {
            Some(mean) => number(mean),
            None => score(lines.last().and_then(|mean| mean.metrics.get(tag))),
        }
    }

    fn notes_on_sites(&self) -> Markup {
        html! {
            @if self.common.values().any(|common| common.have_weights_differed) {
                p.note { "Some site's weight differs between the runs. In all of them it counts with its largest, so a mean here can differ from that in a run's own report." }
            }
            @for (tag, common) in self.common.iter().filter(|(_, it)| !it.others.is_empty()).take(MAX_CHARTS) {
                p.warning {
                    @if common.weights.is_empty() {
                        "The runs have no site in common that has scored " (text(tag)) ", so their values of it cannot be compared. Each is the mean over its own sites."
                    } @else {
                        (text(tag)) " is compared on the " (counted(common.weights.len(), "site")) " that the runs have in common: " (some_of(common.weights.keys())) ". "
                        "That leaves out " (some_of(common.others.iter())) ", whose score some run lacks."
                    }
                }
            }
        }
    }

    fn differences(&self) -> Markup {
        let differing = &self.labels.differing;
        let mut headings = vec!["Key"];
        headings.extend(self.groups.iter().map(|group| group.label.as_str()));
        let cell = |key: &String, group: &Group| {
            let values = group
                .runs
                .iter()
                .map(|run| self.labels.histories[*run].get(key));
            let values = values.map(|it| it.map_or("not set".into(), |it| it.describe(key, 200)));
            html! { td.words { code { (text(&values.unique().join(", "))) } } }
        };
        let row = |key: &String| Row {
            heading: name(key),
            cells: self.groups.iter().map(|group| cell(key, group)).collect(),
            stands_out: false,
        };
        let rows = differing
            .iter()
            .take(MAX_DIFFERENCES)
            .map(row)
            .collect_vec();
        html! {
            section #differences {
                h2 { "Settings that differ" }
                @if rows.is_empty() { p { "None of the recorded settings differ." } } @else { (wide_table(&headings, &rows)) }
                @if differing.len() > MAX_DIFFERENCES { p.note { (differing.len() - MAX_DIFFERENCES) " more differ." } }
                @for run in self.runs.iter().filter(|run| run.stored.settings().is_none()) {
                    p.note { (text(&self.labels.name_of(run))) " is from a release of fedferry that recorded no settings." }
                }
            }
        }
    }
}

fn charts(heading: &str, charts: &Charts) -> Markup {
    html! {
        @if !charts.drawn.is_empty() {
            section {
                h2 { (heading) }
                p.note { "Each line is one run, and a tap names it. Scores are of the sites that the runs have in common." }
                div.charts { @for chart in &charts.drawn { (chart.on_page()) } }
                @if charts.more > 0 { p.note { "There is no room for " (charts.more) " more." } }
            }
        }
    }
}

fn ending(outcome: Option<RunOutcome>) -> &'static str {
    match outcome {
        Some(RunOutcome::Finished) => "finished",
        Some(RunOutcome::StoppedEarly) => "stopped early",
        Some(RunOutcome::Failed(_)) => "did not finish",
        None => "has not ended",
    }
}
