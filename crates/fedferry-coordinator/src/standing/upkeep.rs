//! What a standing server looks after by itself: its disk, its list of sites, and jobs that may no longer run.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fedferry_job::support::{blocking, size};
use tokio::time::sleep;

use super::queue::Queue;
use crate::wire::JobState;

const LOOK_EVERY: Duration = Duration::from_secs(1);
const LOOKS_IN_AN_HOUR: u32 = 3600;
/// The disk is nearly full with less than this free, or than a twentieth of its size.
const RESERVE: u64 = 1 << 30;
/// A job is then ended if at its pace it would take the rest within this many looks.
const LOOKS_AHEAD: u64 = 60;

pub(super) struct Disk {
    pub(super) free: u64,
    pub(super) is_nearly_full: bool,
}

impl Disk {
    /// `None` where the file system reports no size.
    pub(super) fn of(folder: &Path) -> Option<Self> {
        let disk = rustix::fs::statvfs(folder)
            .ok()
            .filter(|it| it.f_blocks > 0)?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        let reserve = RESERVE.min(disk.f_blocks.saturating_mul(disk.f_frsize) / 20);
        Some(Self {
            free,
            is_nearly_full: free < reserve,
        })
    }
}

/// Runs for as long as it is polled.
pub(super) async fn keep_up(queue: &Arc<Queue>) -> Infallible {
    let mut looks = 0;
    loop {
        sleep(LOOK_EVERY).await;
        let (queue, is_hourly) = (queue.clone(), looks == 0);
        looks = (looks + 1) % LOOKS_IN_AN_HOUR;
        let look = move || {
            if is_hourly {
                queue.blobs.remove_abandoned_uploads();
                queue.blobs.remove_unused();
            }
            end_barred_jobs(&queue);
            end_jobs_that_fill_the_disk(&queue);
            save_sites(&queue)
        };
        if let Err(error) = blocking(look).await {
            tracing::error!("{error:#}");
        }
    }
}

fn end_barred_jobs(queue: &Queue) {
    for job in queue.all() {
        if let Some(live) = job.live()
            && let Err(cause) = queue.check_may_run(&job, &live)
        {
            live.inbox.stop(cause);
        }
    }
}

/// Ends a job that keeps growing past its owner's limit, or that would leave others no room. Its rounds are kept.
fn end_jobs_that_fill_the_disk(queue: &Queue) {
    let mut running = queue.all();
    running.retain(|job| job.record().state == JobState::Running);
    let grown: Vec<_> = running.iter().map(|job| (job, job.measure())).collect();
    let disk = Disk::of(&queue.folder).filter(|disk| disk.is_nearly_full);
    for (job, growth) in grown.into_iter().filter(|(_, growth)| *growth > 0) {
        let (Some(live), owner) = (job.live(), job.record().owner) else {
            continue;
        };
        if let Err(cause) = queue.check_disk(&owner, queue.bytes_of(&owner, BTreeMap::new())) {
            live.inbox.stop(cause);
        } else if let Some(Disk { free, .. }) = disk
            && growth.saturating_mul(LOOKS_AHEAD) > free
        {
            live.inbox.stop(format!(
                "the server's disk has only {} left, which this job would fill; ask its operator to make room",
                size(free)
            ));
        }
    }
}

fn save_sites(queue: &Queue) -> Result<()> {
    let now = queue.sites_now();
    // A failure is tried again at the next change, and so is not logged each second.
    if std::mem::replace(&mut *queue.known_sites.lock(), now.clone()) == now {
        return Ok(());
    }
    now.save(&queue.server.kit.folder)
}
