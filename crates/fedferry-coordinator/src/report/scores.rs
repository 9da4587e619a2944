//! The section on the best model, or else the latest, with each site's scores.

use fedferry_job::support::counted;
use fedferry_pipe::Pooled;
use itertools::Itertools;
use maud::{Markup, html};
use serde_json::Value as Json;

use super::document::{Row, in_natural_order, name, number, some_of, text, wide_table};
use super::run::Run;
use crate::workflow::study::checkpoint::{Best, EvaluationLine};

pub(super) const MAX_COLUMNS: usize = 12;
pub(super) const ALL_SITES: &str = "all sites";
pub(super) const MEAN: &str = "weighted mean";

pub(super) fn section(run: &Run) -> Markup {
    let Some(latest) = run.scores.latest.last() else {
        return html! {};
    };
    html! {
        section #best {
            @if let Some(best) = run.stored.best() {
                h2 { "The best model" }
                p {
                    "It is the model after round " (best.round) ", counting from 0. Its " strong { (text(&best.metric)) " is " (number(best.value)) } ", and "
                    (if best.mode == "min" { "lower" } else { "higher" }) " is better."
                }
                (better_on_the_curve(run, best))
                @if run.stored.has_local_tensors() {
                    p.note {
                        "Each site has scored it with its own local tensors, which the output folder's best_model.safetensors lacks. "
                        @if best.local_from.is_some() { "When the job ends, each site saves its own best model." } @else { "Those were not kept." }
                    }
                }
            } @else {
                h2 { "Scores" }
                @if !run.rounds.list.is_empty() { p { "These are of the model after round " (latest.round) "." } }
            }
            (by_site(run, run.scores.best_or_latest()))
        }
    }
}

/// Says why the round with the curve's best value is not the best, if it is not.
fn better_on_the_curve(run: &Run, best: &Best) -> Markup {
    let extremes = run
        .scores
        .means
        .get(&best.metric)
        .and_then(|mean| mean.extremes);
    let top = match extremes {
        Some([least, _]) if best.mode == "min" => least,
        Some([_, greatest]) => greatest,
        None => return html! {},
    };
    let round = top.x as u64;
    let [then, now] = [round, u64::MAX].map(|round| {
        let period = run.stored.periods.iter().rfind(|it| it.from_round <= round);
        ["evaluate.metric", "evaluate.mode"].map(|key| period?.settings.get(key))
    });
    html! {
        @if round != best.round && number(top.y) != number(best.value) {
            p.warning {
                "Round " (round) " looks better on the curve, with " (number(top.y)) ". "
                @if then == now {
                    "But its mean is of other sites or weights. Two rounds are compared only on the sites that have scored both, at the same weights."
                } @else {
                    "But the job did not choose its best model by this rule then."
                }
            }
        }
    }
}

/// Those of the mean's line, with the deciding one first.
pub(super) fn tags_in<'a>(run: &Run, lines: &'a [EvaluationLine]) -> Vec<&'a String> {
    let deciding = run.stored.deciding_metric();
    let tags = lines
        .last()
        .into_iter()
        .flat_map(|mean| mean.metrics.keys());
    tags.sorted_by_key(|tag| Some(*tag) != deciding.as_ref())
        .collect()
}

pub(super) fn is_pooled(lines: &[EvaluationLine], tag: &str) -> bool {
    lines.iter().any(|line| line.pooled.contains_key(tag))
}

/// What stands for a site's name beside the scores of all. No site can have either name.
pub(super) fn name_of_all(has_pooled: bool) -> &'static str {
    if has_pooled { ALL_SITES } else { MEAN }
}

/// Says so if `tag` is a pooled AUC, whose digits would otherwise pass for exact.
pub(super) fn note_on_estimate(lines: &[EvaluationLine], tag: &str) -> Option<String> {
    let parts = EvaluationLine::parts_in(lines, tag);
    let is_auc = parts
        .values()
        .any(|it| matches!(it.pooled(), Some(Pooled::Auc(_))));
    is_auc.then(|| {
        format!("The pooled {} is an estimate from bins of at least 5 rows, and with few rows it can be off in its third digit.", text(tag))
    })
}

