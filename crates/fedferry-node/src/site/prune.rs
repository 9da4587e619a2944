//! Removing the folders of jobs that ended long ago.

use std::fs::{self, File};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::{Site, deploy};

/// An empty file in a job's folder, as old as the job's deploy or end. Folders without it, such as NVFlare's, stay.
pub(super) const STAMP: &str = ".fedferry-prune";
const EVERY: Duration = Duration::from_hours(1);

/// Notes that the job has just ended, unless someone has taken its stamp away.
pub(super) fn stamp(site: &Site, job: &str) {
    _ = File::open(site.job_folder(job).join(STAMP)).and_then(|file| file.set_modified(SystemTime::now()));
}

/// Prunes now and then, for as long as it is polled.
pub(super) async fn keep_up(site: &Arc<Site>) {
    loop {
        let site = site.clone();
        _ = site.tasks.clone().spawn_blocking(move || prune(&site)).await;
        tokio::time::sleep(EVERY).await;
    }
}

fn prune(site: &Site) {
    let entries = site.kit.folder.read_dir().into_iter().flatten().flatten();
    for job in entries.filter_map(|entry| entry.file_name().into_string().ok()) {
        let _no_deploy = site.deploying.write();
        let Ok(folder) = deploy::idle_folder(site, &job) else { continue };
        let age = || folder.join(STAMP).metadata().ok()?.modified().ok()?.elapsed().ok();
        if age().is_some_and(|age| age > site.options.prune_after) {
            match fs::remove_dir_all(&folder) {
                Ok(()) => tracing::info!("removed the folder of the job {job}, which is older than --prune-after"),
                Err(error) => tracing::warn!("cannot remove {}: {error}", folder.display()),
            }
        }
    }
}
