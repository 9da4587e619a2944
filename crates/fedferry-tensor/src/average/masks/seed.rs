//! A site's own mask, which keeps a sum shut until every site has released its seed.

use std::fmt;
use std::sync::Arc;

use zeroize::Zeroizing;

use super::fixed::CHECK;
use super::stream::{CHECK_BYTES, Stream};
use crate::model::Computed;
use crate::{Error, Model};

/// Bytes that are covered at a time, so that they are still in the processor's cache.
const PIECE: usize = 256 << 10;

/// The secret of a mask that one site lays over its pairwise ones, for one roster. Dropping it wipes it.
///
/// A site releases it once every upload of the roster is whole. If a site is lost before that, the others drop theirs,
/// and may then mask the same updates for a smaller roster, since the first sum can never be opened.
///
/// ```
/// # use fedferry_tensor::masks::Seed;
/// let seed = Seed::generate()?;
/// let mut upload = *b"masked numbers";
/// seed.cover_numbers(&mut upload)?;
/// assert_ne!(&upload, b"masked numbers");
///
/// let released = Seed::from_bytes(seed.release());
/// released.uncover_numbers(&mut upload)?;
/// assert_eq!(&upload, b"masked numbers");
/// # Ok::<(), fedferry_tensor::Error>(())
/// ```
pub struct Seed(Zeroizing<[u8; 32]>);

impl fmt::Debug for Seed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Seed").finish_non_exhaustive()
    }
}

impl Seed {
    /// A fresh one, from the system's randomness.
    pub fn generate() -> Result<Self, Error> {
        let mut secret = Zeroizing::new([0; 32]);
        aws_lc_rs::rand::fill(&mut *secret).map_err(|_| unusable())?;
        Ok(Self(secret))
    }

    /// One that a site has [released](Self::release).
    pub fn from_bytes(bytes: [u8; 32]) -> Self {
        Self(Zeroizing::new(bytes))
    }

    /// What takes its mask off.
    pub fn release(self) -> [u8; 32] {
        *self.0
    }

    /// A [masked](super::Update::mask) update under this mask too. It has no file, and is made as it is read.
    pub fn cover(&self, masked: &Model) -> Result<Model, Error> {
        let stream = self.stream()?;
        let mut metadata = masked.layout().metadata().cloned().unwrap_or_default();
        if let Some(text) = metadata.get_mut(CHECK)
            && let Ok(check) = u128::from_str_radix(text, 16)
        {
            let mut check = check.to_le_bytes();
            stream.xor(0, &mut check)?;
            *text = format!("{:032x}", u128::from_le_bytes(check));
        }
        let tensors = masked.layout().tensors().iter();
        let tensors = tensors.map(|tensor| (tensor.name.as_str(), masked, tensor));
        let under = Model::gather(tensors, Some(metadata))?;
        let layout = under.layout().clone();
        Ok(Model::made_by(layout, Arc::new(Covered { under, stream })))
    }

    /// Undoes [`cover`](Self::cover). After a wrong seed, the masks of the sum do not cancel.
    pub fn uncover(&self, covered: &Model) -> Result<Model, Error> {
        self.cover(covered)
    }

    /// As [`cover`](Self::cover), for what [`mask_numbers`](super::mask_numbers) has made.
    pub fn cover_numbers(&self, masked: &mut [u8]) -> Result<(), Error> {
        self.stream()?.xor(0, masked)
    }

    /// Undoes [`cover_numbers`](Self::cover_numbers).
    pub fn uncover_numbers(&self, covered: &mut [u8]) -> Result<(), Error> {
        self.cover_numbers(covered)
    }

    fn stream(&self) -> Result<Stream, Error> {
        Stream::new(&self.0, 1).ok_or_else(unusable)
    }
}

fn unusable() -> Error {
    Error::Invalid("no seed for a mask can be made".into())
}

struct Covered {
    under: Model,
    stream: Stream,
}

impl fmt::Debug for Covered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an update under a site's own mask")
    }
}

impl Computed for Covered {
    fn fill(&self, position: u64, buffer: &mut [u8]) -> Result<(), Error> {
        for (position, piece) in (position..).step_by(PIECE).zip(buffer.chunks_mut(PIECE)) {
            self.under.read_at(position, piece)?;
            self.stream.xor(CHECK_BYTES as u64 + position, piece)?;
        }
        Ok(())
    }

    fn check_unchanged(&self) -> Result<(), Error> {
        self.under.check_unchanged()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Dtype, Layout};

    #[test]
    fn any_stretch_of_a_cover_is_the_stream_of_its_seed() {
        let len = PIECE + 100;
        let layout = Layout::new([("w".to_owned(), Dtype::U8, vec![len as u64])], None).unwrap();
        let seed = Seed::from_bytes([0; 32]);
        let covered = seed.cover(&Model::zeros(layout)).unwrap();
        let mut stream = vec![0; CHECK_BYTES + len];
        seed.cover_numbers(&mut stream).unwrap();
        // AES-256 of a block of zeros, under a key of zeros.
        assert_eq!(stream[..4], [0xdc, 0x95, 0xc0, 0x78]);
        for (start, len) in [(0, len), (3, 5), (15, 2), (7, PIECE + 30), (16, 0)] {
            let mut read = vec![0; len];
            covered.read_at(start as u64, &mut read).unwrap();
            assert!(read == stream[CHECK_BYTES + start..][..len], "{start}");
        }
    }
}