fn by_site(run: &Run, lines: &[EvaluationLine]) -> Markup {
    let Some((mean, of_sites)) = lines.split_last() else {
        return html! {};
    };
    let mut tags = tags_in(run, lines);
    let more = tags.split_off(tags.len().min(MAX_COLUMNS));
    let pooled = tags
        .iter()
        .copied()
        .filter(|tag| is_pooled(lines, tag))
        .collect_vec();
    let mut headings = vec!["Site"];
    headings.extend(tags.iter().map(|tag| tag.as_str()));
    headings.push("Weight");

    let worst = run.worst_site();
    let row = |line: &EvaluationLine| {
        let scores = tags.iter().map(|tag| score(line.metrics.get(*tag)));
        let cells = scores.chain([number(line.weight)]);
        Row {
            heading: html! {
                @match &line.site {
                    Some(site) => { (name(site)) @if worst == Some(site) { " " span.note { "(worst)" } } }
                    None if pooled.is_empty() => "Weighted mean",
                    None => "All sites",
                }
            },
            cells: cells.map(|cell| html! { td { (cell) } }).collect(),
            stands_out: line.site.is_none(),
        }
    };
    let in_order = in_natural_order(of_sites, |line| line.site.as_deref().unwrap_or_default());
    let rows = in_order.into_iter().chain([mean]).map(row).collect_vec();
    let has_answered = |site: &String| lines.iter().any(|line| line.site.as_ref() == Some(site));
    let missing = run
        .rounds
        .weights
        .keys()
        .filter(|site| !has_answered(site))
        .collect_vec();
    html! {
        (wide_table(&headings, &rows))
        p.note {
            "A site's weight is how much it counts in a mean, usually the number of its examples."
            @if !pooled.is_empty() { " Pooled over all sites' rows, in place of a weighted mean: " (some_of(pooled.iter().copied())) "." }
            @for note in pooled.iter().filter_map(|tag| note_on_estimate(lines, tag)) { " " (note) }
        }
        @for tag in &tags { (partial_mean(mean, of_sites, tag)) }
        @if !missing.is_empty() { p.warning { "These sites did not score this model: " (some_of(missing.into_iter())) "." } }
        @if !more.is_empty() { p.note { "evaluation.jsonl also has " (some_of(more.into_iter())) "." } }
    }
}

/// Says so if the mean of `tag` is not of all the sites that have answered.
fn partial_mean(mean: &EvaluationLine, of_sites: &[EvaluationLine], tag: &str) -> Markup {
    let parts = EvaluationLine::parts_in(of_sites, tag);
    let has_part =
        |line: &&EvaluationLine| line.site.as_ref().is_some_and(|it| parts.contains_key(it));
    let others = of_sites.iter().filter(|line| !has_part(line)).collect_vec();
    // Format 3 has no `partial`.
    let is_partial = mean.partial.contains_key(tag) || others.iter().any(|line| line.weight > 0.0);
    let weight: f64 = parts.values().map(|part| part.weight).sum();
    let others = others
        .iter()
        .filter_map(|line| line.site.as_ref())
        .collect_vec();
    html! {
        @if is_partial && mean.number(tag).is_some() {
            p.warning {
                "The mean of " (text(tag)) " is partial: it is of only " (counted(parts.len(), "site")) ", with the weight " (number(weight)) ". "
                (some_of(others.into_iter())) " had no score that counts."
            }
        }
    }
}

pub(super) fn score(value: Option<&Json>) -> String {
    match value {
        Some(Json::Null) => "not finite".into(),
        _ => value
            .and_then(Json::as_f64)
            .map_or("no score".into(), number),
    }
}
