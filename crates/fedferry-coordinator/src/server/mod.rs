//! The server: it listens, lets its sites in, and holds any number of jobs.

mod members;
mod revocation;
mod sites;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fedferry_job::kit::{Kit, expiry};
use fedferry_job::proto::admin::JobCommands;
use fedferry_job::proto::membership::{self, MemberRequest};
use fedferry_job::proto::outcome::{ExitReport, code};
use fedferry_job::spec::JobSpec;
use fedferry_job::support::names::{SERVER, site_of};
use fedferry_job::support::{Limits, Meters, blocking};
use fedferry_net::{Cell, Fault, Identity, Message, Request, Url};
use tokio_util::task::AbortOnDropHandle;

use crate::job::machine::SiteEvent;
use crate::job::{Host, Job, inbox};
use members::Members;
use revocation::Revoker;
use sites::Sites;

const SHUTDOWN_WITHIN: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub struct ServerOptions {
    pub limits: Limits,
    /// For models on their way to and from the sites.
    pub transfer_meters: Meters,
    /// For the coordinator's own long work.
    pub work_meters: Meters,
}

pub struct Server {
    pub(crate) kit: Kit,
    /// It signs the jobs' apps.
    pub(crate) submitter: Identity,
    pub(crate) options: ServerOptions,
    cell: Cell,
    url: Url,
    revoker: Arc<Revoker>,
    sites: Arc<Sites>,
    _watching: AbortOnDropHandle<()>,
}

impl Server {
    /// It lets in only the sites with these `names`.
    pub async fn listen(
        kit: Kit,
        names: &[String],
        listen: &Url,
        options: ServerOptions,
    ) -> Result<Self> {
        let submitter = kit.submitter()?;
        let revoker = Revoker::open(&kit, names)?;
        let members = Arc::new(Members::new(&kit, names));
        let sites = Arc::new(Sites::default());
        let builder = Cell::builder(SERVER)
            .settings(options.limits.of_cell())
            .secure_messages(kit.trust.clone());
        let cell = revoker.protect(members.protect(builder)).build()?;
        let handler = Arc::new(MembershipHandler {
            cell: cell.clone(),
            members,
            sites: sites.clone(),
        });
        cell.handle(membership::CHANNEL, "*", move |request| {
            handler.clone().answer(request)
        });
        let url = cell.listen(listen, &kit.security).await?;

        let certificates = [&kit.identity, &submitter].map(|it| it.certificate().clone());
        let (watched, watcher, told) = (cell.clone(), revoker.clone(), sites.clone());
        let watching = tokio::spawn(async move {
            tokio::select! {
                never = expiry::keep_warning(&certificates) => match never {},
                never = watcher.keep_watching(&watched, &told) => match never {},
            }
        });
        Ok(Self {
            kit,
            submitter,
            options,
            cell,
            url,
            revoker,
            sites,
            _watching: AbortOnDropHandle::new(watching),
        })
    }

    /// Where it listens.
    pub fn url(&self) -> &Url {
        &self.url
    }

    /// The job hears of its sites from now on, and acts on that once it runs.
    pub(crate) fn add_job(&self, spec: Arc<JobSpec>, commands: JobCommands) -> Job {
        let (inbox, inputs) = inbox::channel();
        self.sites.add_job(&commands.id, inbox.clone());
        let host = Host {
            cell: self.cell.clone(),
            limits: self.options.limits,
            transfer_meters: self.options.transfer_meters.clone(),
            revoked: self.revoker.list(),
            is_rehearsal: self.kit.is_throwaway,
        };
        Job {
            host,
            spec,
            commands,
            inbox,
            inputs,
        }
    }

    /// Says goodbye to the sites.
    pub async fn shut_down(self) {
        self.cell.shutdown(SHUTDOWN_WITHIN).await;
        if let Err(error) = blocking(move || self.revoker.save_renewals()).await {
            tracing::error!("{error:#}");
        }
    }
}

/// Answers requests to the server's own cell: joining, heartbeats, a job's end, and leaving.
struct MembershipHandler {
    cell: Cell,
    members: Arc<Members>,
    sites: Arc<Sites>,
}

impl MembershipHandler {
    async fn answer(self: Arc<Self>, request: Request) -> Result<Message, Fault> {
        let origin = request.origin.clone();
        let site = site_of(&origin);
        match MemberRequest::decode(request).await? {
            MemberRequest::Challenge { nonce } => {
                self.members.challenge(&origin, &nonce).map_err(Fault::new)
            }
            MemberRequest::Register(registration) => {
                let admission = self.members.register(site, &registration);
                let admission =
                    admission.inspect_err(|error| tracing::warn!("refused {site}: {error}"));
                let admission = admission.map_err(Fault::unauthenticated)?;
                self.sites.tell(site, SiteEvent::Registered);
                Ok(admission)
            }
            MemberRequest::Heartbeat(heartbeat) => {
                // A site that is refused here gives up its token, and is then refused in the log when it registers.
                let checked = heartbeat.protocol.check(site, "the coordinator");
                checked.map_err(Fault::unauthenticated)?;
                Ok(self
                    .sites
                    .heartbeat(&self.cell, site, heartbeat)
                    .await
                    .encode())
            }
            MemberRequest::Outcome(outcome) => {
                self.sites
                    .tell_job(&outcome.job, site, event_of(outcome.ending));
                Ok(Message::default())
            }
            MemberRequest::Quit => {
                self.sites.tell(site, SiteEvent::Quit);
                Ok(Message::default())
            }
        }
    }
}

fn event_of(ending: ExitReport) -> SiteEvent {
    let cause = ending.reason.unwrap_or_else(|| "it gave no reason".into());
    match ending.code {
        code::DONE => SiteEvent::JobDone,
        code::ABORTED | code::INFRASTRUCTURE => SiteEvent::JobLost { cause },
        _ => SiteEvent::JobFailed { cause },
    }
}
