//! What training has changed, in a result of any float type.

use std::collections::BTreeSet;
use std::ops::Range;

use multiversion::multiversion;

use super::number::{Number, for_dtype, value_width, widen};
use crate::{Dtype, Error, Model, TensorInfo};

/// Values that are read at a time. With their changes, they stay in the processor's cache.
pub(super) const RUN: u64 = 8 << 10;

/// A trainer's result, and the model that it was trained from.
#[derive(Clone, Copy)]
pub(super) struct Trained<'a> {
    pub(super) start: &'a Model,
    pub(super) result: &'a Model,
    pub(super) is_difference: bool,
}

/// Some values of one tensor, before and after training. Each read uses the buffers again.
#[derive(Default)]
pub(super) struct Run {
    pub(super) start_bytes: Vec<u8>,
    pub(super) result_bytes: Vec<u8>,
    pub(super) start: Vec<f64>,
    /// It is 0 for a value that has stayed, even one that is not finite.
    pub(super) changes: Vec<f64>,
}

/// The values of `tensor`, a run at a time.
pub(super) fn runs_of(tensor: &TensorInfo) -> impl Iterator<Item = Range<u64>> + use<> {
    let count = tensor.bytes / value_width(tensor.dtype) as u64;
    (0..count)
        .step_by(RUN as usize)
        .map(move |first| first..count.min(first + RUN))
}

/// Replaces `bytes` with some values of a tensor, and returns their dtype.
pub(super) fn read_values(
    model: &Model,
    name: &str,
    values: &Range<u64>,
    bytes: &mut Vec<u8>,
) -> Result<Dtype, Error> {
    let tensor = model.layout().known_tensor(name)?;
    let width = value_width(tensor.dtype);
    bytes.resize((values.end - values.start) as usize * width, 0);
    model.read_at(tensor.offset + values.start * width as u64, bytes)?;
    Ok(tensor.dtype)
}

impl Trained<'_> {
    /// A result in a narrower type is measured from the start as that type holds it. Otherwise the trainer's rounding
    /// would undo the small steps of earlier rounds.
    pub(super) fn read(&self, name: &str, values: Range<u64>, run: &mut Run) -> Result<(), Error> {
        let old_type = read_values(self.start, name, &values, &mut run.start_bytes)?;
        let new_type = read_values(self.result, name, &values, &mut run.result_bytes)?;
        for_dtype!(old_type, widen(&run.start_bytes, &mut run.start));
        for_dtype!(new_type, widen(&run.result_bytes, &mut run.changes));
        if self.is_difference {
            return Ok(());
        }
        if old_type == new_type {
            subtract(&mut run.changes, &run.start);
        } else {
            for_dtype!(new_type, subtract_as_held(&mut run.changes, &run.start));
        }
        Ok(())
    }

    fn has_changed(&self, new: &TensorInfo, old: &TensorInfo) -> Result<bool, Error> {
        let are_comparable = new.dtype == old.dtype || (is_number(new) && is_number(old));
        if new.shape != old.shape || !are_comparable {
            return Ok(true);
        }
        let mut run = Run::default();
        for values in runs_of(old) {
            self.read(&old.name, values, &mut run)?;
            let has_changed = if self.is_difference || !old.dtype.is_real() {
                run.changes.iter().any(|change| *change != 0.0)
            } else {
                for_dtype!(old.dtype, shows_in(&run))
            };
            if has_changed {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

fn is_number(tensor: &TensorInfo) -> bool {
    use Dtype::{Bool, I8, I16, I32, I64, U8, U16, U32, U64};
    let is_integer = matches!(
        tensor.dtype,
        Bool | I8 | U8 | I16 | U16 | I32 | U32 | I64 | U64
    );
    is_integer || tensor.dtype.is_real()
}

#[inline(always)]
fn change_between(old: f64, new: f64) -> f64 {
    let has_stayed = (new == old) | (new.is_nan() & old.is_nan());
    if has_stayed { 0.0 } else { new - old }
}

/// Whether what rounding has left out of `old` must not be added to `new`. A value that has collapsed, such as a pruned
/// weight or a statistic, was set and not stepped, and a remainder of its old size would swamp it.
#[inline(always)]
pub(super) fn is_stale(left_out: f64, old: f64, new: f64) -> bool {
    (new.abs() < old.abs() / 2.0) & (left_out.abs() > new.abs() / 16.0)
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn subtract(values: &mut [f64], start: &[f64]) {
    for (value, old) in values.iter_mut().zip(start) {
        *value = change_between(*old, *value);
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn subtract_as_held<const N: usize, T: Number<N>>(values: &mut [f64], start: &[f64]) {
    for (value, old) in values.iter_mut().zip(start) {
        let held = if old.is_nan() {
            *old
        } else {
            T::read(T::write(*old))
        };
        let is_stale = held.is_finite() && is_stale(old - held, *old, *value);
        *value = change_between(if is_stale { *old } else { held }, *value);
    }
}

/// Whether any change is large enough for the type `T` to hold it.
fn shows_in<const N: usize, T: Number<N>>(run: &Run) -> bool {
    let shows = |(old, change): (&f64, &f64)| {
        let new = old + change;
        *change != 0.0 && (!new.is_finite() || T::read(T::write(new)) != *old)
    };
    run.start.iter().zip(&run.changes).any(shows)
}

impl Model {
    /// The names of its tensors that `start` has too, with other values. Floats are compared in the narrower of their
    /// two types, so a tensor that was only converted has not changed.
    pub fn changed_from(&self, start: &Model) -> Result<BTreeSet<String>, Error> {
        changed_tensors(Trained {
            start,
            result: self,
            is_difference: false,
        })
    }

    /// As [`changed_from`](Self::changed_from), for a difference from `start`.
    pub fn changed_by_difference(&self, start: &Model) -> Result<BTreeSet<String>, Error> {
        changed_tensors(Trained {
            start,
            result: self,
            is_difference: true,
        })
    }
}

fn changed_tensors(trained: Trained<'_>) -> Result<BTreeSet<String>, Error> {
    let mut changed = BTreeSet::new();
    for new in trained.result.layout().tensors() {
        if let Some(old) = trained.start.layout().tensor(&new.name)
            && trained.has_changed(new, old)?
        {
            changed.insert(new.name.clone());
        }
    }
    Ok(changed)
}
