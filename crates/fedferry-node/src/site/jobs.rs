//! The jobs of a site, each from its start until the server has heard how it ended.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::Result;
use fedferry_admin::Start;
use fedferry_resource::{Manager, Token};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::deploy::{self, Deployed};
use super::memory::Remembered;
use super::process::ProcessGroup;
use super::{Site, membership, monitor, native, prune, stock};
use crate::app::Native;
use crate::lock;
use crate::protocol::code;

/// How long a site that is stopping waits for the server to hear of its jobs' ends.
const LAST_REPORTS: Duration = Duration::from_secs(2);

/// A stock worker gets 10 s to abort and 5 s after SIGTERM, so only a process that is stuck in the kernel needs more.
const STOP_WITHIN: Duration = Duration::from_secs(25);
const SITE_WAS_KILLED: &str = "the site was killed, and has ended the job on its restart";

#[derive(Default)]
pub(super) struct Jobs {
    table: Mutex<Table>,
    /// Told whenever a job stops or leaves the table.
    changed: watch::Sender<()>,
}

#[derive(Default)]
struct Table {
    jobs: BTreeMap<String, Arc<Job>>,
    closed: bool,
}

#[derive(Default)]
pub(super) struct Job {
    pub(super) id: String,
    pub(super) name: String,
    pub(super) app_name: String,
    pub(super) progress: Mutex<Progress>,
    /// `None` for a native job.
    pub(super) worker: Option<stock::Worker>,
    abort_ending: OnceLock<Ending>,
    abort: CancellationToken,
}

#[derive(Default, Clone, Copy)]
pub(super) struct Progress {
    pub(super) stage: Stage,
    pub(super) round: Option<u64>,
    pub(super) transfer: Option<Transfer>,
}

/// A model that is on its way.
#[derive(Clone, Copy, serde::Serialize)]
pub(super) struct Transfer {
    pub(super) direction: Direction,
    pub(super) done: u64,
    /// NVFlare does not say.
    pub(super) total: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Direction {
    Receiving,
    Sending,
}

#[derive(Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Stage {
    #[default]
    Starting,
    Started,
    /// Its processes are gone and its lease is free, but the server has yet to hear.
    Stopped,
}

/// How a job ended, in one of NVFlare's codes.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(super) struct Ending {
    pub(super) code: i64,
    pub(super) reason: Option<String>,
}

impl Ending {
    pub(super) const DONE: Self = Self { code: code::DONE, reason: None };

    pub(super) fn failed(code: i64, reason: impl std::fmt::Display) -> Self {
        Self { code, reason: Some(format!("{reason:#}")) }
    }
}

impl Job {
    /// Waits for an abort, and returns how that ends the job.
    pub(super) async fn aborted(&self) -> Ending {
        self.abort.cancelled().await;
        self.abort_ending.get().cloned().unwrap_or(Ending::DONE)
    }

    pub(super) fn is_aborted(&self) -> bool {
        self.abort.is_cancelled()
    }

    fn abort(&self, code: i64, reason: &str) {
        self.abort_ending.get_or_init(|| Ending::failed(code, reason));
        self.abort.cancel();
    }
}

impl Table {
    fn check_open(&self) -> Result<(), String> {
        if self.closed { Err("the site is shutting down".into()) } else { Ok(()) }
    }
}

impl Jobs {
    pub(super) fn check_open(&self) -> Result<(), String> {
        lock(&self.table).check_open()
    }

    pub(super) fn list(&self) -> Vec<Arc<Job>> {
        lock(&self.table).jobs.values().cloned().collect()
    }

    pub(super) fn find(&self, id: &str) -> Option<Arc<Job>> {
        lock(&self.table).jobs.get(id).cloned()
    }

    /// Aborts a job at the server's wish. The code leaves it to the server to say how the whole job has ended.
    pub(super) fn abort(&self, id: &str, reason: &str) -> bool {
        self.find(id).inspect(|job| job.abort(code::LATE_FAILURE, reason)).is_some()
    }

    /// Aborts every job and starts no more. Returns once all their processes are gone, or the deadline has passed.
    pub(super) async fn end_all(&self) {
        lock(&self.table).closed = true;
        self.list().iter().for_each(|job| job.abort(code::ABORTED, "the site is shutting down"));
        let mut changes = self.changed.subscribe();
        let stopped = changes.wait_for(|()| self.list().iter().all(|job| lock(&job.progress).stage == Stage::Stopped));
        if tokio::time::timeout(STOP_WITHIN, stopped).await.is_err() {
            tracing::warn!("a job's processes outlive SIGKILL; they keep their lease until the site's next start");
        }
        _ = tokio::time::timeout(LAST_REPORTS, changes.wait_for(|()| self.list().is_empty())).await;
    }
}

