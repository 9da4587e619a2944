//! `report.html`, and the command `report`. They replace only files that fedferry has written as such. All of it blocks.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fedferry_job::proto::outcome::before_quoted_log;
use fedferry_job::support::{Summary, counted, files, hashes, printable, span};
use itertools::Itertools;
use maud::{Markup, html};
use serde_json::json;
use time::OffsetDateTime;

use super::document::{self, some_of, table, text};
use super::labels::Labels;
use super::run::Run;
use super::{analysis, comparison, page, scores_table};
use crate::workflow::study::checkpoint::{OutputFiles, RunOutcome, is_output};

const COMPARISON: &str = "comparison.html";
const MAX_RUNS: usize = 64;
const MAX_FAILURE: usize = 64 << 10;

/// Writes the report of a job that has ended. A failure to do so is no failure of the job.
pub(crate) fn leave(output: &OutputFiles) -> Option<PathBuf> {
    let path = output.report();
    let write = || {
        check_page_may_go(&path)?;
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
pub(crate) fn withdraw(output: &OutputFiles) {
    if check_page_may_go(&output.report()).is_ok() {
        files::discard(&output.report());
    }
}

/// Writes the report of one output folder or the comparison of several, and with `csv` their evaluations as a table.
pub fn write_reports(
    folders: &[PathBuf],
    out: Option<PathBuf>,
    csv: Option<PathBuf>,
) -> Result<Summary> {
    ensure!(
        folders.len() <= MAX_RUNS,
        "a page compares at most {MAX_RUNS} runs, not {}",
        folders.len()
    );
    let runs = folders
        .iter()
        .map(|folder| Run::read(folder))
        .collect::<Result<Vec<_>>>()?;
    if let Some(run) = runs.iter().find(|run| run.stored.is_of_analysis()) {
        ensure!(
            runs.len() == 1 && csv.is_none(),
            "{} holds an analysis, which has no scores to compare or to list; its table is its result.csv",
            run.stored.files.folder().display()
        );
    }
    let (page, usual_path) = match &runs[..] {
        [run] => (report(run)?, run.stored.files.report()),
        _ => (comparison::page(&runs)?, COMPARISON.into()),
    };
    let path = std::path::absolute(out.unwrap_or(usual_path))?;
    let csv = csv.map(std::path::absolute).transpose()?;
    ensure!(
        csv.as_deref().map(real_path) != Some(real_path(&path)),
        "the page and --csv name the same file; give each its own"
    );
    check_page_may_go(&path)?;
    csv.as_deref().map(check_table_may_go).transpose()?;
    files::write(&path, page)?;
    let mut text = format!("Wrote {}", path.display());

    if let Some(csv) = &csv {
        check_table_may_go(csv)?; // a link may have led it to the page
        let rows = scores_table::write(csv, folders, &Labels::of(&runs).all());
        let rows = rows.with_context(|| format!("cannot write {}", csv.display()))?;
        if rows == 0 {
            tracing::warn!(
                "the table is empty, since nothing was evaluated; add [evaluate] to the job"
            );
        }
        text += &format!("\nWrote {}, with {}", csv.display(), counted(rows, "row"));
    }
    let json = json!({"report": path.to_string_lossy(), "csv": csv.as_ref().map(|csv| csv.to_string_lossy())});
    Ok(Summary::ok(text, json))
}

fn report(run: &Run) -> Result<String> {
    let body = match run.stored.is_of_analysis() {
        true => of_analysis(run)?,
        false => html! { (page::history(run)) (table_of_hashes(run)?) },
    };
    let sections = html! {
        section #ending {
            h1 { (text(run.stored.name())) }
            (ending(run))
            @if let names @ [_, ..] = run.stored.submitters() { p { "Submitted by " (text(&names.join(", and later by "))) "." } }
        }
        (body)
        section { p.note { "Written by fedferry " (env!("CARGO_PKG_VERSION")) " on " (OffsetDateTime::now_utc().date()) "." } }
    };
    Ok(document::whole(run.stored.name(), html! {}, sections))
}

fn of_analysis(run: &Run) -> Result<Markup> {
    let Some(outcome) = analysis::read(&run.stored.files)? else {
        return Ok(html! {});
    };
    Ok(html! {
        p.headline { (text(&analysis::headline(&outcome))) " (" (some_of(run.rounds.weights.keys())) ")." }
        (analysis::sections(&outcome))
    })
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
            Some(RunOutcome::Finished) if run.stored.is_of_analysis() => {},
            Some(RunOutcome::Finished) if count == 0 && !run.stored.has_workflow() => p.headline { strong { "Finished." } " It scored one model, and trained nothing." },
            Some(RunOutcome::Finished) => p.headline { strong { "Finished" } " after " (work) "." },
            Some(RunOutcome::StoppedEarly) => p.headline { strong { "Stopped early" } " after " (work) ", as the model no longer improved." },
            Some(RunOutcome::Failed(cause)) => {
                p.headline { strong { "Did not finish." } @if count > 0 { " It ran " (work) "." } " The cause:" }
                @let before_log = before_quoted_log(&cause);
                @let shown = before_log.unwrap_or(&cause);
                pre { @for line in shown[..shown.floor_char_boundary(MAX_FAILURE)].lines() { (printable(line)) "\n" } }
                @if before_log.is_some() { p.note { "The rest quotes that log, which may hold private data. The coordinator has printed all of it." } }
            },
            None => p.headline { strong { "Has not ended." } " It has run " (work) ", and is still running or has stopped without a record of why." },
        }
    }
}

