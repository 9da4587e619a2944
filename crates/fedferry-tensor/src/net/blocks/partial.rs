//! A model that is still arriving. Everything here blocks.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use blake3::Hash;
use fedferry_net::Buffer;
use tempfile::TempPath;

use super::{Record, blocks, coding, hashes, steps};
use crate::blocks::BLOCK;
use crate::model::Feed;
use crate::net::Placement;
use crate::net::store::Store;
use crate::writer::{check_place, check_room, is_only_name};
use crate::{Error, Layout, Model, ModelWriter};

pub(in crate::net) struct Partial {
    /// If its blocks are used as they arrive. It comes first, so that its readers have stopped before the file is let go.
    feed: Option<Feed>,
    writer: ModelWriter,
    pub(in crate::net) placement: Placement,
    /// Of the blocks in the file, each computed from its data.
    hashes: Vec<Option<Hash>>,
    stale_end: Option<StaleEnd>,
}

/// What a recycled file still holds of an older model. It is cut off if the transfer stops short, since the next would
/// take it for the blocks that have arrived, and so have no use for its basis.
struct StaleEnd {
    file: File,
    from: u64,
}

impl Drop for StaleEnd {
    fn drop(&mut self) {
        if self
            .file
            .metadata()
            .is_ok_and(|about| about.len() > self.from)
        {
            _ = self.file.set_len(self.from); // that would only cost the next transfer some bytes
        }
    }
}

impl Partial {
    /// Goes on from `earlier` if that is the same model's beginning, or else from what the placement has on disk.
    pub(in crate::net) fn resume(
        earlier: Option<Self>,
        layout: Layout,
        placement: Placement,
        store: &Store,
    ) -> Result<Self, Error> {
        let is_same = |old: &Self| {
            old.layout().header() == layout.header() && old.placement.path == placement.path
        };
        if let Some(earlier) = earlier.filter(is_same) {
            let resumed = Self {
                placement,
                ..earlier
            };
            return resumed.begin();
        }
        let writer = match (&placement.path, &placement.partial) {
            (Some(path), Some(partial)) => {
                reopen(path, partial, placement.spare.as_deref(), layout)?
            }
            (Some(path), None) => ModelWriter::create(path, layout)?,
            (None, _) => {
                store.check_room(layout.data_len())?;
                ModelWriter::over(store.file()?, None, store.path(), layout, 0)?
            }
        };
        // Nothing on disk is trusted: it is kept only if the sender finds the same hash in its own data.
        let mut buffer = Vec::new();
        let found = blocks(&writer.layout)
            .take_while(|(offset, len)| offset + *len as u64 <= writer.written)
            .map_while(|(offset, len)| {
                buffer.resize(len, 0);
                writer
                    .file
                    .read_exact_at(&mut buffer, writer.layout.data_start() + offset)
                    .ok()?;
                Some(Some(blake3::hash(&buffer)))
            });
        let stale_end = placement.spare.as_ref().and_then(|_| {
            Some(StaleEnd {
                file: writer.file.try_clone().ok()?,
                from: writer.layout.data_start() + writer.written,
            })
        });
        let partial = Self {
            feed: None,
            hashes: found.collect(),
            stale_end,
            writer,
            placement,
        };
        partial.begin()
    }

    /// Each attempt has a feed of its own, since it may write over the blocks of the one before.
    fn begin(mut self) -> Result<Self, Error> {
        self.feed = None;
        if let Some(on_begin) = self.placement.on_begin.take() {
            let feed = self.feed.insert(Feed::new(self.writer.reader()?));
            on_begin(feed.growing().clone());
        }
        Ok(self)
    }

    /// Whether its file outlives it.
    pub(in crate::net) fn is_on_disk(&self) -> bool {
        self.placement.path.is_some() && self.placement.partial.is_some()
    }

    pub(in crate::net) fn layout(&self) -> &Layout {
        &self.writer.layout
    }

    /// The hashes of the first blocks, as far as they are here already or in the basis.
    pub(in crate::net) fn held(&self) -> Vec<u8> {
        let basis = self
            .placement
            .basis
            .as_ref()
            .filter(|basis| basis.layout().data_len() == self.layout().data_len());
        let known = basis
            .filter(|basis| basis.check_unchanged().is_ok())
            .map(hashes);
        let held = blocks(self.layout())
            .enumerate()
            .map_while(|(index, (offset, len))| {
                let hash = self
                    .hashes
                    .get(index)
                    .copied()
                    .flatten()
                    .or_else(|| Some(Hash::from(*known?.get(index)?.get()?)));
                hash.or_else(|| Some(blake3::hash(&self.read_held(offset, len)?)))
            });
        held.flat_map(|hash| *hash.as_bytes()).collect()
    }

    fn read_held(&self, offset: u64, len: usize) -> Option<Buffer> {
        let mut data = Buffer::take(len);
        match self.hashes.get((offset / BLOCK) as usize) {
            Some(Some(_)) => self
                .writer
                .file
                .read_exact_at(&mut data, self.layout().data_start() + offset)
                .ok()?,
            _ => self
                .placement
                .basis
                .as_ref()?
                .read_at(offset, &mut data)
                .ok()?,
        }
        Some(data)
    }

    /// Stores the block with this hash.
    pub(in crate::net) fn store(
        &mut self,
        offset: u64,
        len: usize,
        hash: Hash,
        record: Record,
    ) -> Result<(), Error> {
        self.write(offset, len, hash, record)?;
        if let Some(feed) = &self.feed {
            feed.growing().model().note_hash(offset, hash);
            feed.add(offset, len);
        }
        Ok(())
    }

