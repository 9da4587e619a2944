//! `report.html`, and the command `report`. All of it blocks.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use maud::{Markup, html};
use serde_json::json;
use time::OffsetDateTime;

use super::document::{self, table, text};
use super::run::Run;
use super::{comparison, page, scores_table};
use crate::coordinator::checkpoint::{Outcome, OutputFiles, is_output};
use crate::support::{counted, files, hashes, span};
use crate::ui::{Summary, printable};

const COMPARISON: &str = "comparison.html";
const MAX_RUNS: usize = 64;
const MAX_FAILURE: usize = 64 << 10;

/// Writes the report of a job that has ended. A failure to do so is no failure of the job.
pub(in crate::coordinator) fn leave(output: &OutputFiles) -> Option<PathBuf> {
    let path = output.report();
    let write = || {
        check_is_free_or_ours(&path)?;
        files::write(&path, report(&Run::read(output.folder())?)?)
    };
    match write() {
        Ok(()) => Some(path),
        Err(error) => {
            tracing::warn!("there is no report: {error:#}");
            None
        }
    }
}

/// Removes an earlier attempt's report, which the attempt that begins would make untrue.
pub(in crate::coordinator) fn withdraw(output: &OutputFiles) {
    if check_is_free_or_ours(&output.report()).is_ok() {
        files::discard(&output.report());
    }
}

fn check_is_free_or_ours(path: &Path) -> Result<()> {
    let mut start = Vec::new();
    if let Ok(file) = File::open(path) {
        file.take(document::BEGINNING.len() as u64)
            .read_to_end(&mut start)?;
    }
    ensure!(
        document::BEGINNING.as_bytes().starts_with(&start),
        "{} was not written by fedferry; move it, or name another file with `fedferry report OUT --out FILE`",
        path.display()
    );
    Ok(())
}

/// A page or a table must not take the place of a job's models, scores or checkpoint.
fn check_is_no_record(path: &Path) -> Result<()> {
    let Ok(existing) = path.canonicalize() else {
        return Ok(());
    };
    let is_page_or_table = existing
        .extension()
        .is_some_and(|ending| ending == "html" || ending == "csv");
    ensure!(
        is_page_or_table || !existing.ancestors().any(is_output),
        "{} is part of a job's results, which would be lost; name another file",
        path.display()
    );
    Ok(())
}

/// Writes the report of one output folder or the comparison of several, and with `csv` their evaluations as a table.
pub(crate) fn write_reports(
    folders: &[PathBuf],
    out: Option<PathBuf>,
    csv: Option<PathBuf>,
) -> Result<Summary> {
    ensure!(
        folders.len() <= MAX_RUNS,
        "a page compares at most {MAX_RUNS} runs, not {}",
        folders.len()
    );
    ensure!(
        out.is_none() || out != csv,
        "--out and --csv name the same file; give each its own"
    );
    for path in out.iter().chain(&csv) {
        check_is_no_record(path)?;
    }
    let runs = folders
        .iter()
        .map(|folder| Run::read(folder))
        .collect::<Result<Vec<_>>>()?;
    let (page, usual_path) = match &runs[..] {
        [run] => (report(run)?, run.stored.files.report()),
        _ => (comparison::page(&runs), COMPARISON.into()),
    };
    if out.is_none() {
        check_is_free_or_ours(&usual_path)?;
    }
    let path = std::path::absolute(out.unwrap_or(usual_path))?;
    files::write(&path, page)?;
    let mut text = format!("Wrote {}", path.display());

    let csv = csv.map(std::path::absolute).transpose()?;
    if let Some(csv) = &csv {
        let rows = scores_table::write(csv, folders, &comparison::labels(&runs));
        let rows = rows.with_context(|| format!("cannot write {}", csv.display()))?;
        if rows == 0 {
            tracing::warn!(
                "the table is empty, since nothing was evaluated; add [evaluate] to the job"
            );
        }
        text += &format!("\nWrote {}, with {}", csv.display(), counted(rows, "row"));
    }
    let json = json!({"ok": true, "report": path.to_string_lossy(), "csv": csv.as_ref().map(|csv| csv.to_string_lossy())});
    Ok(Summary { text, json })
}

fn report(run: &Run) -> Result<String> {
    let sections = html! {
        section #ending { h1 { (text(run.stored.name())) } (ending(run)) }
        (page::history(run))
        (table_of_hashes(run)?)
        section { p.note { "Written by fedferry " (env!("CARGO_PKG_VERSION")) " on " (OffsetDateTime::now_utc().date()) "." } }
    };
    Ok(document::whole(run.stored.name(), html! {}, sections))
}

fn ending(run: &Run) -> Markup {
    let count = run.rounds.list.len();
    let work = format!(
        "{} with {}, in {}",
        counted(count, "round"),
        counted(run.rounds.weights.len(), "site"),
        span(run.seconds())
    );
    html! {
        @match run.stored.outcome() {
            Some(Outcome::Finished) if count == 0 => p.headline { strong { "Finished." } " It scored one model, and trained nothing." },
            Some(Outcome::Finished) => p.headline { strong { "Finished" } " after " (work) "." },
            Some(Outcome::StoppedEarly) => p.headline { strong { "Stopped early" } " after " (work) ", as the model no longer improved." },
            Some(Outcome::Failed(cause)) => {
                p.headline { strong { "Did not finish." } @if count > 0 { " It ran " (work) "." } " The cause:" }
                pre { @for line in cause[..cause.floor_char_boundary(MAX_FAILURE)].lines() { (printable(line)) "\n" } }
            },
            None => p.headline { strong { "Has not ended." } " It has run " (work) ", and is still running or has stopped without a record of why." },
        }
    }
}

fn table_of_hashes(run: &Run) -> Result<Markup> {
    let output = &run.stored.files;
    let mut rows = vec![(
        "The starting model".to_owned(),
        "BLAKE3 of its tensor data",
        run.stored.initial_model().to_owned(),
    )];
    let mut periods: Vec<_> = run.stored.periods.iter().collect();
    periods.dedup_by_key(|period| &period.app);
    for period in &periods {
        let from = if period.from_round > 0 {
            format!(" from round {}", period.from_round)
        } else {
            String::new()
        };
        rows.extend(period.app.clone().map(|hash| {
            (
                format!("The app{from}"),
                "BLAKE3 of the list of its files' hashes",
                hash,
            )
        }));
    }
    let models = [
        ("The final model", output.model()),
        ("The best model", output.best_model()),
        ("The latest model", output.latest_model()),
    ];
    for (what, path) in models.into_iter().filter(|(_, path)| path.is_file()) {
        rows.push((what.into(), "SHA-256 of its file", hashes::of_file(&path)?));
    }
    let rows = html! {
        @for (what, kind, hash) in rows { tr { th scope="row" { (what) br; span.note { (kind) } } td.words { code { (text(&hash)) } } } }
    };
    Ok(html! { section #hashes { h2 { "Hashes" } (table(&["Of", "Hash"], rows)) } })
}
