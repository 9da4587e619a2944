//! The sections of one run's page, which the live page and the report share.

use fedferry_job::support::counted;
use maud::{Markup, html};
use serde_json::Value as Json;

use super::chart::{Chart, Line, STYLES, Style};
use super::curve::{CurveSet, Curves, Point};
use super::document::{some_of, table, text};
use super::run::Run;
use super::{labels, rounds};
use crate::job::scores::rounded;
use crate::workflow::study::checkpoint::{EvaluationLine, Period};

/// These keep a page of thousands of sites or settings small.
const MAX_SCORE_COLUMNS: usize = 12;
const MAX_SETTINGS: usize = 500;
const MAX_PERIODS: usize = 50;

pub(super) fn history(run: &Run) -> Markup {
    html! {
        (warnings(run))
        (scores(run))
        (evaluation(run))
        (logged(run))
        (rounds::time_and_bytes(&run.rounds))
        (rounds::attendance(&run.rounds))
        (settings(&run.stored.periods))
        (overridden(run))
    }
}

fn warnings(run: &Run) -> Markup {
    let tally = &run.rounds.tally;
    html! {
        section #warnings {
            @for warning in tally.sites.keys().filter_map(|site| tally.warning_of(site)).take(MAX_PERIODS) {
                p.warning { strong { "Warning: " } (warning) "." }
            }
            @for (site, it) in tally.sites.iter().filter(|(_, it)| it.withheld > 0).take(MAX_PERIODS) {
                p.note { (text(site)) " has withheld " (counted(it.withheld, "value")) ". Only single numbers leave a site, unless its policy says otherwise." }
            }
        }
    }
}

fn scores(run: &Run) -> Markup {
    let Some(latest) = run.scores.latest.last() else {
        return html! {};
    };
    html! {
        section #best {
            @if let Some(best) = run.stored.best() {
                h2 { "The best model" }
                p {
                    "It is the model after round " (best.round) ", counting from 0. Its " strong { (text(&best.metric)) " is " (rounded(best.value)) } ", and "
                    (if best.mode == "min" { "lower" } else { "higher" }) " is better."
                }
                @if run.stored.has_local_tensors() {
                    p.note {
                        "Each site has scored it with its own local tensors, which the output folder's best_model.safetensors lacks. "
                        @if best.local_from.is_some() { "When the job ends, each site saves its own best model." } @else { "Those were not kept." }
                    }
                }
                (scores_by_site(run, &run.scores.best))
            } @else {
                h2 { "Scores" }
                @if !run.rounds.list.is_empty() { p { "These are of the model after round " (latest.round) "." } }
                (scores_by_site(run, &run.scores.latest))
            }
        }
    }
}

fn scores_by_site(run: &Run, lines: &[EvaluationLine]) -> Markup {
    let deciding = run.stored.deciding_metric();
    let mut tags: Vec<_> = lines
        .last()
        .into_iter()
        .flat_map(|mean| mean.metrics.keys())
        .collect();
    tags.sort_by_key(|tag| Some(*tag) != deciding.as_ref());
    let more = tags.split_off(tags.len().min(MAX_SCORE_COLUMNS));
    let mut headings = vec!["Site"];
    headings.extend(tags.iter().map(|tag| tag.as_str()));
    headings.push("Weight");
    let has_answered = |site: &String| lines.iter().any(|line| line.site.as_ref() == Some(site));
    let missing: Vec<_> = run
        .rounds
        .weights
        .keys()
        .filter(|site| !has_answered(site))
        .collect();
    html! {
        (table(&headings, html! {
            @for line in lines {
                tr .mean[line.site.is_none()] {
                    th scope="row" { (text(line.site.as_deref().unwrap_or("Weighted mean"))) }
                    @for tag in &tags { td { (score(line.metrics.get(*tag))) } }
                    td { @if line.weight.fract() == 0.0 { (line.weight) } @else { (rounded(line.weight)) } }
                }
            }
        }))
        p.note { "A site's weight is how much it counts in the mean, usually the number of its examples." }
        @for tag in &tags { (partial_mean(lines, tag)) }
        @if !missing.is_empty() { p.warning { "These sites did not score this model: " (some_of(missing.into_iter())) "." } }
        @if !more.is_empty() { p.note { "evaluation.jsonl also has " (some_of(more.into_iter())) "." } }
    }
}

