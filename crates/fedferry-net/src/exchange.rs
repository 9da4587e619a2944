//! Messages on their way out, and the wait for their answers.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use dashmap::DashMap;
use fedferry_core::stream::{Opening, Packet, Sender, StreamId, Window};
use fedferry_core::{Frame, Map, Value};
use tokio::sync::Notify;
use tokio::time::Instant;
use uuid::Uuid;

use crate::path::Path;
use crate::{Body, Encoding, Error, Message, header, lock};

/// Everything that this process is sending or waiting for.
#[derive(Default)]
pub(crate) struct Exchanges {
    by_request: DashMap<String, Arc<Shared>>,
    by_stream: DashMap<StreamId, Arc<Shared>>,
}

/// The part of an exchange that the link's reader updates.
struct Shared {
    there: String,
    /// Whether only a secure reply will do.
    secure: AtomicBool,
    sender: Mutex<Option<Sender>>,
    outcome: Mutex<Option<Result<Message, Error>>>,
    /// Any sign of life, which restarts the idle limit.
    progress: Notify,
}

impl Shared {
    fn settle(&self, outcome: Result<Message, Error>) {
        lock(&self.outcome).get_or_insert(outcome);
        self.progress.notify_one();
    }

    /// `origin` is the cell that was asked, or one on the way that turned the request back.
    fn reply(&self, origin: &str, headers: Map, body: Body) {
        self.settle(match headers.str(header::RETURN_CODE).unwrap_or(header::OK) {
            header::OK if self.secure.load(Ordering::Relaxed) && !headers.is_set(header::SECURE) => {
                Err(Error::Untrusted(format!("the reply to a secure request to {} was not secure", self.there)))
            }
            header::OK => Ok(Message { headers: header::of_application(headers), body }),
            code => {
                let reason = headers.str(header::ERROR).filter(|reason| !reason.is_empty()).unwrap_or(code);
                Err(Error::Refused { peer: origin.into(), code: code.into(), reason: reason.into() })
            }
        });
    }
}

impl Exchanges {
    /// Only the cell that was asked may answer.
    fn asked(&self, id: Option<&str>, answerer: &str) -> Option<Arc<Shared>> {
        self.by_request.get(id?).map(|shared| shared.clone()).filter(|shared| shared.there == answerer)
    }

    pub(crate) fn hear_plain_reply(&self, path: &Path, frame: Frame) {
        let Frame { headers, payload, .. } = frame;
        let bounced =
            headers.map(header::ORIGINAL_HEADERS).filter(|_| headers.str(header::TYPE) == Some(header::RETURN));
        let answerer = bounced.and_then(|original| original.str(header::DESTINATION)).unwrap_or(&path.there);
        let id = headers
            .str(header::REQUEST_ID)
            .or_else(|| headers.list(header::REQUEST_ID).first().and_then(Value::as_str));
        if let Some(shared) = self.asked(id, answerer) {
            let encoding = Encoding::named(headers.str(header::ENCODING));
            shared.reply(&path.there, headers, Body::whole(encoding, payload, path.hub.settings.body));
        }
    }

    pub(crate) fn hear_streamed_reply(&self, origin: &str, opening: Opening, body: Body) {
        if let Some(shared) = self.asked(opening.request_id(), origin) {
            shared.reply(origin, opening.headers, body);
        }
    }

    pub(crate) fn hear_working(&self, origin: &str, id: Option<&str>) {
        self.asked(id, origin).inspect(|shared| shared.progress.notify_one());
    }

    pub(crate) fn hear_from_receiver(&self, origin: &str, packet: Packet) {
        let Some(shared) = self.by_stream.get(&packet.id()).map(|shared| shared.clone()) else { return };
        match packet {
            Packet::Ack(ack) if origin == shared.there => {
                let progress = lock(&shared.sender).as_mut().is_some_and(|sender| sender.acknowledge(ack));
                progress.then(|| shared.progress.notify_one());
            }
            Packet::Refused(failure) => {
                // From any other cell it means that the stream did not get there. Only those on the way know its id.
                let on_the_way = origin != shared.there;
                let code = if on_the_way { "comm_error" } else { "process_exception" }.into();
                shared.settle(Err(Error::Refused { peer: origin.into(), code, reason: failure.reason().into() }));
            }
            _ => {}
        }
    }
}

/// One outgoing message. Dropping it midway tells the receiver.
pub(crate) struct Exchange<'a> {
    path: &'a Path,
    patience: Duration,
    shared: Arc<Shared>,
    request_id: Option<String>,
}

impl<'a> Exchange<'a> {
    pub(crate) fn new(path: &'a Path, patience: Duration) -> Self {
        let (secure, sender, outcome) = Default::default();
        let shared = Arc::new(Shared { there: path.there.clone(), secure, sender, outcome, progress: Notify::new() });
        Self { path, patience, shared, request_id: None }
    }

