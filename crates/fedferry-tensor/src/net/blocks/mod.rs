//! Between fedferry cells the layout goes first, and the receiver answers with the hashes of the blocks that it holds.
//! Then every block goes by in order, as its hash and, unless the receiver holds it, its data. A first try, a retry
//! and a round in which little has changed are therefore the same exchange.

mod coding;
mod pace;
mod partial;
mod quantized;
mod record;
mod send;
mod steps;

pub(super) use pace::Appetite;
pub(super) use partial::Partial;
pub use quantized::QuantizedWriter;
pub use send::{Sent, TensorSender};

use std::sync::OnceLock;

use bytes::Bytes;

use super::Topic;
use crate::blocks::{BLOCK, for_each_block};
use crate::{Error, Layout, Model};

/// Each block is announced by one of these, and its hash.
pub(super) const HELD: u8 = 0;
pub(super) const FOLLOWS: u8 = 1;
/// These three go on with a length, and then the coded block.
pub(super) const PLANES: u8 = 2;
pub(super) const DIFFERENCE: u8 = 3;
pub(super) const STEPS: u8 = 4;
pub(super) const RECORD_HEAD: usize = 1 + blake3::OUT_LEN;

type Hash = [u8; blake3::OUT_LEN];

/// What stands for one block.
pub(super) enum Record {
    Held,
    Plain(Bytes),
    Planes(Bytes),
    Difference(Bytes),
    Steps(Bytes),
}

pub(super) fn step(topic: Topic, step: &str) -> String {
    format!("{}.{step}", topic.name())
}

/// Each block's offset and length in the model's data.
pub(super) fn blocks(layout: &Layout) -> impl Iterator<Item = (u64, usize)> + use<> {
    let total = layout.data_len();
    (0..total)
        .step_by(BLOCK as usize)
        .map(move |offset| (offset, BLOCK.min(total - offset) as usize))
}

/// The hashes of a model's blocks, which its clones share, so that one is computed once for any number of peers.
fn hashes(model: &Model) -> &[OnceLock<Hash>] {
    model
        .hashes
        .get_or_init(|| blocks(model.layout()).map(|_| OnceLock::new()).collect())
}

/// The hash of one block, which is read into `buffer` unless that is known.
fn hash_of(model: &Model, offset: u64, len: usize, buffer: &mut Vec<u8>) -> Result<Hash, Error> {
    let known = &hashes(model)[(offset / BLOCK) as usize];
    if known.get().is_none() {
        buffer.resize(len, 0);
        model.read_at(offset, buffer)?;
    }
    Ok(*known.get_or_init(|| blake3::hash(buffer).into()))
}

impl Model {
    /// Keeps the hash of the block at `offset`.
    pub(crate) fn note_hash(&self, offset: u64, hash: blake3::Hash) {
        hashes(self)[(offset / BLOCK) as usize].get_or_init(|| hash.into());
    }

    /// A hash of its layout and all its data, in hexadecimal: BLAKE3 of the header, and then of each 512 KiB of data's
    /// own BLAKE3. Sending the model or a clone afterwards uses those hashes again.
    pub fn fingerprint(&self) -> Result<String, Error> {
        let known = hashes(self);
        if known.iter().any(|hash| hash.get().is_none()) {
            let worker = || {
                let mut buffer = Vec::new();
                move |offset, len| hash_of(self, offset, len, &mut buffer).map(drop)
            };
            for_each_block(self.layout(), worker, |_| Ok(()))?;
        }
        let mut hasher = blake3::Hasher::new();
        hasher.update(self.layout().header());
        for hash in known.iter().filter_map(OnceLock::get) {
            hasher.update(hash);
        }
        Ok(hasher.finalize().to_string())
    }
}
