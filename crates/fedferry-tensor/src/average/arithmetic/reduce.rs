//! From a whole model to one number.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use multiversion::multiversion;

use super::elementwise::{Values, runs_within};
use super::types::common_layout;
use crate::average::number::{Number, for_dtype, value_width};
use crate::blocks::{BLOCK, for_each_block, pieces};
use crate::{Error, Model};

/// Products are added in this many separate sums, on every processor, so that vector instructions can do it.
const LANES: usize = 8;

impl Model {
    /// The sum of the products of its values with those of `other`, which must have the same names and shapes. It is
    /// added in `f64`, in the same order on every machine.
    pub fn dot(&self, other: &Self) -> Result<f64, Error> {
        sum_of_products(&[self.clone(), other.clone()])
    }

    /// The Euclidean length of all its values together.
    pub fn norm(&self) -> Result<f64, Error> {
        sum_of_products(std::slice::from_ref(self)).map(f64::sqrt)
    }

    /// Whether none of its floats of 16 bits or more is a NaN or an infinity.
    pub fn is_finite(&self) -> Result<bool, Error> {
        let floats = self.select(|tensor| tensor.dtype.is_real() || tensor.dtype.is_complex())?;
        let all_are = AtomicBool::new(true);
        let worker = || {
            let (floats, all_are, mut block) = (&floats, &all_are, Vec::new());
            move |offset, len| {
                block.resize(len, 0);
                floats.read_at(offset, &mut block)?;
                for piece in pieces(floats.layout(), offset, len) {
                    let bytes = &block[(piece.offset - offset) as usize..][..piece.len];
                    let are = for_dtype!(piece.tensor.dtype, are_finite(bytes));
                    all_are.fetch_and(are, Ordering::Relaxed);
                }
                Ok(())
            }
        };
        for_each_block(floats.layout(), worker, |_| Ok(()))?;
        Ok(all_are.into_inner())
    }
}

/// Of two models, or of one with itself.
fn sum_of_products(factors: &[Model]) -> Result<f64, Error> {
    let layout = common_layout(factors)?;
    let sums = vec![OnceLock::new(); layout.data_len().div_ceil(BLOCK) as usize];
    let worker = || {
        let (layout, sums) = (&layout, &sums);
        let mut buffers = <[Values; 2]>::default();
        move |offset, len| {
            let mut sum = 0.0;
            for piece in pieces(layout, offset, len) {
                let width = value_width(piece.tensor.dtype) as u64;
                let first = (piece.offset - piece.tensor.offset) / width;
                for run in runs_within(first..first + piece.len as u64 / width) {
                    for (model, values) in factors.iter().zip(&mut buffers) {
                        values.read(model, &piece.tensor.name, &run)?;
                    }
                    sum += products(&buffers[0].numbers, &buffers[factors.len() - 1].numbers);
                }
            }
            sums[(offset / BLOCK) as usize].get_or_init(|| sum);
            Ok(())
        }
    };
    for_each_block(&layout, worker, |_| Ok(()))?;
    let of_blocks = sums.iter().filter_map(OnceLock::get);
    Ok(of_blocks.fold(0.0, |total, sum| total + sum))
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn products(left: &[f64], right: &[f64]) -> f64 {
    let (left, left_rest) = left.as_chunks::<LANES>();
    let (right, right_rest) = right.as_chunks::<LANES>();
    let mut lanes = [0.0; LANES];
    for (left, right) in left.iter().zip(right) {
        for lane in 0..LANES {
            lanes[lane] += left[lane] * right[lane];
        }
    }
    let rest = left_rest.iter().zip(right_rest).map(|(a, b)| a * b);
    lanes.into_iter().chain(rest).sum()
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn are_finite<const N: usize, T: Number<N>>(bytes: &[u8]) -> bool {
    let values = bytes.as_chunks::<N>().0.iter();
    values.fold(true, |are, value| are & T::read(*value).is_finite())
}
