//! `report --csv`: one row for each line of `evaluation.jsonl`, and one column for each score.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Result;
use itertools::Itertools;
use serde_json::Value as Json;

use crate::workflow::study::checkpoint::{EvaluationLine, StoredRun};

const COLUMNS: [&str; 4] = ["run", "round", "site", "weight"];
/// A last column, if some mean is not of all sites.
const PARTIAL: &str = "partial";
/// No site can have this name.
const MEAN: &str = "weighted mean";

/// Returns the number of rows.
pub(super) fn write(path: &Path, folders: &[PathBuf], labels: &[String]) -> Result<u64> {
    let mut tags = BTreeSet::new();
    let mut has_partial = false;
    for folder in folders {
        StoredRun::open(folder)?.new_scores(|line| {
            has_partial |= !line.partial.is_empty();
            tags.extend(line.metrics.into_keys());
        })?;
    }
    let mut table = csv::Writer::from_path(path)?;
    let heading = |tag: &String| {
        if COLUMNS.contains(&tag.as_str()) || (has_partial && tag == PARTIAL) {
            format!("metrics.{tag}")
        } else {
            as_text(tag)
        }
    };
    let mut headings = COLUMNS.map(String::from).to_vec();
    headings.extend(tags.iter().map(heading));
    headings.extend(has_partial.then(|| PARTIAL.into()));
    table.write_record(headings)?;
    let mut rows = 0;
    for (folder, label) in folders.iter().zip(labels) {
        let mut outcome = Ok(());
        StoredRun::open(folder)?.new_scores(|line| {
            let start = [
                as_text(label),
                line.round.to_string(),
                as_text(line.site.as_deref().unwrap_or(MEAN)),
                line.weight.to_string(),
            ];
            let values = tags.iter().map(|tag| cell(line.metrics.get(tag)));
            let partial = has_partial.then(|| as_text(&partial_means(&line)));
            if outcome.is_ok() {
                outcome = table.write_record(start.into_iter().chain(values).chain(partial));
                rows += 1;
            }
        })?;
        outcome?;
    }
    table.flush()?;
    Ok(rows)
}

/// Whether a file is such a table in every row.
pub(super) fn is_one(file: impl Read) -> bool {
    let mut table = csv::Reader::from_reader(file);
    if !table
        .headers()
        .is_ok_and(|headings| headings.iter().take(COLUMNS.len()).eq(COLUMNS))
    {
        return false;
    }
    let mut ends_with_mean = true;
    for row in table.records() {
        let is_ours = |row: &csv::StringRecord| {
            row[1].parse::<u64>().is_ok() && row[3].parse::<f64>().is_ok()
        };
        match row.ok().filter(is_ours) {
            Some(row) => ends_with_mean = &row[2] == MEAN,
            None => return false,
        }
    }
    ends_with_mean
}

fn partial_means(line: &EvaluationLine) -> String {
    let mut means = line.partial.iter().map(|(tag, partial)| {
        let sites = partial.sites.join(" ");
        format!("{tag} is of {sites} at weight {}", partial.weight)
    });
    means.join(", ")
}

fn cell(value: Option<&Json>) -> String {
    match value {
        None | Some(Json::Null) => String::new(),
        Some(Json::Number(number)) => number.to_string(),
        Some(Json::String(text)) => as_text(text),
        Some(other) => as_text(&other.to_string()),
    }
}

/// With an apostrophe before what a spreadsheet would take for a formula. One that splits at semicolons or tabs would
/// begin a cell after those too.
pub(super) fn as_text(text: &str) -> String {
    let guard = |piece: &str| {
        let is_formula = piece
            .trim_start_matches(|char: char| char.is_whitespace() || char == '"')
            .starts_with(['=', '+', '-', '@']);
        format!("{}{piece}", if is_formula { "'" } else { "" })
    };
    text.split_inclusive([';', '\t', '\n', '\r'])
        .map(guard)
        .collect()
}
