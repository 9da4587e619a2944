//! Removing the folders of jobs that ended long ago.

use std::convert::Infallible;
use std::fs;
use std::path::Path;
use std::time::Duration;

use super::background::Background;
use super::folders::{JobFolders, STAMP};

const EVERY: Duration = Duration::from_hours(1);

/// Prunes now and then, for as long as it is polled.
pub(crate) async fn keep_pruning(
    folders: &JobFolders,
    keep_for: Duration,
    background: &Background,
) -> Infallible {
    loop {
        let folders = folders.clone();
        background.spawn_blocking(move || prune(&folders, keep_for));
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
