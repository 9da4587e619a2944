//! The links of one process, and the way of each frame from its link to a handler, a waiting request or another link.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use dashmap::DashMap;
use fedferry_core::stream::{self, Opening, Packet};
use fedferry_core::{Frame, Map, Value};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::cipher::Cipher;
use crate::exchange::Outbox;
use crate::greeting::Greeting;
use crate::inbound::{EndedStreams, StreamReader, Streams};
use crate::keyring::Keyring;
use crate::link::{FrameSink, Link};
use crate::route::{Endpoint, Route};
use crate::serve::Server;
use crate::transport::Connection;
use crate::{
    Arrival, Body, Certificate, Encoding, Error, Fault, Proxy, Settings, Workers, header, name,
};

/// A frame that waits for its sender's certificate counts as one request for each this many bytes.
const BYTES_PER_REQUEST: usize = 256 << 10;
/// With this much bulk data in memory, more than one stream's window, readers let their streams' consumers catch up.
const CROWDED: usize = 16 << 20;
/// With this much they wait for a part of the idle limit, since a disk that many peers write to stalls for seconds.
const OVERCROWDED: usize = 48 << 20;
const LONG_PAUSES_IN_IDLE: u32 = 4;
/// A pause holds up heartbeats too, so it stays well below the time between two.
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

type Admit = Box<dyn Fn(&str) -> Result<(), String> + Send + Sync>;
type AdmitCertificate = Box<dyn Fn(&Certificate) -> Result<(), String> + Send + Sync>;
type Guard = Box<dyn Fn(&Arrival<'_>) -> Result<(), String> + Send + Sync>;

/// What a cell lets its neighbours do.
#[derive(Default)]
pub(crate) struct Policy {
    pub(crate) admit: Option<Admit>,
    pub(crate) admit_certificate: Option<AdmitCertificate>,
    pub(crate) guard: Option<Guard>,
    pub(crate) forward: bool,
    pub(crate) exclusive_names: bool,
}

pub(crate) struct Router {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) outbox: Arc<Outbox>,
    pub(crate) server: Arc<Server>,
    pub(crate) workers: Workers,
    pub(crate) proxy: Option<Proxy>,
    pub(crate) links: DashMap<String, Arc<Link>>,
    pub(crate) links_changed: watch::Sender<()>,
    /// Ends dialing and listening.
    pub(crate) stopping: CancellationToken,
    /// Ends the links and the handlers.
    pub(crate) killed: CancellationToken,
    pub(crate) policy: Policy,
    ended_streams: Arc<EndedStreams>,
    /// Bytes of bulk frames that have arrived and are still in memory.
    bulk_held: Arc<AtomicUsize>,
}

impl Router {
    pub(crate) fn new(
        name: String,
        settings: Settings,
        policy: Policy,
        proxy: Option<Proxy>,
        keyring: Option<Keyring>,
    ) -> Self {
        let endpoint = Endpoint {
            name,
            settings,
            credentials: Mutex::default(),
            dial_failure: Mutex::default(),
            stats: Mutex::default(),
        };
        let outbox = Arc::new(Outbox::new(keyring));
        let killed = CancellationToken::new();
        let server = Server {
            cells: DashMap::new(),
            running: TaskTracker::new(),
            killed: killed.clone(),
            outbox: outbox.clone(),
        };
        Self {
            endpoint: Arc::new(endpoint),
            outbox,
            workers: Workers::new(settings.max_stream_work, server.running.clone()),
            server: Arc::new(server),
            proxy,
            links: DashMap::new(),
            links_changed: watch::Sender::default(),
            stopping: CancellationToken::new(),
            killed,
            policy,
            ended_streams: Arc::default(),
            bulk_held: Arc::default(),
        }
    }

    /// Runs a link over a connection whose greeting is done. One that this end dialed must still be attached.
    pub(crate) fn start_link(
        self: &Arc<Self>,
        connection: Connection,
        peer: Greeting,
        dialed: bool,
    ) -> Arc<Link> {
        let closed = self.killed.child_token();
        let (link, driver) = Link::new(connection, peer, dialed, self.endpoint.settings, closed);
        if !dialed {
            self.attach(&link); // before the first PONG, which tells the dialer that it is known
        }
        let arrivals = Arrivals {
            router: self.clone(),
            streams: Streams::new(self.ended_streams.clone()),
        };
        tokio::spawn(driver.run(arrivals, self.bulk_held.clone()));
        link
    }

    pub(crate) fn route(&self, link: Arc<Link>, here: &str, there: &str) -> Route {
        Route {
            endpoint: self.endpoint.clone(),
            link,
            here: here.into(),
            there: there.into(),
        }
    }

