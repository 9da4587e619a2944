//! Keeping only the largest changes of a group, each as a sign and one of two sizes.

use super::codes::{BF16_INFINITY, Codes, EXACT, UNCHANGED};
use crate::average::number::{Bf16, Number};

/// Values among which the largest are chosen.
pub(super) const GROUP: u64 = 4096;
/// The levels of a change that is above 0.
const SMALL: i8 = 1;
const LARGE: i8 = 2;
/// In place of a gap: so many values stay, and the gap goes on.
const LONG_GAP: u8 = u8::MAX;

/// What has been chosen of one group. Every group uses the buffers again.
#[derive(Default)]
pub(super) struct Choice {
    /// As `bf16`.
    large: u16,
    small: u16,
    /// In order.
    places: Vec<usize>,
    levels: Vec<i8>,
    ranking: Ranking,
}

impl Choice {
    /// Moves that `share` of `values` by about what is `wanted`, and returns the group's step.
    #[inline(always)]
    pub(super) fn round<const N: usize, T: Number<N>>(
        &mut self,
        wanted: &[f64],
        share: f64,
        values: &mut [[u8; N]],
    ) -> u16 {
        let count = ((share * wanted.len() as f64).round() as usize).max(1);
        self.ranking.find_largest(wanted, count, &mut self.places);
        if self.places.is_empty() {
            return UNCHANGED;
        }
        let sizes = || self.places.iter().map(|place| wanted[*place].abs());
        if !sizes().all(f64::is_finite) {
            return EXACT;
        }
        // Each size is the mean of the changes that it stands for, which leaves the least error.
        let middle = mean(sizes()).unwrap_or(0.0);
        let bf16 = |size: Option<f64>| u16::from_le_bytes(Bf16::write(size.unwrap_or(middle)));
        self.large = bf16(mean(sizes().filter(|size| *size > middle)));
        self.small = bf16(mean(sizes().filter(|size| *size <= middle)));
        if self.large >= BF16_INFINITY {
            return EXACT;
        }
        let level_of = |place: &usize| {
            let change = wanted[*place];
            let level = if change.abs() > middle { LARGE } else { SMALL };
            if change < 0.0 { -level } else { level }
        };
        self.levels.clear();
        self.levels.extend(self.places.iter().map(level_of));
        if self.large == UNCHANGED {
            return UNCHANGED;
        }
        self.apply::<N, T>(values).map_or(EXACT, |()| self.large)
    }

    /// It gives `None` if a place is outside the group, or a value that has moved is not finite.
    #[inline(always)]
    pub(super) fn apply<const N: usize, T: Number<N>>(&self, values: &mut [[u8; N]]) -> Option<()> {
        let [small, large] = [self.small, self.large].map(|size| Bf16::read(size.to_le_bytes()));
        for (place, level) in self.places.iter().zip(&self.levels) {
            let is_large = level.unsigned_abs() == LARGE.unsigned_abs();
            let size = if is_large { large } else { small };
            let value = values.get_mut(*place)?;
            let moved = T::read(*value) + f64::from(level.signum()) * size;
            (moved.abs() <= T::LARGEST).then_some(())?;
            *value = T::write(moved);
        }
        Some(())
    }

    /// Adds all that follows the group's step.
    pub(super) fn write(&self, codes: &mut Codes) {
        codes.steps.extend([self.small, self.places.len() as u16]);
        codes.levels.extend_from_slice(&self.levels);
        let mut next = 0;
        for place in &self.places {
            let (gap, long) = (place - next, usize::from(LONG_GAP));
            codes.gaps.extend(std::iter::repeat_n(LONG_GAP, gap / long));
            codes.gaps.push((gap % long) as u8);
            next = place + 1;
        }
    }

    /// Takes what [`write`](Self::write) has added after the step `large`. It gives `None` if the codes run out.
    #[cfg(feature = "net")]
    pub(super) fn read(&mut self, large: u16, codes: &mut super::codes::Unused<'_>) -> Option<()> {
        self.large = large;
        self.small = *codes.steps.split_off_first()?;
        let count = usize::from(*codes.steps.split_off_first()?);
        self.levels.clear();
        self.levels.extend(codes.levels.split_off(..count)?);
        self.places.clear();
        let mut next = 0;
        while self.places.len() < count {
            let gap = *codes.gaps.split_off_first()?;
            next += usize::from(gap);
            if gap != LONG_GAP {
                self.places.push(next);
                next += 1;
            }
        }
        Some(())
    }
}

#[inline(always)]
fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0u32), |(sum, count), it| (sum + it, count + 1));
    (count > 0).then(|| sum / f64::from(count))
}

/// Buffers for finding a group's largest changes.
#[derive(Default)]
struct Ranking {
    /// The bits of each as an `f32`. So they keep their order, and infinities and NaNs are above all others.
    sizes: Vec<u32>,
    peaks: Vec<u32>,
    ranks: Vec<u64>,
}

impl Ranking {
    /// Replaces `places` with those of the `count` largest changes other than 0. Of equal ones, the first are taken.
    #[inline(always)]
    fn find_largest(&mut self, changes: &[f64], count: usize, places: &mut Vec<usize>) {
        let size_of = |change: &f64| (*change as f32).abs().to_bits();
        self.sizes.clear();
        self.sizes.extend(changes.iter().map(size_of));
        let floor = self.floor(count).max(1);
        let sizes = &self.sizes;
        // Without a branch, which the processor would often guess wrong.
        places.resize(sizes.len(), 0);
        let mut found = 0;
        for (place, size) in sizes.iter().enumerate() {
            places[found] = place;
            found += usize::from(*size >= floor);
        }
        places.truncate(found);
        if found > count {
            let rank_of = |place: &usize| u64::from(sizes[*place]) << 32 | (GROUP - *place as u64);
            self.ranks.clear();
            self.ranks.extend(places.iter().map(rank_of));
            let least = *self.ranks.select_nth_unstable(found - count).1;
            places.retain(|place| rank_of(place) >= least);
        }
    }

    /// A size that `count` changes or a few more reach, so that only those need to be ranked. The values are dealt
    /// into twice as many heaps, half of which have a peak of at least this size.
    #[inline(always)]
    fn floor(&mut self, count: usize) -> u32 {
        self.peaks.clear();
        self.peaks.resize(2 * count, 0);
        for row in self.sizes.chunks(2 * count) {
            for (peak, size) in self.peaks.iter_mut().zip(row) {
                *peak = (*peak).max(*size);
            }
        }
        *self.peaks.select_nth_unstable(count).1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_changes_are_those_that_sorting_finds() {
        let mut dice = fastrand::Rng::with_seed(1);
        let (mut ranking, mut places) = (Ranking::default(), Vec::new());
        for _ in 0..300 {
            let (len, spread) = (dice.usize(1..=4096), [2, 9, 9999][dice.usize(..3)]);
            let changes: Vec<_> = (0..len).map(|_| dice.i32(-spread..spread).into()).collect();
            let count = dice.usize(1..=len).div_ceil([1, 30][dice.usize(..2)]);
            ranking.find_largest(&changes, count, &mut places);

            let mut sorted = Vec::from_iter((0..len).filter(|place| changes[*place] != 0.0));
            sorted.sort_by(|a, b| changes[*b].abs().total_cmp(&changes[*a].abs()));
            sorted.truncate(count);
            sorted.sort();
            assert_eq!(places, sorted);
        }
    }
}
