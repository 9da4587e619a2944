//! The job's own cell, and how it speaks to the job's cell on the server.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fedferry_core::{Map, Shareable, Value};
use fedferry_net::{Cell, Error, Fault, Message, Request};
use tokio::sync::SetOnce;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::limits;
use crate::protocol::{self, SERVER, aux, feature, task};
use crate::site::Site;
use crate::site::jobs::Job;

const HEARTBEAT_EVERY: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_millis(500);

pub(super) struct Server {
    pub(super) cell: Cell,
    /// The name of the job's cell on the server.
    pub(super) peer: String,
    /// Says who we are in every message.
    pub(super) properties: Map,
    /// Cancelled once the server has said that the job is over.
    pub(super) ended: CancellationToken,
    pub(super) job: Arc<Job>,
    features: SetOnce<Vec<Value>>,
}

impl Server {
    pub(super) fn new(site: &Site, job: &Arc<Job>) -> Result<Self> {
        let id = &job.id;
        let properties = Map::new().with("__identity_name__", &site.kit.name).with("__run_num__", id);
        let (cell, peer, ended) = (site.cell.child(id)?, format!("{SERVER}.{id}"), CancellationToken::new());
        let (server, on_end) = (peer.clone(), ended.clone());
        cell.handle(aux::CHANNEL, "*", move |request| {
            let is_end = request.origin == server && request.topic == aux::END_RUN;
            answer(request, is_end.then(|| on_end.clone()))
        });
        Ok(Self { cell, peer, properties, ended, job: job.clone(), features: SetOnce::new() })
    }

    /// Waits for the server's side of the job, and learns what that can do. Until that is up, NVFlare refuses in
    /// several ways or says nothing. If it never comes up, the site's heartbeat learns that and aborts the job.
    pub(super) async fn greet(&self) {
        let hello =
            self.addressed(aux::SYNC, Shareable::new().with_header(aux::FEATURES, Value::from_iter(feature::ALL)));
        for attempt in 1..=u32::MAX {
            let greeting = async {
                let patience = (RETRY_AFTER * attempt).min(limits::idle());
                let reply =
                    self.cell.request(&self.peer, aux::CHANNEL, aux::SYNC, Message::new(hello.clone()), patience);
                let headers = Shareable::try_from(reply.await?.body.value().await?)?.headers;
                let code = headers.str(aux::CODE).unwrap_or(aux::OK);
                anyhow::ensure!(code == aux::OK, "it answers {code}");
                Ok(headers.list(aux::FEATURES).to_vec())
            };
            match greeting.await {
                Ok(features) => return self.features.set(features).unwrap_or_default(),
                Err(error) if attempt % 20 == 0 => {
                    tracing::warn!("still waiting for the server's side of the job: {error}")
                }
                Err(_) => {}
            }
            sleep(RETRY_AFTER).await;
        }
    }

    pub(super) async fn greeted(&self) {
        self.features.wait().await;
    }

    pub(super) fn can(&self, feature: &str) -> bool {
        self.features.get().is_some_and(|features| features.iter().any(|known| known.as_str() == Some(feature)))
    }

    /// A Shareable that says who we are, as tasks and results need.
    pub(super) fn shareable(&self) -> Shareable {
        protocol::from_peer(&self.properties)
    }

    pub(super) async fn ask(&self, channel: &str, topic: &str, request: Shareable) -> Result<Value, Error> {
        self.cell.request(&self.peer, channel, topic, Message::new(request), limits::idle()).await?.body.value().await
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

    /// Waits until a coordinator has been out of reach for so long that it has given this site up, if it is there at
    /// all. An NVFlare server may come back to its job at any time.
    pub(super) async fn given_up(&self) -> String {
        loop {
            self.cell.disconnected(&self.peer).await;
            let is_back = timeout(limits::absence(), self.cell.connected(&self.peer)).await.is_ok();
            if !is_back && (self.can(feature::BLOCKS) || !self.features.initialized()) {
                return format!("it had no link to its server for {:?}", limits::absence());
            }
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

/// Answers an aux message. `ended` is given for the one that ends the job.
async fn answer(request: Request, ended: Option<CancellationToken>) -> Result<Message, Fault> {
    let code = ended.inspect(CancellationToken::cancel).map_or(aux::TOPIC_UNKNOWN, |_| aux::OK);
    let mut headers = Shareable::try_from(request.message.body.value().await?)?.headers;
    Ok(Message::new(
        Shareable::new().with_header(aux::CODE, code).with_header(task::COOKIES, headers.remove(task::COOKIES)),
    ))
}
