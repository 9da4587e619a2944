//! What a standing server looks after by itself: its disk, its memory, its list of sites, and jobs that may no longer run.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fedferry_job::support::{blocking, linux, size};
use fedferry_net::Buffer;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::disk::Disk;
use super::queue::Queue;
use crate::wire::JobState;

const LOOK_EVERY: Duration = Duration::from_secs(1);
const LOOKS_IN_AN_HOUR: u32 = 3600;
/// Once the disk is nearly full, a job is ended if at its pace it would take the rest within this many looks.
const LOOKS_AHEAD: u64 = 60;

/// Runs for as long as it is polled.
pub(super) async fn keep_up(queue: &Arc<Queue>) -> Infallible {
    let mut looks = 0;
    let guard = Arc::<Mutex<DiskGuard>>::default();
    loop {
        sleep(LOOK_EVERY).await;
        let (queue, guard, is_hourly) = (queue.clone(), guard.clone(), looks == 0);
        looks = (looks + 1) % LOOKS_IN_AN_HOUR;
        let look = move || {
            if is_hourly {
                queue.blobs.remove_abandoned_uploads();
                queue.blobs.remove_unused();
            }
            end_barred_jobs(&queue);
            guard.lock().look(&queue);
            release_memory_if_idle(&queue);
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

/// Ends the jobs that outgrow their owner's limit, or would leave others no room. Their rounds are kept.
#[derive(Default)]
struct DiskGuard {
    /// By owner who is past her limit: how far her other jobs may go, now that the one which took her there is ended.
    leeway: HashMap<String, u64>,
}

impl DiskGuard {
    fn look(&mut self, queue: &Queue) {
        let mut running = queue.all();
        // A workflow's script can write models before its job has any resources.
        running.retain(|job| {
            job.record().state == JobState::Running || job.live().is_some_and(|it| it.has_workflow)
        });
        let mut grown: Vec<_> = running.iter().map(|job| (job.measure(), job)).collect();
        grown.retain(|(growth, _)| *growth > 0);
        grown.sort_by_key(|(growth, _)| Reverse(*growth));
        let most = queue.limits().disk;
        self.leeway
            .retain(|owner, _| queue.bytes_of(owner, BTreeMap::new()) > most);
        let disk = Disk::of(&queue.folder).filter(|disk| !disk.has_room_for(0));

        for (growth, job) in grown {
            let (Some(live), owner) = (job.live(), job.record().owner) else {
                continue;
            };
            let bytes = queue.bytes_of(&owner, BTreeMap::new());
            if let Err(cause) = queue.check_disk(&owner, bytes)
                && self.leeway.get(&owner).is_none_or(|leeway| bytes > *leeway)
            {
                self.leeway
                    .entry(owner)
                    .or_insert(bytes.saturating_add(most / 2));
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
}

/// What is kept for the speed of the next transfer is not worth keeping for the days between two jobs.
fn release_memory_if_idle(queue: &Queue) {
    let jobs = queue.all();
    let is_any_running = jobs
        .iter()
        .any(|job| job.record().state == JobState::Running);
    if !is_any_running {
        Buffer::release_spare_memory();
        linux::release_free_memory();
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
