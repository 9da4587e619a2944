//! The page of a running job.

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use fedferry_job::support::linux;
use maud::{Markup, html};
use tokio::sync::watch;
use tokio::time::timeout;

use super::document::{self, capitalised, table};
use super::page;
use super::run::Run;
use crate::job::snapshot::Snapshot;

pub(super) const SCRIPT_PATH: &str = "/page.js";
pub(super) const SCRIPT: &str = include_str!("page.js");

/// How long a request waits for fresh curves, before it takes the ones that there are.
const FRESH_WITHIN: Duration = Duration::from_millis(500);
/// After drawing, the thread rests this many times as long, but within these bounds.
const REST_FACTOR: u32 = 20;
const LEAST_REST: Duration = Duration::from_millis(500);
const LONGEST_REST: Duration = Duration::from_secs(15);

/// The part of the page that is drawn from the output folder. A thread of the lowest priority draws it, and only on request.
pub(super) struct History {
    requests: mpsc::SyncSender<()>,
    drawn: watch::Receiver<Markup>,
}

impl History {
    pub(super) fn start(folder: PathBuf) -> Self {
        let (requests, asked) = mpsc::sync_channel(1);
        let (show, drawn) =
            watch::channel(html! { section #drawing { p.note { "The curves are being drawn." } } });
        let keep_drawing = move || {
            linux::lower_thread_priority();
            let mut run = None;
            while asked.recv().is_ok() {
                let began = Instant::now();
                show.send_replace(draw(&mut run, &folder).unwrap_or_else(|error| {
                    html! { section #unreadable { p.warning { "The curves cannot be drawn: " (format!("{error:#}")) } } }
                }));
                thread::sleep((began.elapsed() * REST_FACTOR).clamp(LEAST_REST, LONGEST_REST));
            }
        };
        if let Err(error) = thread::Builder::new().spawn(keep_drawing) {
            tracing::warn!("the job's page will have no curves: {error}");
        }
        Self { requests, drawn }
    }

    pub(super) async fn latest(&self) -> Markup {
        let mut drawn = self.drawn.clone();
        drawn.mark_unchanged();
        _ = self.requests.try_send(()); // if it is full, a drawing has been asked for already
        _ = timeout(FRESH_WITHIN, drawn.changed()).await; // or else the older one will do
        drawn.borrow().clone()
    }
}

/// After a failure, the next drawing reads the folder afresh.
fn draw(kept: &mut Option<Run>, folder: &Path) -> Result<Markup> {
    let run = match kept.take() {
        Some(mut run) => run.catch_up().map(|()| run)?,
        None => Run::read(folder)?,
    };
    Ok(page::history(kept.insert(run)))
}

pub(super) fn page(snapshot: &Snapshot, history: Markup) -> String {
    let body = html! {
        section #now {
            h1 { (document::text(&snapshot.job)) }
            p.headline { (capitalised(&snapshot.headline())) }
            @if snapshot.rounds > 0 {
                progress value=(snapshot.rounds_done) max=(snapshot.rounds) aria-label="Finished rounds" {}
            }
            (table(&["Site", "What it is doing", "Holds the job up"], html! {
                @for site in &snapshot.sites {
                    tr .awaited[site.awaited] {
                        th scope="row" { (site.name) }
                        td.words { (site.describe()) }
                        td.words { @if site.awaited { "yes" } @else { "no" } }
                    }
                }
            }))
        }
        (history)
    };
    let extra = html! {
        p #offline .warning role="alert" hidden {
            "The coordinator does not answer, so this page no longer updates. "
            "If the job has ended, its report is report.html in its output folder."
        }
        script src=(SCRIPT_PATH) defer {}
    };
    document::whole(&snapshot.job, extra, body)
}
