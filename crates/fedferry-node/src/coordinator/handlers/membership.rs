//! Requests to the server's own cell: joining, heartbeats, a job's end, and leaving.

use std::sync::Arc;

use fedferry_net::{Cell, Fault, Message, Request};

use crate::coordinator::inbox::{Inbox, Input};
use crate::coordinator::machine::SiteEvent;
use crate::coordinator::members::Members;
use crate::proto::membership::{self, Heartbeat, HeartbeatReply, MemberRequest};
use crate::proto::outcome::{Ending, code};
use crate::support::names::site_of;

pub(crate) struct MembershipHandler {
    pub(crate) run_id: String,
    pub(in crate::coordinator) members: Arc<Members>,
    pub(in crate::coordinator) inbox: Inbox,
}

impl MembershipHandler {
    pub(crate) fn serve(self, cell: &Cell) {
        let handler = Arc::new(self);
        cell.handle(membership::CHANNEL, "*", move |request| {
            handler.clone().answer(request)
        });
    }

    async fn answer(self: Arc<Self>, request: Request) -> Result<Message, Fault> {
        let origin = request.origin.clone();
        let site = site_of(&origin);
        match MemberRequest::decode(request).await? {
            MemberRequest::Challenge { nonce } => {
                self.members.challenge(&origin, &nonce).map_err(Fault::new)
            }
            MemberRequest::Register(registration) => {
                match self.members.register(site, &registration) {
                    Ok(admission) => {
                        self.inbox.tell_of(site, SiteEvent::Registered);
                        Ok(admission)
                    }
                    Err(error) => {
                        tracing::warn!("refused {site}: {error}");
                        Err(Fault::unauthenticated(error))
                    }
                }
            }
            MemberRequest::Heartbeat(heartbeat) => {
                Ok(self.heartbeat(site, heartbeat).await?.encode())
            }
            MemberRequest::Outcome(outcome) => {
                if outcome.job == self.run_id {
                    self.inbox.tell_of(site, event_of(outcome.ending));
                }
                Ok(Message::default())
            }
            MemberRequest::Quit => {
                self.inbox.tell_of(site, SiteEvent::Quit);
                Ok(Message::default())
            }
        }
    }

    /// The reply tells the site to abort the jobs of earlier attempts, and the present job if the site is no longer in it.
    async fn heartbeat(&self, site: &str, heartbeat: Heartbeat) -> Result<HeartbeatReply, Fault> {
        let Heartbeat {
            jobs,
            held_for,
            instance,
            protocol,
        } = heartbeat;
        // The site then gives up its token, and its registration is refused in the log.
        protocol
            .check(site, "the coordinator")
            .map_err(Fault::unauthenticated)?;
        let site = site.to_owned();
        let is_in_job = self
            .inbox
            .ask(|reply| Input::Heartbeat {
                site,
                instance,
                reply,
            })
            .await?;
        let stale_jobs = jobs
            .into_iter()
            .filter(|job| *job != self.run_id || !is_in_job);
        let stale_holds = held_for.into_iter().filter(|job| *job != self.run_id);
        Ok(HeartbeatReply {
            abort_jobs: stale_jobs.chain(stale_holds).collect(),
        })
    }
}

fn event_of(ending: Ending) -> SiteEvent {
    let cause = ending.reason.unwrap_or_else(|| "it gave no reason".into());
    match ending.code {
        code::DONE => SiteEvent::JobDone,
        code::ABORTED | code::INFRASTRUCTURE => SiteEvent::JobLost { cause },
        _ => SiteEvent::JobFailed { cause },
    }
}
