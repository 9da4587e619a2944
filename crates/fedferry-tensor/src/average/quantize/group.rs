//! The arithmetic of quantising. It uses only exactly rounded operations, so every processor gives the same bytes.

use std::ops::Range;

use multiversion::multiversion;

use crate::average::kernel::choose;
use crate::average::number::{Bf16, F16, Number};
use crate::blocks::Piece;
use crate::{Dtype, TensorInfo};

/// Values that share a step. Groups are counted from the start of the model's data, so none lies in two blocks.
pub(super) const GROUP: u64 = 128;
/// In place of a step, which is a `bf16`: the group's values are given exactly.
const EXACT: u16 = u16::MAX;
/// The step of a group that has not changed. It has no levels.
const UNCHANGED: u16 = 0;
const BF16_INFINITY: u32 = 0x7f80;
/// Adding it rounds a small number to a whole one, with ties to even, and leaves that in the lowest bits.
const ROUNDER: f64 = (3u64 << 51) as f64;

/// All that the holder of the starting model needs to make the rounded one.
#[derive(Default)]
pub(crate) struct Codes {
    /// One for each group.
    pub(crate) steps: Vec<u16>,
    /// For each value of the groups that have a step: how many of those it moves by.
    pub(crate) levels: Vec<i8>,
    /// The bytes of exact groups, and of tensors that have no groups.
    pub(crate) exact: Vec<u8>,
}

pub(crate) struct Rounded {
    pub(crate) values: Vec<u8>,
    pub(crate) codes: Codes,
    /// An `f32` for each value that could be rounded, if that is wanted.
    pub(super) error: Option<Vec<u8>>,
}

impl Rounded {
    pub(crate) fn new(with_error: bool) -> Self {
        Self {
            values: Vec::new(),
            codes: Codes::default(),
            error: with_error.then(Vec::new),
        }
    }
}

/// Of one piece.
pub(super) struct Inputs<'a> {
    pub(super) trained: &'a [u8],
    pub(super) start: &'a [u8],
    /// An `f32` for each value.
    pub(super) carried: &'a [u8],
    pub(super) most_steps: f64,
    /// Whether a trained value above 0 must stay there.
    pub(super) is_positive: bool,
}

/// The bytes of one of its values, if they are in groups.
pub(super) fn width_of(tensor: &TensorInfo) -> Option<u64> {
    let is_real = tensor.dtype.is_real();
    Some(tensor.dtype.bits() / 8).filter(|width| is_real && tensor.offset.is_multiple_of(*width))
}

/// Each group of a piece, as a range of its values.
fn groups(piece: Piece<'_>, width: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let size = GROUP as usize;
    let before = (piece.offset / width as u64 % GROUP) as usize;
    let end = before + piece.len / width;
    (0..end)
        .step_by(size)
        .map(move |first| first.max(before) - before..end.min(first + size) - before)
}

pub(super) fn keep_exact(piece: Piece<'_>, trained: &[u8], rounded: &mut Rounded) {
    if let Some(width) = width_of(piece.tensor) {
        rounded
            .codes
            .steps
            .extend(groups(piece, width as usize).map(|_| EXACT));
    }
    rounded.codes.exact.extend_from_slice(trained);
    rounded.values.extend_from_slice(trained);
}

