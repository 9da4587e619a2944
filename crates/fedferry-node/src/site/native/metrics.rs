//! A trainer's metrics on their way to the server: in order, none twice, and any drop counted.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;

use bytes::Bytes;
use fedferry_core::{Limits, Shareable, Value, msgpack};
use fedferry_net::Error;
use fedferry_pipe::MetricBatch;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::Notify;

use super::server::Server;
use crate::lock;
use crate::protocol::{aux, feature};
use crate::site::monitor::COUNTS;

/// Bytes of metrics that wait while the server is away or slow: some two million numbers.
const MAX_WAITING: usize = 64 << 20;
const BATCH_BYTES: usize = 1 << 20;
/// Less than the 10,000 events whose ids NVFlare remembers, so that a batch can be sent again.
const BATCH: usize = 4096;
const TAGS_AT_ONCE: usize = 16;

#[derive(Default)]
pub(super) struct Metrics {
    waiting: Mutex<Waiting>,
    added: Notify,
    outgoing: tokio::sync::Mutex<Outgoing>,
}

#[derive(Default)]
struct Waiting {
    /// The trainer's batches, each with its count. As msgpack they take a sixth of the memory.
    batches: VecDeque<(usize, Bytes)>,
    count: usize,
    bytes: usize,
    dropped: u64,
}

/// A batch keeps its number and its content until the server has acknowledged it.
#[derive(Default)]
struct Outgoing {
    number: u64,
    batch: Option<MetricBatch>,
}

impl Metrics {
    /// Never waits, so that a slow server cannot stall the trainer's pipe.
    pub(super) fn add(&self, batch: &Value) {
        let (count, encoded) = (batch.as_map().map_or(0, |batch| batch.list("metrics").len()), msgpack::encode(batch));
        let mut waiting = lock(&self.waiting);
        match encoded.ok().filter(|encoded| waiting.bytes + encoded.len() <= MAX_WAITING) {
            Some(encoded) => {
                (waiting.count, waiting.bytes) = (waiting.count + count, waiting.bytes + encoded.len());
                waiting.batches.push_back((count, encoded.into_boxed_slice().into()));
            }
            None => {
                let earlier = batch.as_map().and_then(|batch| batch.u64("dropped")).unwrap_or(0);
                waiting.dropped = waiting.dropped.saturating_add(count as u64).saturating_add(earlier);
            }
        }
        drop(waiting);
        self.added.notify_one();
    }

    /// Sends metrics as they come, for as long as it is polled.
    pub(super) async fn relay(&self, server: &Server) {
        loop {
            self.added.notified().await;
            self.flush(server).await;
        }
    }

    /// Returns once the server has all that was added. Cancel-safe.
    pub(super) async fn flush(&self, server: &Server) {
        let mut outgoing = self.outgoing.lock().await;
        // Counted beforehand, or a trainer that never stops logging would hold back its own result.
        let mut left = lock(&self.waiting).count + outgoing.batch.as_ref().map_or(0, |batch| batch.metrics.len());
        loop {
            outgoing.batch = outgoing.batch.take().or_else(|| self.take_batch());
            let Some(batch) = &outgoing.batch else { return };
            if let Err(error) = server.persist("sending metrics", || send(server, outgoing.number, batch)).await {
                COUNTS.metrics_lost.inc_by(batch.metrics.len() as u64);
                tracing::warn!("{} metrics are lost: {error}", batch.metrics.len());
            }
            left = left.saturating_sub(batch.metrics.len());
            (outgoing.number, outgoing.batch) = (outgoing.number + 1, None);
            if left == 0 {
                return;
            }
        }
    }

    fn pop(&self) -> Option<(usize, Bytes)> {
        let Waiting { batches, count, bytes, .. } = &mut *lock(&self.waiting);
        batches.pop_front().inspect(|(more, encoded)| (*count, *bytes) = (*count - more, *bytes - encoded.len()))
    }

    fn take_batch(&self) -> Option<MetricBatch> {
        let (mut batch, mut size) = (MetricBatch::new(Vec::new(), std::mem::take(&mut lock(&self.waiting).dropped)), 0);
        while batch.metrics.len() < BATCH
            && size < BATCH_BYTES
            && let Some((count, encoded)) = self.pop()
        {
            size += encoded.len();
            let more = msgpack::decode(encoded, Limits::default()).ok().and_then(|it| MetricBatch::try_from(&it).ok());
            let more = more.unwrap_or(MetricBatch::new(Vec::new(), count as u64));
            batch.dropped = batch.dropped.saturating_add(more.dropped);
            batch.metrics.extend(more.metrics);
        }
        if batch.dropped > 0 {
            COUNTS.metrics_lost.inc_by(batch.dropped);
            tracing::warn!("{} metrics were dropped: they came faster than they could be sent", batch.dropped);
        }
        (batch != MetricBatch::default()).then_some(batch)
    }
}

async fn send(server: &Server, number: u64, batch: &MetricBatch) -> Result<(), Error> {
    server.greeted().await;
    if server.can(feature::METRIC_BATCHES) {
        return server
            .aux(aux::METRICS, Shareable::new().with("number", number).with("batch", batch.clone()))
            .await
            .map(drop);
    }
    // NVFlare takes one value a message, and reorders what is on its way together. So each tag waits for its answers.
    let mut by_tag = BTreeMap::<_, Vec<_>>::new();
    for (index, metric) in batch.metrics.iter().enumerate() {
        let event = (Shareable::new().with_dxo(metric.to_dxo()))
            .with_header("_event_type", "fed.analytix_log_stats")
            .with_header("_event_id", format!("{number}-{index}"))
            .with_header("_timestamp", metric.time)
            .with_header("_origin", server.properties.str("__identity_name__"));
        by_tag.entry(metric.tag.clone()).or_default().push(event);
    }
    let in_order = |events: Vec<Shareable>| async move {
        for event in events {
            server.aux(aux::EVENT, event).await?;
        }
        Ok(())
    };
    stream::iter(by_tag.into_values()).map(in_order).buffer_unordered(TAGS_AT_ONCE).try_collect().await
}
