//! The server: it listens, lets its sites in, and holds any number of jobs.

mod admission;
mod members;
mod sites;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use fedferry_job::kit::{Kit, SUBMITTER_NAME, expiry};
use fedferry_job::proto::admin::JobCommands;
use fedferry_job::proto::membership::{self, MemberRequest};
use fedferry_job::proto::outcome::{ExitReport, code};
use fedferry_job::spec::JobSpec;
use fedferry_job::support::names::{SERVER, site_of};
use fedferry_job::support::{Limits, Meters, blocking};
use fedferry_net::{Cell, Fault, Identity, Message, Request, Security, Url};
use tokio_util::task::AbortOnDropHandle;

use crate::job::line::Line;
use crate::job::machine::SiteEvent;
use crate::job::{AppZip, Host, Job, Ticket};
use crate::wire::SUBMITTER_CELL;
use admission::Admission;
use members::{Guests, Members};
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
    pub(crate) cell: Cell,
    pub(crate) admission: Arc<Admission>,
    pub(crate) sites: Arc<Sites>,
    line: Arc<Line>,
    _watching: AbortOnDropHandle<()>,
}

impl Server {
    /// One for a single job. It lets in only the sites with these `names`.
    pub fn for_sites(kit: Kit, names: &[String], options: ServerOptions) -> Result<Self> {
        Self::new(kit, Guests::Only(names.iter().cloned().collect()), options)
    }

    /// One that lets in every site and researcher of its federation.
    pub(crate) fn for_all(mut kit: Kit, options: ServerOptions) -> Result<Self> {
        let Security::Mutual(trust) = kit.security else {
            bail!(
                "a standing server knows researchers by their certificates, so its kit's connection_security must be mtls"
            );
        };
        kit.security = Security::Mutual(trust.with_common_name(SUBMITTER_CELL, SUBMITTER_NAME));
        Self::new(kit, Guests::All, options)
    }

    fn new(kit: Kit, guests: Guests, options: ServerOptions) -> Result<Self> {
        let submitter = kit.submitter()?;
        let admission = Admission::open(&kit)?;
        let members = Arc::new(Members::new(&kit, guests, admission.clone()));
        let line = Line::new(options.limits.running);
        let sites = Arc::new(Sites::new(line.clone()));
        let builder = Cell::builder(SERVER)
            .settings(options.limits.of_cell())
            .secure_messages(kit.trust.clone());
        let cell = admission.protect(members.protect(builder)).build()?;
        let handler = Arc::new(MembershipHandler {
            cell: cell.clone(),
            members,
            sites: sites.clone(),
        });
        cell.handle(membership::CHANNEL, "*", move |request| {
            handler.clone().answer(request)
        });

        let certificates = [&kit.identity, &submitter].map(|it| it.certificate().clone());
        let (watched, watcher, told) = (cell.clone(), admission.clone(), sites.clone());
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
            admission,
            sites,
            line,
            _watching: AbortOnDropHandle::new(watching),
        })
    }

    /// Returns `url` with the port that it has bound.
    pub async fn listen(&self, url: &Url) -> Result<Url> {
        Ok(self.cell.listen(url, &self.kit.security).await?)
    }

    /// Gives a job the last place in the line for resources. Later jobs are told of it by `name`.
    pub(crate) fn take_on(&self, name: &str, job: &JobSpec) -> Ticket {
        Ticket::new(self.line.join(name, job))
    }

    /// The job hears of its sites from now on, and acts on that once it runs.
    pub(crate) fn add_job(&self, ticket: Ticket, commands: JobCommands, app: AppZip) -> Job {
        self.sites.add_job(&commands.id, ticket.inbox.clone());
        let host = Host {
            cell: self.cell.clone(),
            limits: self.options.limits,
            transfer_meters: self.options.transfer_meters.clone(),
            revoked: self.admission.list(),
            is_rehearsal: self.kit.is_throwaway,
        };
        Job {
            host,
            ticket,
            commands,
            app,
        }
    }

    /// Says goodbye to the sites.
    pub async fn shut_down(&self) {
        self.cell.shutdown(SHUTDOWN_WITHIN).await;
        let admission = self.admission.clone();
        if let Err(error) = blocking(move || admission.save_renewals()).await {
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
            _ if !self.members.is_site(site) => {
                Err(Fault::unauthenticated("only a site may ask this"))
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
