//! `report --csv`: one row for each line of `evaluation.jsonl`, and one column for each score.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value as Json;

use crate::coordinator::checkpoint::StoredRun;

const COLUMNS: [&str; 4] = ["run", "round", "site", "weight"];
/// No site can have this name.
const MEAN: &str = "weighted mean";

/// Returns the number of rows.
pub(super) fn write(path: &Path, folders: &[PathBuf], labels: &[String]) -> Result<u64> {
    let mut tags = BTreeSet::new();
    for folder in folders {
        StoredRun::open(folder)?.new_scores(|line| tags.extend(line.metrics.into_keys()))?;
    }
    let mut table = csv::Writer::from_path(path)?;
    let heading = |tag: &String| {
        if COLUMNS.contains(&tag.as_str()) {
            format!("metrics.{tag}")
        } else {
            as_text(tag)
        }
    };
    table.write_record(
        COLUMNS
            .map(String::from)
            .into_iter()
            .chain(tags.iter().map(heading)),
    )?;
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
            if outcome.is_ok() {
                outcome = table.write_record(start.into_iter().chain(values));
                rows += 1;
            }
        })?;
        outcome?;
    }
    table.flush()?;
    Ok(rows)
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
fn as_text(text: &str) -> String {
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
