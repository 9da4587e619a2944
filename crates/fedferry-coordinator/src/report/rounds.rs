//! The sections on rounds: where their time and bytes went, and who took part.

use std::collections::BTreeSet;

use fedferry_job::support::{size, span};
use itertools::Itertools;
use maud::{Markup, html};

use super::chart::{Chart, Line, Style};
use super::curve::Curve;
use super::document::{table, text};
use super::run::{Round, Rounds};

/// The parts of a round's time, each with what it means.
const PARTS: [(&str, &str); 6] = [
    ("Down", "the model on its way to the slowest site"),
    (
        "Training",
        "at that site; the first round includes the trainer's start",
    ),
    ("Up", "its result on the way back"),
    ("Aggregating", "making the next model"),
    ("Evaluating", "the sites scoring that model"),
    ("Waiting", "for sites that were late or away"),
];
/// A table shows the latest rounds, and unfolds to more of them and the slowest.
const LATEST: usize = 10;
const UNFOLDED: usize = 500;
const SLOWEST: usize = 50;
/// How many bars and ranges of rounds all sites have together, at most.
const BARS: usize = 20_000;
const RANGES: usize = 4_000;

/// In the order of [`PARTS`].
fn parts_of(round: &Round) -> Option<[f64; 6]> {
    let it = round.timing.as_ref()?;
    let waiting = round.seconds - it.down - it.training - it.up - it.aggregating - round.evaluating;
    Some([
        it.down,
        it.training,
        it.up,
        it.aggregating,
        round.evaluating,
        waiting.max(0.0),
    ])
}

pub(super) fn time_and_bytes(rounds: &Rounds) -> Markup {
    let count = rounds.list.len();
    if count == 0 {
        return html! {};
    }
    let mut by_time: Vec<_> = (0..count).collect();
    by_time.sort_by(|a, b| rounds.list[*b].seconds.total_cmp(&rounds.list[*a].seconds));
    let mut unfolded = BTreeSet::from_iter(count.saturating_sub(UNFOLDED)..count);
    unfolded.extend(by_time.into_iter().take(SLOWEST));
    let traffic = rounds.tally.traffic;
    html! {
        section #time {
            h2 { "Time and bytes" }
            @if traffic.sent > 0 {
                p { (size(traffic.sent)) " of models went down to the sites, and " (size(traffic.received)) " of results came up." }
            }
            div.charts { (totals(rounds)) @if count > 1 { (chart(rounds).draw()) } }
            @if count > LATEST { p { "The latest rounds:" } }
            (table_of(rounds, count.saturating_sub(LATEST)..count))
            @if count > LATEST {
                details {
                    summary { @if unfolded.len() == count { "All rounds" } @else { "More of the latest rounds, and the slowest" } }
                    (table_of(rounds, unfolded.into_iter()))
                }
            }
        }
    }
}

fn totals(rounds: &Rounds) -> Markup {
    let parts = || rounds.list.iter().filter_map(parts_of);
    let totals: [f64; PARTS.len()] = std::array::from_fn(|index| parts().map(|it| it[index]).sum());
    let all: f64 = totals.iter().sum();
    if all <= 0.0 {
        return html! {};
    }
    table(
        &["Part of a round", "In all", "Share"],
        html! {
            @for ((name, meaning), total) in PARTS.iter().zip(totals) {
                tr {
                    td.words { strong { (name) } br; span.note { (meaning) } }
                    td { (span(total)) }
                    td { (format!("{:.0}%", 100.0 * total / all)) }
                }
            }
        },
    )
}

fn chart(rounds: &Rounds) -> Chart {
    let line = |label: &str, style, seconds_of: &dyn Fn(&Round) -> Option<f64>| {
        let mut curve = Curve::default();
        for round in &rounds.list {
            if let Some(seconds) = seconds_of(round) {
                curve.add(round.number, None, seconds);
            }
        }
        Line {
            label: label.to_lowercase(),
            style,
            points: curve.points(),
        }
    };
    let mut lines = Vec::new();
    for (index, (name, _)) in PARTS.iter().enumerate() {
        let seconds_of = |round: &Round| Some(parts_of(round)?[index]);
        lines.push(line(name, Style::Own(index), &seconds_of));
    }
    lines.retain(|line| line.points.iter().any(|point| point.y > 0.0));
    lines.push(line("whole round", Style::Mean, &|round| {
        Some(round.seconds)
    }));
    Chart {
        title: "Seconds of each round".into(),
        notes: Vec::new(),
        x_label: "round",
        lines,
        best: None,
    }
}

