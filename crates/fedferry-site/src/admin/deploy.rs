//! Installing a job's app. It reaches the job's folder only after every check has passed.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use fedferry_admin::{AdminMessage, Person};
use fedferry_job::app::{self, Runs, Variables};
use fedferry_job::datasets::Datasets;
use fedferry_job::kit::{Federation, KnownRevocations, SitePolicy};
use fedferry_job::proto::admin::{self, Deploy, JobDetails, JobMeta};
use fedferry_job::proto::membership::check_not_revoked;
use fedferry_job::support::files;
use fedferry_net::Certificate;

use super::gate::{self, Gate, forbidden};
use super::mode::{Chooser, ExecutionMode};
use super::software;
use crate::jobs::{self, JobFolders, MARKER, META, STAMP, Supervisor};
use crate::site::{Site, Software};
use crate::store::audit::{Entry, short};
use crate::store::workspace::app_in;

pub(super) struct Deployer {
    pub(super) site: Arc<Site>,
    pub(super) chooser: Chooser,
    pub(super) gate: Arc<Gate>,
    folders: JobFolders,
}

/// What a start needs of a deployed job.
pub(super) struct Deployed {
    pub(super) app: PathBuf,
    pub(super) app_name: String,
    pub(super) hash: String,
    /// The same at every site, since it leaves out the settings.
    pub(super) files_hash: String,
    pub(super) needs_approval: bool,
    pub(super) way: ExecutionMode,
    pub(super) software: Software,
    /// The one that it was checked against.
    pub(super) policy: SitePolicy,
}

impl Deployer {
    pub(super) fn new(supervisor: &Supervisor, gate: Arc<Gate>) -> Self {
        Self {
            site: supervisor.site.clone(),
            chooser: Chooser::new(supervisor.site.clone()),
            gate,
            folders: supervisor.folders.clone(),
        }
    }

    pub(super) fn deploy(&self, command: &AdminMessage) -> Result<String> {
        let job = admin::job_id(command)?;
        let _deploying = self.folders.begin_deploy();
        let installed = Deploy::decode(command).and_then(|deploy| self.install(job, deploy));
        if installed.is_err() {
            // NVFlare cancels nothing after a failed deploy, and a kit's holds last five minutes.
            jobs::cancel_hold(&self.site.resources, job);
        }
        installed
    }

    fn install(&self, job: &str, deploy: Deploy<'_>) -> Result<String> {
        let app_name = deploy.app_name;
        let folder = self.folders.idle(job)?;
        let staging = tempfile::tempdir_in(self.site.workspace.scratch())?;
        let staged = staging.path().join("job");
        let app = app_in(&staged, &self.site.kit.name);
        files::create_private_folder(&staged)?;
        files::create_folder(&app)?;
        app::unpack(deploy.zip, &app, self.site.options.limits.app)?;
        let byoc = self.check(job, &app, &deploy.meta, &deploy.details)?;

        files::write(&staged.join(MARKER), app_name)?;
        if !jobs::is_to_be_kept(&folder)? {
            files::write(&staged.join(STAMP), "")?;
        }
        files::write(&staged.join(META), deploy.meta.into_stored(byoc))?;
        jobs::note_deployed(&staged, &app)?;
        let unwritable = || format!("cannot write {}", folder.display());
        if files::is_there(&folder)? {
            // A job is deployed again when its trainer is restarted. Its log and all that it has saved stay.
            jobs::clear_app(&folder, &app_in(&folder, &self.site.kit.name))?;
            for entry in staged.read_dir()? {
                let name = entry?.file_name();
                fs::rename(staged.join(&name), folder.join(&name)).with_context(unwritable)?;
            }
        } else {
            fs::rename(&staged, &folder).with_context(unwritable)?;
        }
        tracing::info!("deployed job {job} ({app_name})");
        Ok(format!("deployed {app_name} to {}", self.site.kit.name))
    }

