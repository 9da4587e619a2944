//! The report of one run: how it has ended, what the live page has, and its hashes.

use anyhow::Result;
use fedferry_job::proto::outcome::before_quoted_log;
use fedferry_job::support::{counted, duration, hashes, printable};
use itertools::Itertools;
use maud::{Markup, html};
use time::OffsetDateTime;

use super::cross_site::CrossSite;
use super::document::{self, prose, some_of, table, text};
use super::run::Run;
use super::{analysis, page, scores};
use crate::workflow::study::checkpoint::RunOutcome;

const MAX_FAILURE: usize = 64 << 10;

pub(super) fn page(run: &Run) -> Result<String> {
    let body = match run.stored.is_of_analysis() {
        true => of_analysis(run)?,
        false => of_study(run)?,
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

fn of_study(run: &Run) -> Result<Markup> {
    let latest = &run.scores.latest;
    let cross_site = CrossSite::read(&run.stored, latest)?.section(&scores::tags_in(run, latest));
    Ok(html! { (page::history(run, cross_site)) (table_of_hashes(run)?) })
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
        duration(run.seconds())
    );
    html! {
        @match run.stored.outcome() {
            Some(RunOutcome::Finished) if run.stored.is_of_analysis() => {},
            Some(RunOutcome::Finished) if count == 0 && !run.stored.has_workflow() => p.headline { strong { "Finished." } " It scored one model, and trained nothing." },
            Some(RunOutcome::Finished) => p.headline { strong { "Finished" } " after " (work) "." },
            Some(RunOutcome::StoppedEarly) => {
                p.headline { strong { "Stopped early" } " after " (work) ", as " (run.stored.why_stopped_early()) "." }
                @if let Some(cause) = run.stored.out_of_budget() {
                    pre { @for line in cause[..cause.floor_char_boundary(MAX_FAILURE)].lines() { (printable(line)) "\n" } }
                }
            },
            Some(RunOutcome::Failed(cause)) => {
                p.headline { strong { "Did not finish." } @if count > 0 { " It ran " (work) "." } " The cause:" }
                @let before_log = before_quoted_log(&cause);
                @let shown = before_log.unwrap_or(&cause);
                pre { @for line in shown[..shown.floor_char_boundary(MAX_FAILURE)].lines() { (prose(&printable(line))) "\n" } }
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
