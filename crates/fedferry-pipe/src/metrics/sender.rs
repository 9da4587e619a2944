use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{mem, thread};

use crossbeam_channel::{Receiver, Sender, bounded};
use fedferry_core::Value;

use crate::{DataType, Error, Handler, Message, Metric, MetricBatch, MetricsSettings, Pipe};

const MAX_QUEUE: u32 = 1 << 22;
const QUEUE_BYTES: usize = 48 << 20;
const BATCH_BYTES: usize = 256 << 10;
/// A pause after each small batch. Without it, every call of a busy trainer would have a thread to wake.
const GATHER: Duration = Duration::from_millis(1);

enum Item {
    Metric(Metric),
    Flush(Sender<()>),
}

/// Sends metrics from a thread of its own, so that logging never blocks training.
///
/// Order is kept. What does not fit the queue is dropped and counted, and the count is sent along.
#[derive(Debug)]
pub struct MetricsSender {
    queue: Sender<Item>,
    counts: Arc<Counts>,
}

#[derive(Debug, Default)]
struct Counts {
    added: AtomicU64,
    sent: AtomicU64,
    dropped: AtomicU64,
    queued_bytes: AtomicUsize,
}

impl MetricsSender {
    /// Starts sending on the handler's pipe, with the default settings.
    pub fn start(handler: &Handler) -> Self {
        Self::with_settings(handler, MetricsSettings::default())
    }

    /// Starts sending on the handler's pipe.
    pub fn with_settings(handler: &Handler, settings: MetricsSettings) -> Self {
        let (queue, items) = bounded(settings.queue.clamp(1, MAX_QUEUE) as usize);
        let (pipe, counts) = (handler.pipe(), Arc::<Counts>::default());
        let shared = counts.clone();
        thread::spawn(move || drain(&items, &*pipe, &settings, &shared));
        Self { queue, counts }
    }

    /// Queues a value. It fails only if that is not what `data_type` says.
    pub fn add(&self, tag: &str, value: impl Into<Value>, data_type: DataType, step: Option<u64>) -> Result<(), Error> {
        Metric::new(tag, value, data_type, step).map(|metric| self.add_metric(metric))
    }

    /// Queues a metric, which may name a tracker, a path and further options.
    pub fn add_metric(&self, metric: Metric) {
        let (counts, bytes) = (&self.counts, metric.memory());
        counts.added.fetch_add(1, Relaxed);
        let has_room = counts.queued_bytes.fetch_add(bytes, Relaxed) + bytes <= QUEUE_BYTES;
        if !(has_room && self.queue.try_send(Item::Metric(metric)).is_ok()) {
            counts.queued_bytes.fetch_sub(bytes, Relaxed);
            counts.dropped.fetch_add(1, Relaxed);
        } else if self.queue.len() > self.queue.capacity().unwrap_or(0) / 2 && self.queue.len().is_multiple_of(256) {
            thread::yield_now(); // on a busy machine, those who empty the queue may only lack a core
        }
    }

    /// How many metrics never left: the queue was full, or the other end was gone.
    pub fn dropped(&self) -> u64 {
        self.counts.dropped.load(Relaxed)
    }

    /// Waits until all that was added has been sent or counted as dropped, and says whether that happened in time.
    pub fn flush(&self, within: Duration) -> bool {
        let (start, (done, flushed)) = (Instant::now(), bounded(1));
        self.queue.send_timeout(Item::Flush(done), within).is_ok()
            && flushed.recv_timeout(within.saturating_sub(start.elapsed())).is_ok()
    }

    /// Flushes for at most `within`, and returns how many of all the metrics have not been sent.
    pub fn close(self, within: Duration) -> u64 {
        self.flush(within);
        self.counts.added.load(Relaxed) - self.counts.sent.load(Relaxed)
    }
}

fn drain(items: &Receiver<Item>, pipe: &dyn Pipe, settings: &MetricsSettings, counts: &Counts) {
    let (mut metrics, mut bytes, mut reported) = (Vec::new(), 0, 0);
    for item in items {
        let flush = match item {
            Item::Metric(metric) => {
                bytes += metric.memory();
                metrics.push(metric);
                None
            }
            Item::Flush(done) => Some(done),
        };
        if flush.is_none() && bytes < BATCH_BYTES && !items.is_empty() {
            continue;
        }
        let (count, total) = (metrics.len() as u64, counts.dropped.load(Relaxed));
        if count > 0 || total > reported {
            let batch = MetricBatch { metrics: mem::take(&mut metrics), dropped: total - reported };
            let is_sent = pipe.send(Message::new(&settings.topic, batch).on(&settings.channel)).is_ok();
            (if is_sent { &counts.sent } else { &counts.dropped }).fetch_add(count, Relaxed);
            reported = if is_sent { total } else { reported };
        }
        counts.queued_bytes.fetch_sub(mem::take(&mut bytes), Relaxed);
        match flush {
            Some(done) => _ = done.send(()),
            None if items.is_empty() => thread::sleep(GATHER),
            None => {}
        }
    }
}
