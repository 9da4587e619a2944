//! The site, as the standard admin commands see it.

use std::sync::Arc;

use anyhow::Result;
use fedferry_admin::{Refusal, Start};
use fedferry_job::kit::KnownRevocations;
use fedferry_job::proto::admin::{JobDetails, JobMeta};
use fedferry_job::support::{hashes, names};
use fedferry_resource::Manager;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::deploy::{Deployed, Deployer};
use super::gate::refusal_of;
use crate::egress::{Egress, Packing, SecureJob, SumRecords};
use crate::jobs::{RunningJob, Supervisor};
use crate::native::NativeRunner;
use crate::stock::StockRunner;
use crate::store::audit::{Entry, short};

pub(crate) struct Engine {
    pub(crate) deployer: Arc<Deployer>,
    pub(crate) supervisor: Supervisor,
    pub(crate) native: NativeRunner,
    pub(crate) stock: StockRunner,
    pub(crate) sums: SumRecords,
}

impl fedferry_admin::Engine<Refusal> for Engine {
    fn resources(&self) -> &Manager {
        &self.supervisor.resources
    }

    fn start_job(&self, order: Start<'_>) -> Result<(), Refusal> {
        self.start(order).map_err(refusal_of)
    }

    fn abort_job(&self, id: &str) -> bool {
        self.supervisor.jobs.abort(id, "the server aborted it")
    }
}

impl Engine {
    fn start(&self, order: Start<'_>) -> Result<()> {
        let meta = JobMeta::decode(order.job_meta);
        let name = meta.name().unwrap_or(order.job_id).to_owned();
        let details = JobDetails::decode(order.job_meta);
        let Deployed {
            app,
            app_name,
            hash,
            files_hash,
            way,
            policy,
        } = self.deployer.confirm(order.job_id, meta, &details)?;
        let mut job = RunningJob::new(order.job_id, &name, &app_name);
        let how = if way.native.is_some() {
            "natively"
        } else {
            "in NVFlare's worker"
        };
        tracing::info!("{job} runs {how}: {}", way.why);
        job.counters = self.supervisor.counters.clone();
        job.meters = self.native.options.meters.clone();
        job.why = Some(way.why);
        job.approved_app = policy.needs_approval().then(|| hash.clone());
        job.worker = way.native.is_none().then(watch::Sender::default);
        let job = Arc::new(job);
        let entry = Entry::Start {
            job: job.id.clone(),
            name: short(&name),
            hash,
            way: job.way().unwrap_or_default().into(),
            policy: Some(&policy.text)
                .filter(|text| !text.is_empty())
                .map(|text| hashes::of_bytes(text.as_bytes())),
        };
        let Deployer {
            kit,
            audit,
            local,
            workspace,
            ..
        } = &*self.deployer;
        // In every job, so that a server cannot hide a revocation later by leaving out its list.
        KnownRevocations::of_kit(kit).learn(details.revoked.as_deref())?;
        let packing = match &way.native {
            Some(native) => {
                let secure = SecureJob {
                    id: &job.id,
                    details: &details,
                    files_hash,
                    kit,
                    policy: &policy,
                    sums: &self.sums,
                };
                Packing::of(native, secure)?
            }
            None => Packing::Exact,
        };
        let own_folder = match &self.native.options.run_output {
            Some(output) => names::site_folder_in(output, &kit.name),
            None => workspace.job(&job.id),
        };
        let egress = Egress::new(&job.id, audit, local, policy, &own_folder, packing);
        if let Some(native) = way.native {
            self.supervisor
                .start(&job, order, &entry, egress.clone(), |order| {
                    self.native.start(&job, &app, native, order, egress)
                })
        } else {
            let parent = Handle::current().block_on(self.stock.listen())?;
            self.supervisor.start(&job, order, &entry, egress, |order| {
                self.stock.start(&job, &app, &parent, order)
            })
        }
    }
}
