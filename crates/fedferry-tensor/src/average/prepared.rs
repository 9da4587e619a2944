//! An average whose inputs have been checked, and which can make any part of its result.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::block::{BLOCK, Block, Changes, Scratch};
use super::step::Stepper;
use super::{Average, Input, reducer};
use crate::blocks::fill_by_values;
use crate::model::Computed;
use crate::{Error, Layout, Model, TensorInfo};

#[derive(Debug)]
pub(super) struct Prepared {
    pub(super) layout: Layout,
    inputs: Vec<Input>,
    changes: Option<Arc<dyn Changes>>,
    start: Option<Model>,
    divisor: f64,
    dropped: Option<usize>,
    block_len: u64,
    positive: BTreeSet<String>,
}

impl Prepared {
    pub(super) fn new(average: &Average, is_stepped: bool) -> Result<Self, Error> {
        let inputs = average.checked_inputs()?;
        let dropped = average.reducer.dropped(inputs.len())?;
        let (divisor, block_len) = match dropped {
            Some(dropped) => (
                (inputs.len() - 2 * dropped) as f64,
                BLOCK.min(reducer::sorted_block(inputs.len())),
            ),
            None if average.changes.is_some() => (1.0, BLOCK),
            None => (total_weight(&inputs)?, BLOCK),
        };
        let like = average.start.as_ref().unwrap_or_else(|| &inputs[0].model);
        Ok(Self {
            layout: like.aligned()?.layout().clone(),
            positive: positive_tensors(average, is_stepped)?,
            changes: average.changes.clone(),
            start: average.start.clone(),
            inputs,
            divisor,
            dropped,
            block_len,
        })
    }

    /// Makes the `data` that is at `position` in the result.
    pub(super) fn make(
        &self,
        position: u64,
        data: &mut [u8],
        scratch: &mut Scratch,
        mut stepper: Option<&mut Stepper<'_>>,
    ) -> Result<(), Error> {
        fill_by_values(&self.layout, position, data, |tensor, offset, data| {
            for (index, out) in data.chunks_mut(self.block_len as usize).enumerate() {
                let block = Block {
                    inputs: &self.inputs,
                    changes: self.changes.as_deref(),
                    start: self.start.as_ref(),
                    divisor: self.divisor,
                    dropped: self.dropped,
                    tensor,
                    is_positive: self.positive.contains(&tensor.name),
                    offset: offset + index as u64 * self.block_len,
                };
                block.average(out, scratch)?;
                if let Some(stepper) = &mut stepper {
                    stepper.step(&block, scratch, out)?;
                }
            }
            Ok(())
        })
    }
}

impl Computed for Prepared {
    fn fill(&self, position: u64, buffer: &mut [u8]) -> Result<(), Error> {
        self.make(position, buffer, &mut Scratch::default(), None)
    }

    fn check_unchanged(&self) -> Result<(), Error> {
        let inputs = self.inputs.iter().map(|input| &input.model);
        inputs
            .chain(&self.start)
            .chain(self.changes.iter().flat_map(|changes| changes.models()))
            .try_for_each(Model::check_unchanged)
    }
}

fn total_weight(inputs: &[Input]) -> Result<f64, Error> {
    let total: f64 = inputs.iter().map(|input| input.weight).sum();
    if total.is_normal() {
        return Ok(total);
    }
    Err(Error::Invalid(format!(
        "the weights add up to {total}; at least one must be above 0"
    )))
}

fn positive_tensors(average: &Average, is_stepped: bool) -> Result<BTreeSet<String>, Error> {
    // A plain mean of wider floats cannot fall to 0, so those need not be read.
    let may_fall =
        |tensor: &TensorInfo| is_stepped || average.changes.is_some() || tensor.dtype.is_half();
    match (&average.positive, &average.start) {
        (Some(names), _) => Ok(names.clone()),
        (None, Some(start)) => start.select(may_fall)?.positive_tensors(),
        (None, None) => Ok(BTreeSet::new()),
    }
}