    fn write(&mut self, offset: u64, len: usize, hash: Hash, record: Record) -> Result<(), Error> {
        let index = (offset / BLOCK) as usize;
        let damaged = || {
            Error::Damaged(format!(
                "the block at byte {offset} does not match its hash"
            ))
        };
        let held = || self.read_held(offset, len).ok_or_else(damaged);
        let data = match record {
            Record::Held if self.hashes.get(index) == Some(&Some(hash)) => return Ok(()),
            Record::Held => held()?.freeze(),
            Record::Plain(data) => data,
            Record::Planes(coded) => coding::decode(&coded, None, len)?.into(),
            Record::Difference(coded) => coding::decode(&coded, Some(&held()?), len)?.into(),
            Record::Steps(coded) => {
                let mut data = held()?;
                steps::decode(&coded, self.layout(), offset, &mut data)?;
                data.freeze()
            }
        };
        if blake3::hash(&data) != hash {
            return Err(damaged());
        }
        // Forgotten first, in case the write fails halfway.
        self.hashes.resize(self.hashes.len().max(index + 1), None);
        self.hashes[index] = None;
        self.writer.write_at(offset, &data)?;
        self.hashes[index] = Some(hash);
        if let Some(stale) = &mut self.stale_end {
            stale.from = self.writer.layout.data_start() + self.writer.written;
        }
        Ok(())
    }

    pub(in crate::net) fn finish(self) -> Result<Model, Error> {
        let model = if self.placement.durable {
            self.writer.finish()
        } else {
            self.writer.finish_unsynced()
        }?;
        if let Some(feed) = self.feed {
            return Ok(feed.finish(model));
        }
        model.hashes.get_or_init(|| {
            self.hashes
                .into_iter()
                .flatten()
                .map(|hash| (*hash.as_bytes()).into())
                .collect()
        });
        Ok(model)
    }
}

/// A writer for `path` that goes on in `partial`, which is the start of a safetensors file.
fn reopen(
    path: &Path,
    partial: &Path,
    spare: Option<&Path>,
    layout: Layout,
) -> Result<ModelWriter, Error> {
    let (folder, start) = (check_place(path)?, layout.file_start());
    let is_recycled = spare.is_some_and(|spare| {
        is_only_name(spare) && !partial.exists() && fs::rename(spare, partial).is_ok()
    });
    let open = || {
        let no_link = rustix::fs::OFlags::NOFOLLOW.bits() as i32;
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .custom_flags(no_link)
            .open(partial)?;
        let (locked, about) = (file.try_lock(), file.metadata()?);
        match locked {
            Err(TryLockError::Error(error)) => Err(error),
            // Another transfer may have finished in it, and given it its name, since it was opened.
            Ok(()) if partial.metadata()?.ino() == about.ino() => {
                Ok((file, about.len(), TempPath::try_from_path(partial)?))
            }
            _ => Err(io::Error::other("another transfer is writing it")),
        }
    };
    let (file, len, mut draft) = open().map_err(|error| Error::write(path, error))?;
    let mut found = vec![0; start.len()];
    let is_same = !is_recycled && file.read_exact_at(&mut found, 0).is_ok() && found == start;
    let written = if is_same {
        len.saturating_sub(layout.data_start())
            .min(layout.data_len())
    } else {
        0
    };
    draft.disable_cleanup(len > 0);
    check_room(
        folder,
        path,
        (layout.data_start() + layout.data_len()).saturating_sub(len),
    )?;
    draft.disable_cleanup(true);
    ModelWriter::over(file, Some(draft), path, layout, written)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Dtype;

    const LEN: usize = 800;

    /// Stores one coded block under the hash of `data`, and returns the model's bytes.
    fn store(coded: Vec<u8>, data: &[u8], basis: Option<Model>) -> Result<Vec<u8>, Error> {
        let layout = Layout::new([("w".into(), Dtype::U8, vec![LEN as u64])], None)?;
        let record = if basis.is_some() {
            Record::Difference(coded.into())
        } else {
            Record::Planes(coded.into())
        };
        let placement = Placement::default().basis(basis).unsynced();
        let mut partial = Partial::resume(None, layout, placement, &Store { folder: None })?;
        partial.store(0, LEN, blake3::hash(data), record)?;
        partial.finish()?.read("w")
    }

    #[test]
    fn a_damaged_coded_block_is_refused_and_never_stored_as_other_bytes() {
        let mut dice = fastrand::Rng::with_seed(1);
        let [data, before] = [(); 2].map(|()| (0..LEN).map(|_| dice.u8(..4)).collect::<Vec<_>>());
        let layout = Layout::new([("w".into(), Dtype::U8, vec![LEN as u64])], None).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let mut writer = ModelWriter::create(&folder.path().join("basis"), layout).unwrap();
        writer.write(&before).unwrap();
        let basis = writer.finish_unsynced().unwrap();
        for (before, basis) in [(None, None), (Some(&before[..]), Some(basis))] {
            let coded = coding::encode(&data, before, 4).unwrap();
            assert_eq!(store(coded.clone(), &data, basis.clone()).unwrap(), data);
            let mut decodable = 0;
            for at in 0..coded.len() {
                let mut damaged = coded.clone();
                damaged[at] ^= 1 << dice.u8(..8);
                decodable += usize::from(
                    coding::decode(&damaged, before, LEN).is_ok_and(|other| other != data),
                );
                match store(damaged, &data, basis.clone()) {
                    Ok(stored) => assert_eq!(stored, data, "byte {at}"), // the frame has bits that mean nothing
                    Err(error) => assert!(matches!(error, Error::Damaged(_)), "byte {at}: {error}"),
                }
            }
            assert!(
                decodable > 0,
                "no damage got past the decoder, so the hash was never needed"
            );
        }
    }
}
