//! A model that is still arriving. Everything here blocks.

use blake3::Hash;

use super::{BLOCK, Placement, blocks};
use crate::{Error, Layout, Model, ModelWriter};

pub(super) struct Partial {
    writer: ModelWriter,
    pub(super) placement: Placement,
    /// Of the blocks written so far, each verified on its way in.
    hashes: Vec<Option<Hash>>,
}

impl Partial {
    /// Goes on from `earlier` if that is the same model's beginning.
    pub(super) fn resume(earlier: Option<Self>, layout: Layout, placement: Placement) -> Result<Self, Error> {
        match earlier
            .filter(|old| old.writer.layout().header() == layout.header() && old.placement.path == placement.path)
        {
            Some(earlier) => Ok(Self { placement, ..earlier }),
            None => Ok(Self { writer: ModelWriter::create(&placement.path, layout)?, placement, hashes: Vec::new() }),
        }
    }

    pub(super) fn layout(&self) -> &Layout {
        self.writer.layout()
    }

    /// The hashes of the first blocks, as far as they are here already or in the basis.
    pub(super) fn held(&self) -> Vec<u8> {
        let mut buffer = Vec::new();
        let held = blocks(self.layout()).enumerate().map_while(|(index, (offset, len))| {
            let written = self.hashes.get(index).copied().flatten();
            written.or_else(|| self.read_basis(offset, len, &mut buffer))
        });
        held.flat_map(|hash| *hash.as_bytes()).collect()
    }

    fn read_basis(&self, offset: u64, len: usize, buffer: &mut Vec<u8>) -> Option<Hash> {
        buffer.resize(len, 0);
        self.placement.basis.as_ref()?.read_at(offset, buffer).ok()?;
        Some(blake3::hash(buffer))
    }

    /// Stores the block with this hash: `data`, or else the one that was offered as held.
    pub(super) fn store(&mut self, offset: u64, len: usize, hash: Hash, data: Option<&[u8]>) -> Result<(), Error> {
        let (index, mut buffer) = ((offset / BLOCK) as usize, Vec::new());
        if data.is_none() && self.hashes.get(index) == Some(&Some(hash)) {
            return Ok(());
        }
        if data.map(blake3::hash).or_else(|| self.read_basis(offset, len, &mut buffer)) != Some(hash) {
            return Err(Error::Damaged(format!("the block at byte {offset} does not match its hash")));
        }
        // Forgotten first, in case the write fails halfway.
        self.hashes.resize(self.hashes.len().max(index + 1), None);
        self.hashes[index] = None;
        self.writer.write_at(offset, data.unwrap_or(&buffer))?;
        self.hashes[index] = Some(hash);
        Ok(())
    }

    pub(super) fn finish(self) -> Result<Model, Error> {
        if self.placement.durable { self.writer.finish() } else { self.writer.finish_unsynced() }
    }
}
