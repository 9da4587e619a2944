//! Gives a site one of the machine's commands, and turns whatever happens into a reply.

use std::sync::Arc;
use std::time::Duration;

use fedferry_admin::{AdminMessage, Code, Refusal};
use fedferry_core::Value;
use fedferry_net::{Cell, Error, Message};
use tokio::time::{sleep, timeout};

use super::machine::{Command, Reply};
use super::revocation::Revoker;
use super::study::Study;
use crate::proto::admin::{AbortReply, CHANNEL, JobCommands, SiteSettings, hold_token};
use crate::support::limits;

/// Time for a site whose link is back to send its heartbeat, which says whether it was restarted.
const REPEAT_AFTER: Duration = Duration::from_secs(1);

pub(super) struct Commander {
    pub(super) cell: Cell,
    commands: JobCommands,
    study: Arc<Study>,
    revoker: Arc<Revoker>,
}

impl Commander {
    pub(super) fn new(
        cell: Cell,
        commands: JobCommands,
        study: Arc<Study>,
        revoker: Arc<Revoker>,
    ) -> Self {
        Self {
            cell,
            commands,
            study,
            revoker,
        }
    }

    pub(super) async fn give(&self, site: &str, command: Command) -> Reply {
        self.carry_out(site, command)
            .await
            .unwrap_or_else(Reply::Refused)
    }

    async fn carry_out(&self, site: &str, command: Command) -> Result<Reply, Refusal> {
        match command {
            Command::Reserve => self.reserve(site).await,
            Command::Deploy => {
                self.deploy(site).await?;
                // While the hold lives, asking again gives the same token.
                self.reserve(site).await
            }
            Command::Start { token } => {
                let revoked = self.revoker.signed_list();
                let start = self.commands.start(&token, self.settings(site), revoked);
                self.ask(site, start.map_err(unsigned)?).await?;
                Ok(Reply::Done)
            }
            Command::Release { token } => {
                self.ask(site, self.commands.cancel_hold(&token)).await?;
                Ok(Reply::Done)
            }
            Command::Abort => {
                let reply = AbortReply::decode(&self.ask(site, self.commands.abort()).await?);
                Ok(if reply.was_running {
                    Reply::Done
                } else {
                    Reply::NotRunning
                })
            }
        }
    }

    async fn deploy(&self, site: &str) -> Result<(), Refusal> {
        let deploy = self.commands.deploy(self.settings(site));
        self.ask(site, deploy.map_err(unsigned)?).await.map(drop)
    }

    fn settings<'a>(&self, site: &'a str) -> SiteSettings<'a> {
        SiteSettings {
            site,
            config: self.study.job.config_for(site),
            site_keys: self.study.job.keys_only_for(site),
        }
    }

    /// A site whose operator approves each app wants to see it before it holds anything.
    async fn reserve(&self, site: &str) -> Result<Reply, Refusal> {
        match self.check_resources(site).await {
            Err(refusal) if refusal.code == Code::NeedsApp => {
                self.deploy(site).await?;
                self.check_resources(site).await
            }
            outcome => outcome,
        }
    }

    async fn check_resources(&self, site: &str) -> Result<Reply, Refusal> {
        let token = hold_token(self.ask(site, self.commands.check_resources()).await?);
        Ok(Reply::Held { token })
    }

    async fn ask(&self, site: &str, command: AdminMessage) -> Result<AdminMessage, Refusal> {
        match self.request(site, command.into()).await {
            Ok(reply) => reply.refusal().map_or(Ok(reply), Err),
            // Such as an app that is past the site's limit for a frame.
            Err(error @ Error::Invalid(_)) => Err(Refusal::new(Code::Other, error)),
            Err(error) => Err(Refusal::new(Code::Unreachable, error)),
        }
    }

    /// Every command can be repeated, so a link that comes back within the idle limit costs nothing.
    async fn request(&self, site: &str, command: Value) -> Result<AdminMessage, Error> {
        loop {
            let message = Message::new(command.clone());
            let error = match self
                .cell
                .request(site, CHANNEL, CHANNEL, message, limits::idle())
                .await
            {
                Ok(reply) => return Ok(AdminMessage::try_from(&reply.body.value().await?)?),
                Err(error) => error,
            };
            let is_cut = matches!(error, Error::LinkLost { .. } | Error::Unreachable(_));
            if !is_cut
                || timeout(limits::idle(), self.cell.connected(site))
                    .await
                    .is_err()
            {
                return Err(error);
            }
            sleep(REPEAT_AFTER).await;
        }
    }
}

fn unsigned(error: anyhow::Error) -> Refusal {
    format!("the coordinator cannot sign the job: {error:#}").into()
}
