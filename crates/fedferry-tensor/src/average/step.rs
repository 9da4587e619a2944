//! An optimiser's step on one block, and the file of its state.

use std::path::Path;

use super::block::{Block, Scratch};
use super::kernel;
use super::number::{Bf16, F16, Number, least_positive, widen};
use super::optimizer::Optimizer;
use crate::{Dtype, Error, Layout, Model, ModelWriter, TensorInfo};

/// Each stands before a tensor's name in the state: its two moments, and the `f32` copy of a 16-bit tensor.
const MOMENTUM: &str = "m/";
const VARIANCE: &str = "v/";
const COPY: &str = "x/";

/// The state before a step, and the file of the one after it.
pub(super) struct States<'a> {
    optimizer: &'a Optimizer,
    start: &'a Model,
    earlier: Option<&'a Model>,
    writer: ModelWriter,
}

/// One thread's share of a step.
pub(super) struct Stepper<'a> {
    states: &'a States<'a>,
    bytes: Vec<u8>,
    values: Values,
}

/// One block's numbers. Every block uses the buffers again.
#[derive(Default)]
struct Values {
    start: Vec<f64>,
    means: Vec<f64>,
    momentum: Vec<f64>,
    variance: Vec<f64>,
    /// The model as exactly as it is kept.
    exact: Vec<f64>,
}

/// The dtype in which the moments of a tensor are kept, unless the tensor gets the plain average.
fn moments_dtype(optimizer: &Optimizer, tensor: &TensorInfo) -> Option<Dtype> {
    match tensor.dtype {
        _ if optimizer.leaves_plain(&tensor.name) => None,
        Dtype::F16 | Dtype::BF16 => Some(Dtype::F32),
        Dtype::F32 | Dtype::F64 | Dtype::C64 => Some(tensor.dtype),
        _ => None,
    }
}

fn state_layout(optimizer: &Optimizer, model: &Layout) -> Result<Layout, Error> {
    let mut described = Vec::new();
    for tensor in model.tensors() {
        let mut add = |part: &str, dtype| {
            let name = format!("{part}{}", tensor.name);
            described.push((name, dtype, tensor.shape.clone()))
        };
        if let Some(dtype) = moments_dtype(optimizer, tensor) {
            add(MOMENTUM, dtype);
            if optimizer.keeps_variance() {
                add(VARIANCE, dtype);
            }
        }
        if optimizer.keeps_copy_of(tensor) {
            add(COPY, Dtype::F32);
        }
    }
    Layout::new(described, None)
}

/// Whether a step that makes the state `next` can go on from `earlier`. A copy that is missing starts from the model.
fn can_go_on(earlier: &Layout, next: &Layout) -> bool {
    let is_copy = |tensor: &TensorInfo| tensor.name.starts_with(COPY);
    let is_within = |these: &Layout, those: &Layout| {
        these.tensors().iter().all(|ours| {
            those.tensor(&ours.name).map_or(is_copy(ours), |theirs| {
                (theirs.dtype, &theirs.shape) == (ours.dtype, &ours.shape)
            })
        })
    };
    is_within(earlier, next) && is_within(next, earlier)
}

impl Optimizer {
    /// Whether its state has a more exact copy of `tensor`. What the model lacks of that then shows in every later step,
    /// so the error of [`Quantized`](crate::Quantized) must not be carried for it as well.
    pub fn keeps_copy_of(&self, tensor: &TensorInfo) -> bool {
        tensor.dtype.is_half()
    }

    /// The [plain](Self::plain) one, if `model` has a tensor that needs it.
    pub fn plain_if_needed(model: &Layout) -> Option<Self> {
        let plain = Self::plain();
        let mut tensors = model.tensors().iter();
        let is_needed = tensors.any(|tensor| plain.keeps_copy_of(tensor));
        is_needed.then_some(plain)
    }
}

impl<'a> States<'a> {
    /// Goes on from the `earlier` state, and writes the next to `path`, over the file `spare` if there is one.
    pub(super) fn new(
        optimizer: &'a Optimizer,
        start: &'a Model,
        earlier: Option<&'a Model>,
        path: &Path,
        spare: Option<&Path>,
    ) -> Result<Self, Error> {
        optimizer.check()?;
        let layout = state_layout(optimizer, start.layout())?;
        if earlier.is_some_and(|earlier| !can_go_on(earlier.layout(), &layout)) {
            return Err(Error::Invalid(
                "the optimiser's state is that of another model or optimiser".into(),
            ));
        }
        Ok(Self {
            optimizer,
            start,
            earlier,
            writer: match spare {
                Some(spare) => ModelWriter::recycle(spare, path, layout)?,
                None => ModelWriter::create(path, layout)?,
            },
        })
    }

    pub(super) fn stepper(&self) -> Stepper<'_> {
        Stepper {
            states: self,
            bytes: Vec::new(),
            values: Values::default(),
        }
    }

    /// So that the disk works beside the processor, and not after it.
    pub(super) fn sync_so_far(&self) -> Result<(), Error> {
        self.writer.sync_so_far()
    }

    /// Returns the new state, once it is durable. Every block must have been stepped.
    pub(super) fn finish(mut self) -> Result<Model, Error> {
        self.earlier.map(Model::check_unchanged).transpose()?;
        self.writer.set_whole();
        self.writer.finish()
    }
}

