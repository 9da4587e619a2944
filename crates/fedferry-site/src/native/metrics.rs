//! A trainer's metrics on their way to the server: in order, none twice, and any drop counted.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Once;

use bytes::Bytes;
use fedferry_core::{Limits, Value, msgpack};
use fedferry_job::proto::job::NumberedBatch;
use fedferry_job::support::counted;
use fedferry_pipe::MetricBatch;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tokio::sync::Notify;

use super::job_cell::JobCell;
use super::upstream::Upstream;
use crate::egress::{Cleared, Egress};

/// Bytes of metrics that wait while the server is away or slow: some two million numbers.
const MAX_WAITING: usize = 64 << 20;
/// Bytes of one task's metrics that are stored with its update.
const MAX_COPIED: usize = 16 << 20;
const BATCH_BYTES: usize = 1 << 20;
/// Less than the 10,000 events whose ids NVFlare remembers, so that a batch can be sent again.
const BATCH: usize = 4096;

pub(super) struct MetricsQueue {
    egress: Egress,
    lost: Counter,
    /// Only if the app lets no metrics leave the site. It sees to one warning of that.
    withheld: Option<Once>,
    waiting: Mutex<Waiting>,
    added: Notify,
    outgoing: tokio::sync::Mutex<Outgoing>,
}

#[derive(Default)]
struct Waiting {
    batches: VecDeque<Packed>,
    count: usize,
    bytes: usize,
    dropped: u64,
    /// While they are wanted: copies of the batches that have come, and their bytes.
    copies: Option<(Vec<Bytes>, usize)>,
}

/// One of the trainer's batches as msgpack, which takes a sixth of the memory.
struct Packed {
    count: usize,
    bytes: Bytes,
}

#[derive(Default)]
struct Outgoing {
    next_number: u64,
    /// It stays until the server has acknowledged it.
    batch: Option<Cleared<NumberedBatch>>,
}

impl MetricsQueue {
    pub(super) fn new(egress: Egress, sends: bool, lost: Counter) -> Self {
        Self {
            lost,
            egress,
            withheld: (!sends).then(Once::new),
            waiting: Mutex::default(),
            added: Notify::new(),
            outgoing: tokio::sync::Mutex::default(),
        }
    }

    /// Takes a batch from the trainer's pipe. It never waits, so that a slow server cannot stall that pipe.
    pub(super) fn add(&self, batch: &Value) {
        if let Some(warning) = &self.withheld {
            return warning.call_once(|| {
                tracing::warn!("the script's metrics stay here, as under NVFlare, since the app has no ConvertToFedEvent for them");
            });
        }
        let fields = batch.as_map();
        let count = fields.map_or(0, |fields| fields.list("metrics").len());
        let encoded = msgpack::encode(batch);
        let mut waiting = self.waiting.lock();
        match encoded {
            Ok(bytes) if waiting.bytes + bytes.len() <= MAX_WAITING => {
                waiting.count += count;
                waiting.bytes += bytes.len();
                let bytes = Bytes::from(bytes.into_boxed_slice());
                if let Some((copies, len)) = &mut waiting.copies {
                    *len += bytes.len();
                    copies.extend((*len <= MAX_COPIED).then(|| bytes.clone()));
                }
                waiting.batches.push_back(Packed { count, bytes });
            }
            _ => {
                let earlier = fields.and_then(|fields| fields.u64("dropped"));
                let dropped = earlier.unwrap_or(0).saturating_add(count as u64);
                waiting.dropped = waiting.dropped.saturating_add(dropped);
            }
        }
        drop(waiting);
        self.added.notify_one();
    }

    pub(super) fn begin_copying(&self) {
        self.waiting.lock().copies = Some(Default::default());
    }

    pub(super) fn take_copies(&self) -> Vec<Value> {
        let (copies, len) = self.waiting.lock().copies.take().unwrap_or_default();
        if len > MAX_COPIED {
            tracing::warn!(
                "if this round is repeated, it will lack its metrics past the first {} MiB",
                MAX_COPIED >> 20
            );
        }
        copies.into_iter().map(Value::from).collect()
    }

