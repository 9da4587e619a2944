//! Which apps may run at this site, by its policy and its operator's approvals, and ending the jobs that no longer may.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fedferry_admin::{App, Approvals, Check, Code, Decision, Refusal};
use fedferry_job::app::Runs;
use fedferry_job::datasets::Datasets;
use fedferry_job::kit::{Kit, SitePolicy};
use fedferry_job::proto::admin::{JobDetails, JobMeta};
use fedferry_job::spec::{FlatSettings, check_size, config, of_config};
use fedferry_net::{Cell, DialFailure};
use fedferry_resource::{Manager, Misfit, Requirement};
use fedferry_stats::Analysis;
use parking_lot::Mutex;

use crate::jobs::JobTable;
use crate::store::workspace::Workspace;

const JOBS_REMEMBERED: usize = 1024;

pub fn approvals_of(kit: &Path) -> Approvals {
    Approvals::new(Workspace::new(kit).apps())
}

/// The refusal of something that the site's operator has ruled out.
pub(crate) fn forbidden(cause: impl Display) -> Refusal {
    let message = format!("the site's operator does not allow it: {cause:#}");
    Refusal::new(Code::Policy, message)
}

/// `error` with all its context, and with the code of any refusal that has caused it.
pub(crate) fn refusal_of(error: anyhow::Error) -> Refusal {
    let code = error.downcast_ref::<Refusal>().map(|it| it.code);
    Refusal::new(code.unwrap_or(Code::Other), format!("{error:#}"))
}

pub(crate) struct Gate {
    kit: Arc<Kit>,
    approvals: Approvals,
    /// Then the site is the researcher's own machine.
    is_under_run: bool,
    /// The latest first.
    seen: Mutex<VecDeque<SeenJob>>,
}

struct SeenJob {
    id: String,
    hash: String,
    /// The text of the policy that the hash was made under.
    policy: String,
    analysis: Option<Analysis>,
    datasets: Vec<String>,
}

impl Gate {
    pub(crate) fn new(kit: Arc<Kit>, is_under_run: bool) -> Self {
        Self {
            approvals: approvals_of(&kit.folder),
            kit,
            is_under_run,
            seen: Mutex::default(),
        }
    }

    /// Refuses to hold resources for a job whose app is not approved. NVFlare sends an app only after a hold, so its
    /// jobs are refused at their deploy.
    pub(crate) fn check_before_hold(&self, check: &Check<'_>) -> Result<(), Refusal> {
        let policy = SitePolicy::read_for_command(&self.kit).map_err(forbidden)?;
        if !JobDetails::decode(check.job_meta).waits_for_approval {
            return Ok(());
        }
        let needs_app = || {
            Refusal::new(
                Code::NeedsApp,
                "the site must see the app before it holds resources",
            )
        };
        let seen = self.seen.lock();
        let job = seen
            .iter()
            .find(|job| job.id == check.job_id && job.policy == policy.text);
        let datasets = job.map_or(&[][..], |job| &job.datasets);
        if !self.needs_approval(&policy, datasets).map_err(forbidden)? {
            return Ok(());
        }
        let SeenJob { hash, analysis, .. } = job.ok_or_else(needs_app)?;
        if self.is_exempt(hash, analysis.as_ref()).map_err(forbidden)? {
            return Ok(());
        }
        let Some(decision) = self.approvals.decision(hash).map_err(forbidden)? else {
            self.check_has_room()?;
            return Err(needs_app());
        };
        self.check_approved(decision, hash, true)
    }

    /// A dataset's count is only as true as the code that makes it, so one with a budget always needs approval.
    fn needs_approval(&self, policy: &SitePolicy, listed: &[String]) -> Result<bool> {
        if policy.needs_approval() || listed.is_empty() || self.is_under_run {
            return Ok(policy.needs_approval());
        }
        let datasets = Datasets::read_for_command(&self.kit.folder)?;
        Ok(listed.iter().any(|it| datasets.privacy_of(it).is_some()))
    }

    /// Whether it is an analysis of a kind that its dataset lists, and one that the operator has not rejected.
    fn is_exempt(&self, hash: &str, analysis: Option<&Analysis>) -> Result<bool> {
        let Some(analysis) = analysis else {
            return Ok(false);
        };
        let is_rejected = matches!(self.approvals.decision(hash)?, Some(Decision::Rejected(_)));
        Ok(!is_rejected && Datasets::read_for_command(&self.kit.folder)?.is_open_to(analysis))
    }

    /// A standing server may have more jobs than can wait for approval here. The others wait at the server.
    fn check_has_room(&self) -> Result<(), Refusal> {
        if self.approvals.is_full().map_err(forbidden)? {
            let message = "as many apps wait as the site takes; its operator must decide on some";
            return Err(Refusal::new(Code::AwaitsApproval, message));
        }
        Ok(())
    }