    /// Checks the signatures, the signers' rights, the site's policy and the privacy scope, and says whether the app
    /// brings its own code.
    fn check(&self, job: &str, app: &Path, meta: &JobMeta, details: &JobDetails) -> Result<bool> {
        let policy = self.site.local.policy(&self.site.kit)?;
        let people = self.responsible_for(app, meta, details, &policy)?;
        let mut reviewed = gate::read_app(app, &policy, meta, details)?;
        let names: Vec<_> = people.iter().map(|person| person.name.as_str()).collect();
        reviewed.submitter = names.join(", ");
        self.site.audit.record(&Entry::App {
            job: job.into(),
            name: short(&reviewed.name),
            hash: reviewed.hash(),
            submitter: short(&reviewed.submitter),
        })?;

        let has_code =
            app.join(app::CUSTOM).exists() || meta.names_its_own_program(&self.site.kit.name);
        let runs = self.runs(job, app, &policy);
        // An analysis runs none of an app's files.
        let is_analysis = runs.as_ref().is_ok_and(|it| it.analysis().is_some());
        let may_run_code = || match is_analysis {
            true => Ok(()),
            false => self.check_right("byoc", &people),
        };
        if has_code {
            may_run_code()?;
        }
        if meta.uses_predeployed_flower() {
            self.check_right("server-predeployed-flwr", &people)?;
        }
        let runs = runs?;
        reviewed.command = runs.command().to_vec();
        // Before the approval, so that nobody reviews an app which cannot run.
        if matches!(runs, Runs::OnlyNatively(_)) {
            may_run_code()?;
        }
        self.software(&runs)?;
        // Before the way is chosen, since that may start a Python which the app names.
        self.gate
            .admit(&policy, job, &reviewed, app, details, &runs)?;
        // A native app runs a command of the submitter's choice, with or without files of its own.
        let way = self.chooser.choose(runs, &policy, meta, may_run_code())?;
        Ok(has_code || way.native.is_some())
    }

    /// Who can run the app. It is refused if the site cannot use a dataset of it, or if it needs NVFlare's worker and the
    /// policy cannot hold that.
    fn runs(&self, job: &str, app: &Path, policy: &SitePolicy) -> Result<Runs> {
        let runs = self.read_runs(job, app, policy)?;
        Self::check_policy(job, &runs, policy)?;
        for name in runs.datasets() {
            self.check_dataset(name)?;
        }
        self.check_can_hide_datasets(&runs, policy)?;
        Ok(runs)
    }

    pub(super) fn read_runs(&self, job: &str, app: &Path, policy: &SitePolicy) -> Result<Runs> {
        Runs::read(&Variables {
            site: &self.site.kit.name,
            job,
            kit: Some(&self.site.kit.folder),
            app,
            environment: &|name| policy.launcher.variable(name),
        })
    }

    pub(super) fn check_policy(job: &str, runs: &Runs, policy: &SitePolicy) -> Result<()> {
        let is_secure =
            matches!(runs, Runs::OnlyNatively(native) if native.secure_aggregation.is_some());
        ensure!(
            is_secure || !policy.needs_secure_aggregation(),
            forbidden(
                "the site takes only jobs with secure aggregation; add [secure_aggregation] to the job file, and run it with fedferry's coordinator"
            )
        );
        if let (Runs::OnlyInWorker(obstacle), Some(key)) = (runs, policy.key_against_stock_jobs()) {
            // It may quote the site's environment.
            tracing::warn!("job {job} cannot run natively: {obstacle}");
            bail!(forbidden(format!(
                "it is a stock job, which NVFlare's worker runs, and that cannot be held to {key} in the site's policy; `fedferry inspect JOB_FOLDER` says what keeps it from running natively"
            )));
        }
        Ok(())
    }

    pub(super) fn check_dataset(&self, name: &str) -> Result<()> {
        let datasets = Datasets::read_for_command(&self.site.kit.folder)?;
        datasets.get(name)?;
        self.site.ledgers().check(name, &datasets)
    }

    /// Fails if the app's trainer is confined, and would see other datasets than it lists.
    pub(super) fn check_can_hide_datasets(&self, runs: &Runs, policy: &SitePolicy) -> Result<()> {
        if runs.analysis().is_some() || policy.launcher.confinement().is_none() {
            return Ok(());
        }
        let datasets = Datasets::read_for_command(&self.site.kit.folder)?;
        self.site
            .launcher
            .check_datasets(&datasets.paths_for(runs.datasets())?)
    }

    /// Fails unless the site has the app's image and its packages.
    fn software(&self, runs: &Runs) -> Result<Software> {
        let Some(native) = runs.native() else {
            return Ok(Software::default());
        };
        let found = software::find(&self.site, native)?;
        software::check(&found, native)?;
        Ok(found)
    }

    /// Those who signed the app, or else whom the server names as its submitter.
    pub(super) fn responsible_for(
        &self,
        app: &Path,
        meta: &JobMeta,
        details: &JobDetails,
        policy: &SitePolicy,
    ) -> Result<Vec<Person>> {
        let signers = match self.site.kit.federation {
            Federation::Fedferry => self.sealed_by(details)?,
            Federation::Nvflare => app::signers(app, &self.site.kit.roots)?,
        };
        Ok(self
            .check_signers(signers, policy)?
            .unwrap_or_else(|| vec![meta.submitter()]))
    }

