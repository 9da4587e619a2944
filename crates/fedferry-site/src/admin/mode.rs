//! Which way a job runs at this site: natively, or in NVFlare's worker.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use fedferry_job::app::{self, Native, Runs};
use fedferry_job::kit::{Scope, SitePolicy};
use fedferry_job::proto::admin::JobMeta;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::site::Site;
use crate::stock::{Lacks, probe_python};

pub(super) struct ExecutionMode {
    /// `None` for NVFlare's worker.
    pub(super) native: Option<Native>,
    pub(super) why: String,
}

pub(super) struct Chooser {
    site: Arc<Site>,
    /// What that Python said last. It stands in for an answer that is late, so that a start goes the way of its deploy.
    latest: Mutex<Lacks>,
}

impl Chooser {
    pub(super) fn new(site: Arc<Site>) -> Self {
        let latest = Mutex::default();
        Self { site, latest }
    }

    /// Fails, naming the obstacles, if neither way is open. It blocks while it asks the site's Python what that has.
    /// `right` says whether the job's submitter may run code of their own here.
    pub(super) fn choose(
        &self,
        runs: Runs,
        policy: &SitePolicy,
        meta: &JobMeta,
        right: Result<()>,
    ) -> Result<ExecutionMode> {
        let (kit, options) = (&self.site.kit, &self.site.options);
        let scope = self.scope(meta)?;
        let native = match runs {
            Runs::OnlyNatively(native) => {
                self.check_native(scope, right)?;
                let why = match native.analysis {
                    Some(_) => "it is an analysis",
                    None => "its executor is fedferry.Trainer",
                };
                return Ok(ExecutionMode {
                    native: Some(native),
                    why: why.into(),
                });
            }
            Runs::EitherWay(native) => self.check_native(scope, right).map(|()| native),
            // An obstacle may quote the site's environment, which only one who may run code here could read anyway.
            Runs::OnlyInWorker(obstacle) => right.and(Err(anyhow!(obstacle))),
        };
        // A program that the app names may run only where its launcher puts it.
        let named = native.as_ref().ok().and_then(python_named_by);
        let is_probed = policy.launcher.is_plain();
        let is_elsewhere =
            policy.launcher.has_python_elsewhere() || (named.is_some() && !is_probed);
        let named = named.filter(|_| is_probed);
        let (site, named) = Handle::current().block_on(async {
            let of_named = async { Some(probe_python(kit, named?).await) };
            tokio::join!(probe_python(kit, &options.python), of_named)
        });
        let mut site = self.or_latest(site?);
        let confined = policy
            .key_against_stock_jobs()
            .map(|key| format!("a stock job cannot be held to {key} in the site's policy"));
        site.for_worker = confined.clone().or(site.for_worker);
        let lack = named
            .transpose()?
            .map_or(site.for_client_api, |named| named.for_client_api);
        let lack = lack.filter(|_| !is_elsewhere);
        // An operator who has not asked for native jobs has no need of the package.
        let lack = lack.filter(|_| options.prefers_native || site.for_worker.is_some());
        let native = native.and_then(|native| lack.map_or(Ok(native), |lack| Err(anyhow!(lack))));

        let (native, why) = match (native, site.for_worker) {
            (Ok(native), Some(_)) => (
                Some(native),
                confined.unwrap_or("the site has no NVFlare worker to run it".into()),
            ),
            (Ok(native), None) if options.prefers_native => (
                Some(native),
                "the site was started with --prefer-native".into(),
            ),
            (Ok(_), None) => (
                None,
                "the site has NVFlare, and was not started with --prefer-native".into(),
            ),
            (Err(obstacle), None) => (None, format!("{obstacle:#}")),
            (Err(obstacle), Some(lack)) => {
                bail!(
                    "{} cannot run the app natively: {obstacle:#}. Nor can it in NVFlare's worker: {lack}",
                    kit.name
                )
            }
        };
        Ok(ExecutionMode { native, why })
    }

    pub(super) fn check_could_run_natively(&self, meta: &JobMeta) -> Result<()> {
        self.check_native(self.scope(meta)?, Ok(()))
    }

    fn scope(&self, meta: &JobMeta) -> Result<Option<&Scope>> {
        match &self.site.local.privacy {
            Some(privacy) => privacy.scope(meta.scope()),
            None => Ok(None),
        }
    }

    fn or_latest(&self, lacks: Lacks) -> Lacks {
        let mut latest = self.latest.lock();
        if lacks.is_known {
            *latest = lacks;
        }
        latest.clone()
    }

    /// Refuses a native app where the site counts on something that only NVFlare's worker does.
    fn check_native(&self, scope: Option<&Scope>, right: Result<()>) -> Result<()> {
        right?;
        if let Some(scope) = scope {
            let filters = scope.task_data_filters.iter();
            app::refuse_filters(filters.chain(&scope.task_result_filters)).with_context(|| {
                format!("this site's privacy scope {:?} has filters", scope.name)
            })?;
        }
        let components = self.site.local.job_components.join(", ");
        ensure!(
            components.is_empty(),
            "a native app cannot run {components}, which this site adds to every job"
        );
        ensure!(
            self.site.kit.is_top_leaf(),
            "a native app cannot run on a site that is part of a hierarchy of sites"
        );
        Ok(())
    }
}

/// The Python of an external command, if that plainly names one in place of the site's.
fn python_named_by(native: &Native) -> Option<&Path> {
    let program = Path::new(native.command.first()?);
    let is_python = program.file_name()?.to_str()?.starts_with("python");
    let is_external = native
        .client_api
        .as_ref()
        .is_some_and(|api| !api.is_in_process);
    (is_external && is_python && program.is_absolute()).then_some(program)
}