    pub(crate) async fn request(mut self, channel: &str, topic: &str, message: Message) -> Result<Message, Error> {
        let id = Uuid::new_v4().to_string();
        self.path.hub.exchanges.by_request.insert(id.clone(), self.shared.clone());
        self.request_id = Some(id);
        self.shared.secure.store(message.headers.is_set(header::SECURE), Ordering::Relaxed);
        self.send(channel, topic, message.with_header(header::PATIENCE, self.patience.as_secs_f64())).await?;
        loop {
            if let Some(outcome) = lock(&self.shared.outcome).take() {
                return outcome;
            }
            self.wait_for_progress().await?;
        }
    }

    /// Sends in the form that NVFlare uses on `channel`.
    pub(crate) async fn send(&self, channel: &str, topic: &str, message: Message) -> Result<(), Error> {
        let Message { mut headers, body } = message;
        if !header::is_plain(channel) {
            return self.stream(channel, topic, self.request_id.as_deref(), Message { headers, body }).await;
        }
        if let Some(id) = &self.request_id {
            headers = headers.with(header::REQUEST_ID, id).with(header::REPLY_EXPECTED, true);
        }
        let payload = Some((body.encoding(), body.into_bytes().await?));
        self.path.send(self.path.frame(header::REQUEST, channel, topic, headers, payload)).await
    }

    /// Returns once the last chunk is queued, or the other end has answered early.
    pub(crate) async fn stream(
        &self,
        channel: &str,
        topic: &str,
        request: Option<&str>,
        message: Message,
    ) -> Result<(), Error> {
        let Message { headers, mut body } = message;
        let headers = headers.with(header::STREAM_ENCODING, body.encoding().name());
        let mut opening = Opening::new(channel, topic, headers, body.remaining());
        if let Some(id) = request {
            opening = opening.for_request(id);
        }
        let (id, window) = (StreamId::unique(), Window::default());
        *lock(&self.shared.sender) = Some(Sender::new(id, opening, window));
        self.path.hub.exchanges.by_stream.insert(id, self.shared.clone());
        let (began, outcome) = (Instant::now(), self.pour(&mut body, window).await);
        let bytes = self.with_sender(|sender| sender.sent()).unwrap_or(0);
        lock(&self.path.hub.stats).record("sent", channel, topic, bytes, began.elapsed());
        outcome
    }

    async fn pour(&self, body: &mut Body, window: Window) -> Result<(), Error> {
        loop {
            while !self.with_sender(|sender| sender.has_room()).unwrap_or(false) && !self.is_answered()? {
                self.wait_for_progress().await?;
            }
            if self.is_answered()? {
                return Ok(());
            }
            let next = tokio::select! {
                biased;
                next = body.next_chunk(window.chunk_size()) => next,
                ended = self.answered() => return ended,
            };
            let (data, last) = next.inspect_err(|error| self.abandon(&error.to_string()))?;
            if let Some(chunk) = self.with_sender(|sender| sender.send(data, last)) {
                self.path.send(self.path.packet(chunk)).await?;
            }
            if last {
                return Ok(());
            }
        }
    }

    fn with_sender<T>(&self, work: impl FnOnce(&mut Sender) -> T) -> Option<T> {
        lock(&self.shared.sender).as_mut().map(work)
    }

    fn is_answered(&self) -> Result<bool, Error> {
        lock(&self.shared.outcome)
            .as_ref()
            .map_or(Ok(false), |outcome| outcome.as_ref().map(|_| true).map_err(Clone::clone))
    }

    /// Waits without a limit, for use while it is this end that is slow.
    async fn answered(&self) -> Result<(), Error> {
        while !self.is_answered()? {
            tokio::select! {
                biased;
                () = self.shared.progress.notified() => {}
                lost = self.path.link.closed() => return Err(lost),
            }
        }
        Ok(())
    }

    async fn wait_for_progress(&self) -> Result<(), Error> {
        if self.path.link.wait_for(&self.shared.progress, self.patience).await? {
            return Ok(());
        }
        let bytes = self.with_sender(|sender| sender.acknowledged()).unwrap_or(0);
        Err(Error::Idle { peer: self.path.there.clone(), limit: self.patience, bytes })
    }

    fn abandon(&self, reason: &str) {
        if let Some(packet) = self.with_sender(|sender| sender.abandon(reason)).flatten() {
            self.path.post_packet(packet);
        }
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        self.abandon("the transfer was cancelled");
        let exchanges = &self.path.hub.exchanges;
        self.request_id.as_ref().and_then(|id| exchanges.by_request.remove(id));
        self.with_sender(|sender| sender.id()).and_then(|id| exchanges.by_stream.remove(&id));
    }
}
