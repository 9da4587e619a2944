//! Gives a site one of the machine's commands, and turns whatever happens into a reply.

use std::sync::Arc;
use std::time::Duration;

use fedferry_admin::{AdminMessage, Code, Refusal};
use fedferry_core::Value;
use fedferry_job::kit::SignedList;
use fedferry_job::proto::admin::{AbortReply, CHANNEL, JobCommands, SiteSettings, hold_token};
use fedferry_job::spec::JobSpec;
use fedferry_net::{Cell, Error, Message};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::machine::{Command, CommandOutcome};

/// Time for a site whose link is back to send its heartbeat, which says whether it was restarted.
const REPEAT_AFTER: Duration = Duration::from_secs(1);

pub(super) struct Commander {
    /// The server's own.
    pub(super) cell: Cell,
    pub(super) commands: JobCommands,
    pub(super) spec: Arc<JobSpec>,
    pub(super) revoked: watch::Receiver<Option<SignedList>>,
}

impl Commander {
    pub(crate) async fn give(&self, site: &str, command: Command) -> CommandOutcome {
        self.carry_out(site, command)
            .await
            .unwrap_or_else(CommandOutcome::Refused)
    }

    async fn carry_out(&self, site: &str, command: Command) -> Result<CommandOutcome, Refusal> {
        match command {
            Command::Reserve => self.reserve(site).await,
            Command::Deploy => {
                self.deploy(site).await?;
                // While the hold lives, asking again gives the same token.
                self.reserve(site).await
            }
            Command::Start { token } => {
                let revoked = self.revoked.borrow().as_ref().map(|list| list.pem.clone());
                let start = self.commands.start(&token, self.settings(site), revoked);
                self.ask(site, start.map_err(unsigned)?).await?;
                Ok(CommandOutcome::Done)
            }
            Command::Release { token } => {
                self.ask(site, self.commands.cancel_hold(&token)).await?;
                Ok(CommandOutcome::Done)
            }
            Command::Abort => {
                let reply = AbortReply::decode(&self.ask(site, self.commands.abort()).await?);
                Ok(if reply.was_running {
                    CommandOutcome::Done
                } else {
                    CommandOutcome::NotRunning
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
            config: self.spec.config_for(site),
            site_keys: self.spec.keys_only_for(site),
        }
    }

    /// A site whose operator approves each app wants to see it before it holds anything.
    async fn reserve(&self, site: &str) -> Result<CommandOutcome, Refusal> {
        match self.check_resources(site).await {
            Err(refusal) if refusal.code == Code::NeedsApp => {
                self.deploy(site).await?;
                self.check_resources(site).await
            }
            outcome => outcome,
        }
    }

    async fn check_resources(&self, site: &str) -> Result<CommandOutcome, Refusal> {
        let token = hold_token(self.ask(site, self.commands.check_resources()).await?);
        Ok(CommandOutcome::Held { token })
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
        let idle = self.cell.settings().idle;
        loop {
            let message = Message::new(command.clone());
            let error = match self
                .cell
                .request(site, CHANNEL, CHANNEL, message, idle)
                .await
            {
                Ok(reply) => return Ok(AdminMessage::try_from(&reply.body.value().await?)?),
                Err(error) => error,
            };
            let is_cut = matches!(error, Error::LinkLost { .. } | Error::Unreachable(_));
            if !is_cut || timeout(idle, self.cell.connected(site)).await.is_err() {
                return Err(error);
            }
            sleep(REPEAT_AFTER).await;
        }
    }
}

fn unsigned(error: anyhow::Error) -> Refusal {
    format!("the coordinator cannot sign the job: {error:#}").into()
}
