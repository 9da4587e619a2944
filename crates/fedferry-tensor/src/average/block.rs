//! The average of one block of one tensor.

use std::fmt;
use std::panic::RefUnwindSafe;

use super::change::{Run, Trained};
use super::number::{Bf16, F16, Number};
use super::{Input, kernel, reducer, refuse};
use crate::{Dtype, Error, Model, TensorInfo};

/// Bytes of one tensor that are averaged at a time. With its sums, a block stays in the processor's cache.
pub(super) const BLOCK: u64 = 64 << 10;

/// A mean of changes that is known without the single inputs.
pub(super) trait Changes: fmt::Debug + Send + Sync + RefUnwindSafe {
    /// Writes those of `tensor` from its value `first` on. `buffers` may be used for anything.
    fn read(
        &self,
        tensor: &TensorInfo,
        first: u64,
        changes: &mut [f64],
        buffers: &mut [Vec<u8>; 2],
    ) -> Result<(), Error>;
    /// The most that a change of `tensor` may be off by.
    fn error(&self, tensor: &TensorInfo) -> f64;
    /// Those that it reads.
    fn models(&self) -> &[Model];
}

/// A range of one tensor, in every model that has a say in it.
pub(super) struct Block<'a> {
    pub(super) inputs: &'a [Input],
    pub(super) changes: Option<&'a dyn Changes>,
    pub(super) start: Option<&'a Model>,
    /// What each sum is divided by.
    pub(super) divisor: f64,
    /// How many values are dropped at each end, if they are sorted.
    pub(super) dropped: Option<usize>,
    pub(super) tensor: &'a TensorInfo,
    /// Whether a mean above 0 must stay there.
    pub(super) is_positive: bool,
    pub(super) offset: u64,
}

/// Buffers that every block uses again.
#[derive(Default)]
pub(super) struct Scratch {
    start: Vec<u8>,
    input: Vec<u8>,
    sums: Vec<f64>,
    /// Whether every input so far has the bytes that the output already holds.
    same: Vec<bool>,
    /// If the values are to be sorted: those of each input in turn.
    rows: Vec<f64>,
    for_changes: [Vec<u8>; 2],
    of_other_type: Run,
}

impl Scratch {
    /// Replaces `means` with the latest block's average before it was rounded into `out`.
    #[inline(always)]
    pub(super) fn unrounded<const N: usize, T: Number<N>>(
        &self,
        out: &[u8],
        divisor: f64,
        means: &mut Vec<f64>,
    ) {
        means.resize(self.sums.len(), 0.0);
        kernel::unrounded::<N, T>(out, divisor, &self.sums, &self.same, means);
    }
}