/// Says so if the mean of `tag` is not of all the sites that have answered.
fn partial_mean(lines: &[EvaluationLine], tag: &str) -> Markup {
    let Some((mean, of_sites)) = lines.split_last() else {
        return html! {};
    };
    let (within, others): (Vec<_>, Vec<_>) = of_sites
        .iter()
        .partition(|line| line.counted(tag).is_some());
    // Format 3 has no `partial`.
    let is_partial = mean.partial.contains_key(tag) || others.iter().any(|line| line.weight > 0.0);
    let weight: f64 = within.iter().map(|line| line.weight).sum();
    let others: Vec<_> = others
        .iter()
        .filter_map(|line| line.site.as_ref())
        .collect();
    html! {
        @if is_partial && mean.counted(tag).is_some() {
            p.warning {
                "The mean of " (text(tag)) " is partial: it is of only " (counted(within.len(), "site")) ", with the weight " (weight) ". "
                (some_of(others.into_iter())) " had no score that counts."
            }
        }
    }
}

pub(super) fn score(value: Option<&Json>) -> String {
    match value {
        Some(Json::Null) => "not finite".into(),
        _ => value.and_then(Json::as_f64).map_or("–".into(), rounded),
    }
}

fn evaluation(run: &Run) -> Markup {
    if run.scores.means.is_empty() || run.rounds.list.is_empty() {
        return html! {};
    }
    let deciding = run.stored.deciding_metric();
    let mut tags: Vec<_> = run.scores.of_sites.by_tag.iter().collect();
    tags.sort_by_key(|(tag, _)| Some(*tag) != deciding.as_ref());
    html! {
        section #evaluation {
            h2 { "Evaluation" }
            p.note { "Each site scores the shared model on its own data." }
            div.charts {
                @for (tag, curves) in tags {
                    @let mean = run.scores.means.get(tag).map(|mean| mean.points());
                    @let best = run.stored.best().map(|best| best.round);
                    (with_left_out(Chart { best, ..chart_of_sites(run, tag, curves, mean, "round") }, run).draw())
                }
            }
            (uncharted(&run.scores.of_sites))
        }
    }
}

fn with_left_out(mut chart: Chart, run: &Run) -> Chart {
    if let Some(sites) = run.scores.left_out.get(&chart.title) {
        let sites = some_of(sites.iter());
        chart.notes.push(format!(
            "In some or all rounds, the mean is without {sites}."
        ));
    }
    chart
}

fn logged(run: &Run) -> Markup {
    let set = &run.logged.curves;
    if set.by_tag.is_empty() {
        return html! {};
    }
    html! {
        section #logged {
            h2 { "Logged metrics" }
            p.note { "What the trainers logged while they worked, by the step that they gave." @if run.stored.has_workflow() { " The workflow's own curves are those of the server." } }
            div.charts {
                @for (tag, curves) in &set.by_tag { (chart_of_sites(run, tag, curves, run.logged_mean(tag), "step").draw()) }
            }
            (uncharted(set))
            @if run.logged.damaged > 0 { p.warning { (counted(run.logged.damaged, "line")) " of metrics.jsonl could not be read." } }
        }
    }
}

fn uncharted(set: &CurveSet) -> Markup {
    html! { @if !set.uncharted.is_empty() { p.note { "There is no room to draw " (some_of(set.uncharted.iter())) ". TensorBoard shows them all." } } }
}

