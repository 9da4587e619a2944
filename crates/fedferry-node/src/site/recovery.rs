//! The jobs that ran when the site was killed. Their leases are in the journal, and their processes carry a mark.

use std::sync::Arc;
use std::time::Duration;

use fedferry_resource::Allocation;
use futures_util::future::join_all;
use rustix::process::Signal;
use tokio::time::{Instant, sleep};

use super::process::GRACE;
use super::strays::Orphans;
use super::{Site, jobs};

/// Returns once none of their processes is left. The server is told as soon as it can be reached.
pub(super) async fn end_left_jobs(site: &Arc<Site>, left: Vec<Allocation>) {
    let end = |allocation: Allocation| async move {
        let (began, mut orphans) = (Instant::now(), Orphans::of(allocation.token()));
        tracing::warn!("job {} ran when this site was killed; ending what is left of it", allocation.job());
        while !orphans.end(if began.elapsed() < GRACE { Signal::TERM } else { Signal::KILL }) {
            sleep(Duration::from_millis(20)).await;
        }
        jobs::report_left(site, allocation);
    };
    join_all(left.into_iter().map(end)).await;
}
