//! The folders of a site's jobs, and removing those of jobs that ended long ago.

use std::convert::Infallible;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use fedferry_job::support::{files, names};
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::table::JobTable;
use crate::site::Site;
use crate::store::studies::Studies;
use crate::store::workspace::Workspace;

/// Holds the app's name, and marks a folder as a job's.
pub(crate) const MARKER: &str = "fl_app.txt";
/// What the server has said of the job.
pub(crate) const META: &str = "meta.json";
/// The hash of each file of its app, as that was deployed.
pub(super) const DEPLOYED: &str = ".fedferry-deployed.json";
/// An empty file in a job's folder, as old as the job's deploy or end. Folders without it, such as NVFlare's, are
/// never removed.
pub(crate) const STAMP: &str = ".fedferry-prune";

/// Whether there is such a job's folder, and it has no [`STAMP`].
pub(crate) fn is_to_be_kept(folder: &Path) -> Result<bool> {
    Ok(files::is_there(folder)? && !files::is_there(&folder.join(STAMP))?)
}

#[derive(Clone)]
pub(crate) struct JobFolders {
    workspace: Workspace,
    jobs: Arc<JobTable>,
    deploys: Arc<RwLock<()>>,
}

impl JobFolders {
    pub(crate) fn new(workspace: Workspace, jobs: Arc<JobTable>) -> Self {
        Self {
            workspace,
            jobs,
            deploys: Arc::default(),
        }
    }

    /// To be held while an app is being installed. Several can be at once.
    pub(crate) fn begin_deploy(&self) -> RwLockReadGuard<'_, ()> {
        self.deploys.read()
    }

    /// Waits for the deploys that are under way, and holds back others.
    pub(crate) fn pause_deploys(&self) -> RwLockWriteGuard<'_, ()> {
        self.deploys.write()
    }

    /// The folder for a job that is not running. It may be replaced or removed.
    pub(crate) fn idle(&self, job: &str) -> Result<PathBuf> {
        names::check_segment("a job's id", job)?;
        let folder = self.workspace.job(job);
        ensure!(
            folder != self.workspace.models()
                && (!files::is_there(&folder)? || folder.join(MARKER).exists()),
            "the job's id {job} is the name of something else in the kit"
        );
        ensure!(self.jobs.find(job).is_none(), "the job {job} is running");
        Ok(folder)
    }

    /// The names in the kit, some of which are jobs' ids.
    pub(super) fn names(&self) -> impl Iterator<Item = String> {
        files::entries(self.workspace.kit())
            .filter_map(|entry| entry.file_name().into_string().ok())
    }

    /// Moves the site's own models out of the job folders that have one. Those have no list of what was deployed.
    pub(crate) fn move_models_out(&self) -> Result<()> {
        let studies = Studies::of_kit(self.workspace.kit());
        let mut attempts: Vec<_> = self
            .names()
            .filter_map(|job| Some((attempt_of(&job)?, job)))
            .collect();
        attempts.sort();
        for ((study, _), job) in attempts {
            let folder = self.workspace.job(&job);
            let model = folder.join(names::MODEL);
            if folder.join(MARKER).exists() && !folder.join(DEPLOYED).exists() && model.is_file() {
                studies.note_name(&study, &files::read_text(&folder.join(MARKER))?)?;
                studies.adopt_model(&study, &model)?;
            }
        }
        Ok(())
    }

    /// Closes the folders that earlier releases and NVFlare have left open to other users.
    pub(crate) fn make_private(&self) -> Result<()> {
        for job in self.names() {
            let folder = self.workspace.job(&job);
            if folder == self.workspace.models() || folder.join(MARKER).exists() {
                files::make_private(&folder)?;
            }
        }
        Ok(())
    }

    /// Notes that the job has just ended.
    pub(super) fn stamp(&self, job: &str) {
        let stamp = File::open(self.workspace.job(job).join(STAMP));
        _ = stamp.and_then(|file| file.set_modified(SystemTime::now())); // an operator may have removed the stamp to keep the folder
    }
}

/// The study of a job of fedferry's coordinator, and the number of its attempt.
fn attempt_of(job: &str) -> Option<(String, u32)> {
    let (study, number) = job.rsplit_once('-')?;
    Some((study.into(), number.parse().ok()?))
}

const EVERY: Duration = Duration::from_hours(1);

/// Prunes now and then, for as long as it is polled.
pub(crate) async fn keep_pruning(site: &Site, folders: &JobFolders) -> Infallible {
    let keep_for = site.options.prune_after;
    loop {
        let folders = folders.clone();
        site.background
            .spawn_blocking(move || prune(&folders, keep_for));
        tokio::time::sleep(EVERY).await;
    }
}

fn prune(folders: &JobFolders, keep_for: Duration) {
    let is_old = |path: &Path| {
        let age = || path.metadata().ok()?.modified().ok()?.elapsed().ok();
        age().is_some_and(|age| age > keep_for)
    };
    for job in folders.names() {
        let _paused = folders.pause_deploys();
        if let Ok(folder) = folders.idle(&job)
            && is_old(&folder.join(STAMP))
        {
            match fs::remove_dir_all(&folder) {
                Ok(()) => tracing::info!(
                    "removed the folder of the job {job}, which is older than --prune-after"
                ),
                Err(error) => tracing::warn!("cannot remove {}: {error}", folder.display()),
            }
        }
    }
}
