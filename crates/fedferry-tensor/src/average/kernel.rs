//! The loops over a block's values. Each is compiled for several sets of vector instructions and chosen at run time.
//! They use only exactly rounded operations, never fused, so every processor gives the same bytes.
//! What needs no `f64` has a loop of its own, in which more values fit a vector.

use multiversion::multiversion;

use super::change::is_stale;
use super::number::{Number, PART, least_positive};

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

/// As [`add_difference`], for changes that are not in the model's own type.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub(super) fn add_changes<const N: usize, T: Number<N>>(
    changes: &[f64],
    start_and_first: [&[u8]; 2],
    weight: f64,
    sums: &mut [f64],
    same: &mut [bool],
) {
    let [start, first] = start_and_first.map(|bytes| bytes.as_chunks::<N>().0.iter());
    let inputs = changes.iter().zip(start).zip(first);
    for (((change, start), first), (sum, same)) in inputs.zip(sums.iter_mut().zip(same)) {
        *sum += weight * (T::read(*start) + change);
        *same &= (*change == 0.0) & (start == first);
    }
}

/// Lifts each mean above 0 that only rounding has taken from there. A sum may be too low by `error`.
pub(super) fn keep_positive<const N: usize, T: Number<N>>(
    out: &mut [u8],
    sums: &[f64],
    same: &mut [bool],
    error: f64,
) {
    let means = out.as_chunks_mut::<N>().0.iter_mut();
    for (mean, (sum, same)) in means.zip(sums.iter().zip(same)) {
        if !*same && *sum > -error && T::read(*mean) <= 0.0 {
            *mean = least_positive();
            *same = true; // so that a step starts from this value, and not from the sum
        }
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

/// Writes the means that [`divide`] has rounded into `out`. Where it has copied a value, that is the mean.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub(super) fn unrounded<const N: usize, T: Number<N>>(
    out: &[u8],
    total: f64,
    sums: &[f64],
    same: &[bool],
    means: &mut [f64],
) {
    let inputs = out.as_chunks::<N>().0.iter().zip(sums).zip(same);
    for (mean, ((copied, sum), same)) in means.iter_mut().zip(inputs) {
        let (copied, divided) = (T::read(*copied), sum / total);
        *mean = if *same { copied } else { divided };
    }
}

/// Moves `exact`, a finer copy of `start`, as far as the `means` are from `start`, and writes it over their rounded
/// values in `out`. A value takes its mean alone if it has collapsed, or would overflow or fall to `floor` or below.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub(super) fn carry<const N: usize, T: Number<N>>(
    start: &[f64],
    means: &[f64],
    floor: f64,
    exact: &mut [f64],
    out: &mut [u8],
) {
    for (exact, (start, mean)) in exact.iter_mut().zip(start.iter().zip(means)) {
        let left_out = *exact - start;
        let moved = mean + left_out;
        let fits = (moved.abs() <= T::LARGEST) & ((moved > floor) | (*mean <= 0.0));
        *exact = if fits & !is_stale(left_out, *start, *mean) {
            moved
        } else {
            *mean
        };
    }
    let mut rounded = [[0; N]; PART];
    let parts = out.as_chunks_mut::<N>().0.chunks_mut(PART);
    for (out, (exact, means)) in parts.zip(exact.chunks(PART).zip(means.chunks(PART))) {
        T::write_part(exact, &mut rounded);
        let moved = exact.iter().zip(means).zip(&rounded);
        for (value, ((exact, mean), rounded)) in out.iter_mut().zip(moved) {
            *value = choose((exact == mean) | mean.is_nan(), *value, *rounded);
        }
    }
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
