//! Streams on their way in.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use fedferry_core::stream::{Opening, Packet, Receiver, StreamId};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use crate::path::Path;
use crate::{Body, Encoding, Error, header, lock, serve};

/// How many ended streams are remembered. NVFlare resends for about a minute.
const MAX_ENDED: usize = 16_384;
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// A stream's origin and id.
type Key = (String, StreamId);

/// Streams that have ended but may yet get chunks: reliable ones, with their last ACK, and failed ones.
#[derive(Default)]
pub(crate) struct Ended(Mutex<Memory>);

#[derive(Default)]
struct Memory {
    answers: HashMap<Key, Option<Packet>>,
    order: VecDeque<Key>,
}

impl Ended {
    fn remember(&self, key: Key, answer: Option<Packet>) {
        let Memory { answers, order } = &mut *lock(&self.0);
        if order.len() >= MAX_ENDED {
            order.pop_front().and_then(|oldest| answers.remove(&oldest));
        }
        order.push_back(key.clone());
        answers.insert(key, answer);
    }

    fn answer(&self, key: &Key) -> Option<Option<Packet>> {
        lock(&self.0).answers.get(key).cloned()
    }
}

/// The open streams of one link.
#[derive(Default)]
pub(crate) struct Streams {
    open: Mutex<HashMap<Key, Arc<Stream>>>,
    /// The stream of the latest chunk, if its consumer is behind.
    lagging: Mutex<Option<Arc<Stream>>>,
}

struct Stream {
    path: Path,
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
    /// Its consumer let a whole pause go by, and has read nothing since.
    is_stalled: bool,
}

impl State {
    /// Whether more than a chunk waits that the consumer could read.
    fn is_lagging(&self) -> bool {
        !self.ended && !self.is_stalled && self.receiver.readable() > 1
    }
}

impl Streams {
    /// If the latest chunk's consumer is behind, a wait until it has caught up or counts as stalled.
    pub(crate) fn lagging(&self) -> Option<impl Future<Output = ()> + use<>> {
        let stream = lock(&self.lagging).take()?;
        Some(async move {
            let caught_up = async {
                while lock(&stream.state).is_lagging() {
                    stream.consumed.notified().await;
                }
            };
            let is_stalled = timeout(LONGEST_PAUSE, caught_up).await.is_err();
            lock(&stream.state).is_stalled = is_stalled;
        })
    }

    pub(crate) fn receive(&self, path: Path, packet: Packet, secure: bool) {
        let key = (path.there.clone(), packet.id());
        // Looked up under the table's lock: a stream that ends meanwhile is then in one place or the other.
        let mut open = lock(&self.open);
        if let Some(answer) = path.hub.ended.answer(&key) {
            return answer.into_iter().for_each(|ack| path.post_packet(ack));
        }
        let settings = path.hub.settings;
        let stream = open.entry(key.clone()).or_insert_with(|| {
            let state = State {
                receiver: Receiver::new(key.1, settings.max_unread),
                failure: None,
                ended: false,
                is_stalled: false,
            };
            Arc::new(Stream {
                path,
                key,
                secure,
                born: Instant::now(),
                state: Mutex::new(state),
                changed: Notify::new(),
                consumed: Notify::new(),
            })
        });
        let (stream, too_many) = (stream.clone(), open.len() > settings.max_streams);
        let unread: usize = open.values().map(|stream| lock(&stream.state).receiver.buffered()).sum();
        let room = settings.max_unread.saturating_mul(4);
        drop(open);

        let mut state = lock(&stream.state);
        let was_open = state.receiver.opening().is_some();
        let outcome = match packet {
            Packet::Chunk(_) if secure != stream.secure => {
                Err(Error::Invalid("only a part of the stream is secure".into()))
            }
            Packet::Chunk(_) if unread > room => {
                Err(Error::Invalid(format!("the link's streams are past the limit of {room} unread bytes")))
            }
            Packet::Chunk(chunk) => state.receiver.receive(chunk).map_err(Error::from),
            Packet::Abandoned(failure) => {
                Err(Error::Abandoned(format!("{} gave up: {}", stream.key.0, failure.reason())))
            }
            _ => Ok(()),
        };
        let opening = state.receiver.opening().filter(|_| !was_open).cloned();
        stream.acknowledge(&mut state);
        *lock(&self.lagging) =
            (was_open && state.is_lagging() && !stream.path.link.is_closed()).then(|| stream.clone());
        drop(state);
        stream.changed.notify_one();

        match (outcome, opening) {
            (Err(error), _) => stream.end(error),
            _ if too_many => stream.end(Error::Invalid(format!("more than {} streams are open", settings.max_streams))),
            (Ok(()), Some(opening)) => StreamReader(Arc::new(Claim(stream))).deliver(opening),
            (Ok(()), None) => {}
        }
    }

