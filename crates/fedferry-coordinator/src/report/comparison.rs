//! The page that compares several runs. It does so on the sites that they have in common, since a run must not win
//! because it has lost a hard site.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use fedferry_job::support::{counted, span};
use maud::{Markup, html};

use super::chart::{Chart, Line, Style};
use super::curve::{Curve, CurveSet, Point};
use super::document::{self, some_of, table, text};
use super::labels::Labels;
use super::page::score;
use super::run::Run;
use crate::job::scores::{rounded, weighted_mean};
use crate::workflow::study::checkpoint::{EvaluationLine, RunOutcome, StoredRun};

const MAX_CHARTS: usize = 24;
const MAX_DIFFERENCES: usize = 200;

struct Comparison<'a> {
    runs: &'a [Run],
    labels: Labels<'a>,
    /// By tag, in the best and the latest evaluation of every run.
    common: BTreeMap<String, CommonSites>,
}

pub(super) fn page(runs: &[Run]) -> Result<String> {
    let evaluated: BTreeSet<_> = runs
        .iter()
        .flat_map(|run| run.scores.means.keys())
        .collect();
    let logged = runs.iter().flat_map(|run| run.logged.curves.by_tag.keys());
    let common_in = |tag: &String| {
        let evaluations = runs
            .iter()
            .flat_map(|run| [&run.scores.best[..], &run.scores.latest]);
        (tag.clone(), CommonSites::of(tag, evaluations))
    };
    let comparison = Comparison {
        runs,
        labels: Labels::of(runs),
        common: evaluated.iter().copied().map(common_in).collect(),
    };
    let curves = runs.iter().map(|run| curves_of(run, &comparison.common));
    let curves = curves.collect::<Result<Vec<_>>>()?;
    let title = format!("{} runs compared", runs.len());
    let sections = html! {
        section { h1 { (title) } (comparison.results()) (comparison.notes_on_sites()) }
        (comparison.charts("Evaluation", "round", evaluated, |run| &run.scores.of_sites, |index, tag| Some(curves[index].get(tag)?.points())))
        (comparison.charts("Logged metrics", "step", logged.collect(), |run| &run.logged.curves, |index, tag| runs[index].logged_mean(tag)))
        (comparison.differences())
    };
    Ok(document::whole(&title, html! {}, sections))
}