fn chart_of_sites(
    run: &Run,
    tag: &str,
    curves: &Curves,
    mean: Option<Vec<Point>>,
    x_label: &'static str,
) -> Chart {
    let all_sites = &run.rounds.weights;
    // By its place among all sites, so that a site looks the same in every chart.
    let place_of = |site: &String| all_sites.keys().take(STYLES).position(|it| it == site);
    let style_of = |site: &String| match place_of(site) {
        Some(index) if all_sites.len() <= STYLES => Style::Own(index),
        _ => Style::Crowd,
    };
    let of_sites = curves.by_site.iter();
    let mut lines: Vec<_> = of_sites
        .map(|(site, curve)| Line {
            label: site.clone(),
            style: style_of(site),
            points: curve.points(),
        })
        .collect();
    if let Some(points) = mean.filter(|_| lines.len() > 1) {
        lines.push(Line {
            label: "weighted mean".into(),
            style: Style::Mean,
            points,
        });
    }
    let mut notes = Vec::new();
    match curves.not_finite {
        0 => {}
        1 => notes.push("1 value was NaN or infinite, and not drawn.".into()),
        count => notes.push(format!(
            "{count} values were NaN or infinite, and not drawn."
        )),
    }
    if curves.by_site.values().any(|curve| curve.is_thinned()) {
        notes.push("Thinned to the highs and lows.".into());
    }
    if curves.by_site.values().any(|curve| curve.is_recounted()) {
        notes.push("Where the steps began again, they are counted on.".into());
    }
    Chart {
        title: tag.into(),
        notes,
        x_label,
        lines,
        best: None,
    }
}

fn settings(periods: &[Period]) -> Markup {
    let recent = periods.len().saturating_sub(MAX_PERIODS);
    html! {
        section #settings {
            h2 { "Settings" }
            @if periods.first().is_none_or(|first| first.from_round > 0) {
                p.note { "The release of fedferry that began this job recorded no settings." }
            }
            @if recent > 0 { p.note { "checkpoint/settings.json has " (counted(recent, "earlier change")) "." } }
            @for (index, period) in periods.iter().enumerate().skip(recent) {
                @let before = periods[recent..index].last();
                @if before.is_some() { p { "From round " (period.from_round) " on, these changed:" } }
                @else if period.from_round > 0 { p { "From round " (period.from_round) " on:" } }
                (settings_table(period, before))
            }
        }
    }
}

/// The sites' values never leave them.
fn overridden(run: &Run) -> Markup {
    let by_site = run.stored.overridden();
    html! {
        @if !by_site.is_empty() {
            section #overridden {
                h2 { "Settings that sites have overridden" }
                p.note { "In some or all rounds, a site's own local/config.toml has given these keys other values than the job's." }
                (table(&["Site", "Keys"], html! {
                    @for (site, keys) in by_site { tr { th scope="row" { (text(site)) } td.words { code { (some_of(keys.iter())) } } } }
                }))
            }
        }
    }
}

/// All of a period's settings, or else those that differ from the period `before`.
fn settings_table(period: &Period, before: Option<&Period>) -> Markup {
    let is_news = |key: &String| {
        before.is_none_or(|before| before.settings.get(key) != period.settings.get(key))
    };
    let removed = before
        .into_iter()
        .flat_map(|before| before.settings.keys())
        .filter(|key| !period.settings.contains_key(*key));
    let keys: Vec<_> = period
        .settings
        .keys()
        .filter(|key| is_news(key))
        // Every job records a strategy, and a workflow has none.
        .filter(|key| *key != "strategy.name" || !period.settings.contains_key("workflow"))
        .chain(removed)
        .collect();
    let most = if before.is_some() {
        MAX_PERIODS
    } else {
        MAX_SETTINGS
    };
    table(
        &["Key", "Value"],
        html! {
            @for key in keys.iter().take(most) {
                tr { th scope="row" { (text(key)) } td.words { code { (text(labels::shown(key, period.settings.get(*key)))) } } }
            }
            @if keys.len() > most { tr { td.words colspan="2" { "checkpoint/settings.json has " (keys.len() - most) " more." } } }
            @if before.is_some_and(|before| before.app != period.app) { tr { th scope="row" { "The app" } td.words { "Its files have changed." } } }
        },
    )
}
