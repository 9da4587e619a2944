//! Each dtype's way to and from `f64`.

use half::f16;
use half::slice::HalfFloatSliceExt;
use multiversion::multiversion;

use crate::Dtype;

/// Values that pass from one loop to the next on the stack.
pub(super) const PART: usize = 512;

/// Calls `$function::<N, T>` for the values of a dtype. Those that cannot be added are taken as bytes.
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

/// The bytes of one value as [`for_dtype`] takes it. A complex number is two values.
pub(super) fn value_width(dtype: Dtype) -> usize {
    match dtype {
        Dtype::C64 => 4,
        _ => dtype.bits().div_ceil(8) as usize,
    }
}

/// Replaces `values` with the numbers in `bytes`.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub(super) fn widen<const N: usize, T: Number<N>>(bytes: &[u8], values: &mut Vec<f64>) {
    values.resize(bytes.len() / N, 0.0);
    for (value, bytes) in values.iter_mut().zip(bytes.as_chunks().0) {
        *value = T::read(*bytes);
    }
}

/// The least value above 0 of any float.
pub(super) fn least_positive<const N: usize>() -> [u8; N] {
    std::array::from_fn(|place| u8::from(place == 0))
}

/// A value of `N` little-endian bytes.
pub(super) trait Number<const N: usize> {
    /// No value up to this size is written as an infinity.
    const LARGEST: f64;
    fn read(bytes: [u8; N]) -> f64;
    /// Rounds once, to nearest with ties to even.
    fn write(value: f64) -> [u8; N];

    /// Adds each value times `weight` to its sum. There are at most [`PART`].
    #[inline(always)]
    fn add_part(values: &[[u8; N]], weight: f64, sums: &mut [f64]) {
        for (sum, value) in sums.iter_mut().zip(values) {
            *sum += weight * Self::read(*value);
        }
    }

    /// Writes each of at most [`PART`] values.
    #[inline(always)]
    fn write_part(values: &[f64], out: &mut [[u8; N]; PART]) {
        for (out, value) in out.iter_mut().zip(values) {
            *out = Self::write(*value);
        }
    }
}

macro_rules! numbers {
    ($($type:ty, $size:literal: $narrow:expr;)*) => {$(
        impl Number<$size> for $type {
            const LARGEST: f64 = <$type>::MAX as f64;

            #[inline(always)]
            fn read(bytes: [u8; $size]) -> f64 {
                <$type>::from_le_bytes(bytes) as f64
            }

            #[inline(always)]
            fn write(value: f64) -> [u8; $size] {
                ($narrow(value) as $type).to_le_bytes()
            }
        }
    )*};
}

numbers! {
    f32, 4: std::convert::identity;
    f64, 8: std::convert::identity;
    i8, 1: f64::round_ties_even;
    u8, 1: f64::round_ties_even;
    i16, 2: f64::round_ties_even;
    u16, 2: f64::round_ties_even;
    i32, 4: f64::round_ties_even;
    u32, 4: f64::round_ties_even;
    i64, 8: f64::round_ties_even;
    u64, 8: f64::round_ties_even;
}

impl Number<1> for bool {
    const LARGEST: f64 = 1.0;

    fn read([byte]: [u8; 1]) -> f64 {
        (byte != 0).into()
    }

    fn write(value: f64) -> [u8; 1] {
        [(value > 0.5).into()]
    }
}

// The 16-bit floats are converted here, without branches, so that loops over them become vector instructions.

pub(super) struct Bf16;
pub(super) struct F16;

impl Number<2> for Bf16 {
    const LARGEST: f64 = f32::from_bits(0x7f7f_0000) as f64;

    #[inline(always)]
    fn read(bytes: [u8; 2]) -> f64 {
        f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16).into()
    }

    #[inline(always)]
    fn write(value: f64) -> [u8; 2] {
        ((rounded(value, 7, -126).to_bits() >> 16) as u16).to_le_bytes()
    }
}

/// What an `f32`'s exponent is biased by beyond an `f16`'s, in its place in the `f16`.
const REBIAS: u32 = (127 - 15) << 10;
const SIGN: u32 = 0x8000;
const INFINITY: u32 = 0x7c00;
const LEAST_NORMAL: u32 = 0x0400;

impl Number<2> for F16 {
    const LARGEST: f64 = 65504.0;

