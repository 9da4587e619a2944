//! `--monitor` on a coordinator: the page of a running job, and its snapshot as JSON and for Prometheus.
//!
//! No route changes anything. The only text in a Prometheus label is a site's name, which needs no escaping.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::{OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use fedferry_job::support::http::{Access, Monitor, Request, Response};
use fedferry_job::support::linux;
use hyper::{Method, StatusCode};
use maud::{Markup, html};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::timeout;

use super::document::{self, capitalised, table};
use super::page;
use super::run::Run;
use crate::job::inbox::Inbox;
use crate::job::snapshot::Snapshot;

/// A job that can be shown, wherever it runs.
pub(crate) trait Shown: Sync {
    /// `None` once it has ended.
    fn snapshot(&self) -> impl Future<Output = Option<Snapshot>> + Send;

    /// The part of its page that is drawn from its output folder.
    fn history(&self) -> impl Future<Output = Markup> + Send;
}

/// One that runs in this process.
pub(crate) struct LocalJob {
    inbox: Inbox,
    folder: PathBuf,
    history: OnceLock<History>,
}

impl LocalJob {
    pub(crate) fn new(inbox: Inbox, output: &Path) -> Self {
        Self {
            inbox,
            folder: output.into(),
            history: OnceLock::new(),
        }
    }
}

impl Shown for LocalJob {
    async fn snapshot(&self) -> Option<Snapshot> {
        self.inbox.snapshot().await
    }

    async fn history(&self) -> Markup {
        let start = || History::start(self.folder.clone());
        self.history.get_or_init(start).latest().await
    }
}

/// Answers for as long as it is polled.
pub(super) async fn serve(monitor: Option<Monitor>, job: &impl Shown) -> Infallible {
    let Some(monitor) = monitor else {
        return std::future::pending().await;
    };
    monitor.serve(|request| answer(request, job)).await
}

async fn answer(request: Request, job: &impl Shown) -> Response {
    // A browser asks for it without the page's token, and it says nothing of the job.
    if request.path == SCRIPT_PATH {
        return Response::ok("text/javascript; charset=utf-8", SCRIPT.into());
    }
    match request.access {
        Access::Denied => return Response::denied(),
        Access::Loopback(bound) if !request.host.is_some_and(|host| is_served(&host, bound)) => {
            let remedy = format!(
                "open this page by its address, http://{bound}/, and give a tunnel to it the same port"
            );
            return Response::plain(StatusCode::FORBIDDEN, &remedy);
        }
        Access::Loopback(_) | Access::Token => {}
    }
    if ![Method::GET, Method::HEAD].contains(&request.method) {
        return Response::plain(StatusCode::METHOD_NOT_ALLOWED, "this page can only be read");
    }
    let Some(snapshot) = job.snapshot().await else {
        return Response::plain(StatusCode::SERVICE_UNAVAILABLE, "the job has ended");
    };
    match request.path.as_str() {
        "/" => Response::ok(
            "text/html; charset=utf-8",
            page(&snapshot, job.history().await),
        ),
        "/status.json" => {
            let mut json = json!(snapshot);
            json["ok"] = true.into();
            Response::ok("application/json", json.to_string())
        }
        "/metrics" => Response::metrics(&registry(&snapshot)),
        _ => Response::plain(
            StatusCode::NOT_FOUND,
            "there are only /, /status.json and /metrics",
        ),
    }
}

/// Any web page can point a name of its own at our address, and would then be let read our answers. So without a token
/// no name counts but `localhost`.
fn is_served(host: &str, bound: SocketAddr) -> bool {
    let names = [bound.to_string(), format!("localhost:{}", bound.port())];
    let host = host.to_lowercase();
    names.contains(&host) || names.contains(&format!("{host}:80"))
}

type BySite = Family<Vec<(&'static str, String)>, Gauge<u64, AtomicU64>>;

fn registry(snapshot: &Snapshot) -> Registry {
    let mut registry = Registry::with_prefix("fedferry");
    let best = snapshot.best.as_ref();
    for (name, help, value) in [
        (
            "rounds",
            "Rounds that the job has",
            Some(snapshot.rounds as f64),
        ),
        (
            "rounds_done",
            "Rounds that are finished",
            Some(snapshot.rounds_done as f64),
        ),
        (
            "step_seconds",
            "How long the open step has taken",
            snapshot.step_seconds,
        ),
        (
            "usual_step_seconds",
            "How long such a step usually takes",
            snapshot.usual_seconds,
        ),
        (
            "time_left_seconds",
            "For the rest of the job, at the usual pace",
            snapshot.seconds_left,
        ),
        (
            "best_round",
            "The round that made the best model",
            best.map(|best| best.round as f64),
        ),
        (
            "best_value",
            "The deciding metric of the best model",
            best.map(|best| best.value),
        ),
    ] {
        if let Some(value) = value {
            registry.register(name, help, ConstGauge::new(value));
        }
    }
    registry.register(
        "sent_bytes",
        "Bytes of models that finished steps sent",
        ConstCounter::new(snapshot.sent_bytes),
    );
    registry.register(
        "received_bytes",
        "Bytes of results that finished steps received",
        ConstCounter::new(snapshot.received_bytes),
    );

    let states = BySite::default();
    let awaited = BySite::default();
    for site in &snapshot.sites {
        let name = ("site", site.name.clone());
        let state = (
            "state",
            json!(site.state).as_str().unwrap_or_default().to_owned(),
        );
        states.get_or_create(&vec![name.clone(), state]).set(1);
        awaited.get_or_create(&vec![name]).set(site.awaited.into());
    }
    registry.register("site_state", "1 for the state that a site is in", states);
    registry.register("site_awaited", "Whether the job waits for a site", awaited);
    registry
}

const SCRIPT_PATH: &str = "/page.js";
const SCRIPT: &str = include_str!("page.js");

/// How long a request waits for fresh curves, before it takes the ones that there are.
const FRESH_WITHIN: Duration = Duration::from_millis(500);
/// After drawing, the thread rests this many times as long, but within these bounds.
const REST_FACTOR: u32 = 20;
const LEAST_REST: Duration = Duration::from_millis(500);
const LONGEST_REST: Duration = Duration::from_secs(15);

/// The part of the page that is drawn from the output folder. A thread of the lowest priority draws it, and only on request.
struct History {
    requests: mpsc::SyncSender<()>,
    drawn: watch::Receiver<Markup>,
}

impl History {
    fn start(folder: PathBuf) -> Self {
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

    async fn latest(&self) -> Markup {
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

fn page(snapshot: &Snapshot, history: Markup) -> String {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_address_that_is_served_counts_as_the_host() {
        let on_loopback = |host| is_served(host, "127.0.0.1:81".parse().unwrap());
        for host in ["127.0.0.1:81", "LocalHost:81"] {
            assert!(on_loopback(host), "{host}");
        }
        for host in [
            "127.0.0.1",
            "localhost:82",
            "localhost.example.org:81",
            "example.org:81",
            "",
        ] {
            assert!(!on_loopback(host), "{host}");
        }
        assert!(is_served("localhost", "127.0.0.1:80".parse().unwrap()));
    }
}
