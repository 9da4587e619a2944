//! Making the record that stands for one block. It blocks.

use bytes::Bytes;
use fedferry_net::Buffer;

use super::quantized::KeptSteps;
use super::{
    DIFFERENCE, FOLLOWS, HELD, Hash, PLANES, RECORD_HEAD, STEPS, coding, hash_of, hashes, steps,
};
use crate::average::quantize::Quantizer;
use crate::{Error, Model};

/// One block that is to be sent.
pub(super) struct Block {
    pub(super) model: Model,
    pub(super) basis: Option<Model>,
    pub(super) index: usize,
    pub(super) offset: u64,
    pub(super) len: usize,
    /// What the receiver has in its place.
    pub(super) held: Option<Hash>,
    /// Whether the link is so slow that any block is worth coding.
    pub(super) is_coded: bool,
}

impl Block {
    pub(super) fn record(&self) -> Result<Bytes, Error> {
        if let Some(record) = self.as_held().or_else(|| self.as_steps()) {
            return Ok(record);
        }
        let mut record = Buffer::take(RECORD_HEAD + self.len);
        let (head, data) = record.split_at_mut(RECORD_HEAD);
        self.model.read_at(self.offset, data)?;
        let hash = self.hash(data);
        if let Some(record) = self.as_held().or_else(|| self.as_coded(data)) {
            return Ok(record);
        }
        head[0] = FOLLOWS;
        head[1..].copy_from_slice(hash);
        Ok(record.freeze())
    }

    /// That of `data`, which is the block's.
    fn hash(&self, data: &[u8]) -> &Hash {
        hashes(&self.model)[self.index].get_or_init(|| blake3::hash(data).into())
    }

    /// If its hash is known by now, and is that of the receiver's block.
    fn as_held(&self) -> Option<Bytes> {
        let hash = hashes(&self.model)[self.index].get()?;
        (self.held == Some(*hash)).then(|| [&[HELD], &hash[..]].concat().into())
    }

    /// If it is quantised, and the receiver has the block that it started from. A saved model can still be sent in other
    /// ways when what it was made from can no longer be read.
    fn as_steps(&self) -> Option<Bytes> {
        if let Some(kept) = KeptSteps::of(&self.model) {
            let coded = kept.read(self.index, self.held?)?;
            let hash = hashes(&self.model)[self.index].get()?;
            return Some(coded_record(STEPS, hash, &coded));
        }
        let quantizer = Quantizer::of(&self.model)?;
        if self.held? != hash_of(&quantizer.start, self.offset, self.len, &mut Vec::new()).ok()? {
            return None;
        }
        let rounded = steps::round(quantizer, self.offset, self.len).ok()?;
        let coded = steps::encode(&rounded.codes, quantizer.rounding, self.len)?;
        Some(coded_record(STEPS, self.hash(&rounded.values), &coded))
    }

    /// If lossless coding pays.
    fn as_coded(&self, data: &[u8]) -> Option<Bytes> {
        let is_sparse = coding::is_mostly_zero(data);
        if !self.is_coded && !is_sparse {
            return None;
        }
        let before = if is_sparse { None } else { self.before() };
        let width = coding::width(self.model.layout(), self.offset, self.len);
        let coded = coding::encode(data, before.as_deref(), width)?;
        let kind = if before.is_some() { DIFFERENCE } else { PLANES };
        Some(coded_record(kind, self.hash(data), &coded))
    }

    /// The receiver's block, if our basis has it too.
    fn before(&self) -> Option<Vec<u8>> {
        let (basis, held, mut data) = (self.basis.as_ref()?, self.held?, vec![0; self.len]);
        basis.read_at(self.offset, &mut data).ok()?;
        (blake3::hash(&data) == held).then_some(data)
    }
}

fn coded_record(kind: u8, hash: &Hash, coded: &[u8]) -> Bytes {
    let len = coded.len() as u32;
    [&[kind], &hash[..], &len.to_le_bytes(), coded]
        .concat()
        .into()
}