/// The site, as the admin processors see it.
pub(super) struct Engine(pub(super) Arc<Site>);

impl fedferry_admin::Engine for Engine {
    fn resources(&self) -> &Manager {
        &self.0.resources
    }

    fn start_job(&self, order: Start<'_>) -> Result<(), String> {
        start(&self.0, order).map_err(|error| format!("{error:#}"))
    }

    fn abort_job(&self, id: &str) -> bool {
        self.0.jobs.abort(id, "the server aborted it")
    }
}

fn start(site: &Arc<Site>, order: Start<'_>) -> Result<()> {
    let (id, meta) = (order.job_id, order.job_meta);
    let Deployed { app, app_name } = deploy::confirm(site, id, meta)?;
    let native = Native::read(&app)?;
    if native.is_none() {
        Handle::current().block_on(stock::listen(site))?;
    }
    let (name, worker) = (meta.str("name").unwrap_or(id).into(), native.is_none().then(stock::Worker::default));
    let job = Arc::new(Job { id: id.into(), name, app_name, worker, ..Job::default() });

    let mut table = lock(&site.jobs.table);
    table.check_open().map_err(anyhow::Error::msg)?;
    let (processes, work) = match native {
        Some(native) => native::start(site, &job, &app, native, &order).map(|(all, work)| (all, site.spawn(work))),
        None => stock::start(site, &job, &app, &order).map(|(all, work)| (all, site.spawn(work))),
    }?;
    table.jobs.insert(id.into(), job.clone());
    let shares: Vec<_> = order.allocation.shares().iter().map(ToString::to_string).collect();
    tracing::info!("started job {id} with [{}]", shares.join(", "));
    drop(table);
    site.memory.set_job(id, Some(Remembered { name: job.name.clone(), ending: None }));
    // No guard from here on: if the site has to stop before the processes do, the journal must keep the lease.
    site.spawn(supervise(site.clone(), job, processes, order.allocation.keep(), work));
    Ok(())
}

async fn supervise(
    site: Arc<Site>,
    job: Arc<Job>,
    processes: ProcessGroup,
    lease: Token,
    work: tokio::task::JoinHandle<Option<Ending>>,
) {
    let Some(mut ending) = work.await.unwrap_or_else(|error| Some(Ending::failed(code::EXCEPTION, error))) else {
        return;
    };
    processes.terminate().await;
    _ = site.resources.free(&lease); // only now, with nothing left that could be using a GPU
    if let Some((reason, words)) = ending.reason.as_mut().filter(|_| !job.is_aborted()).zip(processes.last_words()) {
        // They may hold private data.
        match site.local.allow_log_streaming {
            Some(true) => *reason = format!("{reason}\n{words}"),
            _ => tracing::warn!("{words}"),
        }
    }
    report(&site, &job, ending).await;
}

/// Reports a job that a killed site left, and whose processes are gone now. Its leases end once the server has heard.
pub(super) fn report_left(site: &Arc<Site>, id: String, Remembered { name, ending }: Remembered, leases: Vec<Token>) {
    let (site, job) = (site.clone(), Arc::new(Job { id, name, ..Job::default() }));
    lock(&site.jobs.table).jobs.insert(job.id.clone(), job.clone());
    site.clone().spawn(async move {
        report(&site, &job, ending.unwrap_or_else(|| Ending::failed(code::INFRASTRUCTURE, SITE_WAS_KILLED))).await;
        leases.iter().for_each(|token| _ = site.resources.free(token));
    });
}

async fn report(site: &Site, job: &Job, ending: Ending) {
    site.memory.set_job(&job.id, Some(Remembered { name: job.name.clone(), ending: Some(ending.clone()) }));
    let Ending { code, reason } = ending;
    match &reason {
        None => tracing::info!("job {} is done", job.id),
        Some(reason) => tracing::warn!("job {} has ended: {reason}", job.id),
    }
    monitor::COUNTS.count_job(reason.is_none());
    prune::stamp(site, &job.id);
    lock(&job.progress).stage = Stage::Stopped;
    site.jobs.changed.send_replace(());

    // Before it leaves the heartbeat's list, or the server takes even a good job for lost.
    membership::report_outcome(site, &job.id, code, reason.as_deref()).await;
    site.memory.set_job(&job.id, None);
    lock(&site.jobs.table).jobs.remove(&job.id);
    site.jobs.changed.send_replace(());
}
