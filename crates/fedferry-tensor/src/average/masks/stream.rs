//! The mask of one pair of sites, or of one site's seed: AES-256 in counter mode, which can be read from any position.

use std::panic::AssertUnwindSafe;

use aws_lc_rs::cipher::{AES_256, EncryptingKey, EncryptionContext, UnboundCipherKey};
use aws_lc_rs::iv::FixedLength;

use super::fixed;
use crate::Error;

const AES_BLOCK: u64 = 16;
/// The stream's first block masks the check value, and the data's mask follows.
pub(super) const CHECK_BYTES: usize = 16;

pub(super) struct Stream {
    /// It never changes.
    key: AssertUnwindSafe<EncryptingKey>,
    sign: i32,
}

impl Stream {
    pub(super) fn new(key: &[u8; 32], sign: i32) -> Option<Self> {
        let key = EncryptingKey::ctr(UnboundCipherKey::new(&AES_256, key).ok()?).ok()?;
        Some(Self {
            key: AssertUnwindSafe(key),
            sign,
        })
    }

    /// Masks values of `width` bytes with the stream from `position` on. `buffer` may be used for anything.
    pub(super) fn mask(
        &self,
        position: u64,
        values: &mut [u8],
        width: usize,
        buffer: &mut Vec<u8>,
    ) -> Result<(), Error> {
        let skipped = (position % AES_BLOCK) as usize;
        self.read(position / AES_BLOCK, skipped + values.len(), buffer)?;
        fixed::add(values, &buffer[skipped..], self.sign, width);
        Ok(())
    }

    /// Fills `buffer` with `len` bytes of it, from one of its blocks on.
    pub(super) fn read(&self, block: u64, len: usize, buffer: &mut Vec<u8>) -> Result<(), Error> {
        buffer.clear();
        buffer.resize(len, 0);
        self.encrypt(block, buffer)
    }

    /// Flips the bits of `bytes` by the stream from `position` on.
    pub(super) fn xor(&self, position: u64, bytes: &mut [u8]) -> Result<(), Error> {
        let before_block = position.next_multiple_of(AES_BLOCK) - position;
        let (head, rest) = bytes.split_at_mut(bytes.len().min(before_block as usize));
        if !head.is_empty() {
            let mut block = [0; AES_BLOCK as usize];
            self.encrypt(position / AES_BLOCK, &mut block)?;
            let masks = &block[(position % AES_BLOCK) as usize..];
            head.iter_mut()
                .zip(masks)
                .for_each(|(it, mask)| *it ^= mask);
        }
        self.encrypt(position.div_ceil(AES_BLOCK), rest)
    }

    fn encrypt(&self, block: u64, buffer: &mut [u8]) -> Result<(), Error> {
        let counter = FixedLength::from(u128::from(block).to_be_bytes());
        self.key
            .less_safe_encrypt(buffer, EncryptionContext::Iv128(counter))
            .map_err(|_| Error::Invalid("a mask cannot be made".into()))?;
        Ok(())
    }

    pub(super) fn is_subtracted(&self) -> bool {
        self.sign < 0
    }
}
