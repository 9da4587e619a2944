//! Streams on their way in.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use fedferry_core::stream::{Opening, Packet, Receiver, StreamId};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use crate::Error;
use crate::route::Route;

/// How many ended streams are remembered. NVFlare resends for about a minute.
const MAX_ENDED: usize = 16_384;
const USUAL_PAUSE: Duration = Duration::from_millis(250);

/// A stream's origin and id.
type Key = (String, StreamId);

/// Streams that have ended but may yet get chunks: reliable ones, with their last ACK, and failed ones.
#[derive(Default)]
pub(crate) struct EndedStreams(Mutex<LastAnswers>);

#[derive(Default)]
struct LastAnswers {
    answers: HashMap<Key, Option<Packet>>,
    order: VecDeque<Key>,
}

impl EndedStreams {
    fn remember(&self, key: Key, answer: Option<Packet>) {
        let LastAnswers { answers, order } = &mut *self.0.lock();
        if order.len() >= MAX_ENDED
            && let Some(oldest) = order.pop_front()
        {
            answers.remove(&oldest);
        }
        order.push_back(key.clone());
        answers.insert(key, answer);
    }

    fn answer(&self, key: &Key) -> Option<Option<Packet>> {
        self.0.lock().answers.get(key).cloned()
    }
}

/// The open streams of one link.
pub(crate) struct Streams {
    /// Shared by all links, since a peer may repeat a chunk on its next one.
    ended: Arc<EndedStreams>,
    open: Mutex<HashMap<Key, Arc<Stream>>>,
    /// The stream of the latest chunk, if its consumer is behind.
    lagging: Mutex<Option<Arc<Stream>>>,
}

struct Stream {
    route: Route,
    /// The table that it leaves when it ends.
    table: Weak<Streams>,
    ended: Arc<EndedStreams>,
    key: Key,
    secure: bool,
    born: Instant,
    state: Mutex<State>,
    changed: Notify,
    consumed: Notify,
}

struct State {
    receiver: Receiver,
    failure: Option<Error>,
    ended: bool,
    /// The longest pause that its consumer has let go by, if it has read nothing since.
    stalled_for: Duration,
}

impl State {
    /// Whether more than a chunk waits that the consumer could read.
    fn is_lagging(&self) -> bool {
        !self.ended && self.receiver.readable() > 1
    }
}

impl Streams {
    pub(crate) fn new(ended: Arc<EndedStreams>) -> Arc<Self> {
        Arc::new(Self {
            ended,
            open: Mutex::default(),
            lagging: Mutex::default(),
        })
    }

    /// If the latest chunk's consumer is behind, a wait until it has caught up or counts as stalled. `long_pause` holds
    /// for a link's only stream, so that no other is held up.
    pub(crate) fn lagging(
        &self,
        long_pause: Option<Duration>,
    ) -> Option<impl Future<Output = ()> + use<>> {
        let stream = self.lagging.lock().take()?;
        let pause = long_pause
            .filter(|_| self.open.lock().len() == 1)
            .map_or(USUAL_PAUSE, |pause| pause.max(USUAL_PAUSE));
        if stream.state.lock().stalled_for >= pause {
            return None;
        }
        Some(async move {
            let caught_up = async {
                while stream.state.lock().is_lagging() {
                    stream.consumed.notified().await;
                }
            };
            if timeout(pause, caught_up).await.is_err() {
                stream.state.lock().stalled_for = pause;
            }
        })
    }

    /// Takes a packet from a stream's sender. If that opens the stream, returns its opening and its reader.
    pub(crate) fn receive(
        self: &Arc<Self>,
        route: Route,
        packet: Packet,
        secure: bool,
    ) -> Option<(Opening, StreamReader)> {
        let key = (route.there.clone(), packet.id());
        // Looked up under the table's lock: a stream that ends meanwhile is then in one place or the other.
        let mut open = self.open.lock();
        if let Some(answer) = self.ended.answer(&key) {
            if let Some(ack) = answer {
                route.post_packet(ack);
            }
            return None;
        }
        let settings = route.endpoint.settings;
        let stream = open.entry(key.clone()).or_insert_with(|| {
            let state = State {
                receiver: Receiver::new(key.1, settings.max_unread),
                failure: None,
                ended: false,
                stalled_for: Duration::ZERO,
            };
            Arc::new(Stream {
                route,
                table: Arc::downgrade(self),
                ended: self.ended.clone(),
                key,
                secure,
                born: Instant::now(),
                state: Mutex::new(state),
                changed: Notify::new(),
                consumed: Notify::new(),
            })
        });
        let (stream, too_many) = (stream.clone(), open.len() > settings.max_streams);
        let unread: usize = open
            .values()
            .map(|stream| stream.state.lock().receiver.buffered())
            .sum();
        let room = settings.max_unread.saturating_mul(4);
        drop(open);

        let mut state = stream.state.lock();
        let was_open = state.receiver.opening().is_some();
        let outcome = match packet {
            Packet::Chunk(_) if secure != stream.secure => {
                Err(Error::Invalid("only a part of the stream is secure".into()))
            }
            Packet::Chunk(_) if unread > room => Err(Error::Invalid(format!(
                "the link's streams are past the limit of {room} unread bytes"
            ))),
            Packet::Chunk(chunk) => state.receiver.receive(chunk).map_err(Error::from),
            Packet::Abandoned(failure) => Err(Error::Abandoned(format!(
                "{} gave up: {}",
                stream.key.0,
                failure.reason()
            ))),
            _ => Ok(()),
        };
        let opening = state.receiver.opening().filter(|_| !was_open).cloned();
        stream.acknowledge(&mut state);
        *self.lagging.lock() = (was_open && state.is_lagging() && !stream.route.link.is_closed())
            .then(|| stream.clone());
        drop(state);
        stream.changed.notify_one();

        match (outcome, opening) {
            (Err(error), _) => stream.end(error),
            _ if too_many => stream.end(Error::Invalid(format!(
                "more than {} streams are open, which is the limit `streams`",
                settings.max_streams
            ))),
            (Ok(()), Some(opening)) => {
                return Some((opening, StreamReader(Arc::new(Claim(stream)))));
            }
            (Ok(()), None) => {}
        }
        None
    }

