//! An analysis's result: as its files, as text for a terminal, and as the sections of a report. All of it blocks.

mod cohort;
mod csv;
mod figures;
mod forest;
mod method;
mod survival;
mod tables;

use anyhow::{Context, Result};
use fedferry_job::support::{columns, counted, files};
use fedferry_stats::{Figures, Outcome};
use itertools::Itertools;
use maud::{Markup, html};

use super::document::{Row, capitalised, name, prose, text, wide_table};
use super::drawing::Drawing;
use crate::workflow::study::checkpoint::OutputFiles;
use figures::Shown;

/// Writes `result.csv`, and then `result.json`, which says that the analysis is done.
pub(crate) fn publish(outcome: &Outcome, output: &OutputFiles) -> Result<()> {
    files::write_public(&output.result_table(), &csv::of(outcome)?)?;
    let json = serde_json::to_string_pretty(outcome)? + "\n";
    files::write_public(&output.result(), json.as_bytes())
}

/// `None` unless it is done.
pub(super) fn read(output: &OutputFiles) -> Result<Option<Outcome>> {
    let path = output.result();
    if !files::is_there(&path)? {
        return Ok(None);
    }
    // With many sites it may be longer than a text that people write.
    let read = || {
        let json: serde_json::Value = serde_json::from_slice(&std::fs::read(&path)?)?;
        let version = json["format_version"].as_u64().unwrap_or(0);
        files::check_version(version, Outcome::FORMAT_VERSION)?;
        anyhow::Ok(serde_json::from_value(json)?)
    };
    read().with_context(|| format!("cannot use {}", path.display()))
}

pub(super) fn headline(outcome: &Outcome) -> String {
    let analysis = &outcome.analysis;
    let rows = match &outcome.figures {
        Figures::Describe(description) => figures::count(description.all.rows),
        Figures::Glm(fit) | Figures::Cox(fit) => fit.n.to_string(),
        Figures::KaplanMeier(curves) => curves.n.to_string(),
    };
    format!(
        "{} of the dataset {}: {} at {}",
        capitalised(analysis.title()),
        analysis.dataset,
        counted(rows, "row"),
        counted(outcome.site_count, "site")
    )
}

/// The main table, with its notes.
pub(super) fn as_text(outcome: &Outcome) -> String {
    let mut parts = vec![format!("{}.", headline(outcome))];
    if let Some(main) = tables::of(outcome).into_iter().next() {
        let headings = main.headings.iter().map(String::as_str).collect_vec();
        parts.push(columns(&headings, main.rows.into_iter()));
        parts.extend(Some(main.notes.join("\n")).filter(|it| !it.is_empty()));
    }
    parts.join("\n\n")
}

pub(super) fn drawing(outcome: &Outcome) -> Option<Drawing> {
    match &outcome.figures {
        Figures::Describe(_) => None,
        Figures::Glm(fit) | Figures::Cox(fit) => forest::draw(fit, &outcome.analysis),
        Figures::KaplanMeier(curves) => survival::draw(curves, &outcome.analysis),
    }
}

pub(super) fn sections(outcome: &Outcome) -> Markup {
    let figure = drawing(outcome).map(|it| it.on_page()).unwrap_or_default();
    let tables = tables::of(outcome);
    html! {
        @for (place, shown) in tables.iter().enumerate() {
            section { h2 { (text(&shown.title)) } (table_of(shown)) @if place == 0 { (figure) } }
        }
        section #method { h2 { "Method" } p { (method::of(outcome)) } }
    }
}

fn table_of(shown: &Shown) -> Markup {
    let row = |(first, cells): (&String, &[String])| Row {
        heading: html! { span .within[first.starts_with(' ')] { (name(first.trim_start())) } },
        cells: cells.iter().map(|cell| html! { td { (cell) } }).collect(),
        stands_out: false,
    };
    let rows = shown
        .rows
        .iter()
        .filter_map(|row| row.split_first())
        .map(row)
        .collect_vec();
    html! { (wide_table(&shown.headings, &rows)) @for note in &shown.notes { p.note { (prose(note)) } } }
}
