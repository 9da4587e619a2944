//! A model each of whose values follows from the values at the same place in its operands.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use multiversion::multiversion;

use super::Operation;
use crate::average::change::{RUN, is_stale, read_values};
use crate::average::number::{Number, for_dtype, value_width, widen};
use crate::blocks::fill_by_values;
use crate::model::Computed;
use crate::{Dtype, Error, Layout, Model, TensorInfo};

/// From here on, an `f64` cannot tell every integer from the next.
const INEXACT: f64 = (1u64 << 53) as f64;

#[derive(Debug)]
pub(super) enum Rule {
    Conversion,
    SquareRoot,
    Pair(Operation),
    NumberBefore(f64, Operation),
    NumberAfter(Operation, f64),
    /// With a weight for each operand.
    Sum(Vec<f64>),
    /// Of a trained model, the exact one that it came from, and that one as it was rounded.
    Remainder,
}

impl Rule {
    /// Each operand must have the tensors of `layout`.
    pub(super) fn apply(self, layout: Layout, operands: Vec<Model>) -> Model {
        let computed = Elementwise {
            rule: self,
            layout: layout.clone(),
            operands,
        };
        Model::made_by(layout, Arc::new(computed))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Conversion => f.write_str("a change of type"),
            Self::SquareRoot => f.write_str("a square root"),
            Self::Sum(_) | Self::Remainder => f.write_str("a sum"),
            Self::Pair(operation)
            | Self::NumberBefore(_, operation)
            | Self::NumberAfter(operation, _) => operation.fmt(f),
        }
    }
}

pub(super) fn zeros(layout: Layout) -> Model {
    #[derive(Debug)]
    struct Zeros;

    impl Computed for Zeros {
        fn fill(&self, _: u64, buffer: &mut [u8]) -> Result<(), Error> {
            buffer.fill(0);
            Ok(())
        }
    }
    Model::made_by(layout, Arc::new(Zeros))
}

/// Some values of one tensor of one model. Each read uses the buffers again.
#[derive(Default)]
pub(super) struct Values {
    bytes: Vec<u8>,
    pub(super) numbers: Vec<f64>,
}

impl Values {
    pub(super) fn read(
        &mut self,
        model: &Model,
        name: &str,
        run: &Range<u64>,
    ) -> Result<(), Error> {
        let dtype = read_values(model, name, run, &mut self.bytes)?;
        for_dtype!(dtype, widen(&self.bytes, &mut self.numbers));
        let may_be_inexact = matches!(dtype, Dtype::I64 | Dtype::U64);
        if may_be_inexact && self.numbers.iter().any(|number| number.abs() >= INEXACT) {
            return Err(Error::Invalid(format!(
                "{name:?} has an integer of 2^53 or more, which arithmetic would round; select the other tensors"
            )));
        }
        Ok(())
    }
}

/// `values`, a run at a time.
pub(super) fn runs_within(values: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let end = values.end;
    let firsts = values.step_by(RUN as usize);
    firsts.map(move |first| first..end.min(first + RUN))
}

#[derive(Debug)]
struct Elementwise {
    rule: Rule,
    layout: Layout,
    operands: Vec<Model>,
}

impl Computed for Elementwise {
    fn fill(&self, position: u64, buffer: &mut [u8]) -> Result<(), Error> {
        let mut buffers = <[Values; 3]>::default();
        fill_by_values(&self.layout, position, buffer, |tensor, offset, out| {
            let width = value_width(tensor.dtype);
            let first = offset / width as u64;
            let runs = runs_within(first..first + (out.len() / width) as u64);
            for (run, out) in runs.zip(out.chunks_mut(RUN as usize * width)) {
                self.work_out(&tensor.name, &run, &mut buffers)?;
                let results = &buffers[0].numbers;
                let all_fit = for_dtype!(tensor.dtype, narrow(results, out));
                if !all_fit || !tensor.dtype.is_real() {
                    self.check(tensor, &run, results, out)?;
                }
            }
            Ok(())
        })
    }

    fn check_unchanged(&self) -> Result<(), Error> {
        self.operands.iter().try_for_each(Model::check_unchanged)
    }
}

