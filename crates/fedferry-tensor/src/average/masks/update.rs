//! A site's update, checked against the range.

use std::collections::BTreeSet;

use multiversion::multiversion;

use super::fixed::{FixedPoint, Format};
use crate::average::change::{Run, Trained, runs_of};
use crate::average::number::{Number, for_dtype};
use crate::{Average, Error, Model, TensorInfo};

/// Beyond this an `f64` cannot tell every integer from the next.
const LARGEST_INTEGER: f64 = (1u64 << 52) as f64;

/// What training has made of a model, known to fit the fixed point of a sum.
#[derive(Debug)]
pub struct Update {
    pub(super) start: Model,
    result: Model,
    is_difference: bool,
    pub(super) fixed_point: FixedPoint,
    is_wide: bool,
    pub(super) seed: Option<Vec<u8>>,
    pub(super) unweighted: BTreeSet<String>,
}

impl Update {
    /// Reads all of `trained`, which must have the tensors of `start`, though its floats may be of any type. No float
    /// may have changed by more than `range`, and no integer by more than 2^31. An error names the tensor, and never a
    /// value.
    pub fn new(start: Model, trained: Model, range: f64) -> Result<Self, Error> {
        Self::checked(start, trained, false, range)
    }

    /// As [`new`](Self::new), for `start` plus `difference`.
    pub fn of_difference(start: Model, difference: Model, range: f64) -> Result<Self, Error> {
        Self::checked(start, difference, true, range)
    }

    /// Whether a value of a large or `f64` tensor has changed by more than 16. The other sites must learn this with
    /// the site's key, through [`Member::wide_if`](super::Member::wide_if), since every float then takes 64 bits.
    pub fn is_wide(&self) -> bool {
        self.is_wide
    }

    /// This with a seed, such as the round's number, in place of the roster's context. With the site's name and a
    /// value's place, that decides whether the value is rounded up or down. It must differ from round to round.
    pub fn with_dither(self, seed: &[u8]) -> Self {
        Self {
            seed: Some(seed.into()),
            ..self
        }
    }

    /// This with tensors in whose mean every site counts alike, whatever its weight. All sites must name the same, and
    /// none may add the same values to a weighted sum as well, since the two together tell more than either.
    pub fn with_unweighted(self, unweighted: BTreeSet<String>) -> Self {
        Self { unweighted, ..self }
    }

    fn checked(
        start: Model,
        result: Model,
        is_difference: bool,
        range: f64,
    ) -> Result<Self, Error> {
        let mut average = Average::starting_from(start.clone());
        average.add("", result.clone(), 1.0);
        average.checked_inputs().map_err(|error| match error {
            Error::Refused { cause, .. } => Error::Invalid(cause),
            other => other,
        })?;
        let mut update = Self {
            start: start.clone(),
            result,
            is_difference,
            fixed_point: FixedPoint::new(range)?,
            is_wide: false,
            seed: None,
            unweighted: BTreeSet::new(),
        };
        let mut run = Run::default();
        for tensor in start.layout().tensors() {
            for values in runs_of(tensor) {
                update.trained().read(&tensor.name, values, &mut run)?;
                update.check(tensor, &run)?;
            }
        }
        update.check_unchanged()?;
        Ok(update)
    }

    fn check(&mut self, tensor: &TensorInfo, run: &Run) -> Result<(), Error> {
        let TensorInfo { name, dtype, .. } = tensor;
        let is_difference = self.is_difference;
        let fits = |format| for_dtype!(dtype, fits(run, format, is_difference));
        if self.fixed_point.format(tensor).is_some_and(fits) {
            return Ok(());
        }
        let cause = match self.fixed_point.wide_if(true).format(tensor) {
            Some(format) if fits(format) => {
                self.is_wide = true;
                return Ok(());
            }
            Some(format) if format.is_integer => {
                "has an integer that has changed by more than 2^31, or that has changed and is beyond 2^52; keep that tensor out of the sum".into()
            }
            Some(_) if has_non_finite(run) => {
                "has a changed value that is or was not finite; lower the learning rate, or check the data".into()
            }
            Some(format) => format!(
                "has a value that has changed by more than the range of {}, or past what {dtype} holds; raise range, or lower the learning rate",
                format.largest_change
            ),
            None if run.changes.iter().all(|change| *change == 0.0) => return Ok(()),
            None => format!("has changed, and {dtype} values cannot be added; train in a wider dtype"),
        };
        Err(Error::Invalid(format!("{name:?} {cause}")))
    }

    pub(super) fn trained(&self) -> Trained<'_> {
        Trained {
            start: &self.start,
            result: &self.result,
            is_difference: self.is_difference,
        }
    }

    pub(super) fn check_unchanged(&self) -> Result<(), Error> {
        self.start
            .check_unchanged()
            .and_then(|()| self.result.check_unchanged())
    }
}

/// Whether every change is within the format's range, and gives a value that its dtype can hold.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn fits<const N: usize, T: Number<N>>(run: &Run, format: Format, is_difference: bool) -> bool {
    let largest = if format.is_integer {
        LARGEST_INTEGER
    } else {
        T::LARGEST
    };
    let mut fits = true;
    for (old, change) in run.start.iter().zip(&run.changes) {
        fits &= (*change == 0.0)
            | ((change.abs() <= format.largest_change) & ((old + change).abs() <= largest));
    }
    // Two large integers may differ and still be the same `f64`.
    let is_lost = |(start, result): (&[u8; N], &[u8; N])| {
        start != result && T::read(*start) == T::read(*result)
    };
    let [start, result] = [&run.start_bytes, &run.result_bytes].map(|it| it.as_chunks::<N>().0);
    let may_lose = N == 8 && format.is_integer && !is_difference;
    fits && !(may_lose && start.iter().zip(result).any(is_lost))
}

/// Whether any change is a NaN or an infinity.
fn has_non_finite(run: &Run) -> bool {
    let mut values = run.start.iter().zip(&run.changes);
    values.any(|(old, change)| *change != 0.0 && !(old + change).is_finite())
}