impl Block<'_> {
    pub(super) fn average(&self, out: &mut [u8], scratch: &mut Scratch) -> Result<(), Error> {
        (match self.tensor.dtype {
            Dtype::F32 | Dtype::C64 => Self::average_as::<4, f32>,
            Dtype::F64 => Self::average_as::<8, f64>,
            Dtype::F16 => Self::average_as::<2, F16>,
            Dtype::BF16 => Self::average_as::<2, Bf16>,
            Dtype::I8 => Self::average_as::<1, i8>,
            Dtype::U8 => Self::average_as::<1, u8>,
            Dtype::I16 => Self::average_as::<2, i16>,
            Dtype::U16 => Self::average_as::<2, u16>,
            Dtype::I32 => Self::average_as::<4, i32>,
            Dtype::U32 => Self::average_as::<4, u32>,
            Dtype::I64 => Self::average_as::<8, i64>,
            Dtype::U64 => Self::average_as::<8, u64>,
            Dtype::Bool => Self::average_as::<1, bool>,
            _ => Self::copy_opaque,
        })(self, out, scratch)
    }

    /// Reads this block of `model`, from `skip` bytes in.
    pub(super) fn read(&self, model: &Model, skip: usize, buffer: &mut [u8]) -> Result<(), Error> {
        let tensor = model.layout().known_tensor(&self.tensor.name)?;
        model.read_at(tensor.offset + self.offset + skip as u64, buffer)
    }

    /// `input` with the starting model, if it has this tensor in another float type.
    fn if_of_other_type<'a>(&'a self, input: &'a Input) -> Option<Trained<'a>> {
        let theirs = input.model.layout().tensor(&self.tensor.name)?;
        let trained = Trained {
            start: self.start?,
            result: &input.model,
            is_difference: input.difference,
        };
        (theirs.dtype != self.tensor.dtype).then_some(trained)
    }

    /// Leaves in `out` the first input's bytes, and in `scratch` the sums and where all inputs agree.
    fn add_up<const N: usize, T: Number<N>>(
        &self,
        out: &mut [u8],
        scratch: &mut Scratch,
    ) -> Result<(), Error> {
        let Scratch {
            start,
            input: bytes,
            sums,
            same,
            rows,
            for_changes,
            of_other_type: run,
        } = scratch;
        rows.clear();
        bytes.resize(out.len(), 0);
        // Negative zero changes nothing that is added to it.
        reset(sums, out.len() / N, -0.0);
        reset(same, out.len() / N, true);
        if let (Some(changes), Some(model)) = (self.changes, self.start) {
            self.read(model, 0, out)?;
            changes.read(self.tensor, self.offset / N as u64, sums, for_changes)?;
            kernel::add_start::<N, T>(out, sums, same);
            return Ok(());
        }
        if let Some(model) = self
            .start
            .filter(|_| self.inputs.iter().any(|input| input.difference))
        {
            start.resize(out.len(), 0);
            self.read(model, 0, start)?;
        }
        for (index, input) in self.inputs.iter().enumerate() {
            if let Some(trained) = self.if_of_other_type(input) {
                let first = self.offset / N as u64;
                trained.read(&self.tensor.name, first..first + sums.len() as u64, run)?;
                if index == 0 {
                    out.copy_from_slice(&run.start_bytes);
                }
                let start_and_first = [&run.start_bytes, &*out];
                kernel::add_changes::<N, T>(
                    &run.changes,
                    start_and_first,
                    input.weight,
                    sums,
                    same,
                );
            } else {
                self.read(&input.model, 0, bytes)?;
                if index == 0 {
                    out.copy_from_slice(if input.difference { start } else { bytes });
                }
                if input.difference {
                    kernel::add_difference::<N, T>([bytes, start, out], input.weight, sums, same);
                } else {
                    kernel::add::<N, T>(bytes, out, input.weight, sums, same);
                }
            }
            if self.dropped.is_some() {
                // With a weight of 1, the sum of one input is its values.
                rows.extend_from_slice(sums);
                sums.fill(-0.0);
            }
        }
        if let Some(dropped) = self.dropped {
            reducer::sum_middle(rows, dropped, sums);
        }
        Ok(())
    }

    fn average_as<const N: usize, T: Number<N>>(
        &self,
        out: &mut [u8],
        scratch: &mut Scratch,
    ) -> Result<(), Error> {
        self.add_up::<N, T>(out, scratch)?;
        let are_finite = kernel::divide::<N, T>(out, self.divisor, &scratch.sums, &scratch.same);
        // A plain mean of wider floats is never rounded that coarsely.
        if self.is_positive && (self.changes.is_some() || self.tensor.dtype.is_half()) {
            let error = self.changes.map_or(0.0, |sum| sum.error(self.tensor));
            kernel::keep_positive::<N, T>(out, &scratch.sums, &mut scratch.same, error);
        }
        if are_finite {
            return Ok(());
        }
        // Masks hold infinities, so a block may be full of these: the starting model is read once for them all.
        scratch.start.resize(out.len(), 0);
        self.start
            .map(|model| self.read(model, 0, &mut scratch.start))
            .transpose()?;
        let (values, starts) = (out.as_chunks::<N>().0, scratch.start.as_chunks::<N>().0);
        let is_bad = |at: &usize| match (scratch.same[*at], T::read(values[*at]).is_finite()) {
            (true, finite) => !finite && self.start.is_some() && values[*at] != starts[*at],
            (false, finite) => !finite || !scratch.sums[*at].is_finite(),
        };
        (0..values.len()).find(is_bad).map_or(Ok(()), |at| {
            self.blame_for_non_finite::<N, T>(at, starts[at])
        })
    }

    fn blame_for_non_finite<const N: usize, T: Number<N>>(
        &self,
        at: usize,
        start: [u8; N],
    ) -> Result<(), Error> {
        let (name, index) = (
            &self.tensor.name,
            (self.offset + (at * N) as u64) * 8 / self.tensor.dtype.bits(),
        );
        let masked = self.start.is_some() && !T::read(start).is_finite();
        let mut largest = None;
        for input in self.inputs {
            let mut bytes = [0; N];
            let (value, is_change) = match self.if_of_other_type(input) {
                Some(trained) => {
                    let mut run = Run::default();
                    trained.read(name, index..index + 1, &mut run)?;
                    (run.changes[0], true)
                }
                None => {
                    self.read(&input.model, at * N, &mut bytes)?;
                    (T::read(bytes), input.difference)
                }
            };
            let has_changed = if is_change {
                value != 0.0
            } else {
                bytes != start
            };
            if masked && has_changed {
                let was = T::read(start);
                return Err(refuse(
                    input,
                    format!(
                        "it changed value {index} of {name:?}, which must stay {was}: it is not finite"
                    ),
                ));
            }
            if !masked && !value.is_finite() {
                return Err(refuse(
                    input,
                    format!("value {index} of {name:?} is {value}, which is not finite"),
                ));
            }
            let whole = if is_change {
                T::read(start) + value
            } else {
                value
            };
            let share = (input.weight * whole).abs();
            if largest.is_none_or(|(_, most)| share > most) {
                largest = Some((input, share));
            }
        }
        let cause = format!(
            "the average of value {index} of {name:?} is too large for {}",
            self.tensor.dtype
        );
        Err(self.blame(largest.map(|(input, _)| input), cause))
    }

    fn copy_opaque(&self, out: &mut [u8], scratch: &mut Scratch) -> Result<(), Error> {
        self.add_up::<1, u8>(out, scratch)?;
        if scratch.same.iter().all(|same| *same) {
            return Ok(());
        }
        let TensorInfo { name, dtype, .. } = self.tensor;
        let cause = format!(
            "{name:?} differs between the inputs, and {dtype} values cannot be added; train in a wider dtype"
        );
        Err(self.blame(self.alone_in_changing(out.len())?, cause))
    }

    /// The input whose bytes in this block, of `len` bytes, are not those of the starting model, if it is the only one.
    /// If several have trained the tensor, none of them is at fault.
    fn alone_in_changing(&self, len: usize) -> Result<Option<&Input>, Error> {
        let Some(model) = self.start else {
            return Ok(None);
        };
        let mut start = vec![0; len];
        let mut bytes = vec![0; len];
        self.read(model, 0, &mut start)?;
        let mut changed = Vec::new();
        for input in self.inputs {
            self.read(&input.model, 0, &mut bytes)?;
            let is_changed = if input.difference {
                bytes.iter().any(|byte| *byte != 0)
            } else {
                bytes != start
            };
            if is_changed {
                changed.push(input);
            }
        }
        Ok(changed.pop().filter(|_| changed.is_empty()))
    }

    /// Among models trained from one start, one input is refused so that the others can still be averaged.
    fn blame(&self, input: Option<&Input>, cause: String) -> Error {
        match input {
            Some(input) if self.start.is_some() => refuse(input, cause),
            _ => Error::Invalid(cause),
        }
    }
}

fn reset<T: Clone>(buffer: &mut Vec<T>, len: usize, value: T) {
    buffer.clear();
    buffer.resize(len, value);
}
