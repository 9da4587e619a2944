//! Gives a site one of the machine's commands, and turns whatever happens into a reply.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fs, io};

use bytes::Bytes;
use fedferry_admin::{AdminMessage, Code, Refusal};
use fedferry_core::Value;
use fedferry_job::kit::SignedList;
use fedferry_job::proto::admin::{AbortReply, CHANNEL, JobCommands, hold_token};
use fedferry_net::{Cell, Error, Message};
use tokio::sync::{Mutex, watch};
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};

use super::machine::{Command, CommandOutcome};

/// Time for a site whose link is back to send its heartbeat, which says whether it was restarted.
const REPEAT_AFTER: Duration = Duration::from_secs(1);

/// The zip of a job's app.
pub(crate) enum AppZip {
    Packed(Bytes),
    /// It is in memory only while it is being sent, since many jobs may be waiting.
    Stored {
        file: PathBuf,
        read: Mutex<Weak<Vec<u8>>>,
    },
}

struct SharedZip(Arc<Vec<u8>>);

impl AsRef<[u8]> for SharedZip {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl AppZip {
    pub(crate) fn stored(file: PathBuf) -> Self {
        let read = Mutex::default();
        Self::Stored { file, read }
    }

    async fn bytes(&self) -> io::Result<Bytes> {
        match self {
            Self::Packed(zip) => Ok(zip.clone()),
            Self::Stored { file, read } => {
                let mut read = read.lock().await;
                let zip = match read.upgrade() {
                    Some(zip) => zip,
                    None => block_in_place(|| fs::read(file))?.into(),
                };
                *read = Arc::downgrade(&zip);
                Ok(Bytes::from_owner(SharedZip(zip)))
            }
        }
    }
}

pub(super) struct Commander {
    /// The server's own.
    pub(super) cell: Cell,
    pub(super) commands: JobCommands,
    pub(super) app: AppZip,
    pub(super) revoked: watch::Receiver<Option<SignedList>>,
    /// The sites that have been sent the app before their first hold.
    pub(super) shown: Mutex<BTreeSet<String>>,
}

impl Commander {
    /// Unless it `is_turn` of the job, a site holds nothing for it.
    pub(crate) async fn give(&self, site: &str, command: Command, is_turn: bool) -> CommandOutcome {
        self.carry_out(site, command, is_turn)
            .await
            .unwrap_or_else(CommandOutcome::Refused)
    }

    async fn carry_out(
        &self,
        site: &str,
        command: Command,
        is_turn: bool,
    ) -> Result<CommandOutcome, Refusal> {
        match command {
            Command::Reserve => self.reserve(site, is_turn).await,
            Command::Deploy => {
                self.deploy(site).await?;
                // While the hold lives, asking again gives the same token.
                self.reserve(site, is_turn).await
            }
            Command::Start { token } => {
                let revoked = self.revoked.borrow().as_ref().map(|list| list.pem.clone());
                self.ask(site, self.commands.start(site, &token, revoked))
                    .await?;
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
        let app = self.app.bytes().await;
        let app = app.map_err(|error| format!("the server cannot read the job's app: {error}"))?;
        self.ask(site, self.commands.deploy(site, app))
            .await
            .map(drop)
    }

    /// A site whose operator approves each app wants to see it before it holds anything.
    async fn reserve(&self, site: &str, is_turn: bool) -> Result<CommandOutcome, Refusal> {
        // So that every site names what it lacks, before any starts a trainer.
        let job = &self.commands.job;
        let needs_software = !job.requires.is_empty() || job.image.is_some();
        if needs_software && self.shown.lock().await.insert(site.into()) {
            self.deploy(site).await?;
        }
        let check = || self.ask(site, self.commands.check_resources(is_turn));
        let mut reply = check().await;
        if matches!(&reply, Err(refusal) if refusal.code == Code::NeedsApp) {
            self.deploy(site).await?;
            reply = check().await;
        }
        let token = hold_token(reply?);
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