impl Stepper<'_> {
    /// Replaces the plain average of `block`, which is in `out` and `scratch`, with the stepped model.
    pub(super) fn step(
        &mut self,
        block: &Block<'_>,
        scratch: &Scratch,
        out: &mut [u8],
    ) -> Result<(), Error> {
        let moments = moments_dtype(self.states.optimizer, block.tensor);
        let step_as = match (block.tensor.dtype, moments) {
            (Dtype::F16, _) => Self::step_as::<2, F16, 4, f32>,
            (Dtype::BF16, _) => Self::step_as::<2, Bf16, 4, f32>,
            (_, None) => return Ok(()),
            (_, Some(Dtype::F64)) => Self::step_as::<8, f64, 8, f64>,
            _ => Self::step_as::<4, f32, 4, f32>,
        };
        step_as(self, block, scratch, out)
    }

    /// `T` is the type of the model's values, and `S` that of the state's.
    fn step_as<const N: usize, T: Number<N>, const M: usize, S: Number<M>>(
        &mut self,
        block: &Block<'_>,
        scratch: &Scratch,
        out: &mut [u8],
    ) -> Result<(), Error> {
        let name = &block.tensor.name;
        let optimizer = self.states.optimizer;
        let is_plain = optimizer.leaves_plain(name);
        let mut values = std::mem::take(&mut self.values);
        self.bytes.resize(out.len(), 0);
        block.read(self.states.start, 0, &mut self.bytes)?;
        widen::<N, T>(&self.bytes, &mut values.start);
        scratch.unrounded::<N, T>(out, block.divisor, &mut values.means);

        values.exact.clone_from(&values.start);
        for moment in [&mut values.momentum, &mut values.variance] {
            moment.clear();
            moment.resize(if is_plain { 0 } else { values.start.len() }, 0.0);
        }
        let skip = block.offset / N as u64 * M as u64;
        for (part, values) in values.parts() {
            self.read_state::<M, S>(&format!("{part}{name}"), skip, values)?;
        }

        let floor = if block.is_positive {
            T::read(least_positive())
        } else {
            f64::NEG_INFINITY
        };
        if is_plain {
            kernel::carry::<N, T>(&values.start, &values.means, floor, &mut values.exact, out);
        } else if !values.step::<N, T, M, S>(optimizer, floor, out) {
            return Err(too_large(block.tensor));
        }

        for (part, values) in values.parts() {
            self.write_state::<M, S>(&format!("{part}{name}"), skip, values)?;
        }
        self.values = values;
        Ok(())
    }

    /// Leaves `values` as they are if there is no such tensor yet.
    fn read_state<const M: usize, S: Number<M>>(
        &mut self,
        name: &str,
        skip: u64,
        values: &mut Vec<f64>,
    ) -> Result<(), Error> {
        if let Some(state) = self.states.earlier
            && let Some(tensor) = state.layout().tensor(name)
        {
            self.bytes.resize(values.len() * M, 0);
            state.read_at(tensor.offset + skip, &mut self.bytes)?;
            widen::<M, S>(&self.bytes, values);
        }
        Ok(())
    }

    /// Does nothing if the state keeps no such tensor.
    fn write_state<const M: usize, S: Number<M>>(
        &mut self,
        name: &str,
        skip: u64,
        values: &[f64],
    ) -> Result<(), Error> {
        let Some(tensor) = self.states.writer.layout.tensor(name) else {
            return Ok(());
        };
        self.bytes.resize(values.len() * M, 0);
        for (bytes, value) in self.bytes.as_chunks_mut::<M>().0.iter_mut().zip(values) {
            *bytes = S::write(*value);
        }
        self.states
            .writer
            .write_scattered(tensor.offset + skip, &self.bytes)
    }
}

impl Values {
    /// Steps each value, and says whether all still fit their types. One that would fall from above `floor` to below
    /// keeps the plain mean, which `out` has.
    fn step<const N: usize, T: Number<N>, const M: usize, S: Number<M>>(
        &mut self,
        optimizer: &Optimizer,
        floor: f64,
        out: &mut [u8],
    ) -> bool {
        for (place, out) in out.as_chunks_mut::<N>().0.iter_mut().enumerate() {
            let start = self.start[place];
            // Averaging has checked that an infinite mask is unchanged, and has copied it.
            if !start.is_finite() {
                continue;
            }
            let mean = self.means[place];
            let momentum = &mut self.momentum[place];
            let variance = &mut self.variance[place];
            let exact = &mut self.exact[place];
            *exact += optimizer.step(mean - start, momentum, variance);
            if *exact <= floor && mean > 0.0 {
                *exact = mean;
            } else {
                *out = T::write(*exact);
            }
            if !(exact.abs() <= T::LARGEST
                && momentum.abs() <= S::LARGEST
                && *variance <= S::LARGEST)
            {
                return false;
            }
        }
        true
    }

    fn parts(&mut self) -> [(&'static str, &mut Vec<f64>); 3] {
        [
            (MOMENTUM, &mut self.momentum),
            (VARIANCE, &mut self.variance),
            (COPY, &mut self.exact),
        ]
    }
}

fn too_large(tensor: &TensorInfo) -> Error {
    Error::Invalid(format!(
        "the optimiser's step for {:?} is too large for {}; lower the learning rate of the optimiser or of the trainers",
        tensor.name, tensor.dtype
    ))
}
