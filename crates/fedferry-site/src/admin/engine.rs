//! The site, as the admin commands see it.

use std::sync::Arc;

use anyhow::Result;
use fedferry_admin::{Refusal, Start};
use fedferry_job::app::Native;
use fedferry_job::datasets::Datasets;
use fedferry_job::kit::KnownRevocations;
use fedferry_job::proto::admin::{JobDetails, JobMeta};
use fedferry_job::support::{hashes, names};
use fedferry_resource::Manager;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::deploy::Deployer;
use super::gate::{Gate, refusal_of};
use super::on_record::CommandRecord;
use crate::egress::{Egress, Packing, Privacy, SecureJob, SumRecords};
use crate::jobs::{RunningJob, Supervisor};
use crate::native;
use crate::site::Site;
use crate::stock::{self, Workers};
use crate::store::audit::{Entry, RecordedImage, short};
use crate::store::workspace::EndRequests;

pub(super) struct Engine {
    pub(super) site: Arc<Site>,
    pub(super) supervisor: Supervisor,
    pub(super) deployer: Deployer,
    pub(super) workers: Workers,
    pub(super) end_requests: EndRequests,
    pub(super) record: CommandRecord,
    sums: SumRecords,
}

impl fedferry_admin::Engine<Refusal> for Engine {
    fn resources(&self) -> &Manager {
        &self.site.resources
    }

    fn start_job(&self, order: Start<'_>) -> Result<(), Refusal> {
        self.start(order).map_err(refusal_of)
    }

    fn abort_job(&self, id: &str) -> bool {
        self.supervisor.jobs.abort(id, "the server aborted it")
    }
}

impl Engine {
    pub(super) fn new(supervisor: Supervisor, gate: Arc<Gate>, end_requests: EndRequests) -> Self {
        let site = supervisor.site.clone();
        Self {
            deployer: Deployer::new(&supervisor, gate),
            workers: Workers::serve(&site.cell, &supervisor.jobs),
            record: CommandRecord::new(site.audit.clone()),
            sums: SumRecords::of_kit(&site.kit.folder),
            site,
            supervisor,
            end_requests,
        }
    }

    /// An analysis has limits of its own, and is outside any budget.
    fn privacy(&self, job: &str, native: Option<&Native>) -> Result<Privacy> {
        let site = &self.site;
        let trained = native.filter(|it| it.analysis.is_none());
        let listed = trained.map_or(&[][..], |it| &it.datasets);
        let datasets = match listed {
            [] => Datasets::default(),
            _ => Datasets::read_for_command(&site.kit.folder)?,
        };
        Privacy::new(job, &site.audit, listed, &datasets, &site.ledgers())
    }

    fn start(&self, order: Start<'_>) -> Result<()> {
        let site = &self.site;
        let meta = JobMeta::decode(order.job_meta);
        let name = meta.name().unwrap_or(order.job_id).to_owned();
        let details = JobDetails::decode(order.job_meta);
        let deployed = self.deployer.confirm(order.job_id, meta, &details)?;
        let (app, way, policy) = (deployed.app, deployed.way, deployed.policy);
        let mut job = RunningJob::new(order.job_id, &name, &deployed.app_name);
        let how = if way.native.is_some() {
            "natively"
        } else {
            "in NVFlare's worker"
        };
        tracing::info!("{job} runs {how}: {}", way.why);
        job.counters = site.counters.clone();
        job.meters = site.options.meters.clone();
        job.why = Some(way.why);
        job.approved_app = deployed.needs_approval.then(|| deployed.hash.clone());
        job.worker = way.native.is_none().then(watch::Sender::default);
        let job = Arc::new(job);
        let native = way.native.as_ref();
        let software = deployed.software;
        let image = software.image.as_ref().map(|image| {
            anyhow::Ok(RecordedImage {
                name: image.name.clone(),
                sha256: site.images.hash(image)?,
            })
        });
        let entry = Entry::Start {
            job: job.id.clone(),
            name: short(&name),
            hash: deployed.hash,
            way: job.way().unwrap_or_default().into(),
            policy: Some(&policy.text)
                .filter(|text| !text.is_empty())
                .map(|text| hashes::of_bytes(text.as_bytes())),
            datasets: native.iter().flat_map(|it| it.datasets.clone()).collect(),
            image: image.transpose()?,
            launcher: Some(site.launcher.describe()),
            analysis: native.and_then(|it| it.analysis.as_ref()).map(Into::into),
        };
        // In every job, so that a server cannot hide a revocation later by leaving out its list.
        KnownRevocations::of_kit(&site.kit).learn(details.revoked.as_deref())?;
        let packing = match &way.native {
            Some(native) => {
                let secure = SecureJob {
                    id: &job.id,
                    name: &name,
                    details: &details,
                    files_hash: deployed.files_hash,
                    kit: &site.kit,
                    policy: &policy,
                    sums: &self.sums,
                };
                Packing::of(native, secure)?
            }
            None => Packing::Exact,
        };
        let own_folder = match &site.options.run_output {
            Some(output) => names::site_folder_in(output, &site.kit.name),
            None => site.workspace.job(&job.id),
        };
        let egress = Egress::new(
            &job.id,
            &site.audit,
            &site.local,
            policy,
            &own_folder,
            packing,
            self.privacy(&job.id, way.native.as_ref())?,
        );
        if let Some(native) = way.native {
            self.supervisor
                .start(&job, order, &entry, egress.clone(), |order| {
                    native::start(site, &job, &app, native, software, order, egress)
                })
        } else {
            let parent =
                Handle::current().block_on(self.workers.listen(&site.local.for_workers))?;
            self.supervisor.start(&job, order, &entry, egress, |order| {
                stock::start(site, &self.workers, &job, &app, &parent, order)
            })
        }
    }
}
