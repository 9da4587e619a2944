//! One live connection to a neighbour. Small frames overtake bulk data, and reading waits for the application
//! only briefly, when memory is short.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use fedferry_core::{Frame, FrameKind, Map};
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use crate::greeting::Greeting;
use crate::transport::{Connection, Reader, Writer};
use crate::{Certificate, Error, Settings, tls};

/// Payloads of this size or more take the slow lane.
const BULK_FROM: usize = 64 << 10;
/// Frames that senders who can wait may have in each lane.
const LANE_DEPTH: [usize; 2] = [256, 2];
/// Bytes queued by those who cannot wait: the reader's own answers, and what it forwards.
const MAX_POSTED: usize = 256 << 20;
/// Transports have keep-alives of their own, which are no frames.
const MORE_THAN_A_PING: u64 = 1024;
const PROBE_EVERY: Duration = Duration::from_millis(40);

/// Takes what arrives on a link.
pub(crate) trait FrameSink: Send + Sync + 'static {
    /// Takes one data frame. The link reads no further until this returns.
    fn receive(&self, link: &Arc<Link>, frame: Frame) -> impl Future<Output = ()> + Send;
    /// Called now and then while the link carries no bulk data.
    fn on_quiet(&self);
    /// Called once, when the link has ended.
    fn on_closed(&self, link: &Arc<Link>);
}

pub(crate) struct Link {
    pub(crate) peer: String,
    /// Where it has dialed in from.
    pub(crate) address: OnceLock<SocketAddr>,
    pub(crate) certificate: Option<Certificate>,
    peer_max_frame: Option<u64>,
    /// Whether this end dialed. The other end is then upstream, and may speak for any cell.
    pub(crate) dialed: bool,
    pub(crate) requests: Arc<Semaphore>,
    pub(crate) ponged: Notify,
    /// Set once either end has said goodbye, after which the link's end is no news.
    pub(crate) leaving: AtomicBool,
    lanes: [(UnboundedSender<Queued>, Arc<Semaphore>); 2],
    posted: Arc<Semaphore>,
    sequence: AtomicU16,
    draining: CancellationToken,
    closed: CancellationToken,
    cause: OnceLock<String>,
    arrived: Arc<AtomicU64>,
    bulk: Mutex<Bulk>,
}

/// The connection and queues of a link that has yet to be run.
pub(crate) struct LinkDriver {
    link: Arc<Link>,
    connection: Connection,
    settings: Settings,
    fast_queue: UnboundedReceiver<Queued>,
    slow_queue: UnboundedReceiver<Queued>,
}

impl LinkDriver {
    /// Reads, writes and pings until the link ends. Bulk payloads count in `bulk_held` while they are in memory.
    pub(crate) async fn run(self, sink: impl FrameSink, bulk_held: Arc<AtomicUsize>) {
        let Self {
            link,
            mut connection,
            settings,
            fast_queue,
            slow_queue,
        } = self;
        let error = tokio::select! {
            Err(error) = link.read(&mut connection.reader, settings.max_frame, &sink, &bulk_held) => Some(error),
            Err(error) = link.write(&mut connection.writer, fast_queue, slow_queue) => Some(error),
            () = link.keep_alive(settings.idle, &sink) => None,
            () = link.closed.cancelled() => None,
        };
        link.close(&error.map_or("this cell has shut down".into(), |error| {
            tls::explain(&error)
        }));
        sink.on_closed(&link);
    }
}

/// Signs that bulk data is moving, however slowly.
#[derive(Default)]
struct Bulk {
    is_writing: bool,
    /// When a bulk frame last ended, in either direction.
    ended: Option<Instant>,
    /// The bytes that had arrived when the latest frame was whole.
    framed: u64,
}

/// A payload that is counted for as long as any of it is in use.
struct Counted(Bytes, Arc<AtomicUsize>);

impl Counted {
    fn wrap(payload: Bytes, total: &Arc<AtomicUsize>) -> Bytes {
        total.fetch_add(payload.len(), Ordering::Relaxed);
        Bytes::from_owner(Self(payload, total.clone()))
    }
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.1.fetch_sub(self.0.len(), Ordering::Relaxed);
    }
}

