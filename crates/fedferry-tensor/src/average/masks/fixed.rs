//! Changes in fixed point, which add up exactly and wrap around.

use std::ops::RangeInclusive;

use multiversion::multiversion;

use super::dither::Dither;
use crate::average::number::value_width;
use crate::{Dtype, Error, Layout, Metadata, TensorInfo};

/// In a masked update's metadata: its [`FixedPoint`], and its check value in hexadecimal.
pub(super) const RANGE: &str = "fedferry_range";
pub(super) const IS_WIDE: &str = "fedferry_wide";
pub(super) const CHECK: &str = "fedferry_check";

const RANGES: RangeInclusive<f64> = 1e-9..=1e12;
/// The most that a change may be in 32 bits. More room would make their steps too coarse for training.
const NARROW_RANGE: f64 = 16.0;
/// Tensors of up to this many values always have the whole range. Among them are batch norm's variances, which change
/// by hundreds.
const SMALL_TENSOR: u64 = 8192;
const INTEGER_BITS: i32 = 31;
/// Adding it to a small number rounds that, and leaves it in the low bits.
const ROUNDER: f64 = (3u64 << 51) as f64;

/// How the changes of one sum travel.
#[derive(Debug, Clone, Copy)]
pub(super) struct FixedPoint {
    /// The most that a float may change by.
    range: f64,
    /// Whether every tensor has that whole range, and so takes 64 bits a value.
    is_wide: bool,
}

/// How the changes of one tensor travel.
#[derive(Debug, Clone, Copy)]
pub(super) struct Format {
    pub(super) is_integer: bool,
    /// The bytes of one masked value.
    pub(super) width: usize,
    /// A power of two, such that the largest change leaves the sign and one bit to spare.
    pub(super) scale: f64,
    pub(super) largest_change: f64,
}

impl FixedPoint {
    pub(super) fn new(range: f64) -> Result<Self, Error> {
        if RANGES.contains(&range) {
            return Ok(Self {
                range,
                is_wide: false,
            });
        }
        Err(Error::Invalid(format!(
            "the range must be from {:e} to {:e}, not {range}",
            RANGES.start(),
            RANGES.end()
        )))
    }

    pub(super) fn wide_if(self, is_wide: bool) -> Self {
        Self { is_wide, ..self }
    }

    pub(super) fn metadata(self) -> Metadata {
        Metadata::from([
            (RANGE.into(), self.range.to_string()),
            (IS_WIDE.into(), self.is_wide.to_string()),
        ])
    }

    /// `None` for values that cannot be added, which must not change.
    pub(super) fn format(self, tensor: &TensorInfo) -> Option<Format> {
        use Dtype::{BF16, Bool, C64, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
        let is_small = tensor.bytes / value_width(tensor.dtype) as u64 <= SMALL_TENSOR;
        let narrow_range = self.range.min(NARROW_RANGE);
        let (is_integer, width, largest_change) = match tensor.dtype {
            F16 | BF16 | F32 | C64 | F64 if self.is_wide => (false, 8, self.range),
            F16 | BF16 | F32 | C64 if is_small => (false, 8, self.range),
            F16 | BF16 | F32 | C64 => (false, 4, narrow_range),
            F64 => (false, 8, narrow_range),
            Bool | I8 | U8 | I16 | U16 | I32 | U32 | I64 | U64 => (true, 8, two_to(INTEGER_BITS)),
            _ => return None,
        };
        // Of the least power of two that is not below it.
        let exponent = (largest_change.next_down().to_bits() >> 52) as i32 - 1022;
        Some(Format {
            is_integer,
            width,
            scale: two_to(8 * width as i32 - 2 - exponent),
            largest_change,
        })
    }

    /// That of a masked update of `model`. A complex value has a last dimension for its two parts.
    pub(super) fn masked_layout(
        self,
        model: &Layout,
        metadata: Option<Metadata>,
    ) -> Result<Layout, Error> {
        let masked = |tensor: &TensorInfo| {
            let dtype = if self.format(tensor)?.width == 4 {
                Dtype::U32
            } else {
                Dtype::U64
            };
            let mut shape = tensor.shape.clone();
            shape.extend((tensor.dtype == Dtype::C64).then_some(2));
            Some((tensor.name.clone(), dtype, shape))
        };
        Layout::new(model.tensors().iter().filter_map(masked), metadata)
    }
}

pub(super) fn two_to(exponent: i32) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

/// Writes each change times `share` as a whole number of steps. `dither` is at the first of them.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub(super) fn encode(changes: &[f64], format: Format, share: f64, dither: Dither, out: &mut [u8]) {
    let factor = share * format.scale;
    let changes = changes.iter().enumerate();
    let steps = changes.map(|(place, change)| dither.round(place, change * factor));
    if format.width == 4 {
        for (out, steps) in out.as_chunks_mut().0.iter_mut().zip(steps) {
            *out = ((steps + ROUNDER).to_bits() as u32).to_le_bytes();
        }
    } else {
        for (out, steps) in out.as_chunks_mut().0.iter_mut().zip(steps) {
            *out = (steps as i64).to_le_bytes();
        }
    }
}

/// Adds `values` times `sign`, which is 1 or -1, to `sums`. Both have `width` bytes each.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub(super) fn add(sums: &mut [u8], values: &[u8], sign: i32, width: usize) {
    if width == 4 {
        for (sum, value) in sums.as_chunks_mut().0.iter_mut().zip(values.as_chunks().0) {
            let value = i32::from_le_bytes(*value).wrapping_mul(sign);
            *sum = i32::from_le_bytes(*sum).wrapping_add(value).to_le_bytes();
        }
    } else {
        for (sum, value) in sums.as_chunks_mut().0.iter_mut().zip(values.as_chunks().0) {
            let value = i64::from_le_bytes(*value).wrapping_mul(sign.into());
            *sum = i64::from_le_bytes(*sum).wrapping_add(value).to_le_bytes();
        }
    }
}

/// Writes the changes that `sums` stand for, and says whether none is larger than `most`.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub(super) fn decode(sums: &[u8], format: Format, most: f64, changes: &mut [f64]) -> bool {
    let step = 1.0 / format.scale;
    if format.width == 4 {
        for (change, sum) in changes.iter_mut().zip(sums.as_chunks().0) {
            *change = f64::from(i32::from_le_bytes(*sum)) * step;
        }
    } else {
        for (change, sum) in changes.iter_mut().zip(sums.as_chunks().0) {
            *change = i64::from_le_bytes(*sum) as f64 * step;
        }
    }
    changes
        .iter()
        .fold(true, |fits, change| fits & (change.abs() <= most))
}
