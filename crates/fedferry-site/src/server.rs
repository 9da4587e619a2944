//! The server, as a site's own cell speaks to it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;
use fedferry_core::Protocol;
use fedferry_job::kit::Kit;
use fedferry_job::proto::job::{Call, LogFile, accepted};
use fedferry_job::proto::membership::{
    self, Admission, ChallengeReply, Credentials, Heartbeat, HeartbeatReply, MemberRequest, Proof,
    Registration,
};
use fedferry_job::proto::outcome::JobOutcome;
use fedferry_job::proto::{JobContext, SiteContext};
use fedferry_job::support::names::SERVER;
use fedferry_net::{Cell, Error, Message};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::egress::Cleared;
use crate::store::saved::SavedState;

pub(crate) const RETRY_AFTER: Duration = Duration::from_secs(2);

pub(crate) struct Server {
    cell: Cell,
    site: SiteContext,
    saved: Arc<SavedState>,
    /// Why the latest registration or heartbeat has failed.
    refusal: Mutex<Option<String>>,
}

impl Server {
    pub(crate) fn new(cell: Cell, kit: &Kit, saved: Arc<SavedState>) -> Self {
        cell.set_credentials(saved.credentials().headers());
        Self {
            cell,
            site: context_of(kit),
            saved,
            refusal: Mutex::default(),
        }
    }

    pub(crate) fn note_refusal(&self, cause: String) {
        *self.refusal.lock() = Some(cause);
    }

    /// Why the server has not taken the site in, if it can be reached and has not.
    pub(crate) fn refusal(&self) -> Option<String> {
        self.refusal
            .lock()
            .clone()
            .filter(|_| self.cell.is_connected(SERVER))
    }

    /// `None` until the site has registered.
    pub(crate) fn credentials(&self) -> Option<Credentials> {
        Some(self.saved.credentials()).filter(|credentials| !credentials.is_empty())
    }

    pub(crate) fn forget_credentials(&self) {
        self.set_credentials(Credentials::default());
    }

    fn set_credentials(&self, credentials: Credentials) {
        let headers = credentials.headers();
        self.saved.set_credentials(credentials);
        self.cell.set_credentials(headers);
    }

    /// Whether the site has a link and has registered.
    pub(crate) fn is_connected(&self) -> bool {
        self.cell.is_connected(SERVER) && self.credentials().is_some()
    }

    /// Gets the site a token. Returns the server's version if it is NVFlare.
    pub(crate) async fn register(
        &self,
        kit: &Kit,
        allow_log_streaming: bool,
    ) -> Result<Option<String>> {
        let nonce = challenge(&self.cell, kit).await?.nonce;
        let proof = Proof {
            certificate: Bytes::copy_from_slice(kit.identity.certificate_pem()),
            signature: kit
                .identity
                .sign(format!("{}{nonce}", kit.name).as_bytes())?
                .into(),
        };
        let registration = Registration {
            project: kit.project.clone(),
            proof,
            protocol: Some(Protocol::OURS),
            allow_log_streaming,
        };
        let reply = self.ask(&MemberRequest::Register(registration)).await?;
        let admission = Admission::decode(reply, &kit.name).await?;
        self.set_credentials(admission.credentials);
        Ok(admission.nvflare_version)
    }

    pub(crate) async fn heartbeat(&self, heartbeat: Heartbeat) -> Result<HeartbeatReply, Error> {
        let reply = self.ask(&MemberRequest::Heartbeat(heartbeat)).await?;
        Ok(HeartbeatReply::decode(&reply))
    }

    /// Tells the server how a job ended, and keeps trying until it has heard.
    pub(crate) async fn report_outcome(&self, outcome: &Cleared<JobOutcome>) {
        let request = MemberRequest::Outcome(JobOutcome::clone(outcome));
        loop {
            self.cell.connected(SERVER).await;
            match self.ask(&request).await {
                Ok(_) => return,
                Err(error) if error.is_transient() => sleep(RETRY_AFTER).await,
                Err(error) => {
                    return tracing::warn!("cannot report the end of job {}: {error}", outcome.job);
                }
            }
        }
    }

    pub(crate) async fn send_log(&self, job: &str, log: &Cleared<LogFile>) -> Result<()> {
        let sender = JobContext {
            site: self.site.name.clone(),
            job: job.into(),
        };
        let call = Call::log_file(&sender, log);
        let message = Message::new(call.body);
        let idle = self.cell.settings().idle;
        let reply = self
            .cell
            .request(SERVER, call.channel, call.topic, message, idle)
            .await?;
        accepted(reply.body.value().await?).map(drop)
    }

    pub(crate) async fn quit(&self) -> Result<(), Error> {
        self.ask(&MemberRequest::Quit).await.map(drop)
    }

    async fn ask(&self, request: &MemberRequest) -> Result<Message, Error> {
        ask(&self.cell, &self.site, request).await
    }
}

/// Makes the server prove who it is. This needs no registration, and changes nothing there.
pub(crate) async fn challenge(cell: &Cell, kit: &Kit) -> Result<ChallengeReply> {
    let nonce = uuid::Uuid::new_v4().to_string();
    let request = MemberRequest::Challenge {
        nonce: nonce.clone(),
    };
    let reply = ChallengeReply::decode(ask(cell, &context_of(kit), &request).await?).await?;
    let certificate = kit.roots.verify(&reply.proof.certificate)?;
    let name = &certificate.name;
    let expected = &kit.server_identity;
    ensure!(
        kit.is_of_server(&certificate),
        "the server is {name:?}, but the kit expects {expected:?}"
    );
    let has_signed =
        certificate.has_signed(format!("{name}{nonce}").as_bytes(), &reply.proof.signature);
    ensure!(has_signed, "the server did not prove that it is {name:?}");
    Ok(reply)
}

async fn ask(cell: &Cell, site: &SiteContext, request: &MemberRequest) -> Result<Message, Error> {
    cell.request(
        SERVER,
        membership::CHANNEL,
        request.topic(),
        request.encode(site),
        cell.settings().idle,
    )
    .await
}

fn context_of(kit: &Kit) -> SiteContext {
    SiteContext {
        project: kit.project.clone(),
        name: kit.name.clone(),
        full_name: kit.full_name.clone(),
        is_leaf: kit.is_leaf,
    }
}
