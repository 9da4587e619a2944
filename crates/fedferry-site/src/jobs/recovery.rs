//! The jobs that ran when a site was killed. Their leases are in the journal, and their processes carry a mark.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use fedferry_job::proto::outcome::{ExitReport, code};
use fedferry_launch::{GRACE, end_orphans_of};
use fedferry_resource::{Allocation, GpuPool, Manager, Settings, Token};
use futures_util::future::join_all;
use tokio::time::timeout;

use super::job::RunningJob;
use super::supervisor::Supervisor;
use crate::egress;
use crate::store::saved::SavedJob;
use crate::store::workspace::Workspace;

const SITE_WAS_KILLED: &str = "the site was killed, and has ended the job on its restart";

struct LeftLease {
    job: String,
    token: Token,
}

/// Returns once none of their processes is left. The server is told as soon as it can be reached.
pub(crate) fn end_left_jobs(
    supervisor: &Supervisor,
    left: Vec<Allocation>,
) -> impl Future<Output = ()> {
    // Kept at once, so that they stay in the journal if the site is stopped meanwhile.
    let keep = |lease: Allocation| LeftLease {
        job: lease.job().into(),
        token: lease.keep(),
    };
    let leases: Vec<_> = left.into_iter().map(keep).collect();
    async move {
        let mut unreported = supervisor.saved.jobs();
        for lease in &leases {
            tracing::warn!(
                "job {} ran when this site was killed; ending what is left of it",
                lease.job
            );
            unreported.entry(lease.job.clone()).or_default();
        }
        join_all(leases.iter().map(|lease| end_orphans_of(&lease.token))).await;
        for (id, saved) in unreported {
            let tokens = leases
                .iter()
                .filter(|lease| lease.job == id)
                .map(|lease| lease.token.clone());
            report_left(supervisor.clone(), &id, saved, tokens.collect());
        }
    }
}

/// Reports a job whose processes are gone. Its leases end once the server has heard.
fn report_left(supervisor: Supervisor, id: &str, saved: SavedJob, leases: Vec<Token>) {
    let job = Arc::new(RunningJob::new(id, &saved.name, ""));
    let ending = saved
        .ending
        .unwrap_or_else(|| ExitReport::failed(code::INFRASTRUCTURE, SITE_WAS_KILLED));
    let _job = job.span().entered();
    supervisor.jobs.add_ended(&job);
    supervisor.background.clone().spawn(async move {
        let outcome = egress::bare_outcome(&supervisor.audit, &job.id, ending);
        supervisor.report(&job, outcome).await;
        for lease in &leases {
            supervisor.free(lease);
        }
    });
}

/// Ends what the dead sites of these kits have left running.
pub async fn end_orphans(kits: &[PathBuf]) {
    let leases = kits
        .iter()
        .filter_map(|kit| leases_of_dead_site(kit))
        .flatten();
    let tokens: Vec<_> = leases.map(Allocation::keep).collect();
    if timeout(3 * GRACE, join_all(tokens.iter().map(end_orphans_of)))
        .await
        .is_err()
    {
        tracing::warn!("a trainer's processes outlive SIGKILL");
    }
}

/// `None` for a site that is alive, since that has its journal locked.
fn leases_of_dead_site(kit: &Path) -> Option<Vec<Allocation>> {
    let no_resources = GpuPool::on_cards(&[], 0, 0).ok()?;
    let (_, leases) = Manager::recover(
        no_resources,
        Settings::default(),
        &Workspace::new(kit).journal(),
    )
    .ok()?;
    Some(leases)
}
