//! The table of a standing server's jobs, and what everyone may see of it.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fedferry_admin::AdminMessage;
use fedferry_job::kit::KnownSites;
use fedferry_job::proto::admin::{CHANNEL, FREE_RESOURCES};
use fedferry_job::proto::analysis::LIST_DATASETS;
use fedferry_job::support::{Limits, files, first_line};
use fedferry_net::Message;
use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::{OwnedMutexGuard, Semaphore};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::audit::Audit;
use super::blobs::Blobs;
use super::person::Person;
use super::stored_job::StoredJob;
use crate::job::snapshot::Snapshot;
use crate::server::Server;
use crate::wire::{BlobId, JobId, JobRow, SiteDatasets, SiteRow};

/// A list does not wait longer for one job or site, and shows what else it knows of that.
const JOB_ANSWERS_WITHIN: Duration = Duration::from_secs(1);
const SITE_ANSWERS_WITHIN: Duration = Duration::from_secs(3);
/// To list its datasets, a site reads the start of each.
const SITE_LISTS_WITHIN: Duration = Duration::from_secs(20);
/// Opening a job reads its whole model.
const OPENED_AT_ONCE: usize = 4;
/// Checking a job holds its app in memory. Further checks wait.
const CHECKED_AT_ONCE: usize = 4;
const ERROR_OF_ANOTHER: &str = "only its owner can see the cause";

pub(super) struct Queue {
    pub(super) server: Server,
    pub(super) folder: PathBuf,
    pub(super) blobs: Blobs,
    pub(super) audit: Audit,
    pub(super) jobs: Mutex<BTreeMap<JobId, Arc<StoredJob>>>,
    /// As they are on disk.
    pub(super) known_sites: Mutex<KnownSites>,
    submitting: Mutex<BTreeMap<JobId, Arc<tokio::sync::Mutex<()>>>>,
    latest_start: AtomicU64,
    pub(super) opening: Semaphore,
    pub(super) checking: Semaphore,
    /// Cancelled when the server stops.
    pub(super) closing: CancellationToken,
    /// The jobs that run, and the changes that are under way.
    pub(super) tasks: TaskTracker,
    _lock: File,
}

impl Queue {
    /// It blocks.
    pub(super) fn open(server: Server, folder: PathBuf) -> Result<Self> {
        let taken = format!(
            "another server has the jobs in {}; stop it, or use another --jobs",
            folder.display()
        );
        let lock = files::lock_folder(&folder, &taken)?;
        let mut jobs = BTreeMap::new();
        for path in files::list(&folder)? {
            let Ok(id) = files::name_of(&path).parse::<JobId>() else {
                continue;
            };
            match StoredJob::open(id.clone(), path) {
                Ok(job) => _ = jobs.insert(id, job),
                Err(error) => {
                    tracing::error!("the job {id} is passed over, and its folder stays: {error:#}")
                }
            }
        }
        let latest_start = jobs.values().map(|job| job.record().start).max();
        let queue = Self {
            blobs: Blobs::open(&folder)?,
            audit: Audit::of_kit(&server.kit.folder, server.options.limits),
            known_sites: Mutex::new(KnownSites::read(&server.kit.folder)?),
            jobs: Mutex::new(jobs),
            submitting: Mutex::default(),
            latest_start: latest_start.unwrap_or(0).into(),
            opening: Semaphore::new(OPENED_AT_ONCE),
            checking: Semaphore::new(CHECKED_AT_ONCE),
            closing: CancellationToken::new(),
            tasks: TaskTracker::new(),
            server,
            folder,
            _lock: lock,
        };
        files::fresh_folder(&queue.drafts())?;
        queue.blobs.remove_unused();
        Ok(queue)
    }

    pub(super) fn limits(&self) -> Limits {
        self.server.options.limits
    }

    /// For folders that are not jobs yet, or no longer.
    pub(super) fn drafts(&self) -> PathBuf {
        self.folder.join(".drafts")
    }

    pub(super) fn next_start(&self) -> u64 {
        self.latest_start
            .fetch_add(1, Ordering::Relaxed)
            .saturating_add(1)
    }

    /// In the order of their latest starts.
    pub(super) fn all(&self) -> Vec<Arc<StoredJob>> {
        let mut jobs: Vec<_> = self.jobs.lock().values().cloned().collect();
        jobs.sort_by_cached_key(|job| job.record().start);
        jobs
    }

    /// Fails unless `person` may read and change it.
    pub(super) fn find(&self, id: &JobId, person: &Person) -> Result<Arc<StoredJob>> {
        let job = self.jobs.lock().get(id).cloned();
        let job =
            job.with_context(|| format!("there is no job {id}; `fedferry jobs` lists them"))?;
        ensure!(
            person.may_manage(&job),
            "the job {id} belongs to {}; only its owner and the server's own kit can read or change it",
            job.record().owner
        );
        Ok(job)
    }

