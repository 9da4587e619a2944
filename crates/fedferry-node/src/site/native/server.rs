//! The job's own cell, and how it speaks to the job's cell on the server.

use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Result, ensure};
use fedferry_core::{Map, Shareable, Value};
use fedferry_net::{Cell, Error, Message};
use tokio::time::sleep;

use crate::protocol::{self, PATIENCE, SERVER, aux, feature};
use crate::site::Site;

const HEARTBEAT_EVERY: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_millis(500);

pub(super) struct Server {
    pub(super) cell: Cell,
    /// The name of the job's cell on the server.
    pub(super) peer: String,
    /// Says who we are in every message.
    properties: Map,
    features: OnceLock<Vec<Value>>,
}

impl Server {
    pub(super) fn new(site: &Site, job: &str) -> Result<Self> {
        let properties = Map::new().with("__identity_name__", &site.kit.name).with("__run_num__", job);
        Ok(Self { cell: site.cell.child(job)?, peer: format!("{SERVER}.{job}"), properties, features: OnceLock::new() })
    }

    /// Waits for the server's side of the job, and learns what that can do.
    pub(super) async fn greet(&self) -> Result<()> {
        let hello = Shareable::new().with_header(aux::FEATURES, Value::from_iter(feature::ALL));
        let reply = self.persist("greeting the server", || self.aux(aux::SYNC, hello.clone())).await?;
        self.features.get_or_init(|| reply.headers.list(aux::FEATURES).to_vec());
        ensure!(self.can(feature::BLOCKS), "native jobs need a fedferry coordinator");
        Ok(())
    }

    pub(super) fn can(&self, feature: &str) -> bool {
        self.features.get().is_some_and(|features| features.iter().any(|known| known.as_str() == Some(feature)))
    }

    /// A Shareable that says who we are, as tasks and results need.
    pub(super) fn shareable(&self) -> Shareable {
        protocol::from_peer(&self.properties)
    }

    pub(super) async fn ask(&self, channel: &str, topic: &str, request: Shareable) -> Result<Value, Error> {
        self.cell.request(&self.peer, channel, topic, Message::new(request), PATIENCE).await?.body.value().await
    }

    pub(super) async fn aux(&self, topic: &str, request: Shareable) -> Result<Shareable, Error> {
        Ok(self.ask(aux::CHANNEL, topic, self.addressed(topic, request)).await?.try_into()?)
    }

    fn addressed(&self, topic: &str, request: Shareable) -> Shareable {
        request.with_header(aux::TOPIC, topic).with_header("__peer_props__", self.properties.clone())
    }

    pub(super) async fn send_heartbeats(&self) {
        loop {
            sleep(HEARTBEAT_EVERY).await;
            let beat = Message::new(self.addressed(aux::HEARTBEAT, Shareable::new()));
            _ = self.cell.notify(&self.peer, aux::CHANNEL, aux::HEARTBEAT, beat).await; // a lost link is logged already
        }
    }

    /// Repeats `attempt` for as long as the network is to blame. If the server has dropped the job meanwhile, the
    /// site's heartbeat learns that and aborts it.
    pub(super) async fn persist<T, F>(&self, what: &str, mut attempt: impl FnMut() -> F) -> Result<T, Error>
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

    pub(super) async fn back_off(&self, what: &str, error: &(dyn std::error::Error + Sync)) {
        tracing::warn!("{what} failed, and will be tried again: {error}");
        sleep(RETRY_AFTER).await;
        self.cell.connected(&self.peer).await;
    }

    pub(super) async fn close(&self) {
        self.cell.shutdown(Duration::ZERO).await;
    }
}
