//! A 16-bit model in `f32`, in which small changes can be added to it.

use std::sync::Arc;

use super::change::read_values;
use super::number::{for_dtype, widen};
use crate::model::Computed;
use crate::{Dtype, Error, Layout, Model};

const WIDTH: u64 = 4;

#[derive(Debug)]
struct WidenedTensor {
    model: Model,
    name: String,
}

impl Model {
    /// The same values, with each `f16` and `bf16` tensor as `f32`. Those are converted as they are read.
    pub fn widened(&self) -> Result<Self, Error> {
        let tensors = self.layout().tensors().iter();
        let halves = tensors.filter(|tensor| tensor.dtype.is_half());
        let described = halves.map(|half| (half.name.clone(), Dtype::F32, half.shape.clone()));
        let widened = Self::computed(Layout::new(described, None)?, |tensor| {
            Ok(Arc::new(WidenedTensor {
                model: self.clone(),
                name: tensor.name.clone(),
            }))
        })?;
        self.overlay(&widened)
    }
}

impl Computed for WidenedTensor {
    fn fill(&self, position: u64, buffer: &mut [u8]) -> Result<(), Error> {
        let run = position / WIDTH..(position + buffer.len() as u64).div_ceil(WIDTH);
        let mut bytes = Vec::new();
        let mut values = Vec::new();
        let dtype = read_values(&self.model, &self.name, &run, &mut bytes)?;
        for_dtype!(dtype, widen(&bytes, &mut values));
        let as_f32 = values.iter().map(|value| (*value as f32).to_le_bytes());
        let wide: Vec<_> = as_f32.collect();
        let skipped = (position % WIDTH) as usize;
        buffer.copy_from_slice(&wide.as_flattened()[skipped..][..buffer.len()]);
        Ok(())
    }
}
