//! Between fedferry cells the layout goes first, and the receiver answers with the hashes of the blocks that it holds.
//! Then every block goes by in order, as its hash and, unless the receiver holds it, its data. A first try, a retry
//! and a round in which little has changed are therefore the same exchange.

mod partial;
mod receive;
mod send;

pub(super) use partial::Partial;
pub(super) use receive::serve;
pub use send::{Sent, TensorSender};

use super::Topic;
use crate::Layout;

/// The name of this way to move a model, for peers that tell each other what they can do.
pub const BLOCKS_FEATURE: &str = "blocks";

/// Half a stream chunk, so that a block travels without being joined or split.
const BLOCK: u64 = 512 << 10;
/// Each block is announced by one of these, and its hash.
const HELD: u8 = 0;
const FOLLOWS: u8 = 1;
const RECORD_HEAD: usize = 1 + blake3::OUT_LEN;

fn step(topic: Topic, step: &str) -> String {
    format!("{}.{step}", topic.name())
}

/// Each block's offset and length in the model's data.
pub(super) fn blocks(layout: &Layout) -> impl Iterator<Item = (u64, usize)> + use<> {
    let total = layout.data_len();
    (0..total).step_by(BLOCK as usize).map(move |offset| (offset, BLOCK.min(total - offset) as usize))
}