fn table_of(rounds: &Rounds, numbers: impl Iterator<Item = usize>) -> Markup {
    let mut headings = vec!["Round", "Sites", "Time"];
    headings.extend(PARTS.map(|(name, _)| name));
    headings.extend(["Bytes down", "Bytes up", "Slowest site"]);
    table(
        &headings,
        html! {
            @for number in numbers {
                @let round = &rounds.list[number];
                tr {
                    td { (round.number) }
                    td { (round.sites) }
                    td { strong { (span(round.seconds)) } }
                    @if let Some(parts) = parts_of(round) {
                        @for seconds in parts { td { (span(seconds)) } }
                    } @else {
                        td.note colspan=(PARTS.len()) { "not recorded" }
                    }
                    td { @if let Some(traffic) = round.traffic { (size(traffic.sent)) } }
                    td { @if let Some(traffic) = round.traffic { (size(traffic.received)) } }
                    td { (text(round.timing.as_ref().map_or("", |it| &it.slowest))) }
                }
            }
        },
    )
}

pub(super) fn attendance(rounds: &Rounds) -> Markup {
    let count = rounds.list.len();
    if count == 0 {
        return html! {};
    }
    let sites = rounds.weights.len().max(1);
    // Earlier releases recorded neither this nor who was left out.
    let is_recorded = rounds.list.iter().any(|round| round.timing.is_some());
    let rows = html! {
        @for (site, weights) in &rounds.weights {
            @let attendance = rounds.tally.sites.get(site);
            tr {
                th scope="row" { (text(site)) }
                td { (weights.iter().filter(|it| !it.is_nan()).count()) " of " (count) }
                td { @if is_recorded { (attendance.map_or(0, |it| it.left_out)) } @else { "not recorded" } }
                td { (rounds.tally.share_of_weight(site).map_or("–".into(), |share| format!("{:.0}%", 100.0 * share))) }
                td.words { (strip(weights, count, (BARS / sites).clamp(1, 200))) br; (ranges(rounds, weights, (RANGES / sites).clamp(1, 100))) }
            }
        }
    };
    html! {
        section #attendance {
            h2 { "Who took part" }
            p.note { "A site is left out of a round if it was asked and its result came late, was refused or never came." }
            (table(&["Site", "Rounds", "Left out", "Share of weight", "Which rounds"], rows))
        }
    }
}

/// Each bar stands for some rounds, and is as high as the share of them that the site took part in.
fn strip(weights: &[f32], rounds: usize, most_bars: usize) -> Markup {
    let width = rounds.div_ceil(most_bars);
    let bar = |(index, chunk): (usize, &[f32])| {
        let len = width.min(rounds - index * width);
        let height = (9 * chunk.iter().filter(|weight| !weight.is_nan()).count()).div_ceil(len);
        format!("V{}h{len}", 9 - height)
    };
    let outline: String = weights.chunks(width).enumerate().map(bar).collect();
    html! { svg.bar viewBox={ "0 0 " (rounds) " 9" } preserveAspectRatio="none" aria-hidden="true" { path d={ "M0 9" (outline) "V9Z" } {} } }
}

/// Such as `0–4, 7, 9–12`.
fn ranges(rounds: &Rounds, weights: &[f32], most: usize) -> String {
    let mut ranges: Vec<(u64, u64)> = Vec::new();
    let places = weights.iter().positions(|weight| !weight.is_nan());
    for round in places.map(|place| rounds.list[place].number) {
        match ranges.last_mut() {
            Some((_, last)) if *last + 1 == round => *last = round,
            _ => ranges.push((round, round)),
        }
    }
    let show = |(first, last): &(u64, u64)| {
        if first == last {
            first.to_string()
        } else {
            format!("{first}–{last}")
        }
    };
    let shown = ranges.iter().take(most).map(show).join(", ");
    match ranges.len() {
        0 => "none".into(),
        len if len > most => format!("{shown}, and more in checkpoint/rounds.jsonl"),
        _ => shown,
    }
}
