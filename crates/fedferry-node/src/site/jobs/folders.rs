//! The folders of a site's jobs.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Result, ensure};
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::table::JobTable;
use crate::site::workspace::Workspace;
use crate::support::{files, names};

/// Holds the app's name, and marks a folder as a job's.
pub(in crate::site) const MARKER: &str = "fl_app.txt";
/// That of a job with local tensors.
pub(in crate::site) const FINAL_MODEL: &str = "model.safetensors";
/// An empty file in a job's folder, as old as the job's deploy or end. Folders without it, such as NVFlare's, are
/// never pruned.
pub(in crate::site) const STAMP: &str = ".fedferry-prune";

#[derive(Clone)]
pub(in crate::site) struct JobFolders {
    workspace: Workspace,
    jobs: Arc<JobTable>,
    deploys: Arc<RwLock<()>>,
}

impl JobFolders {
    pub(in crate::site) fn new(workspace: Workspace, jobs: Arc<JobTable>) -> Self {
        Self {
            workspace,
            jobs,
            deploys: Arc::default(),
        }
    }

    /// To be held while an app is being installed. Several can be at once.
    pub(in crate::site) fn begin_deploy(&self) -> RwLockReadGuard<'_, ()> {
        self.deploys.read()
    }

    /// Waits for the deploys that are under way, and holds back others.
    pub(in crate::site) fn pause_deploys(&self) -> RwLockWriteGuard<'_, ()> {
        self.deploys.write()
    }

    /// The folder for a job that is not running. It may be replaced or removed.
    pub(in crate::site) fn idle(&self, job: &str) -> Result<PathBuf> {
        names::check_segment("a job's id", job)?;
        let folder = self.workspace.job(job);
        ensure!(
            !folder.exists() || folder.join(MARKER).exists(),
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

    /// The folders in which jobs have kept local tensors, or none while any job runs.
    pub(super) fn idle_local_tensors(&self) -> Vec<PathBuf> {
        let folders = files::entries(&self.workspace.local_tensors()).map(|entry| entry.path());
        if self.jobs.list().is_empty() {
            folders.collect()
        } else {
            Vec::new()
        }
    }

    /// Notes that the job has just ended.
    pub(super) fn stamp(&self, job: &str) {
        let stamp = File::open(self.workspace.job(job).join(STAMP));
        _ = stamp.and_then(|file| file.set_modified(SystemTime::now())); // an operator may have removed the stamp to keep the folder
    }
}