fn table_of_hashes(run: &Run) -> Result<Markup> {
    let output = &run.stored.files;
    let row = |what: &str, kind: &str, hash: &str| {
        html! { tr { th scope="row" { (what) br; span.note { (kind) } } td.words { code { (text(hash)) } } } }
    };
    let initial = run.stored.initial_model();
    let mut rows = vec![row(
        "The starting model",
        "BLAKE3 of its tensor data",
        initial,
    )];
    for period in run.stored.periods.iter().dedup_by(|a, b| a.app == b.app) {
        let what = match period.from_round {
            0 => "The app".into(),
            round => format!("The app from round {round}"),
        };
        if let Some(hash) = &period.app {
            rows.push(row(&what, "BLAKE3 of the list of its files' hashes", hash));
        }
    }
    let models = [
        ("The final model", output.model()),
        ("The best model", output.best_model()),
        ("The latest model", output.latest_model()),
    ];
    for (what, path) in models.into_iter().filter(|(_, path)| path.is_file()) {
        rows.push(row(what, "SHA-256 of its file", &hashes::of_file(&path)?));
    }
    let rows = html! { @for row in rows { (row) } };
    Ok(html! { section #hashes { h2 { "Hashes" } (table(&["Of", "Hash"], rows)) } })
}

/// The endings of a job's models, scores and checkpoint.
const OF_RECORDS: [&str; 3] = ["safetensors", "json", "jsonl"];

fn check_page_may_go(path: &Path) -> Result<()> {
    let is_page = |file: File| {
        let mut start = Vec::new();
        file.take(document::BEGINNING.len() as u64)
            .read_to_end(&mut start)?;
        Ok(start == document::BEGINNING.as_bytes())
    };
    check(path, is_page, "a page", "--out")
}

fn check_table_may_go(path: &Path) -> Result<()> {
    let is_table = |file| Ok(scores_table::is_one(file));
    check(path, is_table, "a table", "--csv")
}

fn check(
    path: &Path,
    is_ours: impl FnOnce(File) -> io::Result<bool>,
    what: &str,
    flag: &str,
) -> Result<()> {
    let shown = path.display();
    let real = real_path(path);
    let has_ending_of_record = real
        .extension()
        .is_some_and(|ending| OF_RECORDS.iter().any(|it| ending == *it));
    ensure!(
        !(has_ending_of_record && real.ancestors().any(is_output)),
        "{shown} is part of a job's results, which would be lost; name another file"
    );
    let may_go = match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(true),
        // Such as an empty file or /dev/stdout, where nothing can be lost.
        Ok(about) if !about.is_file() || about.len() == 0 => Ok(true),
        about => about.and_then(|_| is_ours(File::open(path)?)),
    };
    ensure!(
        may_go.with_context(|| format!("cannot read {shown}"))?,
        "{shown} was not written by fedferry as {what}; move it, or name another file with `fedferry report OUT {flag} FILE`"
    );
    Ok(())
}

/// The same for each spelling of a path, as far as that exists.
fn real_path(path: &Path) -> PathBuf {
    let within_real_folder = || Some(real_path(path.parent()?).join(path.file_name()?));
    path.canonicalize()
        .ok()
        .or_else(within_real_folder)
        .unwrap_or(path.into())
}
