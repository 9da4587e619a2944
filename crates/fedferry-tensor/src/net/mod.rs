//! Moving a model between cells. With NVFlare that is the work of an [`NvflarePeer`].
//!
//! Between fedferry cells the layout goes first, and the receiver answers with the hashes of the blocks that it holds.
//! Then every block goes by in order, as its hash and, unless the receiver holds it, its data. A first try, a retry
//! and a round in which little has changed are therefore the same exchange.

mod nvflare;
mod partial;
mod receiver;
mod send;

pub use nvflare::{Flavor, Form, Incoming, NvflarePeer, Params};
pub use receiver::{Offer, Placement, Received, TensorReceiver};
pub use send::{Sent, send};

use crate::{Error, Layout};

/// The name of this way to move a model, for peers that tell each other what they can do.
pub const BLOCKS_FEATURE: &str = "blocks";

const CHANNEL: &str = "fedferry.tensor";
/// Half a stream chunk, so that a block travels without being joined or split.
const BLOCK: u64 = 512 << 10;
/// Each block is announced by one of these, and its hash.
const HELD: u8 = 0;
const FOLLOWS: u8 = 1;
const RECORD_HEAD: usize = 1 + blake3::OUT_LEN;

/// What a model is to the job that moves it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Topic {
    /// The model of a task.
    TaskData,
    /// The result of a task.
    TaskResult,
}

impl Topic {
    fn step(self, step: &str) -> String {
        format!("{}.{step}", if self == Self::TaskData { "task_data" } else { "task_result" })
    }
}

/// Each block's offset and length in the model's data.
fn blocks(layout: &Layout) -> impl Iterator<Item = (u64, usize)> + use<> {
    let total = layout.data_len();
    (0..total).step_by(BLOCK as usize).map(move |offset| (offset, BLOCK.min(total - offset) as usize))
}

/// Runs disk work and hashing off the async threads, one block at a time, so that a stalled transfer holds no thread.
async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T, Error> + Send + 'static) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.unwrap_or(Err(Error::Cancelled))
}
