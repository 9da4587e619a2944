//! The site, as the standard admin commands see it.

use std::sync::Arc;

use anyhow::Result;
use fedferry_admin::{Refusal, Start};
use fedferry_resource::Manager;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::deploy::{Deployed, Deployer};
use crate::app::Native;
use crate::kit::{Kit, KnownRevocations, SitePolicy};
use crate::proto::admin::{JobDetails, JobMeta};
use crate::site::audit::{Entry, short};
use crate::site::egress::Egress;
use crate::site::gate::refusal_of;
use crate::site::jobs::{Job, Supervisor};
use crate::site::native::NativeRunner;
use crate::site::secure::{JobTerms, Masker};
use crate::site::stock::StockRunner;
use crate::support::{hashes, names};

pub(in crate::site) struct Engine {
    pub(in crate::site) deployer: Arc<Deployer>,
    pub(in crate::site) supervisor: Supervisor,
    pub(in crate::site) native: NativeRunner,
    pub(in crate::site) stock: StockRunner,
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
        let mut job = Job::new(order.job_id, &name, &app_name);
        let how = if way.native.is_some() {
            "natively"
        } else {
            "in NVFlare's worker"
        };
        tracing::info!("{job} runs {how}: {}", way.why);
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
        let masker = match &way.native {
            Some(native) => masker_for(kit, &policy, &job.id, native, &details, files_hash)?,
            None => None,
        };
        let own_folder = match &self.native.run_output {
            Some(output) => names::site_folder_in(output, &kit.name),
            None => workspace.job(&job.id),
        };
        let egress = Egress::new(&job.id, audit, local, policy, &own_folder, masker);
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

/// `None` unless the job has secure aggregation.
fn masker_for(
    kit: &Arc<Kit>,
    policy: &SitePolicy,
    job: &str,
    native: &Native,
    details: &JobDetails,
    files_hash: String,
) -> Result<Option<Masker>> {
    let Some(secure) = native.secure_aggregation else {
        return Ok(None);
    };
    let terms = JobTerms {
        job: job.into(),
        study: details.study.clone().unwrap_or_default(),
        range: secure.as_written(details.sealed.is_range_unset).range(),
        tensors: hashes::of_bytes(serde_json::json!(native.tensors).to_string().as_bytes()),
        app: files_hash,
    };
    let mut masker = Masker::new(kit.clone(), policy.peers.clone(), terms);
    if details.has_lost_files {
        masker.take_over_earlier_apps()?;
    }
    Ok(Some(masker))
}
