//! What the cells of one process share: links, routing, and the tables that match answers to questions.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use dashmap::DashMap;
use fedferry_core::stream::{self, Packet, Stats};
use fedferry_core::{Frame, Map, Value};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::cipher::Cipher;
use crate::exchange::Exchanges;
use crate::inbound::Ended;
use crate::link::Link;
use crate::path::Path;
use crate::secure::{self, Keyring};
use crate::serve::{self, Handlers};
use crate::{Arrival, Error, Fault, Proxy, Settings, Workers, header, name};

/// A frame that waits for its sender's certificate counts as one request for each this many bytes.
const BYTES_PER_REQUEST: usize = 256 << 10;

type Admit = Box<dyn Fn(&str) -> Result<(), String> + Send + Sync>;
type Guard = Box<dyn Fn(&Arrival<'_>) -> Result<(), String> + Send + Sync>;

/// What a cell lets its neighbours do.
#[derive(Default)]
pub(crate) struct Policy {
    pub(crate) admit: Option<Admit>,
    pub(crate) guard: Option<Guard>,
    pub(crate) forward: bool,
}

pub(crate) struct Hub {
    pub(crate) name: String,
    pub(crate) settings: Settings,
    pub(crate) policy: Policy,
    pub(crate) proxy: Option<Proxy>,
    pub(crate) keyring: Option<Keyring>,
    pub(crate) cells: DashMap<String, Arc<Handlers>>,
    pub(crate) links: DashMap<String, Arc<Link>>,
    pub(crate) links_changed: watch::Sender<()>,
    /// Added to whatever this process sends upstream.
    pub(crate) credentials: Mutex<Map>,
    pub(crate) exchanges: Exchanges,
    pub(crate) ended: Ended,
    pub(crate) handlers_running: TaskTracker,
    /// Bytes of bulk frames that have arrived and are still in memory.
    pub(crate) bulk_held: Arc<AtomicUsize>,
    pub(crate) workers: Workers,
    pub(crate) stats: Mutex<Stats>,
    /// Ends dialing and listening.
    pub(crate) stopping: CancellationToken,
    /// Ends everything else.
    pub(crate) killed: CancellationToken,
}

impl Hub {
    pub(crate) fn new(
        name: String,
        settings: Settings,
        policy: Policy,
        proxy: Option<Proxy>,
        keyring: Option<Keyring>,
    ) -> Self {
        let handlers_running = TaskTracker::new();
        let workers = Workers::new(settings.max_stream_work, handlers_running.clone());
        let (cells, links, links_changed, credentials, exchanges, ended, bulk_held, stats, stopping, killed) =
            Default::default();
        Self {
            name,
            settings,
            policy,
            proxy,
            keyring,
            cells,
            links,
            links_changed,
            credentials,
            exchanges,
            ended,
            handlers_running,
            bulk_held,
            workers,
            stats,
            stopping,
            killed,
        }
    }

    pub(crate) fn spawn_connector(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.stopping.clone().run_until_cancelled_owned(work));
    }

    pub(crate) fn admits(&self, peer: &str) -> Result<(), String> {
        if self.cells.contains_key(peer) || self.links.get(peer).is_some_and(|link| link.dialed) {
            return Err(format!("the name {peer} is taken"));
        }
        let (owner, limit) = (name::owner(&self.name, peer), self.settings.max_peer_connections);
        let others = self.links.iter().filter(|link| link.peer != peer && name::owner(&self.name, &link.peer) == owner);
        if others.count() >= limit {
            return Err(format!("{owner} has reached the limit of {limit} connections"));
        }
        self.policy.admit.as_ref().map_or(Ok(()), |admit| admit(peer))
    }

    pub(crate) fn attach(&self, link: &Arc<Link>) {
        if let Some(older) = self.links.insert(link.peer.clone(), link.clone()) {
            older.close("a newer link took its name");
        }
        self.links_changed.send_replace(());
    }

    pub(crate) fn detach(&self, link: &Arc<Link>) {
        self.links.remove_if(&link.peer, |_, current| Arc::ptr_eq(current, link));
        self.links_changed.send_replace(());
    }

    pub(crate) fn link_towards(&self, there: &str) -> Result<Arc<Link>, Error> {
        let open = |hop| self.links.get(hop).map(|link| link.clone()).filter(|link| !link.is_closed());
        name::hops(&self.name, there).into_iter().find_map(open).ok_or_else(|| Error::Unreachable(there.into()))
    }

    /// Takes one cell message off a link. It must not wait, or one slow handler would stall the whole link.
    pub(crate) fn receive(self: &Arc<Self>, link: &Arc<Link>, mut frame: Frame) {
        let text = |key| frame.headers.str(key).unwrap_or_default();
        let (origin, destination) = (text(header::ORIGIN), text(header::DESTINATION));
        if !link.dialed && !name::is_within(origin, &link.peer) {
            return link.close(&format!("it sent a message in the name of {origin:?}"));
        }
        if name::check_name(origin).and(name::check_name(destination)).is_err() {
            return tracing::debug!("dropped a message from {} that has no valid origin and destination", link.peer);
        }
        let local = self.cells.contains_key(destination);
        let here = if local { destination } else { &self.name };
        let path = Path { hub: self.clone(), link: link.clone(), here: here.into(), there: origin.into() };
        let (channel, topic) = (text(header::CHANNEL), text(header::TOPIC));
        let arrival = Arrival { origin, channel, topic, headers: &frame.headers };
        let is_exempt = link.dialed || (channel, topic) == (header::CELL_CHANNEL, header::BYE);
        if let Some(guard) = self.policy.guard.as_ref().filter(|_| !is_exempt)
            && let Err(reason) = guard(&arrival)
        {
            return bounce(&path, frame.headers, Fault::unauthenticated(reason));
        }
        if !local {
            return self.forward(&path, frame);
        }
        if !(frame.headers.is_set(header::SECURE) && frame.headers.is_set(header::ENCRYPTED)) {
            frame.headers.remove(header::SECURE); // from here on it means that the payload was verified
            return deliver(path, frame);
        }
        if let Some(cipher) = secure::known(&path) {
            return deliver_secure(Ok(cipher), path, frame);
        }
        let cost = (1 + frame.payload.len() / BYTES_PER_REQUEST) as u32;
        let Ok(place) = link.requests.clone().try_acquire_many_owned(cost) else {
            return bounce(&path, frame.headers, Fault::unavailable("too many secure messages wait for a certificate"));
        };
        tokio::spawn(async move {
            deliver_secure(secure::cipher(&path).await, path, frame);
            drop(place);
        });
    }

    fn forward(&self, back: &Path, mut frame: Frame) {
        let destination = frame.headers.str(header::DESTINATION).unwrap_or_default();
        let mut route = frame.headers.list(header::ROUTE).to_vec();
        let visited =
            |hop: &str| route.iter().any(|step| step.as_list().and_then(|step| step.first()?.as_str()) == Some(hop));
        let next = self.link_towards(destination).ok().filter(|_| self.policy.forward);
        let Some(next) = next.filter(|next| next.peer == destination || !visited(&next.peer)) else {
            let fault = Fault::unreachable(format!("{} cannot reach {destination}", self.name));
            return bounce(back, frame.headers, fault);
        };
        route.push(vec![Value::from(&self.name), header::unix_time().into()].into());
        frame.headers =
            frame.headers.with(header::ROUTE, route).with(header::FROM, &self.name).with(header::TO, &next.peer);
        if let Err(error) = next.post(frame) {
            tracing::debug!("cannot forward a message from {}: {error}", back.there);
        }
    }
}