impl Comparison<'_> {
    fn results(&self) -> Markup {
        let rows = html! {
            @for run in self.runs {
                @let best = run.stored.best();
                @let label = self.labels.up_to(run, best.map_or(u64::MAX, |best| best.round));
                @let whole_label = self.labels.up_to(run, u64::MAX);
                tr {
                    th scope="row" { (text(&label)) }
                    td { (ending(run.stored.outcome())) }
                    td { (run.rounds.list.len()) }
                    @if let Some(best) = best {
                        td { (text(&best.metric)) " " strong { (self.score(&best.metric, &run.scores.best)) } " in round " (best.round) }
                        td {
                            (self.score(&best.metric, &run.scores.latest))
                            @if label != whole_label { br; span.note { "after its settings had changed" } }
                        }
                    } @else {
                        td { "–" }
                        td { "–" }
                    }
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

    fn score(&self, tag: &str, lines: &[EvaluationLine]) -> String {
        let common = self.common.get(tag);
        match common.and_then(|common| common.mean(tag, lines)) {
            Some(mean) => rounded(mean),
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

    fn charts(
        &self,
        heading: &str,
        x_label: &'static str,
        tags: BTreeSet<&String>,
        set: fn(&Run) -> &CurveSet,
        mean: impl Fn(usize, &str) -> Option<Vec<Point>>,
    ) -> Markup {
        let labels = self.labels.all();
        let chart = |tag: &String| {
            let line = |(index, label): (usize, &String)| {
                Some(Line {
                    label: label.clone(),
                    style: Style::Own(index),
                    points: mean(index, tag)?,
                })
            };
            let note = |run: &Run| {
                let has_gaps = set(run).by_tag.get(tag)?.not_finite > 0;
                let name = self.labels.name_of(run);
                has_gaps
                    .then(|| format!("{name} has values that are NaN or infinite, and not drawn."))
            };
            Chart {
                title: tag.clone(),
                notes: self.runs.iter().filter_map(note).collect(),
                x_label,
                lines: labels.iter().enumerate().filter_map(line).collect(),
                best: None,
            }
        };
        html! {
            @if !tags.is_empty() {
                section {
                    h2 { (heading) }
                    p.note { "Each line is one run's weighted mean over its sites. Scores are of the sites that the runs have in common." }
                    div.charts { @for tag in tags.iter().take(MAX_CHARTS) { (chart(tag).draw()) } }
                    @if tags.len() > MAX_CHARTS { p.note { "There is no room for " (tags.len() - MAX_CHARTS) " more." } }
                }
            }
        }
    }

    fn differences(&self) -> Markup {
        let mut headings = vec!["Key".to_owned()];
        headings.extend(self.runs.iter().map(|run| self.labels.name_of(run)));
        let rows = html! {
            @for key in self.labels.differing.iter().take(MAX_DIFFERENCES) {
                tr {
                    th scope="row" { (text(key)) }
                    @for history in &self.labels.histories { td.words { code { (text(&history.get(key).map_or("–".into(), |values| values.describe(key, 200)))) } } }
                }
            }
        };
        html! {
            section {
                h2 { "Settings that differ" }
                @if self.labels.differing.is_empty() { p { "None of the recorded settings differ." } } @else { (table(&headings, rows)) }
                @if self.labels.differing.len() > MAX_DIFFERENCES { p.note { (self.labels.differing.len() - MAX_DIFFERENCES) " more differ." } }
                @for run in self.runs.iter().filter(|run| run.stored.settings().is_none()) {
                    p.note { (text(&self.labels.name_of(run))) " is from a release of fedferry that recorded no settings." }
                }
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

/// The sites that have one score in an evaluation of each run.
pub(super) struct CommonSites {
    /// Each with the largest weight that it has had, so that all runs are weighed alike.
    pub(super) weights: BTreeMap<String, f64>,
    /// Those that have the score only in some.
    pub(super) others: BTreeSet<String>,
    pub(super) have_weights_differed: bool,
}

impl CommonSites {
    /// An evaluation without that score has no say.
    pub(super) fn of<'a>(
        tag: &str,
        evaluations: impl IntoIterator<Item = &'a [EvaluationLine]>,
    ) -> Self {
        let mut count = 0;
        let mut by_site = BTreeMap::<String, Vec<f64>>::new();
        for lines in evaluations {
            let scored = lines.iter().filter(|line| line.counted(tag).is_some());
            let weights: Vec<_> = scored
                .filter_map(|line| Some((line.site.clone()?, line.weight)))
                .collect();
            count += usize::from(!weights.is_empty());
            for (site, weight) in weights {
                by_site.entry(site).or_default().push(weight);
            }
        }
        let (common, others): (BTreeMap<_, _>, BTreeMap<_, _>) = by_site
            .into_iter()
            .partition(|(_, weights)| weights.len() == count);
        let has_differed = |weights: &Vec<f64>| weights.iter().any(|weight| *weight != weights[0]);
        let largest = |weights: Vec<f64>| weights.into_iter().fold(0.0, f64::max);
        Self {
            have_weights_differed: common.len() > 1 && common.values().any(has_differed),
            weights: common
                .into_iter()
                .map(|(site, weights)| (site, largest(weights)))
                .collect(),
            others: others.into_keys().collect(),
        }
    }

    /// The mean of `tag` in one evaluation's `lines`, unless one of these sites lacks it. If there are no such sites,
    /// all that there is to go by is the evaluation's own mean.
    pub(super) fn mean(&self, tag: &str, lines: &[EvaluationLine]) -> Option<f64> {
        let own = lines.last()?.counted(tag)?;
        if self.weights.is_empty() {
            return Some(own);
        }
        let score_of = |line: &EvaluationLine| {
            Some((line.counted(tag)?, *self.weights.get(line.site.as_ref()?)?))
        };
        let scores: Vec<_> = lines.iter().filter_map(score_of).collect();
        (scores.len() == self.weights.len()).then(|| weighted_mean(&scores))
    }
}

/// By tag: a run's mean over that tag's common sites, in each round in which all of those have scored.
pub(super) fn curves_of(
    run: &Run,
    by_tag: &BTreeMap<String, CommonSites>,
) -> Result<BTreeMap<String, Curve>> {
    let mut curves = BTreeMap::<_, Curve>::new();
    let mut lines = Vec::new();
    StoredRun::open(run.stored.files.folder())?.new_scores(|line| {
        let (round, is_last_of_round) = (line.round, line.site.is_none());
        lines.push(line);
        if !is_last_of_round {
            return;
        }
        for (tag, common) in by_tag {
            if let Some(mean) = common.mean(tag, &lines) {
                let curve = curves.entry(tag.clone()).or_default();
                curve.add(round, Some(round), mean);
            }
        }
        lines.clear();
    })?;
    Ok(curves)
}
