//! The live page: how the job stands or has ended, and below that its history.

use fedferry_job::support::printable;
use maud::{Markup, html};

use crate::job::snapshot::Snapshot;
use crate::report::document::{self, capitalised, name, prose, table, text};

pub(super) const SCRIPT_PATH: &str = "/page.js";
pub(super) const SCRIPT: &str = include_str!("page.js");
const MAX_INTERRUPTIONS: usize = 20;

pub(super) fn whole(snapshot: &Snapshot, history: Markup) -> String {
    let extra = html! {
        p #offline .warning role="status" hidden {}
        script src=(SCRIPT_PATH) defer {}
    };
    document::whole(&snapshot.job, extra, sections(snapshot, history))
}

pub(super) fn sections(snapshot: &Snapshot, history: Markup) -> Markup {
    html! {
        section #now data-state=(snapshot.state()) {
            h1 { (text(&snapshot.job)) }
            p.headline.running[!snapshot.phase.is_end()] { (prose(&capitalised(&snapshot.headline()))) }
            @if let Some(cause) = &snapshot.error {
                pre #cause { @for line in cause.lines() { (prose(&printable(line))) "\n" } }
            }
            @if let Some(path) = &snapshot.report { p #report { "Its report is " code { (printable(path)) } "." } }
            @if snapshot.rounds > 0 {
                progress #progress value=(snapshot.rounds_done) max=(snapshot.rounds) aria-label="Finished rounds" {}
            }
            div #sites { (sites(snapshot)) }
            @for sentence in snapshot.interruptions().iter().take(MAX_INTERRUPTIONS) { p.warning { (prose(sentence)) } }
        }
        (history)
    }
}

fn sites(snapshot: &Snapshot) -> Markup {
    let rows = html! {
        @for site in &snapshot.sites {
            tr .marked[site.awaited] {
                th scope="row" { (name(&site.name)) }
                td.words { (prose(&site.describe())) }
                td { @if site.awaited { "yes" } @else { "no" } }
            }
        }
    };
    table(&["Site", "What it is doing", "Holds the job up"], rows)
}
