//! `datasets` on a site's kit: it checks each file, and shows how each column was read.

use std::path::Path;

use anyhow::Result;
use fedferry_job::datasets::{DATASETS, Datasets};
use fedferry_job::support::{Summary, columns, counted, printable};
use fedferry_stats::{ColumnReading, Dataset, FileReading, Reading};
use itertools::Itertools;
use serde_json::json;

const LEVELS_SHOWN: usize = 12;

pub(super) fn check(kit: &Path) -> Result<Summary> {
    let mut parts = Vec::new();
    let mut listed = Vec::new();
    for (name, dataset) in Datasets::read(kit)?.iter() {
        let mut json = json!({
            "name": name,
            "path": dataset.path.to_string_lossy(),
            "description": dataset.description,
            "analyses": dataset.analyses,
            "min_count": dataset.min_count,
            "error": null,
        });
        let mut lines = heading(name, dataset);
        match dataset.read_through() {
            Ok(reading) => {
                lines.extend(describe(&reading));
                json["rows"] = json!(reading.rows);
                json["files"] = json!(reading.files);
                json["columns"] = json!(reading.columns);
            }
            // Such as a folder of images.
            Err(error) if is_only_for_trainers(dataset) => {
                lines.push(format!(
                    "  Trainers can use it. No analysis could, since {error}."
                ));
                json["no_table"] = error.to_string().into();
            }
            Err(error) => {
                lines.push(format!("  It cannot be used: {error}."));
                json["error"] = error.to_string().into();
            }
        }
        parts.push(lines.iter().map(|line| printable(line)).join("\n"));
        listed.push(json);
    }
    if parts.is_empty() {
        parts.push(format!(
            "The site has no dataset. Name each in {}.",
            kit.join(DATASETS).display()
        ));
    }
    let is_ok = listed.iter().all(|it| it["error"].is_null());
    Ok(Summary {
        text: parts.join("\n\n"),
        json: json!({"ok": is_ok, "datasets": listed}),
    })
}

fn is_only_for_trainers(dataset: &Dataset) -> bool {
    let mut plain = Dataset::at(&dataset.path);
    plain.description.clone_from(&dataset.description);
    *dataset == plain && dataset.path.exists()
}

fn heading(name: &str, dataset: &Dataset) -> Vec<String> {
    let open = match dataset.analyses.iter().map(|kind| kind.name()).join(", ") {
        kinds if kinds.is_empty() => "No analysis runs".into(),
        kinds => format!("{kinds} may run"),
    };
    let mut lines = vec![format!("{name}: {}", dataset.path.display())];
    lines.extend((!dataset.description.is_empty()).then(|| format!("  {}", dataset.description)));
    lines.push(format!(
        "  {open} without approval, and min_count is {}.",
        dataset.min_count
    ));
    lines
}

fn describe(reading: &Reading) -> Vec<String> {
    let dialects = reading.files.iter().map(dialect).unique().join("; or ");
    let files = counted(reading.files.len(), "file");
    let mut lines = vec![format!(
        "  {} in {files}, with {dialects}.",
        counted(reading.rows, "row")
    )];
    let row = |it: &ColumnReading| vec![it.name.clone(), it.missing.to_string(), values(it)];
    let table = columns(
        &["COLUMN", "MISSING", "READ AS"],
        reading.columns.iter().map(row),
    );
    lines.extend(table.lines().map(|line| format!("  {line}")));
    let is_garbled = |it: &ColumnReading| it.name.contains(char::REPLACEMENT_CHARACTER);
    if reading.columns.iter().any(is_garbled) {
        lines.push(
            r#"  Its header is not UTF-8; set encoding in its entry, such as "windows-1252"."#
                .into(),
        );
    }
    // A column of words has one in every line, and that is no news.
    let mixed = reading.columns.iter().filter(|it| it.numbers > 0);
    lines.extend(mixed.filter_map(|it| {
        Some(format!(
            "  As numbers, it fails in {}.",
            it.fault_as_numbers.as_ref()?
        ))
    }));
    lines
}

fn dialect(file: &FileReading) -> String {
    let mut parts = vec![match file.header_line {
        Some(line) => format!("the header in line {line}"),
        None => "no header".into(),
    }];
    parts.extend(file.delimiter.map(|it| format!("the delimiter {it:?}")));
    parts.extend(file.decimal.map(|it| format!("the decimal mark {it:?}")));
    parts.join(", ")
}

fn values(column: &ColumnReading) -> String {
    let kind = match (column.numbers, column.texts) {
        (0, 0) => return "empty".into(),
        (_, 0) => "numbers",
        (0, _) => "text",
        _ => "numbers and text",
    };
    match (&column.levels, column.range) {
        (Some(levels), _) if levels.len() <= LEVELS_SHOWN => {
            format!("{kind}: {}", levels.iter().join(", "))
        }
        (_, Some((least, greatest))) => format!("{kind} from {least} to {greatest}"),
        (Some(levels), None) => format!("{kind}, with {} levels", levels.len()),
        (None, None) => format!("{kind}, with too many values for a category"),
    }
}
