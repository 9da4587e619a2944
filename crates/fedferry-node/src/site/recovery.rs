//! The jobs that ran when a site was killed. Their leases are in the journal, and their processes carry a mark.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use fedferry_resource::{Allocation, GpuPool, Manager, Settings, Token};
use futures_util::future::join_all;
use rustix::process::Signal;
use tokio::time::{Instant, sleep, timeout};

use super::process::GRACE;
use super::strays::Orphans;
use super::{JOURNAL, STATE_FOLDER, Site, jobs};

/// Returns once none of their processes is left. The server is told as soon as it can be reached.
pub(super) fn end_left_jobs(site: &Arc<Site>, left: Vec<Allocation>) -> impl Future<Output = ()> {
    // Kept at once, so that they stay in the journal if the site is stopped meanwhile.
    let leases: Vec<_> = left.into_iter().map(|lease| (lease.job().to_owned(), lease.keep())).collect();
    async move {
        let mut remembered = site.memory.jobs();
        for (job, _) in &leases {
            tracing::warn!("job {job} ran when this site was killed; ending what is left of it");
            remembered.entry(job.clone()).or_default();
        }
        join_all(leases.iter().map(|(_, token)| end_processes(token))).await;
        for (id, job) in remembered {
            let tokens = leases.iter().filter(|(job, _)| *job == id).map(|(_, token)| token.clone()).collect();
            jobs::report_left(site, id, job, tokens);
        }
    }
}

async fn end_processes(lease: &Token) {
    let (began, mut orphans) = (Instant::now(), Orphans::of(lease));
    while !orphans.end(if began.elapsed() < GRACE { Signal::TERM } else { Signal::KILL }) {
        sleep(Duration::from_millis(20)).await;
    }
}

/// Ends what the dead sites of the kits in `folder` have left running. A site that is alive has its journal locked.
pub(crate) async fn end_orphans(folder: &Path) {
    let leases = folder.read_dir().into_iter().flatten().flatten().filter_map(|kit| {
        let (none, journal) = (GpuPool::on_cards(&[], 0, 0).ok()?, kit.path().join(STATE_FOLDER).join(JOURNAL));
        Some(Manager::recover(none, Settings::default(), &journal).ok()?.1)
    });
    let tokens: Vec<_> = leases.flatten().map(Allocation::keep).collect();
    _ = timeout(3 * GRACE, join_all(tokens.iter().map(end_processes))).await;
}
