//! The site: it dials the server, obeys its admin commands, and runs its jobs. This file wires its parts together, and
//! `egress` is the way out for all that a job produces.
//!
//! It is a part of the program, and promises no interface to other programs.
#![allow(
    missing_docs,
    clippy::exhaustive_enums,
    clippy::exhaustive_structs,
    reason = "only the program uses it"
)]

mod admin;
mod egress;
mod jobs;
mod membership;
mod native;
mod operate;
mod options;
mod server;
mod site;
mod stock;
mod store;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fedferry_job::kit::{Kit, Local, expiry};
use fedferry_job::support::{files, linux};
use fedferry_net::Cell;
use fedferry_resource::{Allocation, GPU, Manager};
use tokio_util::sync::CancellationToken;

use admin::gate::{self, Gate};
use jobs::{JobFolders, JobTable, Supervisor};
use membership::Membership;
use operate::{Observer, handover};
use server::Server;
use site::{Background, Counters, Site};
use store::saved::SavedState;
use store::workspace::{EndRequest, EndRequests, Workspace};

pub use admin::gate::approvals_of;
pub use egress::{OtherSum, SumRecord, SumRecords, WITHHELD};
pub use jobs::{end_orphans, keep_trainers_files};
pub use operate::{ask_status, examine};
pub use options::Options;
pub use store::audit::{AUDIT_FILE, Audit, AuditSummary, Entry, JobSummary};
pub use store::ledgers::Ledgers;
pub use store::studies::{KeptStudy, Studies};

const SHUTDOWN_WITHIN: Duration = Duration::from_secs(2);

/// Runs until `stop` or a request to shut down. A restart reads the kit again.
pub async fn run(folder: &Path, options: Options, stop: CancellationToken) -> Result<()> {
    let mut kit = Kit::open_site(folder)?;
    let workspace = Workspace::new(&kit.folder);
    let taken = format!(
        "another site is running on the kit {}; stop it first",
        kit.folder.display()
    );
    if workspace.has(EndRequest::Shutdown) {
        // `stop_fl.sh` returns before the site that it stops has ended.
        stop.run_until_cancelled(until_stopped(&kit.folder)).await;
    }
    let _lock = files::lock_folder(&workspace.state(), &taken)?;
    let Some(handed_over) = stop
        .run_until_cancelled(handover::wait_for_nvflare(&workspace))
        .await
    else {
        return Ok(());
    };
    handed_over?;
    let is_of_nvflare = !kit.federation.is_fedferry();
    let _claim = is_of_nvflare
        .then(|| handover::Claim::on(&kit.folder))
        .transpose()?;
    linux::adopt_orphans();
    let counters = Counters::default();
    loop {
        let (supervisor, left) = open(kit, options.clone(), counters.clone()).await?;
        let request = serve(supervisor, left, &stop).await?;
        if request != Some(EndRequest::Restart) || stop.is_cancelled() {
            return Ok(());
        }
        kit = Kit::open_site(folder)?;
    }
}

/// Returns once no site runs on a kit.
pub async fn until_stopped(kit: &Path) {
    while files::is_locked(&Workspace::new(kit).state()) {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// Also returns the leases of the jobs that ran when the site was last killed.
async fn open(
    kit: Kit,
    options: Options,
    counters: Counters,
) -> Result<(Supervisor, Vec<Allocation>)> {
    let (local, resources) = Local::read(&kit)?;
    let settings = &local.first_policy.launcher;
    let launcher = fedferry_launch::try_launcher(settings, &kit.folder, &options.python).await?;
    if !settings.is_plain() {
        tracing::info!("trainers run {}", launcher.describe());
    }
    let images = fedferry_launch::Images::of(settings);
    let inventory = resources.inventory()?;
    let has_gpus = inventory
        .pool
        .describe()
        .iter()
        .any(|share| share.kind == GPU);
    let workspace = Workspace::new(&kit.folder);
    let audit = Audit::of_kit(&kit.folder, options.limits);
    audit.record(&Entry::SiteStart {
        version: env!("CARGO_PKG_VERSION").into(),
    })?;
    let jobs = Arc::new(JobTable::default());
    let name = local.route.cell_of(&kit.name);
    let cell = Cell::builder(&name)
        .settings(options.limits.of_cell())
        .forward()
        .admit(stock::admit_workers(&name, &jobs))
        .secure_messages(kit.trust.clone().with_common_name(&name, &kit.name))
        .proxy(if options.use_proxy {
            kit.federation.proxy_for(&local.route.url)?
        } else {
            None
        })
        .build()?;
    let saved = Arc::new(SavedState::open(&workspace, &kit)?);
    let server = Server::new(cell.clone(), &kit, saved.clone());
    // Last, since a failure after it would drop the leases while their processes may still run.
    let (resources, left) =
        Manager::recover(inventory.pool, inventory.settings, &workspace.journal())?;
    resources.start_sweeper();

    let folders = JobFolders::new(workspace.clone(), jobs.clone());
    let site = Arc::new(Site {
        kit: Arc::new(kit),
        local,
        options,
        workspace,
        saved,
        audit,
        resources,
        has_gpus,
        launcher,
        images,
        cell,
        server,
        background: Background::default(),
        counters,
    });
    let supervisor = Supervisor {
        site,
        jobs,
        folders,
    };
    Ok((supervisor, left))
}

/// Serves until it is told to end, and then ends its jobs and takes its leave. Returns what told it, if not `stop`.
async fn serve(
    supervisor: Supervisor,
    left: Vec<Allocation>,
    stop: &CancellationToken,
) -> Result<Option<EndRequest>> {
    let Supervisor {
        site,
        jobs,
        folders,
    } = &supervisor;
    let left_ended = jobs::end_left_jobs(&supervisor, left);
    if stop.run_until_cancelled(left_ended).await.is_none() {
        return Ok(None);
    }
    site.workspace.prepare()?;
    folders.move_models_out()?;
    folders.make_private()?;
    let gate = Arc::new(Gate::new(
        site.kit.clone(),
        site.options.run_output.is_some(),
    ));
    let observer = Observer {
        site,
        jobs,
        gate: &gate,
    };
    let status = operate::listen_for_status(&site.workspace)?;
    let monitor = operate::listen_for_monitor(site).await?;
    let end_requests = EndRequests::new(site.workspace.clone());
    admin::serve(supervisor.clone(), gate.clone(), end_requests.clone());
    let route = &site.local.route;
    tracing::info!("the site {} dials {}", site.kit.name, route.url);
    site.cell
        .keep_connected(&route.url, &route.security, &route.peer)?;

    let membership = Membership::new(site, jobs);
    let until_ended = async {
        let request = stop.run_until_cancelled(end_requests.next()).await;
        jobs.end_all().await;
        request
    };
    let certificates = [site.kit.identity.certificate().clone()];
    let request = tokio::select! {
        request = until_ended => request,
        never = membership.keep() => match never {},
        never = site.launcher.keep_watch() => match never {},
        never = expiry::keep_warning(&certificates) => match never {},
        never = gate::keep_ending_jobs(&site.cell, &gate, jobs) => match never {},
        never = operate::serve_status(&observer, status) => match never {},
        never = operate::serve_monitor(&observer, monitor) => match never {},
        never = jobs::keep_pruning(site, folders) => match never {},
    };
    membership.quit().await;
    site.cell.shutdown(SHUTDOWN_WITHIN).await;
    site.background.stop().await;
    files::discard_folder(&site.workspace.scratch());
    tracing::info!("the site {} has stopped", site.kit.name);
    Ok(request)
}