    /// Nobody reads a stream whose first chunk never came, so nobody else would notice its silence.
    pub(crate) fn drop_unopened(&self, idle: Duration) {
        let old: Vec<_> = self
            .open
            .lock()
            .values()
            .filter(|stream| stream.born.elapsed() > idle)
            .cloned()
            .collect();
        for stream in old
            .iter()
            .filter(|stream| stream.state.lock().receiver.opening().is_none())
        {
            stream.end(Error::Idle {
                peer: stream.key.0.clone(),
                limit: idle,
                bytes: 0,
            });
        }
    }

    pub(crate) fn clear(&self) {
        self.open.lock().clear();
        self.lagging.lock().take();
    }
}

impl Stream {
    fn acknowledge(&self, state: &mut State) {
        if let Some(ack) = state.receiver.take_ack() {
            self.route.post_packet(Packet::Ack(ack));
        }
    }

    /// Ends the stream. The sender is told `why` if it has more to send, or if the stream was not acceptable.
    fn end(&self, why: Error) {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.ended, true) {
            return;
        }
        if state.receiver.has_all() && !matches!(why, Error::Format(_) | Error::Invalid(_)) {
            while state.receiver.read().is_some() {}
            self.acknowledge(&mut state);
            if state.receiver.is_reliable() {
                self.ended
                    .remember(self.key.clone(), Some(Packet::Ack(state.receiver.ack())));
            }
        } else {
            self.ended.remember(self.key.clone(), None);
            self.route
                .post_packet(state.receiver.refuse(&why.to_string()));
        }
        if let Some(Opening { channel, topic, .. }) = state.receiver.opening() {
            let bytes = state.receiver.consumed();
            self.route.endpoint.stats.lock().record(
                "received",
                channel,
                topic,
                bytes,
                self.born.elapsed(),
            );
        }
        state.failure = Some(why);
        drop(state);
        if let Some(table) = self.table.upgrade() {
            table.open.lock().remove(&self.key);
        }
        self.consumed.notify_one();
        self.changed.notify_one();
    }
}

/// Ends its stream when the last reader lets go.
struct Claim(Arc<Stream>);

impl Drop for Claim {
    fn drop(&mut self) {
        self.0
            .end(Error::Abandoned("it stopped reading the stream".into()));
    }
}

#[derive(Clone)]
pub(crate) struct StreamReader(Arc<Claim>);

impl StreamReader {
    /// The way back to the stream's sender.
    pub(crate) fn route(&self) -> &Route {
        &self.0.0.route
    }

    /// Refuses what is still to come, and says whether there was any.
    pub(crate) fn refuse_rest(&self, reason: &str) -> bool {
        let unfinished = !self.0.0.state.lock().receiver.has_all();
        self.0.0.end(Error::Abandoned(reason.into()));
        unfinished
    }

    /// Refuses the stream even if all of it has arrived.
    pub(crate) fn reject(&self, reason: String) {
        self.0.0.end(Error::Invalid(reason));
    }

    pub(crate) async fn next(&self) -> Result<Option<Bytes>, Error> {
        let stream = &self.0.0;
        let limit = stream.route.endpoint.settings.idle;
        loop {
            let bytes = {
                let mut state = stream.state.lock();
                state.failure.clone().map_or(Ok(()), Err)?;
                let data = state.receiver.read();
                state.stalled_for = Duration::ZERO;
                stream.consumed.notify_one();
                stream.acknowledge(&mut state);
                if data.is_some() || state.receiver.is_finished() {
                    return Ok(data);
                }
                state.receiver.consumed()
            };
            match stream.route.link.wait_for(&stream.changed, limit).await {
                Ok(true) => {}
                Ok(false) => stream.end(Error::Idle {
                    peer: stream.key.0.clone(),
                    limit,
                    bytes,
                }),
                Err(lost) => stream.end(lost),
            }
        }
    }
}
