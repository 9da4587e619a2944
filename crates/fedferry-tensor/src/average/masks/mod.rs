//! Secure aggregation with pairwise masks, after Bonawitz et al. (2017), without shared secrets.
//!
//! Each site checks its [`Update`], makes a [`MaskKey`], and tells the others its weight and public key. From those they
//! all make the same [`Roster`], and [mask](Update::mask) their updates with it. The masks cancel only in the sum of all,
//! which [`Average::of_masked`](crate::Average::of_masked) turns into the mean. Nothing holds more than a block.
//!
//! A site may lay a mask of its own over those, from a [`Seed`]. Then a site that is lost during its upload costs nothing.
//!
//! Sums of statistics need more digits and no file, and have [`mask_numbers`] and [`sum_of_masked`].
//!
//! The caller must make sure that each public key is really its site's, and that a site never adds to two sums which
//! differ by few others.

mod dither;
mod fixed;
#[cfg(test)]
mod known_answers;
mod masked;
mod numbers;
mod roster;
mod seed;
mod stream;
mod sum;
mod update;

pub use numbers::{mask_numbers, sum_of_masked};
pub use roster::{MaskKey, Member, Roster};
pub use seed::Seed;
pub use update::Update;
