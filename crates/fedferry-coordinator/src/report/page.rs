//! The sections of one run's page, which the live page and the report share.

use fedferry_job::support::counted;
use maud::{Markup, html};

use super::curve::CurveSet;
use super::document::{name, prose, some_of, table, text};
use super::run::Run;
use super::{charts, labels, privacy, rounds, scores, software};
use crate::workflow::study::checkpoint::Period;

/// These keep a page of thousands of sites or settings small.
const MAX_SETTINGS: usize = 500;
const MAX_PERIODS: usize = 50;

/// `more_scores` follow the run's own.
pub(super) fn history(run: &Run, more_scores: Markup) -> Markup {
    html! {
        (warnings(run))
        (scores::section(run))
        (more_scores)
        (evaluation(run))
        (logged(run))
        (privacy::section(&run.stored))
        (rounds::time_and_bytes(run))
        (rounds::attendance(&run.rounds, run.detail))
        (settings(&run.stored.periods))
        (overridden(run))
        (software::section(run.stored.software()))
    }
}

fn warnings(run: &Run) -> Markup {
    let tally = &run.rounds.tally;
    html! {
        section #warnings {
            @for warning in tally.sites.keys().filter_map(|site| tally.warning_of(site)).take(MAX_PERIODS) {
                p.warning { strong { "Warning: " } (prose(&warning)) "." }
            }
            @for (site, it) in tally.sites.iter().filter(|(_, it)| it.withheld > 0).take(MAX_PERIODS) {
                p.note { (text(site)) " has withheld " (counted(it.withheld, "value")) ". Only single numbers leave a site, unless its policy says otherwise, and none beside a privacy budget." }
            }
        }
    }
}

fn evaluation(run: &Run) -> Markup {
    let charts = charts::of_scores(run);
    html! {
        @if !charts.is_empty() {
            section #evaluation {
                h2 { "Evaluation" }
                p.note { "Each site scores the shared model on its own data." }
                div.charts { @for chart in charts { (chart.on_page()) } }
                (uncharted(&run.scores.of_sites))
            }
        }
    }
}

fn logged(run: &Run) -> Markup {
    let charts = charts::of_logged(run);
    html! {
        @if !charts.is_empty() {
            section #logged {
                h2 { "Logged metrics" }
                p.note { "What the trainers logged while they worked, by the step that they gave." @if run.stored.has_workflow() { " The workflow's own curves are those of the server." } }
                div.charts { @for chart in charts { (chart.on_page()) } }
                (uncharted(&run.logged.curves))
                @if run.logged.damaged > 0 { p.warning { (counted(run.logged.damaged, "line")) " of metrics.jsonl could not be read." } }
            }
        }
    }
}

fn uncharted(set: &CurveSet) -> Markup {
    html! { @if !set.uncharted.is_empty() { p.note { "There is no room to draw " (some_of(set.uncharted.iter())) ". TensorBoard shows them all." } } }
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
                    @for (site, keys) in by_site { tr { th scope="row" { (name(site)) } td.words { code { (some_of(keys.iter())) } } } }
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
                tr { th scope="row" { (name(key)) } td.words { code { (text(labels::shown(key, period.settings.get(*key)))) } } }
            }
            @if keys.len() > most { tr { td.words colspan="2" { "checkpoint/settings.json has " (keys.len() - most) " more." } } }
            @if before.is_some_and(|before| before.app != period.app) { tr { th scope="row" { "The app" } td.words { "Its files have changed." } } }
        },
    )
}
