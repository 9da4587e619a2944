//! The sections on rounds: where their time and bytes went, and who took part.

use std::collections::BTreeSet;

use fedferry_job::proto::outcome::before_quoted_log;
use fedferry_job::support::{duration, size};
use itertools::Itertools;
use maud::{Markup, html};

use super::bottleneck;
use super::curve::{Curve, Detail};
use super::document::{in_natural_order, name, prose, table, text};
use super::drawing::{Chart, Line, Style};
use super::run::{Round, Rounds, Run};

/// The parts of a round's time, each with what it means.
const PARTS: [(&str, &str); 6] = [
    (
        "Down",
        "the model on its way to the slowest site, less what was sent ahead",
    ),
    (
        "Training",
        "at that site; the first round includes the trainer's start",
    ),
    ("Up", "its result on the way back"),
    (
        "Aggregating",
        "making the next model, after the last result",
    ),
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
const LIVE_BARS: usize = 400;
const LIVE_RANGES: usize = 100;
const MAX_CAUSES: usize = 200;

/// In the order of [`PARTS`].
fn parts_of(round: &Round) -> Option<[f64; 6]> {
    let it = round.timing.as_ref()?;
    Some([
        it.down,
        it.training,
        it.up,
        it.aggregating,
        round.evaluating,
        round.waiting(),
    ])
}

pub(super) fn time_and_bytes(run: &Run) -> Markup {
    let (rounds, detail) = (&run.rounds, run.detail);
    let count = rounds.list.len();
    if count == 0 {
        return html! {};
    }
    let mut by_time: Vec<_> = (0..count).collect();
    by_time.sort_by(|a, b| rounds.list[*b].seconds.total_cmp(&rounds.list[*a].seconds));
    let mut unfolded = BTreeSet::from_iter(count.saturating_sub(UNFOLDED)..count);
    unfolded.extend(by_time.into_iter().take(SLOWEST));
    let traffic = rounds.tally.traffic;
    let settings = run
        .stored
        .settings()
        .filter(|_| !run.stored.is_of_analysis());
    let bottleneck = settings.and_then(|it| bottleneck::sentence(&rounds.list, it));
    html! {
        section #time {
            h2 { "Time and bytes" }
            @if let Some(sentence) = bottleneck { p #bottleneck { (prose(&sentence)) } }
            @if traffic.sent > 0 {
                p { (size(traffic.sent)) " of models went down to the sites, and " (size(traffic.received)) " of results came up." }
            }
            div.charts { (totals(rounds)) @if let Some(chart) = chart(rounds, detail) { (chart.on_page()) } }
            @if count > LATEST { p { "The latest rounds:" } }
            (tables_of(rounds, count.saturating_sub(LATEST)..count))
            @if count > LATEST && detail == Detail::Report {
                details {
                    summary { @if unfolded.len() == count { "All rounds" } @else { "More of the latest rounds, and the slowest" } }
                    (tables_of(rounds, unfolded.iter().copied()))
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
                    td { (duration(total)) }
                    td { (format!("{:.0}%", 100.0 * total / all)) }
                }
            }
        },
    )
}

pub(super) fn chart(rounds: &Rounds, detail: Detail) -> Option<Chart> {
    let line = |label: &str, style, seconds_of: &dyn Fn(&Round) -> Option<f64>| {
        let mut curve = Curve::one_of(PARTS.len() + 1, detail);
        for round in &rounds.list {
            if let Some(seconds) = seconds_of(round) {
                curve.add(round.number, None, seconds);
            }
        }
        Line::new(&label.to_lowercase(), style, curve.pieces())
    };
    let mut lines = Vec::new();
    for (index, (name, _)) in PARTS.iter().enumerate() {
        let seconds_of = |round: &Round| Some(parts_of(round)?[index]);
        lines.push(line(name, Style::Own(index), &seconds_of));
    }
    lines.retain(|line| line.points().any(|point| point.y > 0.0));
    lines.push(line("whole round", Style::Mean, &|round| {
        Some(round.seconds)
    }));
    (rounds.list.len() > 1).then(|| Chart {
        kind: "time",
        title: "Seconds of each round".into(),
        x_label: "round",
        lines,
        ..Chart::default()
    })
}

/// Two, since paper is too narrow for one.
fn tables_of(rounds: &Rounds, places: impl Iterator<Item = usize>) -> Markup {
    let shown = places.map(|place| &rounds.list[place]).collect_vec();
    let mut headings = vec!["Round", "Time"];
    headings.extend(PARTS.map(|(name, _)| name));
    let times = html! {
        @for round in &shown {
            tr {
                td { (round.number) }
                td { strong { (duration(round.seconds)) } }
                @if let Some(parts) = parts_of(round) {
                    @for seconds in parts { td { (duration(seconds)) } }
                } @else {
                    td.note colspan=(PARTS.len()) { "not recorded" }
                }
            }
        }
    };
    let bytes = html! {
        @for round in &shown {
            tr {
                td { (round.number) }
                td { (round.sites) }
                td { @if let Some(traffic) = round.traffic { (size(traffic.sent)) } }
                td { @if let Some(traffic) = round.traffic { (size(traffic.received)) } }
                td { (name(round.timing.as_ref().map_or("", |it| &it.slowest))) }
            }
        }
    };
    html! {
        (table(&headings, times))
        (table(&["Round", "Sites", "Bytes down", "Bytes up", "Slowest site"], bytes))
    }
}

pub(super) fn attendance(rounds: &Rounds, detail: Detail) -> Markup {
    let count = rounds.list.len();
    if count == 0 {
        return html! {};
    }
    let sites = rounds.weights.len().max(1);
    // Earlier releases recorded neither this nor who was left out.
    let is_recorded = rounds.list.iter().any(|round| round.timing.is_some());
    let (most_bars, most_ranges) = match detail {
        Detail::Report => (BARS, RANGES),
        Detail::Live => (LIVE_BARS, LIVE_RANGES),
    };
    let dropped = rounds
        .tally
        .sites
        .iter()
        .filter(|(_, it)| !it.cause.is_empty());
    let dropped = in_natural_order(dropped, |(site, _)| site);
    let rows = html! {
        @for (site, weights) in in_natural_order(&rounds.weights, |(site, _)| site) {
            @let attendance = rounds.tally.sites.get(site);
            tr {
                th scope="row" { (name(site)) }
                td { (weights.iter().filter(|it| !it.is_nan()).count()) " of " (count) }
                td { @if is_recorded { (attendance.map_or(0, |it| it.left_out)) } @else { "not recorded" } }
                td { (rounds.tally.share_of_weight(site).map_or("–".into(), |share| format!("{:.0}%", 100.0 * share))) }
                td.words { (strip(weights, count, (most_bars / sites).clamp(1, 200))) br; (ranges(rounds, weights, (most_ranges / sites).clamp(1, 100))) }
            }
        }
    };
    html! {
        section #attendance {
            h2 { "Who took part" }
            p.note { "A site is left out of a round if it was asked and its result came late, was refused or never came." }
            (table(&["Site", "Rounds", "Left out", "Share of weight", "Which rounds"], rows))
            @for (site, it) in dropped.iter().take(MAX_CAUSES) {
                p { strong { (text(site)) } " was last left out for this cause: " (prose(&text(before_quoted_log(&it.cause).unwrap_or(&it.cause)))) }
            }
            @if dropped.len() > MAX_CAUSES { p.note { "checkpoint/rounds.jsonl has the other sites' causes." } }
        }
    }
}

/// Each bar stands for some rounds, and is as high as the share of them that the site took part in.
fn strip(weights: &[f32], rounds: usize, most_bars: usize) -> Markup {
    let width = rounds.div_ceil(most_bars);
    let bar = |(index, chunk): (usize, &[f32])| {
        let len = width.min(rounds - index * width);
        let height = (9 * chunk.iter().filter(|weight| !weight.is_nan()).count()).div_ceil(len);
        (height, len)
    };
    let join_level = |a: (usize, usize), b: (usize, usize)| match a.0 == b.0 {
        true => Ok((a.0, a.1 + b.1)),
        false => Err((a, b)),
    };
    let bars = weights
        .chunks(width)
        .enumerate()
        .map(bar)
        .coalesce(join_level);
    let outline: String = bars
        .map(|(height, len)| format!("V{}h{len}", 9 - height))
        .collect();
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