    /// The inputs of an owner's jobs, with their sizes.
    pub(super) fn files_of(&self, owner: &str) -> BTreeMap<BlobId, u64> {
        let jobs = self.jobs.lock();
        let owned = jobs.values().filter(|job| job.is_of(owner));
        owned
            .flat_map(|job| job.usage.lock().shared.clone())
            .collect()
    }

    /// The bytes of an owner's jobs, with these `further` files. One that several jobs share counts once.
    pub(super) fn bytes_of(&self, owner: &str, mut further: BTreeMap<BlobId, u64>) -> u64 {
        further.extend(self.files_of(owner));
        let jobs = self.jobs.lock();
        let owned = jobs.values().filter(|job| job.is_of(owner));
        let own = owned.map(|job| job.usage.lock().own).sum();
        further.into_values().fold(own, u64::saturating_add)
    }

    /// Held while a job with this id is being submitted.
    pub(super) async fn lock_submission(&self, id: &JobId) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.submitting.lock();
            locks.retain(|_, lock| Arc::strong_count(lock) > 1);
            locks.entry(id.clone()).or_default().clone()
        };
        lock.lock_owned().await
    }

    pub(super) async fn rows(&self, person: &Person) -> Vec<JobRow> {
        let jobs = self.all();
        join_all(jobs.iter().map(async |job| describe(job, person).await.0)).await
    }

    pub(super) fn sites_now(&self) -> KnownSites {
        let mut known = self.known_sites.lock().clone();
        self.server.sites.update(&mut known);
        known
    }

    pub(super) async fn sites(&self) -> Vec<SiteRow> {
        let present = &self.server.sites.present();
        let row = |(name, version): (String, Option<String>)| async move {
            SiteRow {
                free: self
                    .ask_site(
                        &name,
                        AdminMessage::new(FREE_RESOURCES, ()),
                        SITE_ANSWERS_WITHIN,
                    )
                    .await
                    .ok(),
                connected: present.contains(&name),
                name,
                version,
            }
        };
        join_all(self.sites_now().sites.into_iter().map(row)).await
    }

    pub(super) async fn datasets(&self) -> Vec<SiteDatasets> {
        let row = |name: String| async move {
            let answer = self
                .ask_site(
                    &name,
                    AdminMessage::new(LIST_DATASETS, ()),
                    SITE_LISTS_WITHIN,
                )
                .await;
            SiteDatasets {
                name,
                error: answer.as_ref().err().map(|it| first_line(&it.to_string())),
                datasets: answer.ok(),
            }
        };
        join_all(self.sites_now().sites.into_keys().map(row)).await
    }

    /// Gives a site a command whose reply is JSON.
    pub(super) async fn ask_site<T: DeserializeOwned>(
        &self,
        site: &str,
        command: AdminMessage,
        limit: Duration,
    ) -> Result<T> {
        let cell = &self.server.cell;
        ensure!(cell.is_connected(site), "it is not connected");
        let ask = async {
            let command = Message::new(command);
            let reply = cell.request(site, CHANNEL, CHANNEL, command, limit).await?;
            anyhow::Ok(AdminMessage::try_from(&reply.body.value().await?)?)
        };
        let reply = timeout(limit, ask).await.context("it does not answer")??;
        reply.refusal().map_or(Ok(()), Err)?;
        Ok(serde_json::from_str(
            reply.body.as_str().unwrap_or_default(),
        )?)
    }

    /// Ends the jobs' present attempts.
    pub(super) async fn close(&self) {
        self.closing.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

/// The job as `person` may see it, and the snapshot of one that runs.
pub(super) async fn describe(job: &StoredJob, person: &Person) -> (JobRow, Option<Snapshot>) {
    let mut snapshot = None;
    if let Some(live) = job.live() {
        snapshot = timeout(JOB_ANSWERS_WITHIN, live.inbox.snapshot())
            .await
            .ok()
            .flatten();
    }
    let record = job.record();
    let may_manage = person.may_manage(job);
    let open = snapshot.as_ref().filter(|_| !record.state.has_ended());
    let row = JobRow {
        id: job.id.clone(),
        name: record.name,
        owner: record.owner,
        state: record.state,
        rounds_done: snapshot
            .as_ref()
            .map_or(0, |it| it.rounds_done)
            .max(record.rounds_done),
        rounds: record.rounds,
        waiting: open.and_then(|it| it.waiting(may_manage)),
        error: record.error.map(|cause| {
            if may_manage {
                cause
            } else {
                ERROR_OF_ANOTHER.into()
            }
        }),
    };
    (row, snapshot)
}
