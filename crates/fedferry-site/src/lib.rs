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
mod stock;
mod store;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fedferry_job::kit::{Kit, Local, Route, expiry};
use fedferry_job::support::{files, linux};
use fedferry_launch::Launcher;
use fedferry_net::Cell;
use fedferry_resource::{Allocation, GPU, Manager};
use tokio_util::sync::CancellationToken;

use admin::gate::{self, Gate};
use admin::{Chooser, Deployer, Engine};
use jobs::supervisor::Background;
use jobs::{Counters, JobFolders, JobTable, Supervisor};
use membership::Membership;
use native::NativeRunner;
use operate::{Observer, handover};
use server::Server;
use stock::{StockRunner, Workers};
use store::saved::SavedState;
use store::workspace::{EndRequest, EndRequests, Workspace};

pub use admin::gate::approvals_of;
pub use egress::{SumRecord, SumRecords, WITHHELD};
pub use jobs::{end_orphans, keep_trainers_files};
pub use operate::{ask_status, examine};
pub use options::Options;
pub use store::audit::{Audit, AuditSummary, Entry, JobSummary};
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
    let _lock = files::lock_folder(&workspace.state(), &taken)?;
    let Some(handed_over) = stop
        .run_until_cancelled(handover::wait_for_nvflare(&workspace))
        .await
    else {
        return Ok(());
    };
    handed_over?;
    linux::adopt_orphans();
    let counters = Counters::default();
    loop {
        let (site, left) = Site::open(kit, options.clone(), counters.clone()).await?;
        if site.serve(left, &stop).await? != Some(EndRequest::Restart) || stop.is_cancelled() {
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

/// The parts of a running site. Each is handed only the others that it uses.
struct Site {
    kit: Arc<Kit>,
    local: Arc<Local>,
    options: Options,
    workspace: Workspace,
    resources: Manager,
    has_gpus: bool,
    launcher: Arc<dyn Launcher>,
    cell: Cell,
    server: Server,
    jobs: Arc<JobTable>,
    gate: Arc<Gate>,
    folders: JobFolders,
    supervisor: Supervisor,
    background: Background,
}

impl Site {
    /// Also returns the leases of the jobs that ran when the site was last killed.
    async fn open(
        kit: Kit,
        options: Options,
        counters: Counters,
    ) -> Result<(Self, Vec<Allocation>)> {
        let (local, resources) = Local::read(&kit)?;
        let settings = &local.first_policy.launcher;
        let launcher =
            fedferry_launch::try_launcher(settings, &kit.folder, &options.python).await?;
        if !settings.is_plain() {
            tracing::info!("trainers run {}", launcher.describe());
        }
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

        let background = Background::default();
        let folders = JobFolders::new(workspace.clone(), jobs.clone());
        let supervisor = Supervisor {
            jobs: jobs.clone(),
            folders: folders.clone(),
            resources: resources.clone(),
            saved,
            server: server.clone(),
            audit,
            background: background.clone(),
            counters,
        };
        let kit = Arc::new(kit);
        let site = Self {
            gate: Arc::new(Gate::new(kit.clone())),
            kit,
            local: Arc::new(local),
            options,
            workspace,
            resources,
            has_gpus,
            launcher,
            cell,
            server,
            jobs,
            folders,
            supervisor,
            background,
        };
        Ok((site, left))
    }

    /// Serves until it is told to end, and then ends its jobs and takes its leave. Returns what told it, if not `stop`.
    async fn serve(
        self,
        left: Vec<Allocation>,
        stop: &CancellationToken,
    ) -> Result<Option<EndRequest>> {
        if stop
            .run_until_cancelled(jobs::end_left_jobs(&self.supervisor, left))
            .await
            .is_none()
        {
            return Ok(None);
        }
        self.workspace.prepare()?;
        self.folders.move_models_out()?;
        self.folders.make_private()?;
        let observer = self.observer();
        let status = operate::listen_for_status(&self.workspace)?;
        let monitor = operate::listen_for_monitor(self.options.monitor, &self.workspace).await?;
        let end_requests = EndRequests::new(self.workspace.clone());
        self.serve_admin_commands(&end_requests);
        let Route {
            url,
            security,
            peer,
        } = &self.local.route;
        tracing::info!("the site {} dials {url}", self.kit.name);
        self.cell.keep_connected(url, security, peer)?;

        let membership = self.membership();
        let until_ended = async {
            let request = stop.run_until_cancelled(end_requests.next()).await;
            self.jobs.end_all().await;
            request
        };
        let certificates = [self.kit.identity.certificate().clone()];
        let request = tokio::select! {
            request = until_ended => request,
            never = membership.keep() => match never {},
            never = self.launcher.keep_watch() => match never {},
            never = expiry::keep_warning(&certificates) => match never {},
            never = gate::keep_ending_jobs(&self.cell, &self.gate, &self.jobs) => match never {},
            never = operate::serve_status(&observer, status) => match never {},
            never = operate::serve_monitor(&observer, monitor) => match never {},
            never = jobs::keep_pruning(&self.folders, self.options.prune_after, &self.background) => match never {},
        };
        membership.quit().await;
        self.cell.shutdown(SHUTDOWN_WITHIN).await;
        self.background.stop().await;
        files::discard_folder(&self.workspace.scratch());
        tracing::info!("the site {} has stopped", self.kit.name);
        Ok(request)
    }

    fn serve_admin_commands(&self, end_requests: &EndRequests) {
        let workers = Workers::serve(&self.cell, &self.jobs);
        let deployer = Arc::new(Deployer {
            kit: self.kit.clone(),
            local: self.local.clone(),
            chooser: Chooser {
                kit: self.kit.clone(),
                local: self.local.clone(),
                python: self.options.python.clone(),
                prefers_native: self.options.prefers_native,
                latest: Default::default(),
            },
            gate: self.gate.clone(),
            audit: self.supervisor.audit.clone(),
            workspace: self.workspace.clone(),
            folders: self.folders.clone(),
            resources: self.resources.clone(),
            app_limit: self.options.limits.app,
        });
        let native = NativeRunner {
            site: self.kit.name.clone(),
            kit: self.kit.folder.clone(),
            has_gpus: self.has_gpus,
            launcher: self.launcher.clone(),
            launcher_settings: self.local.first_policy.launcher.clone(),
            cell: self.cell.clone(),
            workspace: self.workspace.clone(),
            options: self.options.clone(),
        };
        let stock = StockRunner {
            kit: self.kit.clone(),
            local: self.local.clone(),
            workspace: self.workspace.clone(),
            workers: workers.clone(),
            server: self.server.clone(),
            python: self.options.python.clone(),
            log_limit: self.options.limits.log,
            start_within: self.options.start_within,
            has_gpus: self.has_gpus,
        };
        let engine = Engine {
            deployer: deployer.clone(),
            supervisor: self.supervisor.clone(),
            native,
            stock,
            sums: SumRecords::of_kit(&self.kit.folder),
        };
        let commands = admin::Commands {
            kit: self.kit.clone(),
            local: self.local.clone(),
            options: self.options.clone(),
            jobs: self.jobs.clone(),
            workspace: self.workspace.clone(),
            end_requests: end_requests.clone(),
            workers,
            deployer,
        };
        admin::serve(&self.cell, engine, commands);
    }

    fn membership(&self) -> Membership {
        Membership {
            kit: self.kit.clone(),
            local: self.local.clone(),
            python: self.options.python.clone(),
            server: self.server.clone(),
            jobs: self.jobs.clone(),
            resources: self.resources.clone(),
            background: self.background.clone(),
            instance: uuid::Uuid::new_v4().to_string(),
        }
    }

    fn observer(&self) -> Observer {
        Observer {
            kit: self.kit.clone(),
            cell: self.cell.clone(),
            counters: self.supervisor.counters.clone(),
            gate: self.gate.clone(),
            server: self.server.clone(),
            jobs: self.jobs.clone(),
            resources: self.resources.clone(),
        }
    }
}