struct Queued {
    head: Bytes,
    payload: Bytes,
    _room: OwnedSemaphorePermit,
}

impl Link {
    /// Cancelling `closed` ends the link.
    pub(crate) fn new(
        connection: Connection,
        peer: Greeting,
        dialed: bool,
        settings: Settings,
        closed: CancellationToken,
    ) -> (Arc<Self>, LinkDriver) {
        let (fast, fast_queue) = unbounded_channel();
        let (slow, slow_queue) = unbounded_channel();
        let semaphore =
            |permits: usize| Arc::new(Semaphore::new(permits.min(Semaphore::MAX_PERMITS)));
        let link = Arc::new(Self {
            peer: peer.name,
            certificate: connection
                .certificate
                .as_ref()
                .and_then(|der| Certificate::parse(der).ok()),
            peer_max_frame: peer.max_frame,
            address: OnceLock::new(),
            dialed,
            requests: semaphore(settings.max_requests),
            ponged: Notify::new(),
            leaving: AtomicBool::new(false),
            lanes: [
                (fast, semaphore(LANE_DEPTH[0])),
                (slow, semaphore(LANE_DEPTH[1])),
            ],
            posted: semaphore(MAX_POSTED),
            sequence: AtomicU16::new(2),
            draining: CancellationToken::new(),
            closed,
            cause: OnceLock::new(),
            arrived: connection.arrived.clone(),
            bulk: Mutex::default(),
        });
        (
            link.clone(),
            LinkDriver {
                link,
                connection,
                settings,
                fast_queue,
                slow_queue,
            },
        )
    }

    async fn read(
        self: &Arc<Self>,
        reader: &mut Reader,
        max_frame: usize,
        sink: &impl FrameSink,
        bulk_held: &Arc<AtomicUsize>,
    ) -> io::Result<()> {
        loop {
            let mut frame = reader.next(max_frame).await?;
            self.bulk.lock().framed = self.arrived.load(Ordering::Relaxed);
            if frame.payload.len() >= BULK_FROM {
                self.bulk.lock().ended = Some(Instant::now());
                frame.payload = Counted::wrap(frame.payload, bulk_held);
            }
            match frame.kind {
                FrameKind::Data => sink.receive(self, frame).await,
                FrameKind::Ping => self.signal(FrameKind::Pong),
                FrameKind::Pong => self.ponged.notify_one(),
                _ => {}
            }
        }
    }

    async fn write(
        &self,
        writer: &mut Writer,
        mut fast: UnboundedReceiver<Queued>,
        mut slow: UnboundedReceiver<Queued>,
    ) -> io::Result<()> {
        loop {
            let queued = tokio::select! {
                biased;
                Some(queued) = fast.recv() => queued,
                Some(queued) = slow.recv() => queued,
                // Reading goes on until the peer closes too: a socket dropped with unread data loses what it sent last.
                () = self.draining.cancelled() => return writer.close().await,
            };
            let is_bulk = queued.payload.len() >= BULK_FROM;
            self.bulk.lock().is_writing = is_bulk;
            writer.send(queued.head, queued.payload).await?;
            if is_bulk {
                let mut bulk = self.bulk.lock();
                (bulk.is_writing, bulk.ended) = (false, Some(Instant::now()));
            }
        }
    }

    /// A frame that is under way is moving, or the socket's own idle limit would end the link.
    pub(crate) fn is_busy(&self, span: Duration) -> bool {
        let bulk = self.bulk.lock();
        let is_reading = self.arrived.load(Ordering::Relaxed) > bulk.framed + MORE_THAN_A_PING;
        bulk.is_writing || is_reading || bulk.ended.is_some_and(|ended| ended.elapsed() < span)
    }

    /// Waits for `sign`. `Ok(false)` means that `limit` has passed without it, and not because the link is full.
    pub(crate) async fn wait_for(&self, sign: &Notify, limit: Duration) -> Result<bool, Error> {
        loop {
            tokio::select! {
                biased;
                woken = timeout(limit, sign.notified()) => if woken.is_ok() || !self.is_busy(limit) {
                    return Ok(woken.is_ok());
                },
                lost = self.closed() => return Err(lost),
            }
        }
    }

