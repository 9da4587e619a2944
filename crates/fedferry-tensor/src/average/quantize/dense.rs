//! Rounding every change of a group to a whole number of steps.

use super::codes::{BF16_INFINITY, EXACT, UNCHANGED};
use crate::average::kernel::choose;
use crate::average::number::{Bf16, Number};

/// Values that share a step.
pub(super) const GROUP: u64 = 128;
/// Adding it rounds a small number to a whole one, with ties to even, and leaves that in the lowest bits.
const ROUNDER: f64 = (3u64 << 51) as f64;

/// Moves `values` by about what is `wanted`, replaces `levels` with theirs, and returns the group's step.
#[inline(always)]
pub(super) fn round<const N: usize, T: Number<N>>(
    wanted: &[f64],
    most_steps: f64,
    levels: &mut Vec<i8>,
    values: &mut [[u8; N]],
) -> u16 {
    let step = choose_step(wanted, most_steps);
    if step == EXACT || step == UNCHANGED {
        return step;
    }
    levels.resize(wanted.len(), 0);
    choose_levels(wanted, step, most_steps, levels);
    if apply::<N, T>(step, levels, values) {
        step
    } else {
        EXACT
    }
}

/// The least with which `most_steps` reach every change.
#[inline(always)]
fn choose_step(wanted: &[f64], most_steps: f64) -> u16 {
    // As integers, sizes keep their order, and infinities and NaNs are above all others.
    let sizes = wanted.iter().map(|change| (*change as f32).abs().to_bits());
    let step = f32::from_bits(sizes.fold(0, u32::max)) / most_steps as f32;
    let rounded_up = step.to_bits().div_ceil(1 << 16);
    if rounded_up < BF16_INFINITY.into() {
        rounded_up as u16
    } else {
        EXACT
    }
}

#[inline(always)]
fn choose_levels(wanted: &[f64], step: u16, most_steps: f64, levels: &mut [i8]) {
    let per_step = 1.0 / Bf16::read(step.to_le_bytes());
    for (level, change) in levels.iter_mut().zip(wanted) {
        *level = ((change * per_step).clamp(-most_steps, most_steps) + ROUNDER).to_bits() as i8;
    }
}

/// Moves each value by its level, and says whether all that have moved are finite.
#[inline(always)]
pub(super) fn apply<const N: usize, T: Number<N>>(
    step: u16,
    levels: &[i8],
    values: &mut [[u8; N]],
) -> bool {
    let step = Bf16::read(step.to_le_bytes());
    let mut all_finite = true;
    for (value, level) in values.iter_mut().zip(levels) {
        let moved = T::read(*value) + f64::from(*level) * step;
        all_finite &= (*level == 0) | (moved.abs() <= T::LARGEST);
        *value = choose(*level == 0, *value, T::write(moved));
    }
    all_finite
}
