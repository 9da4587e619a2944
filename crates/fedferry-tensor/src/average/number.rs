//! Each dtype's way to and from `f64`.

use half::{bf16, f16};

/// A value of `N` little-endian bytes.
pub(super) trait Number<const N: usize> {
    fn read(bytes: [u8; N]) -> f64;
    /// Rounds once, to nearest with ties to even.
    fn write(value: f64) -> [u8; N];
}

macro_rules! numbers {
    ($($type:ty, $size:literal: $narrow:expr;)*) => {$(
        impl Number<$size> for $type {
            #[inline]
            fn read(bytes: [u8; $size]) -> f64 {
                <$type>::from_le_bytes(bytes) as f64
            }

            #[inline]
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
    fn read([byte]: [u8; 1]) -> f64 {
        (byte != 0).into()
    }

    fn write(value: f64) -> [u8; 1] {
        [(value > 0.5).into()]
    }
}

macro_rules! halves {
    ($($type:ty),*) => {$(
        impl Number<2> for $type {
            #[inline]
            fn read(bytes: [u8; 2]) -> f64 {
                <$type>::from_le_bytes(bytes).to_f32().into()
            }

            #[inline]
            fn write(value: f64) -> [u8; 2] {
                <$type>::from_f32(round_to_odd(value)).to_le_bytes()
            }
        }
    )*};
}

halves!(f16, bf16);

/// Narrows towards zero and sets the last bit if anything was lost. Rounding that to a narrower type gives what
/// rounding `value` itself would, which `half`'s own `from_f64` does not.
#[inline]
fn round_to_odd(value: f64) -> f32 {
    let near = value as f32;
    if f64::from(near) == value || value.is_nan() {
        return near;
    }
    f32::from_bits((near.to_bits() - u32::from(f64::from(near).abs() > value.abs())) | 1)
}