    fn sealed_by(&self, details: &JobDetails) -> Result<Option<Vec<Certificate>>> {
        let Some(seal) = &details.seal else {
            return Ok(None);
        };
        let signer = seal.verify(&details.sealed, &self.site.kit.name, &self.site.kit.roots)?;
        let revoked = KnownRevocations::of_kit(&self.site.kit).learn(details.revoked.as_deref())?;
        check_not_revoked(revoked.as_ref(), &signer).map_err(anyhow::Error::msg)?;
        Ok(Some(vec![signer]))
    }

    /// Each of them must have the right to submit. `None` stands for an app that is not signed.
    fn check_signers(
        &self,
        signers: Option<Vec<Certificate>>,
        policy: &SitePolicy,
    ) -> Result<Option<Vec<Person>>> {
        let Some(signers) = signers else {
            ensure!(
                !self.site.kit.require_signed_jobs && policy.researchers.is_none(),
                "the app is not signed, and this site takes only signed apps"
            );
            return Ok(None);
        };
        let person = |signer: &Certificate| Person::new(&signer.name, &signer.org, &signer.role);
        let people: Vec<_> = signers.iter().map(person).collect();
        self.check_right("submit_job", &people)?;
        if let Some(listed) = &policy.researchers
            && let Some(other) = people.iter().find(|person| !listed.has(&person.name))
        {
            bail!(forbidden(format!(
                "{:?} is not under researchers in the site's policy",
                other.name
            )));
        }
        Ok(Some(people))
    }

    pub(super) fn check_right(&self, right: &str, people: &[Person]) -> Result<()> {
        for person in people {
            self.site.local.check_right(right, person)?;
        }
        Ok(())
    }

    /// Checks that a start is for the job as it was deployed, and stores its meta, which only now lists the job's sites.
    pub(super) fn confirm(
        &self,
        job: &str,
        meta: JobMeta,
        details: &JobDetails,
    ) -> Result<Deployed> {
        let _paused = self.folders.pause_deploys();
        let folder = self.folders.idle(job)?;
        ensure!(
            folder.exists(),
            "the job {job} is not deployed: its app has not arrived, or was refused"
        );
        let deployed: JobMeta = files::read_json(&folder.join(META))?;
        if let Some(key) = meta.changed_since(&deployed) {
            bail!("the job's {key} has changed since it was deployed");
        }
        let app = app_in(&folder, &self.site.kit.name);
        // Checked again, since the settings come anew, and the policy or the files may have changed since the deploy.
        let policy = self.site.local.policy(&self.site.kit)?;
        if self.site.kit.federation.is_fedferry() {
            self.check_signers(self.sealed_by(details)?, &policy)?;
        }
        let mut reviewed = gate::read_app(&app, &policy, &meta, details)?;
        let runs = self.runs(job, &app, &policy)?;
        reviewed.command = runs.command().to_vec();
        let software = self.software(&runs)?;
        reviewed.submitter = "unknown, since it has changed after its deploy".into();
        let needs_approval = self
            .gate
            .admit(&policy, job, &reviewed, &app, details, &runs)?;
        // Chosen again, since the site may have been started anew, or its Python changed, since the deploy.
        let right = deployed
            .is_byoc()
            .then_some(())
            .context("it was deployed for NVFlare's worker");
        let way = self.chooser.choose(runs, &policy, &deployed, right)?;
        files::write(&folder.join(META), meta.into_stored(deployed.is_byoc()))?;
        Ok(Deployed {
            app,
            hash: reviewed.hash(),
            files_hash: reviewed.files_hash(),
            needs_approval,
            way,
            software,
            policy,
            app_name: files::read_text(&folder.join(MARKER))?,
        })
    }

    pub(super) fn delete(&self, command: &AdminMessage) -> Result<String> {
        let job = admin::job_id(command)?;
        let folder = self.folders.idle(job)?;
        ensure!(
            !jobs::is_to_be_kept(&folder)?,
            "the folder of the job {job} has no {STAMP}, so it is one to keep; only the site's operator can remove it"
        );
        if files::is_there(&folder)? {
            fs::remove_dir_all(&folder)
                .with_context(|| format!("cannot remove {}", folder.display()))?;
        }
        let site = &self.site.kit.name;
        Ok(format!("{site} has no folder of the job {job} any more"))
    }
}