    /// Nobody reads a stream whose first chunk never came, so nobody else would notice its silence.
    pub(crate) fn drop_unopened(&self, idle: Duration) {
        let old: Vec<_> = lock(&self.open).values().filter(|stream| stream.born.elapsed() > idle).cloned().collect();
        for stream in old.iter().filter(|stream| lock(&stream.state).receiver.opening().is_none()) {
            stream.end(Error::Idle { peer: stream.key.0.clone(), limit: idle, bytes: 0 });
        }
    }

    pub(crate) fn clear(&self) {
        lock(&self.open).clear();
        lock(&self.lagging).take();
    }
}

impl Stream {
    fn acknowledge(&self, state: &mut State) {
        if let Some(ack) = state.receiver.take_ack() {
            self.path.post_packet(Packet::Ack(ack));
        }
    }

    /// Ends the stream. The sender is told `why` if it has more to send, or if the stream was not acceptable.
    fn end(&self, why: Error) {
        let mut state = lock(&self.state);
        if std::mem::replace(&mut state.ended, true) {
            return;
        }
        if state.receiver.has_all() && !matches!(why, Error::Format(_) | Error::Invalid(_)) {
            while state.receiver.read().is_some() {}
            self.acknowledge(&mut state);
            if state.receiver.is_reliable() {
                self.path.hub.ended.remember(self.key.clone(), Some(Packet::Ack(state.receiver.ack())));
            }
        } else {
            self.path.hub.ended.remember(self.key.clone(), None);
            self.path.post_packet(state.receiver.refuse(&why.to_string()));
        }
        if let Some(Opening { channel, topic, .. }) = state.receiver.opening() {
            let bytes = state.receiver.consumed();
            lock(&self.path.hub.stats).record("received", channel, topic, bytes, self.born.elapsed());
        }
        state.failure = Some(why);
        drop(state);
        lock(&self.path.link.streams.open).remove(&self.key);
        self.consumed.notify_one();
        self.changed.notify_one();
    }
}

/// Ends its stream when the last reader lets go.
struct Claim(Arc<Stream>);

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.end(Error::Abandoned("it stopped reading the stream".into()));
    }
}

#[derive(Clone)]
pub(crate) struct StreamReader(Arc<Claim>);

impl StreamReader {
    fn deliver(self, opening: Opening) {
        let path = self.0.0.path.clone();
        let encoding = Encoding::named(opening.headers.str(header::STREAM_ENCODING));
        let body = Body::arriving(encoding, opening.size, self.clone(), path.hub.settings.body);
        if opening.channel == header::REPLY_CHANNEL {
            path.hub.exchanges.hear_streamed_reply(&path.there, opening, body);
        } else {
            serve::streamed(path, opening, body, self);
        }
    }

    /// Refuses what is still to come, and says whether there was any.
    pub(crate) fn refuse_rest(&self, reason: &str) -> bool {
        let unfinished = !lock(&self.0.0.state).receiver.has_all();
        self.0.0.end(Error::Abandoned(reason.into()));
        unfinished
    }

    /// Refuses the stream even if all of it has arrived.
    pub(crate) fn reject(&self, reason: String) {
        self.0.0.end(Error::Invalid(reason));
    }

    pub(crate) async fn next(&self) -> Result<Option<Bytes>, Error> {
        let stream = &self.0.0;
        let limit = stream.path.hub.settings.idle;
        loop {
            let bytes = {
                let mut state = lock(&stream.state);
                state.failure.clone().map_or(Ok(()), Err)?;
                let data = state.receiver.read();
                state.is_stalled = false;
                stream.consumed.notify_one();
                stream.acknowledge(&mut state);
                if data.is_some() || state.receiver.is_finished() {
                    return Ok(data);
                }
                state.receiver.consumed()
            };
            match stream.path.link.wait_for(&stream.changed, limit).await {
                Ok(true) => {}
                Ok(false) => stream.end(Error::Idle { peer: stream.key.0.clone(), limit, bytes }),
                Err(lost) => stream.end(lost),
            }
        }
    }
}
