//! Changes in fixed point, which add up exactly and wrap around.

use std::ops::RangeInclusive;

use multiversion::multiversion;

use crate::average::number::Number;
use crate::{Dtype, Error, Layout, Metadata, TensorInfo};

/// In a masked update's metadata: the bits after the point of a 32-bit value, and its check value in hexadecimal.
pub(super) const FRACTION_BITS: &str = "fedferry_fraction_bits";
pub(super) const CHECK: &str = "fedferry_check";

const RANGES: RangeInclusive<f64> = 1e-9..=1e12;
const INTEGER_BITS: i32 = 31;
/// Beyond this an `f64` cannot tell every integer from the next.
const LARGEST_INTEGER: f64 = (1u64 << 52) as f64;
/// Adding it to a small number rounds that, and leaves it in the low bits.
const ROUNDER: f64 = (3u64 << 51) as f64;

/// Calls `$function::<N, T>` for the values of a dtype that has a [`Format`].
macro_rules! for_dtype {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {{
        use crate::Dtype;
        use crate::average::number::{Bf16, F16};
        match $dtype {
            Dtype::F32 | Dtype::C64 => $function::<4, f32>($($argument),*),
            Dtype::F64 => $function::<8, f64>($($argument),*),
            Dtype::F16 => $function::<2, F16>($($argument),*),
            Dtype::BF16 => $function::<2, Bf16>($($argument),*),
            Dtype::I8 => $function::<1, i8>($($argument),*),
            Dtype::I16 => $function::<2, i16>($($argument),*),
            Dtype::U16 => $function::<2, u16>($($argument),*),
            Dtype::I32 => $function::<4, i32>($($argument),*),
            Dtype::U32 => $function::<4, u32>($($argument),*),
            Dtype::I64 => $function::<8, i64>($($argument),*),
            Dtype::U64 => $function::<8, u64>($($argument),*),
            Dtype::Bool => $function::<1, bool>($($argument),*),
            _ => $function::<1, u8>($($argument),*),
        }
    }};
}
pub(super) use for_dtype;

/// The most that a float may change by.
#[derive(Debug, Clone, Copy)]
pub(super) struct Range(f64);

/// How the changes of one tensor travel.
#[derive(Debug, Clone, Copy)]
pub(super) struct Format {
    pub(super) is_integer: bool,
    /// The bytes of one value in the model, and once it is masked.
    pub(super) plain_width: usize,
    pub(super) width: usize,
    /// A power of two, such that the largest change leaves the sign and one bit to spare.
    pub(super) scale: f64,
    pub(super) largest_change: f64,
}

impl Range {
    pub(super) fn new(range: f64) -> Result<Self, Error> {
        if RANGES.contains(&range) {
            return Ok(Self(range));
        }
        Err(Error::Invalid(format!(
            "the range must be from {:e} to {:e}, not {range}",
            RANGES.start(),
            RANGES.end()
        )))
    }

    /// Of a value of 32 bits. The range is rounded up to a power of two.
    pub(super) fn fraction_bits(self) -> i32 {
        let exponent = (self.0.next_down().to_bits() >> 52) as i32 - 1022;
        30 - exponent
    }

    /// `None` for values that cannot be added, which must not change.
    pub(super) fn format(self, dtype: Dtype) -> Option<Format> {
        use Dtype::{BF16, Bool, C64, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
        let (is_integer, width, bits) = match dtype {
            F16 | BF16 | F32 | C64 => (false, 4, self.fraction_bits()),
            F64 => (false, 8, self.fraction_bits() + 32),
            Bool | I8 | U8 | I16 | U16 | I32 | U32 | I64 | U64 => (true, 8, 62 - INTEGER_BITS),
            _ => return None,
        };
        Some(Format {
            is_integer,
            plain_width: if dtype == C64 {
                4
            } else {
                dtype.bits() as usize / 8
            },
            width,
            scale: two_to(bits),
            largest_change: if is_integer {
                two_to(INTEGER_BITS)
            } else {
                self.0
            },
        })
    }

    /// That of a masked update of `model`. A complex value has a last dimension for its two parts.
    pub(super) fn masked_layout(
        self,
        model: &Layout,
        metadata: Option<Metadata>,
    ) -> Result<Layout, Error> {
        let masked = |tensor: &TensorInfo| {
            let dtype = if self.format(tensor.dtype)?.width == 4 {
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

/// The same run of values in the starting model and in a trainer's result.
#[derive(Clone, Copy)]
pub(super) struct Pair<'a> {
    pub(super) start: &'a [u8],
    pub(super) result: &'a [u8],
    pub(super) is_difference: bool,
}

impl Pair<'_> {
    /// Each starting value with its change. One that has kept its bytes has not changed, even if it is not finite.
    #[inline(always)]
    fn changes<const N: usize, T: Number<N>>(&self) -> impl Iterator<Item = (f64, f64)> {
        let is_difference = self.is_difference;
        let pairs = self
            .start
            .as_chunks::<N>()
            .0
            .iter()
            .zip(self.result.as_chunks::<N>().0);
        pairs.map(move |(start, result)| {
            let (old, new) = (T::read(*start), T::read(*result));
            let change = if start == result { 0.0 } else { new - old };
            (old, if is_difference { new } else { change })
        })
    }
}

/// Whether every change is within the format's range, and gives a value that its dtype can hold.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub(super) fn fits<const N: usize, T: Number<N>>(pair: Pair<'_>, format: Format) -> bool {
    let largest = if format.is_integer {
        LARGEST_INTEGER
    } else {
        T::LARGEST
    };
    let mut fits = true;
    for (old, change) in pair.changes::<N, T>() {
        fits &= (change == 0.0)
            | ((change.abs() <= format.largest_change) & ((old + change).abs() <= largest));
    }
    // Two large integers may differ and still be the same `f64`.
    let is_lost = |(start, result): (&[u8; N], &[u8; N])| {
        start != result && T::read(*start) == T::read(*result)
    };
    let mut values = pair
        .start
        .as_chunks::<N>()
        .0
        .iter()
        .zip(pair.result.as_chunks::<N>().0);
    fits && !(N == 8 && format.is_integer && !pair.is_difference && values.any(is_lost))
}

/// Whether any change is a NaN or an infinity.
pub(super) fn has_non_finite<const N: usize, T: Number<N>>(pair: Pair<'_>) -> bool {
    pair.changes::<N, T>()
        .any(|(old, change)| change != 0.0 && !(old + change).is_finite())
}

/// Writes each change times `share`, rounded to nearest with ties to even.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub(super) fn encode<const N: usize, T: Number<N>>(
    pair: Pair<'_>,
    format: Format,
    share: f64,
    out: &mut [u8],
) {
    let factor = share * format.scale;
    if format.width == 4 {
        for (out, (_, change)) in out.as_chunks_mut().0.iter_mut().zip(pair.changes::<N, T>()) {
            *out = ((change * factor + ROUNDER).to_bits() as u32).to_le_bytes();
        }
    } else {
        for (out, (_, change)) in out.as_chunks_mut().0.iter_mut().zip(pair.changes::<N, T>()) {
            *out = ((change * factor).round_ties_even() as i64).to_le_bytes();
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
