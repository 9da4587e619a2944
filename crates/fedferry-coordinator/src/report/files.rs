//! `report.html`, and the command `report`. They replace only files that fedferry has written as such. All of it blocks.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use fedferry_job::spec::MAX_RUNS;
use fedferry_job::support::{Summary, counted, files};
use itertools::Itertools;
use serde_json::json;

use super::comparison::{Comparison, SUMMARY_COLUMNS};
use super::curve::Detail;
use super::drawing::{self, Chart, Drawing};
use super::run::Run;
use super::{analysis, charts, document, scores_table, whole};
use crate::workflow::study::checkpoint::{OutputFiles, is_output, is_sweep};

const COMPARISON: &str = "comparison.html";

/// Writes the report of a job that has ended. A failure to do so is no failure of the job.
pub(crate) fn write_final(output: &OutputFiles) -> Option<PathBuf> {
    let path = output.report();
    let write = || {
        check_page_may_go(&path)?;
        files::write(
            &path,
            whole::page(&Run::read(output.folder(), Detail::Report)?)?,
        )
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
pub(crate) fn remove_outdated(output: &OutputFiles) {
    if check_page_may_go(&output.report()).is_ok() {
        files::discard(&output.report());
    }
}

/// The files that `report` is to write.
#[derive(Default)]
pub struct Reports {
    /// Without it, the page goes where it usually does.
    pub page: Option<PathBuf>,
    pub csv: Option<PathBuf>,
    /// A folder for the charts.
    pub figures: Option<PathBuf>,
    /// That of a sweep, for the table of its groups. Then even one run gets a comparison.
    pub summary: Option<PathBuf>,
}

/// Writes the report of one output folder or the comparison of several.
pub fn write_reports(folders: &[PathBuf], wanted: Reports) -> Result<Summary> {
    let runs = read_runs(&with_runs_of_sweeps(folders)?, &wanted)?;
    let subject = match &runs[..] {
        [run] if wanted.summary.is_none() => Subject::Run(run),
        _ => Subject::Comparison(Comparison::of(&runs)?.into()),
    };
    let usual_path = match folders {
        [sweep] if is_sweep(sweep) => sweep.join(COMPARISON),
        _ => subject.usual_path(),
    };
    let path = std::path::absolute(wanted.page.unwrap_or(usual_path))?;
    let csv = wanted.csv.map(std::path::absolute).transpose()?;
    ensure!(
        csv.as_deref().map(real_path) != Some(real_path(&path)),
        "the page and --csv name the same file; give each its own"
    );
    check_page_may_go(&path)?;
    csv.as_deref().map(check_table_may_go).transpose()?;
    files::write(&path, subject.page()?)?;
    let mut text = format!("Wrote {}", path.display());
    let mut json = json!({"report": path.to_string_lossy(), "csv": csv.as_ref().map(|csv| csv.to_string_lossy())});

    if let Some(csv) = &csv {
        check_table_may_go(csv)?; // a link may have led it to the page
        let rows = scores_table::write(csv, &runs);
        let rows = rows.with_context(|| format!("cannot write {}", csv.display()))?;
        if rows == 0 {
            tracing::warn!(
                "the table is empty, since nothing was evaluated; add [evaluate] to the job"
            );
        }
        text += &format!("\nWrote {}, with {}", csv.display(), counted(rows, "row"));
    }
    if let Some(folder) = wanted.figures {
        let folder = std::path::absolute(folder)?;
        let written = write_figures(&folder, &subject.drawings()?)?;
        text += &format!(
            "\nWrote {} in {}",
            counted(written.len(), "figure"),
            folder.display()
        );
        json["figures"] = written.iter().map(|it| it.to_string_lossy()).collect();
    }
    if let Subject::Comparison(comparison) = &subject {
        if let Some(summary) = &wanted.summary {
            check(summary, has_summary_columns, "a table", "--csv")?;
            files::write(summary, comparison.summary_table()?)?;
            text += &format!("\nWrote {}", summary.display());
        }
        text = format!("{}\n\n{text}", comparison.as_text());
        json["groups"] = comparison.groups_json();
    }
    Ok(Summary::ok(text, json))
}

/// A sweep's folder stands for the runs in it.
fn with_runs_of_sweeps(folders: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut runs = Vec::new();
    for folder in folders {
        if !is_sweep(folder) {
            runs.push(folder.clone());
            continue;
        }
        let mut within = files::list(folder)?;
        within.retain(|it| is_output(it));
        ensure!(
            !within.is_empty(),
            "the sweep in {} has no run with results yet",
            folder.display()
        );
        runs.extend(within.into_iter().sorted());
    }
    Ok(runs)
}

fn read_runs(folders: &[PathBuf], wanted: &Reports) -> Result<Vec<Run>> {
    ensure!(
        folders.len() <= MAX_RUNS,
        "a page compares at most {MAX_RUNS} runs, not {}",
        folders.len()
    );
    if let Some(twice) = folders.iter().duplicates_by(|it| real_path(it)).next() {
        bail!(
            "{} is named twice, and would count as two runs; name it once",
            twice.display()
        );
    }
    let runs: Vec<_> = folders
        .iter()
        .map(|folder| Run::read(folder, Detail::Report))
        .try_collect()?;
    if let Some(run) = runs.iter().find(|run| run.stored.is_of_analysis()) {
        ensure!(
            runs.len() == 1 && wanted.csv.is_none(),
            "{} holds an analysis, which has no scores to compare or to list; its table is its result.csv",
            run.stored.files.folder().display()
        );
    }
    Ok(runs)
}

/// What a page is about.
enum Subject<'a> {
    Run(&'a Run),
    Comparison(Box<Comparison<'a>>),
}

impl Subject<'_> {
    fn usual_path(&self) -> PathBuf {
        match self {
            Self::Run(run) => run.stored.files.report(),
            Self::Comparison(_) => COMPARISON.into(),
        }
    }

    fn page(&self) -> Result<String> {
        match self {
            Self::Run(run) => whole::page(run),
            Self::Comparison(comparison) => Ok(comparison.page()),
        }
    }

    fn drawings(&self) -> Result<Vec<Drawing>> {
        let charts = match self {
            Self::Run(run) if run.stored.is_of_analysis() => {
                let outcome = analysis::read(&run.stored.files)?;
                return Ok(outcome.iter().filter_map(analysis::drawing).collect());
            }
            Self::Run(run) => charts::all(run),
            Self::Comparison(comparison) => comparison.charts(),
        };
        Ok(charts.iter().filter_map(Chart::drawing).collect())
    }
}

/// Returns their files.
fn write_figures(folder: &Path, drawings: &[Drawing]) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for drawing in drawings {
        let words = drawing
            .name
            .split(|char: char| !char.is_alphanumeric() && char != '_');
        let stem = words
            .filter(|word| !word.is_empty())
            .join("-")
            .to_lowercase();
        let mut path = folder.join(format!("{stem:.48}.svg"));
        if paths.contains(&path) {
            path.set_extension(format!("{}.svg", paths.len()));
        }
        check(
            &path,
            begins_with(drawing::BEGINNING),
            "a figure",
            "--figures",
        )?;
        paths.push(path);
    }
    std::fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    for (path, drawing) in paths.iter().zip(drawings) {
        files::write(path, drawing.as_file())?;
    }
    Ok(paths)
}

/// The endings of a job's models, scores and checkpoint.
const OF_RECORDS: [&str; 3] = ["safetensors", "json", "jsonl"];

fn begins_with(beginning: &str) -> impl FnOnce(File) -> io::Result<bool> {
    move |file| {
        let mut start = Vec::new();
        file.take(beginning.len() as u64).read_to_end(&mut start)?;
        Ok(start == beginning.as_bytes())
    }
}

fn has_summary_columns(file: File) -> io::Result<bool> {
    let mut table = csv::Reader::from_reader(file);
    let headings = table.headers();
    Ok(headings.is_ok_and(|it| it.iter().eq(SUMMARY_COLUMNS.split(','))))
}

fn check_page_may_go(path: &Path) -> Result<()> {
    check(path, begins_with(document::BEGINNING), "a page", "--out")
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
        "{shown} was not written by fedferry as {what}; move it, or name another file with `fedferry report OUT {flag} PATH`"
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
