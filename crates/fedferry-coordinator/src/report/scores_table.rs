//! `report --csv`: one row for each line of `evaluation.jsonl`, and one column for each setting that differs and each score.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::Path;

use anyhow::Result;
use itertools::Itertools;
use serde_json::Value as Json;

use super::labels::Labels;
use super::run::Run;
use super::scores::{ALL_SITES, MEAN, name_of_all};
use crate::workflow::study::checkpoint::{EvaluationLine, StoredRun};

const COLUMNS: [&str; 4] = ["run", "round", "site", "weight"];
/// A last column, if some mean is not of all sites.
const PARTIAL: &str = "partial";

/// Returns the number of rows.
pub(super) fn write(path: &Path, runs: &[Run]) -> Result<u64> {
    let labels = Labels::of(runs);
    let keys = &labels.differing;
    let mut tags = BTreeSet::new();
    let mut has_partial = false;
    for run in runs {
        StoredRun::open(run.stored.files.folder())?.new_scores(|line| {
            has_partial |= !line.partial.is_empty();
            tags.extend(line.metrics.into_keys());
        })?;
    }
    let mut table = csv::Writer::from_writer(Vec::new());
    let heading = |tag: &String| {
        if COLUMNS.contains(&tag.as_str()) || keys.contains(tag) || (has_partial && tag == PARTIAL)
        {
            as_text(&format!("metrics.{tag}"))
        } else {
            as_text(tag)
        }
    };
    let mut headings = COLUMNS.map(String::from).to_vec();
    headings.extend(keys.iter().map(|key| as_text(key)));
    headings.extend(tags.iter().map(heading));
    headings.extend(has_partial.then(|| PARTIAL.into()));
    table.write_record(headings)?;
    let mut rows = 0;
    for (run, history) in runs.iter().zip(&labels.histories) {
        let name = as_text(&labels.name_of(run));
        let mut outcome = Ok(());
        let mut has_pooled = false;
        StoredRun::open(run.stored.files.folder())?.new_scores(|line| {
            has_pooled |= !line.pooled.is_empty();
            let site = match &line.site {
                Some(site) => site,
                None => name_of_all(std::mem::take(&mut has_pooled)),
            };
            let mut row = vec![
                name.clone(),
                line.round.to_string(),
                as_text(site),
                line.weight.to_string(),
            ];
            let setting = |key: &String| history.get(key).map(|it| it.in_round(key, line.round));
            row.extend(keys.iter().map(|key| cell(setting(key).as_ref())));
            row.extend(tags.iter().map(|tag| cell(line.metrics.get(tag))));
            row.extend(has_partial.then(|| as_text(&partial_means(&line))));
            if outcome.is_ok() {
                outcome = table.write_record(row);
                rows += 1;
            }
        })?;
        outcome?;
    }
    std::fs::write(path, for_excel(table.into_inner()?))?;
    Ok(rows)
}

/// Excel reads accents rightly only after a byte order mark. Other programs stumble on one, so plain ASCII gets none.
pub(super) fn for_excel(mut table: Vec<u8>) -> Vec<u8> {
    if !table.is_ascii() {
        table.splice(..0, "\u{feff}".bytes());
    }
    table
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
            Some(row) => ends_with_mean = [MEAN, ALL_SITES].contains(&&row[2]),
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
