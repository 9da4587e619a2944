//! The sum of masked updates, in which the masks cancel.

use std::sync::Arc;

use super::fixed::{self, CHECK, FixedPoint, IS_WIDE, two_to};
use crate::average::block::Changes;
use crate::{Average, Error, Layout, Model, TensorInfo};

/// The mean change of an integer is rounded to this many bits after the point. That takes out the error of fixed
/// point, so that a mean which is halfway is rounded as in a plain average.
const KEPT_OF_INTEGERS: i32 = 20;

#[derive(Debug)]
struct MaskedSum {
    fixed_point: FixedPoint,
    layout: Layout,
    updates: Vec<Model>,
}

pub(super) fn uncancelled() -> Error {
    Error::Invalid("the masks do not cancel, so the updates were not all masked with one roster, or one is missing or false".into())
}

fn says_wide(update: &Model) -> bool {
    let metadata = update.layout().metadata();
    let said = metadata.and_then(|metadata| metadata.get(IS_WIDE));
    said.is_some_and(|said| said == "true")
}

impl Average {
    /// The weighted mean of the models that were trained from `start`, given the masked update of each member of one
    /// roster by a name for errors. It fails if their masks do not cancel.
    ///
    /// Each float is within `n / 2^26` of the plain mean of `n` updates, beside its own rounding, and equal to it on
    /// average. A range above 2^36 makes that `n * range / 2^61`. A value that no update has changed keeps its bytes. Nothing more can be added, and there is no other reducer.
    pub fn of_masked<'a>(
        start: Model,
        updates: impl IntoIterator<Item = (&'a str, Model)>,
        range: f64,
    ) -> Result<Self, Error> {
        let updates: Vec<_> = updates.into_iter().collect();
        // The masks cancel only if all agree on this.
        let wide = updates.iter().filter(|(_, update)| says_wide(update));
        let fixed_point = FixedPoint::new(range)?.wide_if(2 * wide.count() > updates.len());
        let mut sum = MaskedSum {
            fixed_point,
            layout: fixed_point.masked_layout(start.layout(), None)?,
            updates: Vec::new(),
        };
        let mut checks = [0; 16];
        for (name, update) in updates {
            let check = sum.check_value_of(&update).ok_or_else(|| Error::Refused {
                input: name.into(),
                cause: "it is not a masked update of this model with this range".into(),
            })?;
            fixed::add(&mut checks, &check.to_le_bytes(), 1, 8);
            sum.updates.push(update);
        }
        let count = sum.updates.len() as u128;
        if count == 0 || u128::from_le_bytes(checks) != count << 64 | count {
            return Err(uncancelled());
        }
        Ok(Self {
            changes: Some(Arc::new(sum)),
            ..Self::starting_from(start)
        })
    }
}

impl MaskedSum {
    fn check_value_of(&self, update: &Model) -> Option<u128> {
        let mut metadata = update.layout().metadata()?.clone();
        let check = metadata.remove(CHECK)?;
        let fits = update.layout().tensors() == self.layout.tensors()
            && metadata == self.fixed_point.metadata();
        u128::from_str_radix(&check, 16).ok().filter(|_| fits)
    }
}

impl Changes for MaskedSum {
    fn read(
        &self,
        tensor: &TensorInfo,
        first: u64,
        changes: &mut [f64],
        buffers: &mut [Vec<u8>; 2],
    ) -> Result<(), Error> {
        let (Some(format), Some(masked)) = (
            self.fixed_point.format(tensor),
            self.layout.tensor(&tensor.name),
        ) else {
            changes.fill(0.0);
            return Ok(());
        };
        let [sums, values] = buffers;
        sums.clear();
        sums.resize(changes.len() * format.width, 0);
        values.resize(sums.len(), 0);
        for update in &self.updates {
            update.read_at(masked.offset + first * format.width as u64, values)?;
            fixed::add(sums, values, 1, format.width);
        }
        // Each update, and each share of the weight, has been rounded once.
        let count = self.updates.len() as f64;
        let most = format.largest_change * (1.0 + count * f64::EPSILON * 4.0) + self.error(tensor);
        if !fixed::decode(sums, format, most, changes) {
            return Err(uncancelled());
        }
        if format.is_integer {
            let scale = two_to(KEPT_OF_INTEGERS);
            changes
                .iter_mut()
                .for_each(|change| *change = (*change * scale).round_ties_even() / scale);
        }
        Ok(())
    }

    fn error(&self, tensor: &TensorInfo) -> f64 {
        let format = self.fixed_point.format(tensor);
        format.map_or(0.0, |format| self.updates.len() as f64 / format.scale)
    }

    fn models(&self) -> &[Model] {
        &self.updates
    }
}
