//! Joining the federation and staying in it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fedferry_core::Protocol;
use fedferry_job::proto::NVFLARE_RELEASE;
use fedferry_job::proto::membership::{Heartbeat, OUR_VERSION};
use fedferry_job::support::names::SERVER;
use fedferry_net::Error;
use tokio::sync::OnceCell;
use tokio::time::{sleep, timeout};

use crate::jobs::{self, JobTable};
use crate::server::{self, RETRY_AFTER};
use crate::site::Site;
use crate::stock;

const HEARTBEAT_EVERY: Duration = Duration::from_secs(10);
const QUIT_WITHIN: Duration = Duration::from_secs(2);
/// These two keep a heartbeat's list of holds within the 64 KiB that headers have in all.
const MAX_HOLDS_TOLD: usize = 256;
const MAX_JOB_ID: usize = 64;

pub(crate) struct Membership<'a> {
    site: &'a Arc<Site>,
    jobs: &'a JobTable,
    /// By this the coordinator tells a restart from a link that was cut.
    instance: String,
}

impl<'a> Membership<'a> {
    pub(crate) fn new(site: &'a Arc<Site>, jobs: &'a JobTable) -> Self {
        let instance = uuid::Uuid::new_v4().to_string();
        Self {
            site,
            jobs,
            instance,
        }
    }

    /// Registers and sends heartbeats, for as long as it is polled. A restarted server knows the site by its token.
    pub(crate) async fn keep(&self) -> Infallible {
        let checked = OnceCell::new();
        loop {
            self.site.cell.connected(SERVER).await;
            let pause = if self.site.server.credentials().is_some() {
                let beat = async {
                    checked.get_or_try_init(|| self.check_protocol()).await?;
                    self.beat().await
                };
                match beat.await {
                    Ok(()) => HEARTBEAT_EVERY,
                    Err(error) => self.after_failure("the heartbeat", &error),
                }
            } else {
                let Err(error) = self.register().await else {
                    continue;
                };
                let what = format!("registering for the project {:?}", self.site.kit.project);
                self.after_failure(&what, &error)
            };
            // A new link gets its heartbeat at once.
            tokio::select! {
                () = sleep(pause) => {}
                _ = self.site.cell.disconnected(SERVER) => {}
            }
        }
    }

    /// Returns the pause before the next attempt.
    fn after_failure(&self, what: &str, error: &anyhow::Error) -> Duration {
        self.site
            .server
            .note_refusal(format!("{what} failed: {error:#}"));
        if self.needs_new_token(error) {
            self.site.server.forget_credentials();
        }
        tracing::warn!(
            "{what} at {} failed: {error:#}; next attempt in {RETRY_AFTER:?}",
            self.site.local.route.url
        );
        RETRY_AFTER
    }

    /// NVFlare refuses a token that has been replaced in the same words as a heartbeat that comes too early. A running
    /// job knows its site by the token, so then only a plain refusal makes us give it up.
    fn needs_new_token(&self, error: &anyhow::Error) -> bool {
        let Some(Error::Refused { peer, code, .. }) = error.downcast_ref() else {
            return false;
        };
        peer == SERVER && (code == "unauthenticated" || self.jobs.list().is_empty())
    }

    async fn register(&self) -> Result<()> {
        let Site {
            kit, local, server, ..
        } = &**self.site;
        let allow_log_streaming = local.allow_log_streaming.unwrap_or(true)
            && local.first_policy.confining_key().is_none();
        let nvflare_version = server.register(kit, allow_log_streaming).await?;
        tracing::info!(
            "registered with the project {} as {}",
            kit.project,
            kit.name
        );
        if let Some(version) = nvflare_version {
            self.warn_of_mismatches(&version);
        }
        Ok(())
    }

    /// Says now what would otherwise show only when an NVFlare server sends a job.
    fn warn_of_mismatches(&self, server_version: &str) {
        if !server_version.starts_with(&format!("{NVFLARE_RELEASE}.")) {
            tracing::warn!(
                "the server does not run NVFlare {NVFLARE_RELEASE} but {server_version}, so jobs may fail"
            );
        }
        let site = self.site.clone();
        self.site.background.spawn(async move {
            if let Err(error) = stock::check_python(&site.kit, &site.options.python).await {
                tracing::warn!("{error}");
            }
        });
    }

    /// A site that was upgraded has kept its token, and so would not learn from registering that its coordinator speaks
    /// another protocol. It would then take jobs that it misreads.
    async fn check_protocol(&self) -> Result<()> {
        let Site { kit, cell, .. } = &**self.site;
        if kit.federation.is_fedferry()
            && let Some(protocol) = server::challenge(cell, kit).await?.protocol
        {
            protocol.check("the coordinator", "this site")?;
        }
        Ok(())
    }

    async fn beat(&self) -> Result<()> {
        let leases = self.site.resources.report().leases.into_iter();
        let holds = leases.filter(|lease| lease.expires_in.is_some());
        let held_for = holds.take(MAX_HOLDS_TOLD).map(|lease| lease.job);
        let heartbeat = Heartbeat {
            jobs: self.jobs.list().iter().map(|job| job.id.clone()).collect(),
            held_for: held_for.filter(|job| job.len() <= MAX_JOB_ID).collect(),
            instance: self.instance.clone(),
            protocol: Protocol::OURS,
            version: OUR_VERSION.into(),
        };
        for job in self.site.server.heartbeat(heartbeat).await?.abort_jobs {
            self.jobs.abort(&job, "the server no longer runs it");
            jobs::cancel_hold(&self.site.resources, &job);
        }
        Ok(())
    }

    pub(crate) async fn quit(&self) {
        // A job that is still to be reported knows its site by the token.
        if self.site.server.credentials().is_none() || !self.jobs.list().is_empty() {
            return;
        }
        if !matches!(
            timeout(QUIT_WITHIN, self.site.server.quit()).await,
            Ok(Ok(()))
        ) {
            tracing::debug!(
                "the server has not heard that the site leaves, and will notice by its silence"
            );
        }
        self.site.server.forget_credentials();
    }
}
