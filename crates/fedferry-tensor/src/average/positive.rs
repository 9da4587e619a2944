//! Tensors such as variances, which a model breaks on if they are not above 0.

use std::collections::BTreeSet;

use super::change::{read_values, runs_of};
use super::number::{for_dtype, widen};
use crate::{Error, Model, TensorInfo};

impl Model {
    /// The names of its float tensors whose values are all above 0.
    pub fn positive_tensors(&self) -> Result<BTreeSet<String>, Error> {
        let mut names = BTreeSet::new();
        for tensor in self.layout().tensors() {
            if tensor.dtype.is_real() && tensor.bytes > 0 && is_positive(self, tensor)? {
                names.insert(tensor.name.clone());
            }
        }
        Ok(names)
    }
}

fn is_positive(model: &Model, tensor: &TensorInfo) -> Result<bool, Error> {
    let mut bytes = Vec::new();
    let mut values = Vec::new();
    for run in runs_of(tensor) {
        read_values(model, &tensor.name, &run, &mut bytes)?;
        for_dtype!(tensor.dtype, widen(&bytes, &mut values));
        if !values.iter().all(|value| *value > 0.0) {
            return Ok(false);
        }
    }
    Ok(true)
}
