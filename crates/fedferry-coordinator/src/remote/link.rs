//! The link to the server, which is made again after a cut.

use std::sync::Once;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use fedferry_job::kit::{Kind, Kit, expiry};
use fedferry_job::support::Limits;
use fedferry_job::support::names::SERVER;
use fedferry_net::{Cell, DialFailure, Identity, Security, Trust};
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};

use crate::wire::{self, Ask, CHANNEL, SUBMITTER_CELL};

const PAUSE: Duration = Duration::from_millis(200);
const HANG_UP_WITHIN: Duration = Duration::from_secs(1);
/// Of one piece of work that is cut again and again.
const MAX_ATTEMPTS: u32 = 100;

pub(super) struct Link {
    pub(super) cell: Cell,
    pub(super) kit: Kit,
    /// Who asks, and signs.
    pub(super) identity: Identity,
    security: Security,
    redialing: Once,
}

impl Link {
    pub(super) async fn dial(kit: Kit, limits: Limits) -> Result<Self> {
        let (owner, identity) = match kit.kind {
            Kind::Researcher => (kit.name.as_str(), kit.identity.clone()),
            Kind::Server | Kind::Submitter => (SUBMITTER_CELL, kit.submitter()?),
            Kind::Site => bail!(
                "{} is the kit of the site {}; this needs a researcher's kit, or the server's",
                kit.folder.display(),
                kit.name
            ),
        };
        expiry::warn_if_near(identity.certificate());
        let trust = Trust::new(identity.clone(), kit.roots.clone());
        let security = Security::Mutual(trust.with_common_name(SERVER, &kit.server_identity));
        let cell = Cell::builder(&format!("{owner}.ask~{}", uuid::Uuid::new_v4().simple()))
            .settings(limits.of_cell())
            .proxy(kit.federation.proxy_for(&kit.server_url)?)
            .build()?;
        let dialed = cell.connect(&kit.server_url, &security, Some(SERVER)).await;
        dialed.map_err(|error| match kit.kind {
            Kind::Researcher => anyhow!(
                "{error}; `fedferry doctor {}` checks the way to the server",
                kit.folder.display()
            ),
            _ => anyhow!(
                "{error}; `fedferry serve {}` starts the server",
                kit.folder.display()
            ),
        })?;
        Ok(Self {
            cell,
            kit,
            identity,
            security,
            redialing: Once::new(),
        })
    }

    pub(super) async fn hang_up(&self) {
        self.cell.shutdown(HANG_UP_WITHIN).await;
    }

    /// One attempt, with the bytes of a file each way.
    pub(super) async fn exchange<T: DeserializeOwned>(
        &self,
        ask: &Ask,
        bytes: Bytes,
    ) -> Result<(T, Bytes)> {
        let (message, idle) = (wire::encode(ask, bytes)?, self.cell.settings().idle);
        let reply = self
            .cell
            .request(SERVER, CHANNEL, CHANNEL, message, idle)
            .await?;
        wire::decode(reply, "the server", "this machine").await
    }

    pub(super) async fn ask<T: DeserializeOwned>(&self, ask: &Ask) -> Result<T> {
        Ok(self.persist(|| self.exchange(ask, Bytes::new())).await?.0)
    }

    /// For a request that is answered with a piece of a file.
    pub(super) async fn read(&self, ask: &Ask) -> Result<Bytes> {
        Ok(self
            .persist(|| self.exchange::<()>(ask, Bytes::new()))
            .await?
            .1)
    }

    /// Repeats `work` after each cut, unless the server stays away for the idle limit.
    pub(super) async fn persist<T, F: Future<Output = Result<T>>>(
        &self,
        work: impl Fn() -> F,
    ) -> Result<T> {
        let mut attempts = 1;
        loop {
            match work().await {
                Err(error) if wire::is_transient(&error) && attempts < MAX_ATTEMPTS => {
                    let idle = self.cell.settings().idle;
                    tracing::warn!("{error:#}; trying again for {idle:?}");
                    let is_back = timeout(idle, self.restore()).await;
                    is_back.map_err(|_| error)??;
                }
                outcome => return outcome,
            }
            attempts += 1;
        }
    }

    /// Waits until there is a link again, or the server has refused the kit.
    pub(super) async fn restore(&self) -> Result<()> {
        sleep(PAUSE).await;
        while !self.cell.is_connected(SERVER) {
            let mut started = Ok(());
            self.redialing.call_once(|| {
                started = self
                    .cell
                    .keep_connected(&self.kit.server_url, &self.security, SERVER);
            });
            started.context("cannot dial the server again")?;
            let failure = self.cell.dial_failure();
            if let Some(refusal) = failure.as_ref().and_then(DialFailure::certificate_refusal) {
                bail!("the server has refused this kit: {refusal}");
            }
            sleep(PAUSE).await;
        }
        Ok(())
    }
}
