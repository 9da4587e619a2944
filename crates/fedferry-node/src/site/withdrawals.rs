//! Ending the jobs that may no longer run: the site has been revoked, or its operator has withdrawn an approval.

use std::convert::Infallible;
use std::time::Duration;

use fedferry_net::Cell;

use super::gate::Gate;
use super::jobs::JobTable;
use crate::proto::membership::REVOKED;

const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Runs for as long as it is polled.
pub(super) async fn keep_ending_jobs(cell: &Cell, gate: &Gate, jobs: &JobTable) -> Infallible {
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        let is_revoked = cell
            .dial_failure()
            .is_some_and(|cause| cause.contains(REVOKED));
        for job in jobs.list() {
            if is_revoked {
                jobs.abort(&job.id, &format!("the site is barred, since {REVOKED}"));
            } else if let Some(hash) = &job.approved_app
                && let Err(error) = gate.check_still_approved(hash)
            {
                jobs.abort(&job.id, &error.to_string());
            }
        }
    }
}