    /// Pings, and says whether anything arrives within `limit`. On a full link the PONG itself may take longer.
    pub(crate) async fn shows_life(&self, limit: Duration) -> bool {
        let before = self.arrived.load(Ordering::Relaxed);
        self.signal(FrameKind::Ping);
        let began = Instant::now();
        // The last words of a process that has just ended are no sign, so the link must outlast a pause.
        while timeout(PROBE_EVERY, self.closed.cancelled()).await.is_err()
            && began.elapsed() < limit
        {
            if self.arrived.load(Ordering::Relaxed) > before
                && !self.leaving.load(Ordering::Relaxed)
            {
                return true;
            }
        }
        false
    }

    /// Pings whether or not traffic flows: the end that is only receiving must prove its life too.
    async fn keep_alive(&self, idle: Duration, sink: &impl FrameSink) {
        loop {
            tokio::time::sleep(idle / 4).await;
            self.signal(FrameKind::Ping);
            if !self.is_busy(idle) {
                sink.on_quiet();
            }
        }
    }

    pub(crate) fn signal(&self, kind: FrameKind) {
        // This fails only on a link that is closing, whose peer needs no signal.
        _ = self.post(Frame::new(kind, Map::new(), Bytes::from_static(&[0xc0])));
    }

    /// Queues a frame once its lane has room. Cancel-safe.
    pub(crate) async fn send(&self, frame: Frame) -> Result<(), Error> {
        let room = self.lane(&frame).1.clone().acquire_owned();
        let room = self
            .closed
            .run_until_cancelled(room)
            .await
            .and_then(Result::ok)
            .ok_or_else(|| self.lost())?;
        let head = self.head(&frame)?;
        self.enqueue(head, frame, room)
    }

    /// Queues a frame at once. A peer that lets too many pile up loses its link.
    pub(crate) fn post(&self, frame: Frame) -> Result<(), Error> {
        let head = self.head(&frame)?;
        let cost = (head.len() + frame.payload.len() + size_of::<Queued>()).min(MAX_POSTED / 2);
        let Ok(room) = self.posted.clone().try_acquire_many_owned(cost as u32) else {
            self.close("it does not read what is sent to it");
            return Err(self.lost());
        };
        self.enqueue(head, frame, room)
    }

    fn head(&self, frame: &Frame) -> Result<Bytes, Error> {
        let head = frame.encode_head(self.sequence.fetch_add(1, Ordering::Relaxed))?;
        let size = (head.len() + frame.payload.len()) as u64;
        // The peer could only hang up on it, and the sender would try again for ever.
        if let Some(limit) = self.peer_max_frame.filter(|limit| size > *limit) {
            return Err(Error::Invalid(format!(
                "a frame of {size} bytes is past the limit `frame` of {}, which is {limit}; raise that, or send less",
                self.peer
            )));
        }
        Ok(head.into())
    }

    fn lane(&self, frame: &Frame) -> &(UnboundedSender<Queued>, Arc<Semaphore>) {
        &self.lanes[usize::from(frame.payload.len() >= BULK_FROM)]
    }

    fn enqueue(&self, head: Bytes, frame: Frame, room: OwnedSemaphorePermit) -> Result<(), Error> {
        self.lane(&frame)
            .0
            .send(Queued {
                head,
                payload: frame.payload,
                _room: room,
            })
            .map_err(|_| self.lost())
    }

    /// Sends what is queued, then closes.
    pub(crate) fn drain(&self) {
        self.draining.cancel();
    }

    pub(crate) fn close(&self, cause: &str) {
        self.cause.get_or_init(|| cause.into());
        self.closed.cancel();
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.is_cancelled()
    }

    /// Waits for the link's end, and returns it as an error.
    pub(crate) async fn closed(&self) -> Error {
        self.closed.cancelled().await;
        self.lost()
    }

    pub(crate) fn cause(&self) -> String {
        self.cause
            .get()
            .map_or("it is closing", String::as_str)
            .into()
    }

    fn lost(&self) -> Error {
        Error::LinkLost {
            peer: self.peer.clone(),
            cause: self.cause(),
        }
    }
}
