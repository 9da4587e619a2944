//! The loops over a block's values. Each is compiled for several sets of vector instructions and chosen at run time.
//! They use only exactly rounded operations, never fused, so every processor gives the same bytes.
//! What needs no `f64` has a loop of its own, in which more values fit a vector.

use multiversion::multiversion;

use super::number::{Number, PART};

/// Adds one input. `same` stays true where it has the bytes of `first`.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub(super) fn add<const N: usize, T: Number<N>>(
    values: &[u8],
    first: &[u8],
    weight: f64,
    sums: &mut [f64],
    same: &mut [bool],
) {
    let values = values.as_chunks::<N>().0;
    for (sums, values) in sums.chunks_mut(PART).zip(values.chunks(PART)) {
        T::add_part(values, weight, sums);
    }
    for (same, (value, first)) in same
        .iter_mut()
        .zip(values.iter().zip(first.as_chunks::<N>().0))
    {
        *same &= value == first;
    }
}

/// As [`add`], for an input that is a difference. `inputs` are that, the starting model, and the first input.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub(super) fn add_difference<const N: usize, T: Number<N>>(
    inputs: [&[u8]; 3],
    weight: f64,
    sums: &mut [f64],
    same: &mut [bool],
) {
    let [changes, start, first] = inputs.map(|bytes| bytes.as_chunks::<N>().0.iter());
    for (((change, start), first), (sum, same)) in
        changes.zip(start).zip(first).zip(sums.iter_mut().zip(same))
    {
        *sum += weight * (T::read(*start) + T::read(*change));
        *same &= (T::read(*change) == 0.0) & (start == first);
    }
}

/// Turns changes into the changed values. `same` stays true where there is no change.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub(super) fn add_start<const N: usize, T: Number<N>>(
    start: &[u8],
    changes: &mut [f64],
    same: &mut [bool],
) {
    for (start, (change, same)) in start
        .as_chunks::<N>()
        .0
        .iter()
        .zip(changes.iter_mut().zip(same))
    {
        *same = *change == 0.0;
        *change += T::read(*start);
    }
}

/// Writes each mean over `out` unless all inputs had the same there, and says whether all are surely finite.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub(super) fn divide<const N: usize, T: Number<N>>(
    out: &mut [u8],
    total: f64,
    sums: &[f64],
    same: &[bool],
) -> bool {
    let (mut all_finite, mut exact, mut means) = (true, [0.0; PART], [[0; N]; PART]);
    for (out, (sums, same)) in out
        .as_chunks_mut::<N>()
        .0
        .chunks_mut(PART)
        .zip(sums.chunks(PART).zip(same.chunks(PART)))
    {
        for (exact, sum) in exact.iter_mut().zip(sums) {
            *exact = sum / total;
            all_finite &= exact.abs() <= T::LARGEST;
        }
        T::write_part(&exact[..sums.len()], &mut means);
        for (value, (mean, same)) in out.iter_mut().zip(means.iter().zip(same)) {
            *value = choose(*same, *value, *mean);
        }
    }
    all_finite
}

/// The compiler chooses between two integers without a branch, which it does not for arrays.
#[inline(always)]
pub(super) fn choose<const N: usize>(is_first: bool, first: [u8; N], second: [u8; N]) -> [u8; N] {
    let (first, second) = (widen(first), widen(second));
    let chosen = if is_first { first } else { second }.to_le_bytes();
    std::array::from_fn(|index| chosen[index])
}

#[inline(always)]
fn widen<const N: usize>(bytes: [u8; N]) -> u64 {
    let mut wide = [0; 8];
    wide[..N].copy_from_slice(&bytes);
    u64::from_le_bytes(wide)
}
