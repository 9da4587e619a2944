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

/// Returns once none of their processes is left. The server is told as soon as it can be reached.
pub(crate) fn end_left_jobs(
    supervisor: &Supervisor,
    left: Vec<Allocation>,
) -> impl Future<Output = ()> {
    // Kept at once, so that they stay in the journal if the site is stopped meanwhile.
    let keep = |lease: Allocation| (lease.job().to_owned(), lease.keep());
    let leases: Vec<_> = left.into_iter().map(keep).collect();
    async move {
        let mut unreported = supervisor.site.saved.jobs();
        for (job, _) in &leases {
            tracing::warn!("job {job} ran when this site was killed; ending what is left of it");
            unreported.entry(job.clone()).or_default();
        }
        join_all(leases.iter().map(|(_, token)| end_orphans_of(token))).await;
        for (id, saved) in unreported {
            let its_leases = leases.iter().filter(|(job, _)| *job == id);
            let tokens = its_leases.map(|(_, token)| token.clone()).collect();
            report_left(supervisor.clone(), &id, saved, tokens);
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
    supervisor.site.clone().background.spawn(async move {
        let outcome = egress::bare_outcome(&supervisor.site.audit, &job.id, ending);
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
    let journal = Workspace::new(kit).journal();
    let (_, leases) = Manager::recover(no_resources, Settings::default(), &journal).ok()?;
    Some(leases)
}
