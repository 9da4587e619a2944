//! The site: it dials the server, obeys its admin commands, and runs its jobs.

mod admin;
mod deploy;
mod doctor;
mod handover;
mod jobs;
mod membership;
mod memory;
mod monitor;
mod native;
mod paths;
mod process;
mod prune;
mod recovery;
mod shell;
mod socket;
mod status;
mod stock;
mod strays;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, RwLock};
use std::time::Duration;

use anyhow::Result;
use fedferry_net::{Cell, Proxy};
use fedferry_resource::{Allocation, GPU, Manager};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use doctor::examine;
pub(crate) use recovery::end_orphans;
pub(crate) use status::ask as ask_status;

use crate::kit::{Kit, Local, Route};
use crate::protocol::SERVER;
use crate::{files, limits};
use jobs::Jobs;
use memory::Memory;

/// Under the kit. No job's id starts with a dot.
const STATE_FOLDER: &str = ".fedferry";
/// In the state folder: the leases.
const JOURNAL: &str = "leases";
/// In a native job's folder: what its processes printed.
const JOB_LOG: &str = "log.txt";
/// Files in the kit that ask its site to stop or to restart, as NVFlare's scripts make them.
const SHUTDOWN_FILE: &str = "shutdown.fl";
const RESTART_FILE: &str = "restart.fl";

/// What the operator said on the command line.
#[derive(Clone)]
pub(crate) struct Options {
    /// The interpreter of stock workers.
    pub(crate) python: PathBuf,
    /// How long a stock worker may take to say that it has started.
    pub(crate) start_within: Duration,
    /// Where metrics and health are served.
    pub(crate) monitor: Option<SocketAddr>,
    /// How long a job's folder outlasts the job.
    pub(crate) prune_after: Duration,
    pub(crate) use_proxy: bool,
    /// In place of the log in each native job's folder.
    pub(crate) trainer_log: Option<PathBuf>,
}

/// What every part of a running site shares.
struct Site {
    kit: Kit,
    local: Local,
    resources: Manager,
    has_gpus: bool,
    options: Options,
    cell: Cell,
    memory: Memory,
    jobs: Arc<Jobs>,
    /// Read while an app is being installed.
    deploying: RwLock<()>,
    workers: stock::Listener,
    /// Told when one of the two files above has been made.
    asked_to_end: Notify,
    tasks: TaskTracker,
    stopped: CancellationToken,
}

impl Site {
    /// Runs `work` until the site has stopped. What outlived it would keep the journal from a restart.
    fn spawn<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> JoinHandle<Option<T>> {
        self.tasks.spawn(self.stopped.clone().run_until_cancelled_owned(work))
    }

    /// For files that mean nothing once this process has ended.
    fn scratch(&self) -> PathBuf {
        self.kit.folder.join(STATE_FOLDER).join("scratch")
    }

    /// For what a later attempt of a job goes on from.
    fn partials(&self) -> PathBuf {
        self.kit.folder.join(STATE_FOLDER).join("partial")
    }

    fn job_folder(&self, job: &str) -> PathBuf {
        self.kit.folder.join(job)
    }

    fn is_connected(&self) -> bool {
        self.cell.is_connected(SERVER) && self.memory.credentials().is_some()
    }

    fn app_name(&self) -> String {
        format!("app_{}", self.kit.name)
    }

    /// Waits for a file that asks the site to end, and returns its name.
    async fn end_request(&self) -> &'static str {
        loop {
            _ = timeout(Duration::from_secs(1), self.asked_to_end.notified()).await;
            if let Some(name) =
                [SHUTDOWN_FILE, RESTART_FILE].into_iter().find(|name| self.kit.folder.join(name).exists())
            {
                return name;
            }
        }
    }
}