/// Adds a piece whose tensor has groups to `rounded`.
pub(super) fn round(piece: Piece<'_>, inputs: &Inputs<'_>, rounded: &mut Rounded) {
    (match piece.tensor.dtype {
        Dtype::F16 => round_as::<2, F16>,
        Dtype::BF16 => round_as::<2, Bf16>,
        Dtype::F64 => round_as::<8, f64>,
        _ => round_as::<4, f32>,
    })(piece, inputs, rounded)
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn round_as<const N: usize, T: Number<N>>(
    piece: Piece<'_>,
    inputs: &Inputs<'_>,
    rounded: &mut Rounded,
) {
    let Rounded {
        values,
        codes,
        error,
    } = rounded;
    let before = values.len();
    values.extend_from_slice(inputs.start);
    let values = values[before..].as_chunks_mut::<N>().0;
    let (mut wanted, mut levels, mut left) = (
        [0.0; GROUP as usize],
        [0; GROUP as usize],
        [[0; 4]; GROUP as usize],
    );
    for group in groups(piece, N) {
        let trained = &inputs.trained.as_chunks::<N>().0[group.clone()];
        let start = &inputs.start.as_chunks::<N>().0[group.clone()];
        let carried = &inputs.carried.as_chunks::<4>().0[group.clone()];
        let (wanted, levels, left) = (
            &mut wanted[..group.len()],
            &mut levels[..group.len()],
            &mut left[..group.len()],
        );
        let values = &mut values[group];

        for (wanted, ((new, old), carried)) in wanted
            .iter_mut()
            .zip(trained.iter().zip(start).zip(carried))
        {
            *wanted = change::<N, T>(*new, *old) + f32::read(*carried);
        }
        let mut step = choose_step(wanted, inputs.most_steps);
        if step != EXACT && step != UNCHANGED {
            choose_levels(wanted, step, inputs.most_steps, levels);
            if !apply::<N, T>(step, levels, values) {
                step = EXACT;
            } else if values.as_flattened() == start.as_flattened() {
                step = UNCHANGED; // the change is too small for the dtype
            }
        }

        if inputs.is_positive && has_fallen::<N, T>(trained, values) {
            step = EXACT;
        }

        codes.steps.push(step);
        match step {
            UNCHANGED => {}
            EXACT => {
                values.copy_from_slice(trained);
                codes.exact.extend_from_slice(trained.as_flattened());
            }
            _ => codes.levels.extend_from_slice(levels),
        }
        match error {
            None => {}
            Some(error) if step == EXACT => error.extend_from_slice(carried.as_flattened()),
            Some(error) => {
                for (left, (wanted, (new, old))) in left
                    .iter_mut()
                    .zip(wanted.iter().zip(values.iter().zip(start)))
                {
                    *left = f32::write(wanted - change::<N, T>(*new, *old));
                }
                error.extend_from_slice(left.as_flattened());
            }
        }
    }
}

/// It is 0 for an infinity that has stayed.
#[inline(always)]
fn change<const N: usize, T: Number<N>>(new: [u8; N], old: [u8; N]) -> f64 {
    let (new, old) = (T::read(new), T::read(old));
    if new.to_bits() == old.to_bits() {
        0.0
    } else {
        new - old
    }
}

/// Whether rounding has taken any value from above 0 to 0 or below.
#[inline(always)]
fn has_fallen<const N: usize, T: Number<N>>(trained: &[[u8; N]], rounded: &[[u8; N]]) -> bool {
    let mut pairs = trained.iter().zip(rounded);
    pairs.any(|(trained, rounded)| T::read(*trained) > 0.0 && T::read(*rounded) <= 0.0)
}

/// The least with which `most_steps` reach every change.
#[inline(always)]
fn choose_step(wanted: &[f64], most_steps: f64) -> u16 {
    // As integers, sizes keep their order, and infinities and NaNs are above all others.
    let sizes = wanted.iter().map(|change| (*change as f32).abs().to_bits());
    let step = f32::from_bits(sizes.fold(0, u32::max)) / most_steps as f32;
    let rounded_up = step.to_bits().div_ceil(1 << 16);
    if rounded_up < BF16_INFINITY {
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
fn apply<const N: usize, T: Number<N>>(step: u16, levels: &[i8], values: &mut [[u8; N]]) -> bool {
    let step = Bf16::read(step.to_le_bytes());
    let mut all_finite = true;
    for (value, level) in values.iter_mut().zip(levels) {
        let moved = T::read(*value) + f64::from(*level) * step;
        all_finite &= (*level == 0) | (moved.abs() <= T::LARGEST);
        *value = choose(*level == 0, *value, T::write(moved));
    }
    all_finite
}

/// What is left of some [`Codes`].
#[cfg(feature = "net")]
pub(crate) struct Unused<'a> {
    pub(crate) steps: &'a [u16],
    pub(crate) levels: &'a [i8],
    pub(crate) exact: &'a [u8],
}

/// Turns a piece of the starting model, in `data`, into the rounded one. It gives `None` if the codes run out.
#[cfg(feature = "net")]
pub(crate) fn restore(piece: Piece<'_>, codes: &mut Unused<'_>, data: &mut [u8]) -> Option<()> {
    if width_of(piece.tensor).is_none() {
        data.copy_from_slice(codes.exact.split_off(..data.len())?);
        return Some(());
    }
    (match piece.tensor.dtype {
        Dtype::F16 => restore_as::<2, F16>,
        Dtype::BF16 => restore_as::<2, Bf16>,
        Dtype::F64 => restore_as::<8, f64>,
        _ => restore_as::<4, f32>,
    })(piece, codes, data)
}

#[cfg(feature = "net")]
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn restore_as<const N: usize, T: Number<N>>(
    piece: Piece<'_>,
    codes: &mut Unused<'_>,
    data: &mut [u8],
) -> Option<()> {
    for group in groups(piece, N) {
        let values = &mut data.as_chunks_mut::<N>().0[group];
        match *codes.steps.split_off_first()? {
            UNCHANGED => {}
            EXACT => {
                let exact = codes.exact.split_off(..N * values.len())?;
                values.as_flattened_mut().copy_from_slice(exact);
            }
            step => {
                apply::<N, T>(step, codes.levels.split_off(..values.len())?, values).then_some(())?
            }
        }
    }
    Some(())
}
