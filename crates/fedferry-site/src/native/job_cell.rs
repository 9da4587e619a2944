//! The job's own cell, and its requests to the job's cell on the server, whichever kind that is.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use fedferry_core::Value;
use fedferry_job::proto::JobContext;
use fedferry_job::proto::job::{self, AUX_CHANNEL, Call, Hello, Preview, ServerNotice};
use fedferry_job::proto::outcome::{ExitReport, code};
use fedferry_job::support::Limits;
use fedferry_job::support::names::{SERVER, job_cell};
use fedferry_launch::Queued;
use fedferry_net::{Cell, Error, Fault, Message, Request};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::site::Site;

const HEARTBEAT_EVERY: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_millis(500);
/// NVFlare advises 2 s between requests for a task, which would add a second to the average round.
pub(super) const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const GREETINGS_PER_WARNING: u32 = 20;

pub(super) struct JobCell {
    pub(super) cell: Cell,
    /// The name of the job's cell on the server.
    pub(super) peer: String,
    pub(super) context: JobContext,
    pub(super) limits: Limits,
    /// Cancelled once the server has said that the job is over.
    pub(super) ended: CancellationToken,
}

impl JobCell {
    pub(super) fn open(site: &Site, job: &str) -> Result<Self> {
        let opened = Self {
            cell: site.cell.child(job)?,
            peer: job_cell(SERVER, job),
            context: JobContext {
                site: site.kit.name.clone(),
                job: job.into(),
            },
            limits: site.options.limits,
            ended: CancellationToken::new(),
        };
        let peer = opened.peer.clone();
        let ended = opened.ended.clone();
        opened.cell.handle(AUX_CHANNEL, "*", move |request| {
            take_notice(request.origin == peer, request, ended.clone())
        });
        Ok(opened)
    }

    /// Waits for the server's side of the job, and learns which kind it is. Until that is up, NVFlare refuses in
    /// several ways or says nothing. If it never comes up, the site's heartbeat learns that and aborts the job.
    pub(super) async fn greet(&self) -> Hello {
        let mut attempt: u32 = 0;
        loop {
            attempt = attempt.saturating_add(1);
            let patience = (RETRY_AFTER * attempt).min(self.limits.idle());
            let reply = self.ask_within(Call::hello(&self.context), patience).await;
            match reply.map_err(anyhow::Error::from).and_then(Hello::decode) {
                Ok(hello) => return hello,
                Err(error) if attempt.is_multiple_of(GREETINGS_PER_WARNING) => {
                    tracing::warn!("still waiting for the server's side of the job: {error}");
                }
                Err(error) => tracing::debug!("the server's side of the job is not up: {error}"),
            }
            sleep(RETRY_AFTER).await;
        }
    }

    pub(super) async fn ask(&self, call: Call) -> Result<Value, Error> {
        self.ask_within(call, self.limits.idle()).await
    }

    async fn ask_within(&self, call: Call, patience: Duration) -> Result<Value, Error> {
        let reply = self.cell.request(
            &self.peer,
            call.channel,
            call.topic,
            Message::new(call.body),
            patience,
        );
        reply.await?.body.value().await
    }

    /// Whether the server still wants the result of a task. One that is ready has a `preview`.
    pub(super) async fn is_wanted(&self, task_id: &str, preview: Option<Preview>) -> Result<bool> {
        let check = || self.ask(Call::check_task(&self.context, task_id, preview));
        job::is_task_wanted(self.persist("checking the task", check).await?)
            .context("cannot check the task")
    }

    /// Each says whether the trainer is `queued`, and one is sent as soon as that changes.
    pub(super) async fn send_heartbeats(&self, queued: &Queued) -> Infallible {
        let mut changes = queued.subscribe();
        let mut said = None;
        loop {
            _ = timeout(HEARTBEAT_EVERY, changes.wait_for(|now| *now != said)).await; // either way one is due
            said = queued.borrow().clone();
            let call = Call::heartbeat(&self.context, said.as_deref());
            let message = Message::new(call.body);
            let sent = self
                .cell
                .notify(&self.peer, call.channel, call.topic, message);
            _ = sent.await; // a lost link is logged already
        }
    }

    /// Waits until the server has been out of reach for so long that a coordinator has given this site up.
    pub(super) async fn lost(&self) -> ExitReport {
        let limit = self.limits.absence();
        loop {
            self.cell.disconnected(&self.peer).await;
            let link = self.cell.connected(&self.peer);
            if timeout(limit, link).await.is_err() {
                let reason = format!("it had no link to its server for {limit:?}");
                return ExitReport::failed(code::INFRASTRUCTURE, reason);
            }
        }
    }

    /// Repeats `attempt` for as long as the network is to blame. If the server has dropped the job meanwhile, the
    /// site's heartbeat learns that and aborts it.
    pub(super) async fn persist<T, F>(
        &self,
        what: &str,
        mut attempt: impl FnMut() -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        loop {
            match attempt().await {
                Err(error) if error.is_transient() => self.back_off(what, &error).await,
                ended => return ended,
            }
        }
    }

    /// Says that something has failed, and waits until it is worth another try.
    pub(super) async fn back_off(&self, what: &str, error: &(dyn std::error::Error + Sync)) {
        tracing::warn!("{what} failed, and will be tried again: {error}");
        sleep(RETRY_AFTER).await;
        self.cell.connected(&self.peer).await;
    }

    pub(super) async fn close(&self) {
        self.cell.shutdown(Duration::ZERO).await;
    }
}

async fn take_notice(
    is_from_server: bool,
    request: Request,
    ended: CancellationToken,
) -> Result<Message, Fault> {
    let notice = ServerNotice::decode(request).await?;
    let is_obeyed = is_from_server && notice.is_end_of_job;
    if is_obeyed {
        ended.cancel();
    }
    Ok(notice.reply(is_obeyed))
}
