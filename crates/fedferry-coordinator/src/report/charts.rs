//! The charts of one run.

use fedferry_job::support::a_few;
use fedferry_pipe::Pooled;
use itertools::Itertools;

use super::curve::{Curves, Pieces, Point};
use super::document::{in_natural_order, number, some_of};
use super::drawing::{Chart, Line, Mark, STYLES, Style};
use super::run::Run;
use super::{labels, rounds, scores};
use crate::workflow::study::checkpoint::EvaluationLine;

const MAX_MARKS: usize = 50;
/// Two points of a ROC curve are drawn as one within a square of this side.
const ROC_STEP: f64 = 0.004;

pub(super) fn all(run: &Run) -> Vec<Chart> {
    let time = rounds::chart(&run.rounds, run.detail);
    of_scores(run)
        .into_iter()
        .chain(of_logged(run))
        .chain(time)
        .collect()
}

pub(super) fn of_scores(run: &Run) -> Vec<Chart> {
    let deciding = run.stored.deciding_metric();
    let tags = run.scores.of_sites.by_tag.iter();
    let mut charts = Vec::new();
    for (tag, curves) in tags.sorted_by_key(|(tag, _)| Some(*tag) != deciding.as_ref()) {
        if !run.rounds.list.is_empty() {
            charts.push(of_score(run, tag, curves));
        }
        charts.extend(roc(run, tag));
    }
    charts
}

fn of_score(run: &Run, tag: &str, curves: &Curves) -> Chart {
    let mut chart = Chart {
        kind: "evaluation",
        x_label: "round",
        ..of_sites(run, tag, curves)
    };
    if let Some(mean) = run
        .scores
        .means
        .get(tag)
        .filter(|_| run.rounds.weights.len() > 1)
    {
        let is_pooled = scores::is_pooled(&run.scores.latest, tag);
        let label = if is_pooled { "pooled" } else { "weighted mean" };
        chart.lines.push(Line {
            hollow: mean.partial.points(),
            ..Line::new(label, Style::Mean, mean.curve.pieces())
        });
        if !mean.without.is_empty() {
            let sites = some_of(mean.without.iter());
            chart.notes.push(format!("At a hollow point, the mean is of fewer sites. In some or all of those rounds it is without {sites}."));
        }
    }
    let changes = labels::rounds_of_change(run);
    if !changes.is_empty() {
        chart.notes.push(format!(
            "The settings changed at each red line: from round {}.",
            a_few(&changes)
        ));
    }
    chart
        .marks
        .extend(changes.into_iter().take(MAX_MARKS).map(Mark::Changed));
    chart
        .marks
        .extend(run.stored.best().map(|best| Mark::Best(best.round)));
    chart
}

/// Of the model whose scores the page has in its table, if that score is an AUC.
fn roc(run: &Run, tag: &str) -> Option<Chart> {
    let lines = run.scores.best_or_latest();
    let parts = EvaluationLine::parts_in(lines, tag);
    let parts = parts
        .values()
        .filter_map(|part| part.pooled().cloned())
        .collect_vec();
    let curve = Pooled::roc_of_all(&parts)?
        .into_iter()
        .map(|[x, y]| Point { x, y });
    let square_of = |point: &Point| [point.x, point.y].map(|it| (it / ROC_STEP).round());
    let curve = curve
        .dedup_by(|a, b| square_of(a) == square_of(b))
        .collect();
    let chance = [0.0, 1.0].map(|it| Point { x: it, y: it }).to_vec();
    let label = format!(
        "all sites, with the area {}",
        number(Pooled::value_of_all(&parts))
    );
    let round = lines
        .last()
        .filter(|_| !run.rounds.list.is_empty())
        .map(|line| line.round);
    Some(Chart {
        kind: "roc",
        title: format!("True positive rate ({tag})"),
        notes: vec![match round {
            Some(round) => format!("The pooled ROC curve of the model after round {round}."),
            None => "The pooled ROC curve.".into(),
        }],
        x_label: "false positive rate",
        is_of_rates: true,
        lines: vec![
            Line::new("chance", Style::Own(STYLES - 1), vec![chance]),
            Line::new(&label, Style::Mean, vec![curve]),
        ],
        marks: Vec::new(),
    })
}

pub(super) fn of_logged(run: &Run) -> Vec<Chart> {
    let chart = |(tag, curves): (&String, &Curves)| {
        let mut chart = Chart {
            kind: "logged",
            x_label: "step",
            ..of_sites(run, tag, curves)
        };
        let mean: Option<Pieces> = run.logged_mean(tag).filter(|_| curves.by_site.len() > 1);
        chart
            .lines
            .extend(mean.map(|it| Line::new("weighted mean", Style::Mean, it)));
        chart
    };
    run.logged.curves.by_tag.iter().map(chart).collect()
}

fn of_sites(run: &Run, tag: &str, curves: &Curves) -> Chart {
    let all_sites = in_natural_order(run.rounds.weights.keys(), |site| site);
    let worst = run.worst_site();
    // By its place among all sites, so that a site looks the same in every chart.
    let style_of = |site: &String| match all_sites.iter().take(STYLES).position(|it| *it == site) {
        Some(index) if all_sites.len() <= STYLES => Style::Own(index),
        _ if worst == Some(site) => Style::Own(1),
        _ => Style::Crowd,
    };
    let mut lines = Vec::new();
    for (site, curve) in in_natural_order(&curves.by_site, |(site, _)| site) {
        let remark = if worst == Some(site) { " (worst)" } else { "" };
        lines.push(Line::new(
            &format!("{site}{remark}"),
            style_of(site),
            curve.pieces(),
        ));
    }
    // Lines that have a style of their own lie on top.
    lines.sort_by_key(|line| line.style != Style::Crowd);
    Chart {
        title: tag.into(),
        notes: notes_on(curves),
        lines,
        ..Chart::default()
    }
}

fn notes_on(curves: &Curves) -> Vec<String> {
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
    notes
}