    pub(super) fn add_copies(&self, copies: Vec<Value>) {
        let decode = |copy| match copy {
            Value::Bin(bytes) => msgpack::decode(bytes, Limits::default()).ok(),
            _ => None,
        };
        copies
            .into_iter()
            .filter_map(decode)
            .for_each(|batch| self.add(&batch));
    }

    /// Sends metrics as they come, for as long as it is polled.
    pub(super) async fn keep_sending(
        &self,
        cell: &JobCell,
        upstream: &impl Upstream,
    ) -> Infallible {
        loop {
            self.added.notified().await;
            self.flush(cell, upstream).await;
        }
    }

    /// Returns once the server has all that was added. Cancel-safe.
    pub(super) async fn flush(&self, cell: &JobCell, upstream: &impl Upstream) {
        let mut outgoing = self.outgoing.lock().await;
        // Counted beforehand, or a trainer that never stops logging would hold back its own result.
        let unacknowledged = outgoing
            .batch
            .as_ref()
            .map_or(0, |numbered| numbered.batch.metrics.len());
        let mut left = self.waiting.lock().count + unacknowledged;
        loop {
            let count = match &outgoing.batch {
                Some(numbered) => numbered.batch.metrics.len(),
                None => {
                    let Some(batch) = self.take_batch() else {
                        return;
                    };
                    let count = batch.metrics.len();
                    outgoing.batch = self.clear(outgoing.next_number, batch);
                    outgoing.next_number += 1;
                    count
                }
            };
            if let Some(numbered) = &outgoing.batch
                && let Err(error) = cell
                    .persist("sending metrics", || upstream.send_metrics(numbered))
                    .await
            {
                self.note_lost(numbered.batch.metrics.len(), error);
            }
            outgoing.batch = None;
            left = left.saturating_sub(count);
            if left == 0 {
                return;
            }
        }
    }

    /// What may leave of `batch`, if anything may.
    fn clear(&self, number: u64, batch: MetricBatch) -> Option<Cleared<NumberedBatch>> {
        let count = batch.metrics.len();
        match self.egress.metrics(number, batch) {
            Ok(cleared) => (cleared.batch != MetricBatch::default()).then_some(cleared),
            Err(error) => {
                self.note_lost(count, error);
                None
            }
        }
    }

    fn pop(&self) -> Option<Packed> {
        let mut waiting = self.waiting.lock();
        let packed = waiting.batches.pop_front()?;
        waiting.count -= packed.count;
        waiting.bytes -= packed.bytes.len();
        Some(packed)
    }

    /// Joins the oldest of the trainer's batches into one.
    fn take_batch(&self) -> Option<MetricBatch> {
        let dropped = std::mem::take(&mut self.waiting.lock().dropped);
        let mut batch = MetricBatch::new(Vec::new(), dropped);
        let mut size = 0;
        while batch.metrics.len() < BATCH
            && size < BATCH_BYTES
            && let Some(packed) = self.pop()
        {
            size += packed.bytes.len();
            let more = packed.unpack();
            batch.dropped = batch.dropped.saturating_add(more.dropped);
            batch.metrics.extend(more.metrics);
        }
        if batch.dropped > 0 {
            self.lost.inc_by(batch.dropped);
            tracing::warn!(
                "dropped {}: the trainer logs more than can be sent",
                counted(batch.dropped, "metric")
            );
        }
        (batch != MetricBatch::default()).then_some(batch)
    }

    fn note_lost(&self, count: usize, cause: impl std::fmt::Display) {
        self.lost.inc_by(count as u64);
        tracing::warn!("lost {}: {cause}", counted(count, "metric"));
    }
}

impl Packed {
    /// What makes no sense counts as dropped.
    fn unpack(self) -> MetricBatch {
        let value = msgpack::decode(self.bytes, Limits::default()).ok();
        let batch = value.and_then(|value| MetricBatch::try_from(&value).ok());
        batch.unwrap_or(MetricBatch::new(Vec::new(), self.count as u64))
    }
}
