use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use fedferry_core::{Map, Protocol, Value};
use fedferry_net::{Body, BodyWriter, Cell, Encoding, Message};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::pace::Pace;
use super::record::Block;
use super::{RECORD_HEAD, blocks, step};
use crate::net::{DEFAULT_CHANNEL, Topic, off_thread};
use crate::{Error, Model, Progress};

/// Records that are small, such as those of blocks that the receiver holds, are sent on at least this often.
const FLUSH_EVERY: usize = 64;
const LEAST_TIMED: u64 = 256;
const ASK_EVERY: Duration = Duration::from_millis(200);

/// What a finished transfer took.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sent {
    /// Bytes of tensor data in the model.
    pub bytes: u64,
    /// The bytes that carried them: fewer, if the receiver held some or they were coded.
    pub bytes_sent: u64,
}

/// Sends models to the [`TensorReceiver`](crate::net::TensorReceiver) of one cell.
///
/// While the link is slower than the processor, it codes blocks losslessly. It and its clones remember that from one
/// model to the next.
#[derive(Debug, Clone)]
pub struct TensorSender {
    cell: Cell,
    to: String,
    topic: Topic,
    channel: String,
    basis: Option<Model>,
    bytes_sent: Arc<AtomicU64>,
    pace: Arc<Mutex<Pace>>,
}

impl TensorSender {
    /// A sender from `cell` to the cell `to`, on the default channel.
    pub fn new(cell: &Cell, to: &str, topic: Topic) -> Self {
        let (basis, bytes_sent, pace) = Default::default();
        Self {
            cell: cell.clone(),
            to: to.into(),
            topic,
            channel: DEFAULT_CHANNEL.into(),
            basis,
            bytes_sent,
            pace,
        }
    }

    /// This on another channel.
    pub fn on(self, channel: &str) -> Self {
        Self {
            channel: channel.into(),
            ..self
        }
    }

    /// This with an earlier model. Where the receiver's [basis](crate::net::Placement::basis) has the same block, a slow
    /// link carries only the difference from that.
    pub fn basis(self, basis: Option<Model>) -> Self {
        Self { basis, ..self }
    }

    /// The bytes that all its attempts have sent, those that failed too.
    pub fn bytes_sent(&self) -> u64 {
        self.bytes_sent.load(Ordering::Relaxed)
    }

    /// Returns once the receiver has verified and stored all of `model`. After a failure, or if the future is dropped,
    /// calling again sends only what is missing.
    pub async fn send(
        &self,
        task: &str,
        model: &Model,
        on_progress: impl FnMut(Progress),
    ) -> Result<Sent, Error> {
        model.check_unchanged()?;
        let layout = model.layout();
        let offer = Map::new()
            .with("layout", Bytes::copy_from_slice(layout.header()))
            .with(
                "layout_hash",
                Bytes::copy_from_slice(blake3::hash(layout.header()).as_bytes()),
            );
        let offer = Message::new(offer)
            .with_header("task", task)
            .with_header(Protocol::KEY, Protocol::OURS.number());
        let answer = self.ask("offer", offer).await?;

        let (writer, body) = Body::pipe(Encoding::Bytes, None);
        let write = async {
            let written = tokio::select! {
                written = self.write_blocks(&writer, model, &answer, on_progress) => written,
                never = self.follow_pace(answer.u64("attempt")) => match never {},
            };
            writer
                .finish(written.as_ref().map(drop).map_err(Error::to_string))
                .await;
            written
        };
        let message = Message::from(body).with_header("attempt", answer.u64("attempt"));
        let (written, verdict) = tokio::join!(write, self.ask("blocks", message));
        let bytes_sent = written?;
        verdict.map(|_| Sent {
            bytes: layout.data_len(),
            bytes_sent,
        })
    }

    async fn ask(&self, name: &str, message: Message) -> Result<Map, Error> {
        let Self {
            cell,
            to,
            topic,
            channel,
            ..
        } = self;
        let answer = cell
            .request(
                to,
                channel,
                &step(*topic, name),
                message,
                cell.settings().idle,
            )
            .await?;
        Ok(answer.body.value().await?.into_map().unwrap_or_default())
    }

    /// While sending is held up, keeps asking whether that is the receiver's doing.
    async fn follow_pace(&self, attempt: Option<u64>) -> Infallible {
        loop {
            tokio::time::sleep(ASK_EVERY).await;
            if self.pace.lock().is_held_up
                && let Ok(answer) = self
                    .ask("pace", Message::default().with_header("attempt", attempt))
                    .await
                && let Some(is_starved) = answer.get("starved").and_then(Value::as_bool)
            {
                self.pace.lock().hear(is_starved);
            }
        }
    }

    async fn write_blocks(
        &self,
        writer: &BodyWriter,
        model: &Model,
        answer: &Map,
        mut on_progress: impl FnMut(Progress),
    ) -> Result<u64, Error> {
        let mut held = answer
            .bin("held")
            .map_or(&[][..], |held| held.as_chunks().0)
            .iter();
        let (mut bytes_sent, workers) = (0, self.cell.workers());
        for (index, (offset, len)) in blocks(model.layout()).enumerate() {
            let has_waited = wait_for_block(model, offset + len as u64, writer).await?;
            let is_coded = self.pace.lock().is_coding();
            let began = Instant::now();
            let (basis, held) = (self.basis.clone(), held.next().copied());
            let block = Block {
                model: model.clone(),
                basis,
                index,
                offset,
                len,
                held,
                is_coded,
            };
            let record = off_thread(&workers, move || block.record()).await?;
            let (made, size) = (Instant::now(), (record.len() - RECORD_HEAD) as u64);
            if !writer.write(record).await {
                return Ok(bytes_sent); // the request has ended, and knows why
            }
            // A block of next to nothing does not show how fast the link is, nor does one that found it idle.
            if size > LEAST_TIMED && !has_waited {
                self.pace.lock().note(made - began, made.elapsed());
            }
            if size < len as u64 && index % FLUSH_EVERY == 0 {
                writer.flush().await;
            }
            bytes_sent += size;
            self.bytes_sent.fetch_add(size, Ordering::Relaxed);
            on_progress(Progress {
                done: offset + len as u64,
                total: model.layout().data_len(),
            });
        }
        model.check_unchanged()?;
        Ok(bytes_sent)
    }
}

/// If the model is still growing, waits for its data before `end`, and says whether it has had to.
async fn wait_for_block(model: &Model, end: u64, writer: &BodyWriter) -> Result<bool, Error> {
    let Some(growth) = &model.growth else {
        return Ok(false);
    };
    let must_wait = growth.lacks(end);
    if must_wait {
        writer.flush().await;
    }
    growth.reach(end).await?;
    Ok(must_wait)
}