    pub(crate) fn spawn_connector(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.stopping.clone().run_until_cancelled_owned(work));
    }

    pub(crate) fn admits(&self, peer: &str) -> Result<(), String> {
        if self.server.cells.contains_key(peer)
            || self.links.get(peer).is_some_and(|link| link.dialed)
        {
            return Err(format!("the name {peer} is taken"));
        }
        let (owner, limit) = (
            name::owner(&self.endpoint.name, peer),
            self.endpoint.settings.max_peer_connections,
        );
        let others = self.links.iter().filter(|link| {
            link.peer != peer && name::owner(&self.endpoint.name, &link.peer) == owner
        });
        if others.count() >= limit {
            return Err(format!(
                "{owner} has reached the limit of {limit} connections, which is `peer-connections`"
            ));
        }
        self.policy
            .admit
            .as_ref()
            .map_or(Ok(()), |admit| admit(peer))
    }

    pub(crate) fn admits_certificate(&self, shown: Option<&Certificate>) -> Result<(), String> {
        match (&self.policy.admit_certificate, shown) {
            (Some(admit), Some(certificate)) => admit(certificate),
            _ => Ok(()),
        }
    }

    pub(crate) fn attach(&self, link: &Arc<Link>) {
        if let Some(older) = self.links.insert(link.peer.clone(), link.clone()) {
            older.close("a newer link took its name");
        }
        self.links_changed.send_replace(());
    }

    fn detach(&self, link: &Arc<Link>) {
        self.links
            .remove_if(&link.peer, |_, current| Arc::ptr_eq(current, link));
        self.links_changed.send_replace(());
    }

    pub(crate) fn link_towards(&self, there: &str) -> Result<Arc<Link>, Error> {
        let open = |hop| {
            self.links
                .get(hop)
                .map(|link| link.clone())
                .filter(|link| !link.is_closed())
        };
        name::hops(&self.endpoint.name, there)
            .into_iter()
            .find_map(open)
            .ok_or_else(|| Error::Unreachable(there.into()))
    }

    fn forward(&self, back: &Route, mut frame: Frame) {
        let destination = frame.headers.str(header::DESTINATION).unwrap_or_default();
        let mut steps = frame.headers.list(header::ROUTE).to_vec();
        let visited = |hop: &str| {
            steps
                .iter()
                .any(|step| step.as_list().and_then(|step| step.first()?.as_str()) == Some(hop))
        };
        let next = self
            .link_towards(destination)
            .ok()
            .filter(|_| self.policy.forward);
        let Some(next) = next.filter(|next| next.peer == destination || !visited(&next.peer))
        else {
            let fault =
                Fault::unreachable(format!("{} cannot reach {destination}", self.endpoint.name));
            return bounce(back, frame.headers, fault);
        };
        steps.push(vec![Value::from(&self.endpoint.name), header::unix_time().into()].into());
        frame.headers = frame
            .headers
            .with(header::ROUTE, steps)
            .with(header::FROM, &self.endpoint.name)
            .with(header::TO, &next.peer);
        if let Err(error) = next.post(frame) {
            tracing::debug!("cannot forward a message from {}: {error}", back.there);
        }
    }
}

/// Takes the frames of one link.
#[derive(Clone)]
struct Arrivals {
    router: Arc<Router>,
    streams: Arc<Streams>,
}

impl FrameSink for Arrivals {
    async fn receive(&self, link: &Arc<Link>, frame: Frame) {
        self.check_and_route(link, frame);
        // What is not read waits in the kernel. That keeps memory flat however many peers send at once.
        let held = self.router.bulk_held.load(Ordering::Relaxed);
        let long_pause = (held > OVERCROWDED)
            .then(|| (self.router.endpoint.settings.idle / LONG_PAUSES_IN_IDLE).min(LONGEST_PAUSE));
        if let Some(consumed) = self.streams.lagging(long_pause)
            && held > CROWDED
        {
            consumed.await;
        }
    }

    fn on_quiet(&self) {
        self.streams
            .drop_unopened(self.router.endpoint.settings.idle);
    }

    fn on_closed(&self, link: &Arc<Link>) {
        self.streams.clear();
        self.router.detach(link);
    }
}

impl Arrivals {
    /// It must not wait, or one slow handler would stall the whole link.
    fn check_and_route(&self, link: &Arc<Link>, mut frame: Frame) {
        let router = &self.router;
        let text = |key| frame.headers.str(key).unwrap_or_default();
        let origin = text(header::ORIGIN);
        let destination = text(header::DESTINATION);
        if !link.dialed && !name::is_within(origin, &link.peer) {
            return link.close(&format!("it sent a message in the name of {origin:?}"));
        }
        if name::check_name(origin)
            .and(name::check_name(destination))
            .is_err()
        {
            return tracing::debug!(
                "dropped a message from {} that has no valid origin and destination",
                link.peer
            );
        }
        let is_local = router.server.cells.contains_key(destination);
        let here = if is_local {
            destination
        } else {
            &router.endpoint.name
        };
        let route = router.route(link.clone(), here, origin);
        let arrival = Arrival {
            origin,
            channel: text(header::CHANNEL),
            topic: text(header::TOPIC),
            headers: &frame.headers,
        };
        let is_goodbye = arrival.channel == header::CELL_CHANNEL && arrival.topic == header::BYE;
        if !link.dialed
            && !is_goodbye
            && let Some(guard) = &router.policy.guard
            && let Err(reason) = guard(&arrival)
        {
            return bounce(&route, frame.headers, Fault::unauthenticated(reason));
        }
        if !is_local {
            return router.forward(&route, frame);
        }
        if frame.headers.is_set(header::SECURE) && frame.headers.is_set(header::ENCRYPTED) {
            return self.receive_secure(route, frame);
        }
        frame.headers.remove(header::SECURE); // from here on it means that the payload was verified
        self.deliver(route, frame);
    }

