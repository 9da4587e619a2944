//! Rounding without bias, so that a change far below one step still counts in full on average.

use aws_lc_rs::digest::{SHA256, digest};

/// 2^32 over the golden ratio. Its multiples spread more evenly than random numbers do, so even a short run of equal
/// changes adds up to what it should.
const STRIDE: u32 = 0x9e37_79b9;
const TURN: f64 = (1u64 << 32) as f64;

/// The threshold of one value, from which those of the next follow.
#[derive(Debug, Clone, Copy)]
pub(super) struct Dither(u32);

impl Dither {
    /// That of the first value in a site's masked update.
    pub(super) fn new(site: &str, seed: &[u8]) -> Self {
        let hash = digest(&SHA256, &[site.as_bytes(), &[0], seed].concat());
        let first_bytes = std::array::from_fn(|place| hash.as_ref()[place]);
        Self(u32::from_le_bytes(first_bytes))
    }

    /// That of a later value.
    #[inline(always)]
    pub(super) fn skip(self, values: u64) -> Self {
        Self(self.0.wrapping_add(STRIDE.wrapping_mul(values as u32)))
    }

    /// Rounds the value at `place` up if its fraction is above its threshold, and otherwise down.
    #[inline(always)]
    pub(super) fn round(self, place: usize, value: f64) -> f64 {
        let threshold = f64::from(self.skip(place as u64).0) / TURN;
        let below = value.floor();
        below + f64::from(value - below > threshold)
    }
}
