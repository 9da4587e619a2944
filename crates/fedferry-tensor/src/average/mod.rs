//! Federated averaging, exact and in flat memory.

mod arithmetic;
mod block;
mod change;
mod difference;
mod kernel;
#[cfg(feature = "masks")]
pub mod masks;
mod number;
mod optimizer;
mod positive;
mod prepared;
pub(crate) mod quantize;
mod reducer;
mod step;

use std::collections::BTreeSet;
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::model::Computed;
use crate::parts::is_tied;
use crate::writer::Durability;
use crate::{Error, Growing, Model, ModelWriter, Progress, TensorInfo, mismatch};
use block::{Changes, Scratch};
use prepared::Prepared;
use step::States;

pub use arithmetic::{Operand, Operation};
pub use optimizer::Optimizer;
pub use quantize::{Bits, Quantized, Rounding};
pub use reducer::Reducer;

/// The weighted mean of models, or another [`Reducer`]. The same inputs give the same bytes, in whatever order they were added.
///
/// - Inputs are summed in `f64` in the order of their names, and each mean is rounded once, ties to even, to its
///   tensor's own dtype. That goes for integers and booleans too.
/// - A value that has the same bytes in every input is copied, even an infinity. Given a starting model, a NaN or
///   infinity must be in that as well. Any other is refused.
/// - Given a starting model, an input's floats may be of any type, and count at their full precision. Those of a
///   narrower type count by how far they are from the starting model as that type holds it.
/// - Values of 8 bits or fewer that are floating-point cannot be added, and must be the same in every input.
#[derive(Debug, Default)]
pub struct Average {
    start: Option<Model>,
    inputs: Vec<Input>,
    reducer: Reducer,
    /// In place of inputs: their mean change of the starting model.
    changes: Option<Arc<dyn Changes>>,
    positive: Option<BTreeSet<String>>,
    spare: Option<PathBuf>,
    spare_of_state: Option<PathBuf>,
    on_begin: Option<OnBegin>,
}

struct OnBegin(AssertUnwindSafe<Box<dyn Fn(Growing) + Send + Sync>>);

impl fmt::Debug for OnBegin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("OnBegin")
    }
}

/// What an optimiser's step has written.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Stepped {
    /// The model after the step.
    pub model: Model,
    /// The optimiser's state, for the next step.
    pub state: Model,
}

#[derive(Debug, Clone)]
struct Input {
    name: String,
    model: Model,
    weight: f64,
    difference: bool,
}

fn refuse(input: &Input, cause: String) -> Error {
    Error::Refused {
        input: input.name.clone(),
        cause,
    }
}

impl Average {
    /// An average of models that must all have the same tensors.
    pub fn new() -> Self {
        Self::default()
    }

    /// An average of models that were trained from `start`, and must have its tensors. An input's further tensor is
    /// dropped if it is tied to one of those, which is to say that it has the same values.
    pub fn starting_from(start: Model) -> Self {
        Self {
            start: Some(start),
            ..Self::default()
        }
    }

    /// Adds a model. Errors call it by `name`.
    pub fn add(&mut self, name: &str, model: Model, weight: f64) {
        self.inputs.push(Input {
            name: name.into(),
            model,
            weight,
            difference: false,
        });
    }

    /// Adds the starting model plus `difference`.
    pub fn add_difference(&mut self, name: &str, difference: Model, weight: f64) {
        self.inputs.push(Input {
            name: name.into(),
            model: difference,
            weight,
            difference: true,
        });
    }

    /// Combines the inputs by `reducer`, in place of the weighted mean.
    pub fn set_reducer(&mut self, reducer: Reducer) {
        self.reducer = reducer;
    }

    /// Names the tensors, such as variances, in which a value whose mean is above 0 is never stepped or rounded to 0 or
    /// below. By default they are the [positive tensors](Model::positive_tensors) of the starting model.
    pub fn set_positive(&mut self, names: BTreeSet<String>) {
        self.positive = Some(names);
    }

    /// Has the model written over the file `spare`, as [`ModelWriter::recycle`] does.
    pub fn recycle(&mut self, spare: impl Into<PathBuf>) {
        self.spare = Some(spare.into());
    }

    /// Likewise, an optimiser's state.
    pub fn recycle_state(&mut self, spare: impl Into<PathBuf>) {
        self.spare_of_state = Some(spare.into());
    }

    /// Gives `on_begin` the model when writing it begins, so that its first blocks can be sent while later ones are
    /// made. The inputs may be [`Growing`] too.
    pub fn on_begin(&mut self, on_begin: impl Fn(Growing) + Send + Sync + 'static) {
        self.on_begin = Some(OnBegin(AssertUnwindSafe(Box::new(on_begin))));
    }

    /// The average as a model with no file, whose values are made as they are read. Names, shapes and weights are
    /// checked now, and values then.
    pub fn computed(&self) -> Result<Model, Error> {
        let prepared = Prepared::new(self, false)?;
        Ok(Model::made_by(prepared.layout.clone(), Arc::new(prepared)))
    }

    /// Writes the average, durably, with the metadata of the starting model or else the first input.
    /// `go_on` hears of the progress, and cancels the work by returning false.
    pub fn write(&self, path: &Path, go_on: impl FnMut(Progress) -> bool) -> Result<Model, Error> {
        self.write_blocks(path, Durability::Synced, None, go_on)?
            .finish()
    }