    fn receive_secure(&self, route: Route, frame: Frame) {
        if let Ok(keyring) = self.router.outbox.keyring(&route)
            && let Some(cipher) = keyring.known(&route.there)
        {
            return self.open_and_deliver(Ok(cipher), route, frame);
        }
        let cost = (1 + frame.payload.len() / BYTES_PER_REQUEST) as u32;
        let Ok(place) = route.link.requests.clone().try_acquire_many_owned(cost) else {
            return bounce(
                &route,
                frame.headers,
                Fault::unavailable("too many secure messages wait for a certificate"),
            );
        };
        let arrivals = self.clone();
        tokio::spawn(async move {
            let cipher = arrivals.router.outbox.cipher(&route).await;
            arrivals.open_and_deliver(cipher, route, frame);
            drop(place);
        });
    }

    fn open_and_deliver(&self, cipher: Result<Arc<Cipher>, Error>, route: Route, mut frame: Frame) {
        let open = |cipher: Arc<Cipher>| {
            self.router
                .outbox
                .keyring(&route)?
                .open(&cipher, &route.there, &mut frame)
        };
        match cipher.and_then(open) {
            Ok(()) => self.deliver(route, frame),
            Err(error) => {
                tracing::warn!("refused a secure message: {error}");
                bounce(&route, frame.headers, error.into());
            }
        }
    }

    /// Hands on a message that has reached its cell.
    fn deliver(&self, route: Route, frame: Frame) {
        let pending = &self.router.outbox.pending;
        let text = |key| frame.headers.str(key).unwrap_or_default();
        match (
            text(header::TYPE),
            text(header::CHANNEL),
            text(header::TOPIC),
        ) {
            (header::REQUEST, stream::CHANNEL, _) => self.deliver_packet(route, frame),
            (header::REQUEST, header::CELL_CHANNEL, header::WORKING) => {
                pending.hear_working(&route.there, frame.headers.str(header::REQUEST_ID))
            }
            (header::REQUEST, ..) => self.router.server.plain(route, frame),
            _ => pending.hear_plain_reply(&route, frame),
        }
    }

    fn deliver_packet(&self, route: Route, frame: Frame) {
        let secure = frame.headers.is_set(header::SECURE);
        let topic = frame
            .headers
            .str(header::TOPIC)
            .unwrap_or_default()
            .to_owned();
        match Packet::decode(&topic, frame.headers, frame.payload) {
            Ok(packet @ (Packet::Chunk(_) | Packet::Abandoned(_))) => {
                if let Some((opening, reader)) = self.streams.receive(route, packet, secure) {
                    self.deliver_stream(opening, reader);
                }
            }
            Ok(packet) => self
                .router
                .outbox
                .pending
                .hear_from_receiver(&route.there, packet),
            Err(error) => tracing::debug!("dropped a message from {}: {error}", route.there),
        }
    }

    fn deliver_stream(&self, opening: Opening, reader: StreamReader) {
        let route = reader.route().clone();
        let encoding = Encoding::named(opening.headers.str(header::STREAM_ENCODING));
        let body = Body::arriving(
            encoding,
            opening.size,
            reader.clone(),
            route.endpoint.settings.body,
        );
        if opening.channel == header::REPLY_CHANNEL {
            self.router
                .outbox
                .pending
                .hear_streamed_reply(&route.there, opening, body);
        } else {
            self.router.server.streamed(route, opening, body, reader);
        }
    }
}

/// Tells the origin of an undeliverable message, if it is waiting to hear.
fn bounce(back: &Route, headers: Map, fault: Fault) {
    tracing::debug!(
        "turned back a message from {}: {}",
        back.there,
        fault.reason
    );
    let text = |key| headers.str(key).unwrap_or_default().to_owned();
    let (channel, topic) = (text(header::CHANNEL), text(header::TOPIC));
    if channel == stream::CHANNEL {
        if let Ok(packet @ Packet::Chunk(_)) = Packet::decode(&topic, headers, Bytes::new())
            && let (mut receiver, Packet::Chunk(chunk)) =
                (stream::Receiver::new(packet.id(), 0), packet)
        {
            _ = receiver.receive(chunk); // only so that the refusal names the stream
            back.post_packet(receiver.refuse(&fault.reason));
        }
    } else if headers.is_set(header::REPLY_EXPECTED) {
        let returned = (fault.into_headers())
            .with(
                header::REQUEST_ID,
                vec![Value::from(text(header::REQUEST_ID))],
            )
            .with("cn__return_reason", "cant_forward")
            .with(header::ORIGINAL_HEADERS, headers);
        back.post(back.frame(header::RETURN, &channel, &topic, returned, None));
    }
}
