use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use fedferry_core::{Map, Value};
use fedferry_net::{Body, BodyWriter, Cell, Encoding, Message};

use super::{BLOCKS_FEATURE, FOLLOWS, HELD, RECORD_HEAD, blocks, step};
use crate::net::{DEFAULT_CHANNEL, Topic, off_thread};
use crate::{Error, Model, Progress};

/// Blocks that the receiver holds are announced in tiny records, which are sent on at least this often.
const FLUSH_EVERY: usize = 64;

/// What a finished transfer took.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sent {
    /// Bytes of tensor data in the model.
    pub bytes: u64,
    /// Those of them that the receiver did not hold.
    pub bytes_sent: u64,
}

/// Sends models to the [`TensorReceiver`](crate::net::TensorReceiver) of one cell.
#[derive(Debug, Clone)]
pub struct TensorSender {
    cell: Cell,
    to: String,
    topic: Topic,
    channel: String,
    bytes_sent: Arc<AtomicU64>,
}

impl TensorSender {
    /// A sender from `cell` to the cell `to`, on the default channel.
    pub fn new(cell: &Cell, to: &str, topic: Topic) -> Self {
        Self { cell: cell.clone(), to: to.into(), topic, channel: DEFAULT_CHANNEL.into(), bytes_sent: Arc::default() }
    }

    /// This on another channel.
    pub fn on(self, channel: &str) -> Self {
        Self { channel: channel.into(), ..self }
    }

    /// The bytes that all its attempts have sent, those that failed too.
    pub fn bytes_sent(&self) -> u64 {
        self.bytes_sent.load(Ordering::Relaxed)
    }

    /// Returns once the receiver has verified and stored all of `model`. After a failure, or if the future is dropped,
    /// calling again sends only what is missing.
    pub async fn send(&self, task: &str, model: &Model, on_progress: impl FnMut(Progress)) -> Result<Sent, Error> {
        let layout = model.layout();
        let offer = Map::new()
            .with("features", Value::from_iter([BLOCKS_FEATURE]))
            .with("layout", Bytes::copy_from_slice(layout.header()))
            .with("layout_hash", Bytes::copy_from_slice(blake3::hash(layout.header()).as_bytes()));
        let answer = self.ask("offer", Message::new(offer).with_header("task", task)).await?;

        let (writer, body) = Body::pipe(Encoding::Bytes, None);
        let write = async {
            let held = answer.bin("held").cloned().unwrap_or_default();
            let written = self.write_blocks(&writer, model, held, on_progress).await;
            writer.finish(written.as_ref().map(drop).map_err(Error::to_string)).await;
            written
        };
        let message = Message::from(body).with_header("attempt", answer.u64("attempt"));
        let (written, verdict) = tokio::join!(write, self.ask("blocks", message));
        let bytes_sent = written?;
        verdict.map(|_| Sent { bytes: layout.data_len(), bytes_sent })
    }

    async fn ask(&self, name: &str, message: Message) -> Result<Map, Error> {
        let Self { cell, to, topic, channel, .. } = self;
        let answer = cell.request(to, channel, &step(*topic, name), message, cell.settings().idle).await?;
        Ok(answer.body.value().await?.into_map().unwrap_or_default())
    }

    async fn write_blocks(
        &self,
        writer: &BodyWriter,
        model: &Model,
        held: Bytes,
        mut on_progress: impl FnMut(Progress),
    ) -> Result<u64, Error> {
        let (mut bytes_sent, mut held, workers) = (0, held.as_chunks().0.iter(), self.cell.workers());
        for (index, (offset, len)) in blocks(model.layout()).enumerate() {
            let (source, held) = (model.clone(), held.next().copied());
            let record = off_thread(&workers, move || record(&source, offset, len, held)).await?;
            bytes_sent += (record.len() - RECORD_HEAD) as u64;
            self.bytes_sent.fetch_add((record.len() - RECORD_HEAD) as u64, Ordering::Relaxed);
            if !writer.write(record).await {
                break; // the request has ended, and knows why
            }
            if held.is_some() && index % FLUSH_EVERY == 0 {
                writer.flush().await;
            }
            on_progress(Progress { done: offset + len as u64, total: model.layout().data_len() });
        }
        model.check_unchanged().map(|()| bytes_sent)
    }
}

fn record(model: &Model, offset: u64, len: usize, held: Option<[u8; blake3::OUT_LEN]>) -> Result<Bytes, Error> {
    let mut record = vec![0; RECORD_HEAD + len];
    let (head, data) = record.split_at_mut(RECORD_HEAD);
    model.read_at(offset, data)?;
    let hash = blake3::hash(data);
    head[1..].copy_from_slice(hash.as_bytes());
    if held.is_some_and(|held| hash == held) {
        head[0] = HELD;
        return Ok(Bytes::copy_from_slice(head));
    }
    head[0] = FOLLOWS;
    Ok(record.into())
}
