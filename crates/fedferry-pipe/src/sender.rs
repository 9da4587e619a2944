use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded};

use crate::{Handler, Metric, MetricBatch, Pipe};

const QUEUE: usize = 65_536;
const BATCH: usize = 1024;

enum Item {
    Metric(Metric),
    Flush(Sender<()>),
}

/// Sends metrics from a thread of its own, so that logging never blocks training.
///
/// Order is kept. Up to 65,536 metrics wait; any more are dropped, counted, and the count is sent along.
pub struct MetricsSender {
    queue: Sender<Item>,
    dropped: Arc<AtomicU64>,
}

impl MetricsSender {
    /// Starts sending on the handler's pipe.
    pub fn start(handler: &Handler) -> Self {
        let (queue, items) = bounded(QUEUE);
        let (pipe, dropped) = (handler.pipe(), Arc::<AtomicU64>::default());
        let counted = dropped.clone();
        thread::spawn(move || drain(&items, &*pipe, &counted));
        Self { queue, dropped }
    }

    /// Queues a metric.
    pub fn add(&self, metric: Metric) {
        if self.queue.try_send(Item::Metric(metric)).is_err() {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// How many metrics never left: the queue was full, or the other end was gone.
    pub fn dropped(&self) -> u64 {
        self.dropped.load(Ordering::Relaxed)
    }

    /// Waits until all that was added has been sent or counted as dropped, and says whether that happened in time.
    pub fn flush(&self, within: Duration) -> bool {
        let (start, (done, flushed)) = (Instant::now(), bounded(1));
        self.queue.send_timeout(Item::Flush(done), within).is_ok()
            && flushed.recv_timeout(within.saturating_sub(start.elapsed())).is_ok()
    }
}

fn drain(items: &Receiver<Item>, pipe: &dyn Pipe, dropped: &AtomicU64) {
    let (mut metrics, mut reported) = (Vec::new(), 0);
    for item in items {
        let flush = match item {
            Item::Metric(metric) => {
                metrics.push(metric);
                None
            }
            Item::Flush(done) => Some(done),
        };
        if flush.is_none() && metrics.len() < BATCH && !items.is_empty() {
            continue;
        }
        let (count, total) = (metrics.len() as u64, dropped.load(Ordering::Relaxed));
        if count > 0 || total > reported {
            match pipe.send(MetricBatch { metrics: mem::take(&mut metrics), dropped: total - reported }.into_message())
            {
                Ok(()) => reported = total,
                Err(_) => _ = dropped.fetch_add(count, Ordering::Relaxed),
            }
        }
        flush.map(|done| done.send(()));
    }
}
