//! The arithmetic of quantising. It uses only exactly rounded operations, so every processor gives the same bytes.

use std::ops::Range;

use multiversion::multiversion;

#[cfg(feature = "net")]
use super::codes::Unused;
use super::codes::{Codes, EXACT, UNCHANGED};
use super::rounding::Rounding;
use super::{dense, sparse};
use crate::average::number::{Bf16, F16, Number};
use crate::blocks::Piece;
use crate::{Dtype, TensorInfo};

pub(crate) struct Rounded {
    pub(crate) values: Vec<u8>,
    pub(crate) codes: Codes,
    /// An `f32` for each value that could be rounded, if that is wanted.
    pub(crate) error: Option<Vec<u8>>,
}

impl Rounded {
    pub(crate) fn new(with_error: bool) -> Self {
        Self {
            values: Vec::new(),
            codes: Codes::default(),
            error: with_error.then(Vec::new),
        }
    }

    #[cfg(feature = "net")]
    pub(crate) fn clear(&mut self) {
        self.values.clear();
        self.codes = Codes::default();
        self.error.iter_mut().for_each(Vec::clear);
    }
}

/// Of one piece.
pub(super) struct Inputs<'a> {
    pub(super) trained: &'a [u8],
    pub(super) start: &'a [u8],
    /// An `f32` for each value.
    pub(super) carried: &'a [u8],
    pub(super) rounding: Rounding,
    /// Whether a trained value above 0 must stay there.
    pub(super) is_positive: bool,
}

/// The bytes of one of its values, if they are in groups.
pub(super) fn width_of(tensor: &TensorInfo) -> Option<u64> {
    let is_real = tensor.dtype.is_real();
    Some(tensor.dtype.bits() / 8).filter(|width| is_real && tensor.offset.is_multiple_of(*width))
}

/// Each group of a piece, as a range of its values. They are counted from the start of the model's data, so none lies
/// in two blocks.
fn groups(piece: Piece<'_>, width: usize, size: u64) -> impl Iterator<Item = Range<usize>> + use<> {
    let before = (piece.offset / width as u64 % size) as usize;
    let size = size as usize;
    let end = before + piece.len / width;
    (0..end)
        .step_by(size)
        .map(move |first| first.max(before) - before..end.min(first + size) - before)
}

pub(super) fn keep_exact(
    piece: Piece<'_>,
    trained: &[u8],
    rounding: Rounding,
    rounded: &mut Rounded,
) {
    if let Some(width) = width_of(piece.tensor) {
        rounded
            .codes
            .steps
            .extend(groups(piece, width as usize, rounding.group()).map(|_| EXACT));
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
    let size = inputs.rounding.group();
    let most = (piece.len / N).min(size as usize);
    let (mut wanted, mut left) = (vec![0.0; most], vec![[0; 4]; most]);
    let (mut levels, mut choice) = (Vec::new(), sparse::Choice::default());
    for group in groups(piece, N, size) {
        let trained = &inputs.trained.as_chunks::<N>().0[group.clone()];
        let start = &inputs.start.as_chunks::<N>().0[group.clone()];
        let carried = &inputs.carried.as_chunks::<4>().0[group.clone()];
        let (wanted, left) = (&mut wanted[..group.len()], &mut left[..group.len()]);
        let values = &mut values[group];

        for (wanted, ((new, old), carried)) in wanted
            .iter_mut()
            .zip(trained.iter().zip(start).zip(carried))
        {
            *wanted = change::<N, T>(*new, *old) + f32::read(*carried);
        }
        let mut step = match inputs.rounding {
            Rounding::Steps(bits) => {
                dense::round::<N, T>(wanted, bits.most_steps(), &mut levels, values)
            }
            Rounding::Largest(share) => choice.round::<N, T>(wanted, share, values),
        };
        if step != EXACT && values.as_flattened() == start.as_flattened() {
            step = UNCHANGED; // the change is too small for the dtype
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
            _ if inputs.rounding.is_sparse() => choice.write(codes),
            _ => codes.levels.extend_from_slice(&levels),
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
    let size = match codes.is_sparse {
        true => sparse::GROUP,
        false => dense::GROUP,
    };
    let mut choice = sparse::Choice::default();
    for group in groups(piece, N, size) {
        let values = &mut data.as_chunks_mut::<N>().0[group];
        match *codes.steps.split_off_first()? {
            UNCHANGED => {}
            EXACT => {
                let exact = codes.exact.split_off(..N * values.len())?;
                values.as_flattened_mut().copy_from_slice(exact);
            }
            step if codes.is_sparse => {
                choice.read(step, codes)?;
                choice.apply::<N, T>(values)?;
            }
            step => {
                let levels = codes.levels.split_off(..values.len())?;
                dense::apply::<N, T>(step, levels, values).then_some(())?;
            }
        }
    }
    Some(())
}
