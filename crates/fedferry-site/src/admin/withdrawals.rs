//! Ending the jobs that may no longer run: the site has been revoked, or its operator has withdrawn an approval.

use std::convert::Infallible;
use std::time::Duration;

use fedferry_net::{Cell, DialFailure};

use super::gate::Gate;
use crate::jobs::JobTable;

const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Runs for as long as it is polled.
pub(crate) async fn keep_ending_jobs(cell: &Cell, gate: &Gate, jobs: &JobTable) -> Infallible {
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        let failure = cell.dial_failure();
        let barred = failure.as_ref().and_then(DialFailure::certificate_refusal);
        for job in jobs.list() {
            if let Some(reason) = barred {
                jobs.abort(&job.id, reason);
            } else if let Some(hash) = &job.approved_app
                && let Err(error) = gate.check_still_approved(hash)
            {
                jobs.abort(&job.id, &error.to_string());
            }
        }
    }
}