impl Elementwise {
    /// Leaves the results in the first of `buffers`.
    fn work_out(
        &self,
        name: &str,
        run: &Range<u64>,
        buffers: &mut [Values; 3],
    ) -> Result<(), Error> {
        if let Rule::Sum(weights) = &self.rule {
            let [sums, term, _] = buffers;
            sums.numbers.clear();
            // Negative zero changes nothing that is added to it.
            sums.numbers.resize((run.end - run.start) as usize, -0.0);
            for (operand, weight) in self.operands.iter().zip(weights) {
                term.read(operand, name, run)?;
                add_weighted(&mut sums.numbers, &term.numbers, *weight);
            }
            return Ok(());
        }
        for (operand, values) in self.operands.iter().zip(buffers.iter_mut()) {
            values.read(operand, name, run)?;
        }
        let [first, second, third] = buffers.each_mut().map(|values| &mut values.numbers);
        match self.rule {
            Rule::Conversion | Rule::Sum(_) => {}
            Rule::SquareRoot => first.iter_mut().for_each(|value| *value = value.sqrt()),
            Rule::Pair(operation) => operate(first, operation, second),
            Rule::NumberAfter(operation, number) => {
                second.resize(first.len(), number);
                operate(first, operation, second);
            }
            Rule::NumberBefore(number, operation) => {
                second.clear();
                second.resize(first.len(), number);
                std::mem::swap(first, second);
                operate(first, operation, second);
            }
            Rule::Remainder => add_remainder(first, second, third),
        }
        Ok(())
    }

    /// Fails unless `out` holds each of the `results`, or that is not finite only because an operand is not.
    fn check(
        &self,
        tensor: &TensorInfo,
        run: &Range<u64>,
        results: &[f64],
        out: &[u8],
    ) -> Result<(), Error> {
        let TensorInfo { name, dtype, .. } = tensor;
        let mut written = Vec::new();
        for_dtype!(dtype, widen(out, &mut written));
        let mut is_wrong: Vec<_> = if dtype.is_real() {
            written.iter().map(|value| !value.is_finite()).collect()
        } else {
            let is_held = |(result, written): (&f64, &f64)| (result - written).abs() <= 0.5;
            results
                .iter()
                .zip(&written)
                .map(|it| !is_held(it))
                .collect()
        };
        let mut operand = Values::default();
        for model in self.operands.iter().filter(|_| dtype.is_real()) {
            operand.read(model, name, run)?;
            for (place, value) in operand.numbers.iter().enumerate() {
                let explains = value.is_nan() || (value.is_infinite() && !results[place].is_nan());
                is_wrong[place] &= !explains;
            }
        }
        let Some(place) = is_wrong.iter().position(|is_wrong| *is_wrong) else {
            return Ok(());
        };
        let result = results[place];
        let fault = if result.is_finite() {
            format!("{dtype} cannot hold")
        } else {
            "is not finite".into()
        };
        Err(Error::Invalid(format!(
            "{} gives {result:?} as value {} of {name:?}, which {fault}",
            self.rule,
            run.start + place as u64
        )))
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn operate(left: &mut [f64], operation: Operation, right: &[f64]) {
    let pairs = left.iter_mut().zip(right);
    match operation {
        Operation::Add => pairs.for_each(|(left, right)| *left += right),
        Operation::Multiply => pairs.for_each(|(left, right)| *left *= right),
        Operation::Divide => pairs.for_each(|(left, right)| *left /= right),
        Operation::Subtract => pairs.for_each(|(left, right)| {
            *left = if *left == *right { 0.0 } else { *left - right };
        }),
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn add_weighted(sums: &mut [f64], values: &[f64], weight: f64) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += weight * value;
    }
}

fn add_remainder(trained: &mut [f64], exact: &[f64], rounded: &[f64]) {
    for (value, (exact, rounded)) in trained.iter_mut().zip(exact.iter().zip(rounded)) {
        let left_out = exact - rounded;
        if left_out.is_finite() && !is_stale(left_out, *rounded, *value) {
            *value += left_out;
        }
    }
}

/// Writes `values` in the type `T`, and says whether all are surely finite there.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn narrow<const N: usize, T: Number<N>>(values: &[f64], out: &mut [u8]) -> bool {
    let mut all_fit = true;
    for (out, value) in out.as_chunks_mut::<N>().0.iter_mut().zip(values) {
        *out = T::write(*value);
        all_fit &= value.abs() <= T::LARGEST;
    }
    all_fit
}
