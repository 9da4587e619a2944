//! A site's update, checked against the range.

use super::fixed::{Pair, Range, fits, for_dtype, has_non_finite};
use crate::average::block::BLOCK;
use crate::{Average, Error, Model, TensorInfo};

/// What training has made of a model, known to fit the fixed point of a sum.
#[derive(Debug)]
pub struct Update {
    pub(super) start: Model,
    pub(super) result: Model,
    pub(super) is_difference: bool,
    pub(super) range: Range,
}

/// Buffers for a [`Pair`].
#[derive(Default)]
pub(super) struct Buffers {
    start: Vec<u8>,
    result: Vec<u8>,
}

impl Update {
    /// Reads all of `trained`, which must have the tensors of `start`. No float may have changed by more than `range`,
    /// and no integer by more than 2^31. An error names the tensor, and never a value.
    pub fn new(start: Model, trained: Model, range: f64) -> Result<Self, Error> {
        Self::checked(start, trained, false, range)
    }

    /// As [`new`](Self::new), for `start` plus `difference`.
    pub fn of_difference(start: Model, difference: Model, range: f64) -> Result<Self, Error> {
        Self::checked(start, difference, true, range)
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
        let update = Self {
            start,
            result,
            is_difference,
            range: Range::new(range)?,
        };
        let mut buffers = Buffers::default();
        for tensor in update.start.layout().tensors() {
            for offset in (0..tensor.bytes).step_by(BLOCK as usize) {
                let len = BLOCK.min(tensor.bytes - offset) as usize;
                update.check(
                    tensor,
                    update.read(&tensor.name, offset, len, &mut buffers)?,
                )?;
            }
        }
        update.check_unchanged()?;
        Ok(update)
    }

    fn check(&self, tensor: &TensorInfo, pair: Pair<'_>) -> Result<(), Error> {
        let TensorInfo { name, dtype, .. } = tensor;
        let cause = match self.range.format(*dtype) {
            Some(format) if for_dtype!(dtype, fits(pair, format)) => return Ok(()),
            Some(format) if format.is_integer => {
                "has an integer that has changed by more than 2^31, or that has changed and is beyond 2^52; keep that tensor out of the sum".into()
            }
            Some(_) if for_dtype!(dtype, has_non_finite(pair)) => {
                "has a changed value that is or was not finite; lower the learning rate, or check the data".into()
            }
            Some(format) => format!(
                "has a value that has changed by more than the range of {}, or past what {dtype} holds; raise range, or lower the learning rate",
                format.largest_change
            ),
            None if !pair.is_difference && pair.result == pair.start => return Ok(()),
            None if pair.is_difference && pair.result.iter().all(|byte| *byte == 0) => return Ok(()),
            None => format!("has changed, and {dtype} values cannot be added; train in a wider dtype"),
        };
        Err(Error::Invalid(format!("{name:?} {cause}")))
    }

    pub(super) fn read<'a>(
        &self,
        name: &str,
        offset: u64,
        len: usize,
        buffers: &'a mut Buffers,
    ) -> Result<Pair<'a>, Error> {
        for (model, buffer) in [
            (&self.start, &mut buffers.start),
            (&self.result, &mut buffers.result),
        ] {
            let tensor = model
                .layout()
                .tensor(name)
                .ok_or_else(|| Error::Invalid("a tensor vanished".into()))?;
            buffer.resize(len, 0);
            model.read_at(tensor.offset + offset, buffer)?;
        }
        Ok(Pair {
            start: &buffers.start,
            result: &buffers.result,
            is_difference: self.is_difference,
        })
    }

    pub(super) fn check_unchanged(&self) -> Result<(), Error> {
        self.start
            .check_unchanged()
            .and_then(|()| self.result.check_unchanged())
    }
}