    /// Fails unless `app`, which is in `folder`, may start, and says whether that takes an approval. Such an app is kept
    /// for its review.
    pub(crate) fn admit(
        &self,
        policy: &SitePolicy,
        job: &str,
        app: &App,
        folder: &Path,
        details: &JobDetails,
        runs: &Runs,
    ) -> Result<bool> {
        let analysis = runs.analysis();
        check_metric(policy, details)?;
        if !self.needs_approval(policy, runs.datasets())? {
            return Ok(false);
        }
        let hash = app.hash();
        self.remember(SeenJob {
            id: job.into(),
            hash: hash.clone(),
            policy: policy.text.clone(),
            analysis: analysis.cloned(),
            datasets: runs.datasets().into(),
        });
        if self.is_exempt(&hash, analysis)? {
            return Ok(false);
        }
        if details.waits_for_approval && self.approvals.decision(&hash)?.is_none() {
            self.check_has_room()?;
        }
        let decision = self.approvals.submit(app, folder)?;
        if decision == Decision::Waiting {
            tracing::info!(
                "the job {:?} waits for approval; see `fedferry review {}`",
                app.name,
                self.kit_as_typed()
            );
        }
        self.check_approved(decision, &hash, details.waits_for_approval)?;
        Ok(true)
    }

    /// Fails unless [`admit`](Self::admit) would need no further word from the operator. It keeps nothing.
    pub(crate) fn check_would_admit(
        &self,
        policy: &SitePolicy,
        app: &App,
        runs: &Runs,
    ) -> Result<()> {
        let hash = app.hash();
        if !self.needs_approval(policy, runs.datasets())?
            || self.is_exempt(&hash, runs.analysis())?
        {
            return Ok(());
        }
        let decision = self.approvals.decision(&hash)?;
        let decision = decision.context(
            "the app needs the approval of the site's operator, who sees it once it is submitted",
        )?;
        Ok(self.check_approved(decision, &hash, true)?)
    }

    fn remember(&self, job: SeenJob) {
        let mut seen = self.seen.lock();
        seen.retain(|earlier| earlier.id != job.id);
        seen.truncate(JOBS_REMEMBERED - 1);
        seen.push_front(job);
    }

    /// Fails once the approval of an app that runs has been withdrawn.
    pub(crate) fn check_still_approved(&self, hash: &str) -> Result<()> {
        let decision = self.approvals.decision(hash)?;
        let decision = decision.unwrap_or(Decision::Rejected(String::new()));
        Ok(self.check_approved(decision, hash, true)?)
    }

    /// Whether the latest app that the site was sent waits for its operator.
    pub(crate) fn is_waiting(&self) -> bool {
        let latest = self.seen.lock().front().map(|job| job.hash.clone());
        latest.is_some_and(|hash| self.approvals.decision(&hash) == Ok(Some(Decision::Waiting)))
    }

    fn check_approved(
        &self,
        decision: Decision,
        hash: &str,
        does_server_wait: bool,
    ) -> Result<(), Refusal> {
        let awaited = |advice: &str| {
            let kit = self.kit_as_typed();
            let message = format!(
                "the site's operator has yet to approve the app, with `fedferry approve {kit} {hash}`{advice}"
            );
            Refusal::new(Code::AwaitsApproval, message)
        };
        Err(match decision {
            Decision::Approved => return Ok(()),
            Decision::Rejected(reason) if reason.is_empty() => {
                forbidden(format!("the app {hash} is rejected"))
            }
            Decision::Rejected(reason) => {
                forbidden(format!("the app {hash} is rejected: {reason}"))
            }
            _ if does_server_wait => awaited(""),
            _ => awaited("; submit the job again once it is approved"),
        })
    }

    /// The kit's folder as one word of a shell.
    fn kit_as_typed(&self) -> String {
        let folder = self.kit.folder.to_string_lossy();
        shlex::try_quote(&folder).map_or("KIT".into(), String::from)
    }
}

/// Refuses to hold resources for a job whose turn it is not, and says if it could never have them.
pub(crate) fn check_turn(resources: &Manager, check: &Check<'_>) -> Result<(), Refusal> {
    if !JobDetails::decode(check.job_meta).only_asks {
        return Ok(());
    }
    check_could_fit(resources, check.requirement)?;
    Err(Refusal::new(Code::Busy, "earlier jobs come first"))
}

/// Fails for what the site could not give even if no other job ran.
pub(crate) fn check_could_fit(resources: &Manager, wanted: &Requirement) -> Result<(), Refusal> {
    match resources.fits(wanted) {
        Err(refused) if refused.cause != Misfit::Busy => {
            Err(Refusal::new(Code::NoResources, refused))
        }
        _ => Ok(()),
    }
}

/// Fails if the score that decides the job's best model may not leave.
pub(crate) fn check_metric(policy: &SitePolicy, details: &JobDetails) -> Result<()> {
    if let Some(metric) = &details.sealed.metric {
        ensure!(
            policy.lets_out(metric),
            forbidden(format!(
                "the job's [evaluate] needs the metric {metric:?}, which is not under metrics in the site's policy"
            ))
        );
    }
    Ok(())
}

/// The app in `folder`, with the settings that the server gives this site.
pub(crate) fn read_app(
    folder: &Path,
    policy: &SitePolicy,
    meta: &JobMeta,
    details: &JobDetails,
) -> Result<App> {
    let config = config::to_table(&details.sealed.config)
        .context("the job's settings are not all TOML values")?;
    check_size([&config])?;
    let mut settings: FlatSettings = meta.settings().collect();
    settings.extend(of_config(&config));
    let mut app = App::read(folder)?;
    (app.varying, app.settings) = settings
        .into_iter()
        .partition(|(key, _)| policy.may_vary(key));
    app.name = meta.name().unwrap_or_default().into();
    Ok(app)
}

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
