//! A job as its viewers ask for it.

use std::path::{Path, PathBuf};
use std::sync::{OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use fedferry_job::support::{blocking, linux};
use maud::{Markup, html};
use tokio::sync::{OnceCell, watch};
use tokio::time::timeout;

use crate::job::inbox::Inbox;
use crate::job::snapshot::{Phase, Snapshot};
use crate::report::curve::Detail;
use crate::report::document::prose;
use crate::report::page;
use crate::report::run::Run;
use crate::report::summary::Finished;
use crate::workflow::study::checkpoint::OutputFiles;

/// A job that can be shown, wherever it runs.
pub(crate) trait Shown: Sync {
    /// `None` while nothing is known of it.
    fn snapshot(&self) -> impl Future<Output = Option<Snapshot>> + Send;

    /// The part of its page that is drawn from its output folder.
    fn history(&self) -> impl Future<Output = Markup> + Send;
}

/// One that runs in this process.
pub(crate) struct LocalJob {
    inbox: Inbox,
    folder: PathBuf,
    history: OnceLock<History>,
    ending: OnceLock<Snapshot>,
    last_history: OnceCell<Markup>,
}

impl LocalJob {
    pub(crate) fn new(inbox: Inbox, output: &Path) -> Self {
        Self {
            inbox,
            folder: output.into(),
            history: OnceLock::new(),
            ending: OnceLock::new(),
            last_history: OnceCell::new(),
        }
    }

    /// From now on it is shown as having ended with this `outcome`.
    pub(crate) fn end(&self, name: &str, outcome: &Result<Finished>) {
        let mut snapshot = self.inbox.last_snapshot().unwrap_or_default();
        snapshot.job = name.into();
        let report = match outcome {
            Ok(finished) => {
                snapshot.end(Phase::Finished, None);
                finished.report().map(PathBuf::from)
            }
            Err(cause) => {
                if !snapshot.phase.is_end() {
                    snapshot.end(Phase::Failed, Some(&format!("{cause:#}")));
                }
                OutputFiles::at(&self.folder)
                    .ok()
                    .map(|it| it.report())
                    .filter(|it| it.exists())
            }
        };
        snapshot.report = report.map(|path| path.to_string_lossy().into());
        self.ending.get_or_init(|| snapshot);
    }
}

impl Shown for LocalJob {
    async fn snapshot(&self) -> Option<Snapshot> {
        match self.ending.get() {
            Some(ending) => Some(ending.clone()),
            None => self
                .inbox
                .snapshot()
                .await
                .or_else(|| self.inbox.last_snapshot()),
        }
    }

    async fn history(&self) -> Markup {
        if self.ending.get().is_some() {
            return self
                .last_history
                .get_or_init(|| history_of(self.folder.clone()))
                .await
                .clone();
        }
        let start = || History::start(self.folder.clone());
        self.history.get_or_init(start).latest().await
    }
}

/// That of a job which has ended.
pub(crate) async fn history_of(folder: PathBuf) -> Markup {
    blocking(move || draw(&mut None, &folder))
        .await
        .unwrap_or_else(unreadable)
}

fn unreadable(error: anyhow::Error) -> Markup {
    html! { section #unreadable { p.warning { "The curves cannot be drawn: " (prose(&format!("{error:#}"))) } } }
}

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
                show.send_replace(draw(&mut run, &folder).unwrap_or_else(unreadable));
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
        None => Run::read(folder, Detail::Live)?,
    };
    Ok(page::history(kept.insert(run), html! {}))
}
