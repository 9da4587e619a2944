//! Taking the files that a submission lacks. They wait in their sender's folder until that is sent again.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use fedferry_job::support::{files, size};
use fedferry_tensor::net::{Offer, Placement};

use super::disk::Disk;
use super::person::Person;
use super::queue::Queue;
use super::stored_job::unshared_bytes;
use crate::wire::BlobId;

/// Above an app's zip, and the largest file beside a model's weights.
const MAX_PLAIN_FILE: u64 = 256 << 20;
/// Of one person.
const MAX_WAITING_FILES: usize = 20_000;

impl Queue {
    /// It blocks.
    pub(super) fn place_model(&self, offer: &Offer<'_>, person: &Person) -> Result<Placement> {
        let blob = BlobId::try_from(offer.task.to_owned()).map_err(anyhow::Error::msg)?;
        let whole = self.blobs.uploads_of(&person.name).join(blob.as_str());
        let partial = whole.with_extension("partial");
        self.make_room(person, &partial, offer.layout.data_len())?;
        // Another of her submissions may be sending the same model.
        let is_taken = files::is_held(&partial);
        let placement = Placement::at(whole);
        Ok(if is_taken {
            placement
        } else {
            placement.resume_from(partial)
        })
    }

    /// Writes a piece of a file that is no model, for the link with the cell `origin`. It blocks.
    pub(super) fn put(&self, piece: &Piece, person: &Person, origin: &str) -> Result<()> {
        let end = piece.offset.saturating_add(piece.bytes.len() as u64);
        ensure!(
            !piece.blob.is_of_model() && end <= MAX_PLAIN_FILE,
            "a file beside the model is past the limit of {} MiB",
            MAX_PLAIN_FILE >> 20
        );
        let whole = self
            .blobs
            .uploads_of(&person.name)
            .join(piece.blob.as_str());
        let partial = whole.with_extension(&blake3::hash(origin.as_bytes()).to_hex()[..16]);
        if piece.offset > 0 && !partial.exists() {
            return Ok(()); // the last piece again, if its answer was lost
        }
        self.make_room(person, &partial, end)?;
        let write = || {
            let file = File::options()
                .create(true)
                .write(true)
                .truncate(false)
                .open(&partial)?;
            file.write_all_at(&piece.bytes, piece.offset)?;
            if piece.is_last {
                file.sync_data()?;
                fs::rename(&partial, &whole)?;
            }
            std::io::Result::Ok(())
        };
        write().context("the server cannot store a file")
    }

    /// Checks that the file `partial` may grow to `bytes`, and makes its folder.
    fn make_room(&self, person: &Person, partial: &Path, bytes: u64) -> Result<()> {
        let folder = self.blobs.uploads_of(&person.name);
        files::create_private_folder(&folder)?;
        ensure!(
            files::entries(&folder).count() < MAX_WAITING_FILES,
            "{MAX_WAITING_FILES} files of unfinished submissions wait already; they are removed after a week"
        );
        let so_far = partial.metadata().map_or(0, |about| about.len());
        ensure!(
            Disk::of(&folder).is_none_or(|disk| disk.has_room_for(bytes.saturating_sub(so_far))),
            "the server's disk has no room for {} more; ask its operator to make room",
            size(bytes)
        );
        let others = unshared_bytes(&folder).saturating_sub(so_far);
        let of_jobs = self.bytes_of(&person.name, BTreeMap::new());
        self.check_disk(
            &person.name,
            of_jobs.saturating_add(others).saturating_add(bytes),
        )
        .context("with what unfinished submissions have sent, which is removed after a week")
    }
}

pub(super) struct Piece {
    pub(super) blob: BlobId,
    pub(super) offset: u64,
    pub(super) is_last: bool,
    pub(super) bytes: Bytes,
}