fn deliver_secure(cipher: Result<Arc<Cipher>, Error>, path: Path, mut frame: Frame) {
    match cipher.and_then(|cipher| secure::open(&cipher, &path, &mut frame)) {
        Ok(()) => deliver(path, frame),
        Err(error) => {
            tracing::warn!("refused a secure message: {error}");
            bounce(&path, frame.headers, error.into());
        }
    }
}

/// Hands on a message that has reached its cell.
fn deliver(path: Path, frame: Frame) {
    let text = |key| frame.headers.str(key).unwrap_or_default();
    let secure = frame.headers.is_set(header::SECURE);
    match (text(header::TYPE), text(header::CHANNEL), text(header::TOPIC).to_owned()) {
        (header::REQUEST, stream::CHANNEL, topic) => match Packet::decode(&topic, frame.headers, frame.payload) {
            Ok(packet @ (Packet::Chunk(_) | Packet::Abandoned(_))) => {
                path.link.clone().streams.receive(path, packet, secure)
            }
            Ok(packet) => path.hub.exchanges.hear_from_receiver(&path.there, packet),
            Err(error) => tracing::debug!("dropped a message from {}: {error}", path.there),
        },
        (header::REQUEST, ..) => serve::plain(path, frame),
        _ => path.hub.exchanges.hear_plain_reply(&path, frame),
    }
}

/// Tells the origin of an undeliverable message, if it is waiting to hear.
fn bounce(back: &Path, headers: Map, fault: Fault) {
    tracing::debug!("turned back a message from {}: {}", back.there, fault.reason);
    let text = |key| headers.str(key).unwrap_or_default().to_owned();
    let (channel, topic) = (text(header::CHANNEL), text(header::TOPIC));
    if channel == stream::CHANNEL {
        if let Ok(packet @ Packet::Chunk(_)) = Packet::decode(&topic, headers, Bytes::new())
            && let (mut receiver, Packet::Chunk(chunk)) = (stream::Receiver::new(packet.id(), 0), packet)
        {
            _ = receiver.receive(chunk); // only so that the refusal names the stream
            back.post_packet(receiver.refuse(&fault.reason));
        }
    } else if headers.is_set(header::REPLY_EXPECTED) {
        let returned = (fault.into_headers())
            .with(header::REQUEST_ID, vec![Value::from(text(header::REQUEST_ID))])
            .with("cn__return_reason", "cant_forward")
            .with(header::ORIGINAL_HEADERS, headers);
        back.post(back.frame(header::RETURN, &channel, &topic, returned, None));
    }
}