    /// As [`write`](Self::write), without waiting for the disk.
    pub fn write_unsynced(
        &self,
        path: &Path,
        go_on: impl FnMut(Progress) -> bool,
    ) -> Result<Model, Error> {
        self.write_blocks(path, Durability::Unsynced, None, go_on)?
            .finish_unsynced()
    }

    /// As [`write`](Self::write), but what is written to `path` is the starting model after one step of `optimizer`.
    ///
    /// `state` is that of the step before, or `None` for the first. The next is written to `state_path`. It has an `f32`
    /// copy of each 16-bit tensor, in which steps add up that would otherwise round away.
    pub fn write_step(
        &self,
        optimizer: &Optimizer,
        state: Option<&Model>,
        path: &Path,
        state_path: &Path,
        go_on: impl FnMut(Progress) -> bool,
    ) -> Result<Stepped, Error> {
        let start = self
            .start
            .as_ref()
            .ok_or_else(|| Error::Invalid("an optimiser needs a starting model".into()))?;
        let states = States::new(
            optimizer,
            start,
            state,
            state_path,
            self.spare_of_state.as_deref(),
        )?;
        let writer = self.write_blocks(path, Durability::Synced, Some(&states), go_on)?;
        Ok(Stepped {
            state: states.finish()?,
            model: writer.finish()?,
        })
    }

    fn write_blocks(
        &self,
        path: &Path,
        durability: Durability,
        states: Option<&States<'_>>,
        go_on: impl FnMut(Progress) -> bool,
    ) -> Result<ModelWriter, Error> {
        let prepared = Prepared::new(self, states.is_some())?;
        let layout = prepared.layout.clone();
        let mut writer = match &self.spare {
            Some(spare) => ModelWriter::recycle(spare, path, layout)?,
            None => ModelWriter::create(path, layout)?,
        };
        if let Some(OnBegin(AssertUnwindSafe(on_begin))) = &self.on_begin {
            on_begin(writer.grow()?);
        }
        let maker = || {
            let prepared = &prepared;
            let mut scratch = Scratch::default();
            let mut stepper = states.map(States::stepper);
            move |offset: u64, data: &mut [u8]| {
                prepared.make(offset, data, &mut scratch, stepper.as_mut())
            }
        };
        let sync_states = || states.map_or(Ok(()), States::sync_so_far);
        writer.fill(durability, maker, sync_states, go_on)?;
        prepared.check_unchanged()?;
        Ok(writer)
    }

    /// At least one, in the order of their names, and with the weights that count.
    fn checked_inputs(&self) -> Result<Vec<Input>, Error> {
        if self.changes.is_some() {
            return match (&self.inputs[..], self.reducer) {
                ([], Reducer::Mean) => Ok(Vec::new()),
                _ => Err(Error::Invalid(
                    "masked updates give only their own mean".into(),
                )),
            };
        }
        let mut inputs = self.inputs.clone();
        inputs.sort_by(|a, b| a.name.cmp(&b.name));
        if self.reducer != Reducer::Mean {
            inputs.iter_mut().for_each(|input| input.weight = 1.0);
        }
        let first = inputs
            .first()
            .ok_or_else(|| Error::Invalid("there is nothing to average".into()))?;
        inputs
            .iter()
            .try_for_each(|input| self.check(input, first))?;
        Ok(inputs)
    }

    /// Matches names, dtypes and shapes before anything is added.
    fn check(&self, input: &Input, first: &Input) -> Result<(), Error> {
        if !(input.weight.is_finite() && input.weight >= 0.0) {
            return Err(refuse(
                input,
                format!(
                    "its weight must be a number, 0 or more, not {}",
                    input.weight
                ),
            ));
        }
        if input.difference && self.start.is_none() {
            return Err(refuse(
                input,
                "it is a difference, and there is no starting model".into(),
            ));
        }
        let (reference, owner) = self
            .start
            .as_ref()
            .map_or((&first.model, first.name.as_str()), |start| {
                (start, "the starting model")
            });
        let (expected, layout) = (reference.layout(), input.model.layout());
        for want @ TensorInfo { name, .. } in expected.tensors() {
            let cause = match layout.tensor(name) {
                None => format!(
                    "it lacks the tensor {name:?}, which {owner} has {}",
                    mismatch::describe(
                        input.model.without_tied_copies(expected)?.layout(),
                        expected,
                        owner
                    )
                ),
                Some(has) if self.start.is_some() && has.can_follow(want) => continue,
                Some(has) if (&has.shape, has.dtype) == (&want.shape, want.dtype) => continue,
                Some(has) => mismatch::of_tensor(has, want, owner),
            };
            return Err(refuse(input, cause));
        }
        for extra in layout
            .tensors()
            .iter()
            .filter(|tensor| expected.tensor(&tensor.name).is_none())
        {
            if self.start.is_none() {
                return Err(refuse(
                    first,
                    format!(
                        "it lacks the tensor {:?}, which {} has {}",
                        extra.name,
                        input.name,
                        mismatch::describe(expected, layout, &input.name)
                    ),
                ));
            }
            if !is_tied(&input.model, extra, expected)? {
                return Err(refuse(
                    input,
                    format!(
                        "it has the tensor {:?}, which {owner} lacks {}",
                        extra.name,
                        mismatch::describe(layout, expected, owner)
                    ),
                ));
            }
        }
        Ok(())
    }
}