    #[inline(always)]
    fn read(bytes: [u8; 2]) -> f64 {
        let bits = u32::from(u16::from_le_bytes(bytes));
        let size = bits & !SIGN;
        let normal = (size + if size >= INFINITY { 2 * REBIAS } else { REBIAS }) << 13;
        let subnormal = (size as i32 as f32 / (1 << 24) as f32).to_bits();
        f32::from_bits(
            (bits & SIGN) << 16
                | if size < LEAST_NORMAL {
                    subnormal
                } else {
                    normal
                },
        )
        .into()
    }

    #[inline(always)]
    fn write(value: f64) -> [u8; 2] {
        let exact = rounded(value, 10, -14);
        let normal = (exact.abs().to_bits() >> 13)
            .saturating_sub(REBIAS)
            .min(INFINITY);
        // Beside 0.5, the last bit of an `f32` is worth that of a subnormal `f16`.
        let subnormal = (exact.abs() + 0.5).to_bits() & (LEAST_NORMAL - 1);
        (((exact.to_bits() >> 16) & SIGN
            | if normal < LEAST_NORMAL {
                subnormal
            } else {
                normal
            }) as u16)
            .to_le_bytes()
    }

    // Processors convert many at once, between `f16` and `f32`. Both ways are exact here.

    #[inline(always)]
    fn add_part(values: &[[u8; 2]], weight: f64, sums: &mut [f64]) {
        let (mut narrow, mut wide) = ([f16::ZERO; PART], [0.0; PART]);
        for (narrow, value) in narrow.iter_mut().zip(values) {
            *narrow = f16::from_le_bytes(*value);
        }
        narrow.convert_to_f32_slice(&mut wide);
        for (sum, value) in sums.iter_mut().zip(wide.iter()) {
            *sum += weight * f64::from(*value);
        }
    }

    #[inline(always)]
    fn write_part(values: &[f64], out: &mut [[u8; 2]; PART]) {
        let (mut narrow, mut wide) = ([f16::ZERO; PART], [0.0; PART]);
        for (wide, value) in wide.iter_mut().zip(values) {
            *wide = rounded(*value, 10, -14);
        }
        narrow.convert_from_f32_slice(&wide);
        for (out, value) in out.iter_mut().zip(narrow.iter()) {
            *out = value.to_le_bytes();
        }
    }
}

/// Rounds once to a type with that many bits of fraction and that least exponent. Adding a number whose last bit is
/// worth that type's makes the processor do it, with ties to even.
#[inline(always)]
fn rounded(value: f64, fraction: i64, least: i64) -> f32 {
    let two_to = |exponent: i64| f64::from_bits(((1023 + exponent) as u64) << 52);
    let power = f64::from_bits(value.to_bits() & f64::INFINITY.to_bits());
    let coarse = power.clamp(two_to(least), two_to(200)) * two_to(52 - fraction);
    ((value.abs() + coarse) - coarse).copysign(value) as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every finite value is read as `widen` does and written back, and whatever lies between two goes to the nearer.
    fn check<T: Number<2>>(widen: fn(u16) -> f64, infinity: u16) {
        let write = |value: f64| u16::from_le_bytes(T::write(value));
        for bits in (0..infinity).flat_map(|size| [size, size | 0x8000]) {
            let value = T::read(bits.to_le_bytes());
            assert_eq!(
                (value.to_bits(), write(value)),
                (widen(bits).to_bits(), bits)
            );
            let next = Some(widen(bits + 1))
                .filter(|next| next.is_finite())
                .unwrap_or_else(|| 2.0 * value - widen(bits - 1));
            let around = [-1, 0, 1].map(|step| {
                write(f64::from_bits(
                    value.midpoint(next).to_bits().wrapping_add_signed(step),
                ))
            });
            assert_eq!(around, [bits, bits + bits % 2, bits + 1]);
        }
        assert!(
            T::read(infinity.to_le_bytes()).is_infinite()
                && T::read((infinity + 1).to_le_bytes()).is_nan()
        );
        assert_eq!(write(T::LARGEST), infinity - 1);
        assert_eq!([1e300, f64::INFINITY].map(write), [infinity; 2]);
    }

    #[test]
    fn every_16_bit_float_is_read_and_rounded_exactly() {
        check::<F16>(|bits| half::f16::from_bits(bits).to_f64(), 0x7c00);
        check::<Bf16>(|bits| half::bf16::from_bits(bits).to_f64(), 0x7f80);
    }
}