/// Runs until `stop` or a request to shut down. A restart reads the kit again.
pub(crate) async fn run(folder: &Path, options: Options, stop: CancellationToken) -> Result<()> {
    let mut kit = Kit::open_site(folder)?;
    let taken = format!("another site is running on the kit {}; stop it first", kit.folder.display());
    let _lock = files::lock_folder(&kit.folder.join(STATE_FOLDER), &taken)?;
    let Some(handed_over) = stop.run_until_cancelled(handover::wait_for_nvflare(&kit.folder)).await else {
        return Ok(());
    };
    handed_over?;
    crate::linux::adopt_orphans();
    while serve(open(kit, options.clone())?, &stop).await? == Some(RESTART_FILE) && !stop.is_cancelled() {
        kit = Kit::open_site(folder)?;
    }
    Ok(())
}

/// Also returns the leases of the jobs that ran when the site was last killed.
fn open(kit: Kit, options: Options) -> Result<(Arc<Site>, Vec<Allocation>)> {
    let ((local, resources), jobs) = (Local::read(&kit)?, Arc::new(Jobs::default()));
    let ((pool, settings), name) = (resources.stock()?, local.route.cell_of(&kit.name));
    let has_gpus = pool.describe().iter().any(|share| share.kind == GPU);
    let cell = (Cell::builder(&name).settings(limits::of_cell()).forward().admit(stock::admit(&name, &jobs)))
        .secure_messages(kit.trust.clone().with_common_name(&name, &kit.name))
        .proxy(if options.use_proxy { Proxy::from_env()? } else { None })
        .build()?;
    let (memory, (deploying, workers, asked_to_end, tasks, stopped)) =
        (Memory::open(&kit.folder.join(STATE_FOLDER), &kit)?, Default::default());
    cell.set_credentials(memory.credentials().unwrap_or_default());
    // Last, since a failure after it would drop the leases while their processes may still run.
    let (resources, left) = Manager::recover(pool, settings, &kit.folder.join(STATE_FOLDER).join(JOURNAL))?;
    resources.start_sweeper();
    let site = Site {
        kit,
        local,
        resources,
        has_gpus,
        options,
        cell,
        memory,
        jobs,
        deploying,
        workers,
        asked_to_end,
        tasks,
        stopped,
    };
    Ok((Arc::new(site), left))
}

/// Serves until it is told to end, and then ends its jobs and takes its leave. Returns the file that told it, if any.
async fn serve((site, left): (Arc<Site>, Vec<Allocation>), stop: &CancellationToken) -> Result<Option<&'static str>> {
    if stop.run_until_cancelled(recovery::end_left_jobs(&site, left)).await.is_none() {
        return Ok(None);
    }
    for name in [SHUTDOWN_FILE, RESTART_FILE] {
        _ = std::fs::remove_file(site.kit.folder.join(name)); // an earlier run's
    }
    files::fresh_folder(&site.scratch())?;
    files::create_private_folder(&site.partials())?;
    files::remove_abandoned(&site.partials(), |_| true);
    let (status, monitor) = (status::listen(&site)?, monitor::listen(&site).await?);
    admin::serve(&site);
    stock::hear_workers(&site);
    let Route { url, security, peer } = &site.local.route;
    tracing::info!("the site {} dials {url}", site.kit.name);
    site.cell.keep_connected(url, security, peer)?;

    let until_ended = async {
        let request = stop.run_until_cancelled(site.end_request()).await;
        request.inspect(|name| tracing::info!("stopping, as {name} asks"));
        site.jobs.end_all().await;
        request
    };
    let request = tokio::select! {
        request = until_ended => request,
        () = membership::keep(&site) => None,
        () = status::serve(&site, status) => None,
        () = monitor::serve(&site, monitor) => None,
        () = prune::keep_up(&site) => None,
    };
    membership::quit(&site).await;
    site.cell.shutdown(Duration::from_secs(2)).await;
    site.stopped.cancel();
    site.tasks.close();
    site.tasks.wait().await;
    _ = std::fs::remove_dir_all(site.scratch()); // the next start clears it otherwise
    tracing::info!("the site {} has stopped", site.kit.name);
    Ok(request)
}
