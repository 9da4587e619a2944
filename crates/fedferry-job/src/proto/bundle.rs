//! Under secure aggregation, all the models of a workflow's result travel as one, under one set of masks.
//!
//! A tensor of the main model is named `model//NAME` there, and is a change to that which was sent. Any other is named
//! `OUTPUT/DTYPE/NAME`, and is a change to zeros. The masks hide its type, which is why its name has that.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use fedferry_core::{Map, Value};
use fedferry_tensor::{Dtype, Layout, Model, TensorInfo};

use super::task::MODEL;
use super::texts;

const STEP: &str = "step";
const UNWEIGHTED: &str = "unweighted";

/// Among the values for the site, in a workflow's masked task.
#[derive(Clone)]
pub struct BundleTerms {
    /// How many steps the workflow has asked for before. Several may have one round.
    pub step: u64,
    /// The outputs in whose mean all sites count alike.
    pub unweighted: BTreeSet<String>,
}

impl BundleTerms {
    pub fn add_to(&self, values: &mut Map) {
        values.insert(STEP, self.step);
        values.insert(UNWEIGHTED, Value::from_iter(&self.unweighted));
    }

    pub fn read(values: &Map) -> Option<Self> {
        Some(Self {
            step: values.u64(STEP)?,
            unweighted: texts(values.list(UNWEIGHTED)).into_iter().collect(),
        })
    }
}

/// The name in a bundle of the main model's tensor `name`.
pub fn name_of_trained(name: &str) -> String {
    format!("{MODEL}//{name}")
}

/// The main model under its names in a bundle.
pub fn of_trained(model: &Model) -> Result<Model> {
    Ok(model.renamed(|tensor| Some(name_of_trained(&tensor.name)))?)
}

/// Any other `output` likewise, as floats.
pub fn of_output(output: &str, model: Model) -> Result<Model> {
    let promoted = Model::promoted(&[model])?.remove(0);
    Ok(promoted.renamed(|tensor| Some(format!("{output}/{}/{}", tensor.dtype, tensor.name)))?)
}

/// The parts of a tensor's name in a bundle.
pub struct Name<'a> {
    pub output: &'a str,
    /// It is empty for a change to the main model.
    dtype: &'a str,
    tensor: &'a str,
}

impl<'a> Name<'a> {
    pub fn of(tensor: &'a TensorInfo) -> Option<Self> {
        let (output, rest) = tensor.name.split_once('/')?;
        let (dtype, tensor) = rest.split_once('/')?;
        Some(Self {
            output,
            dtype,
            tensor,
        })
    }
}

/// What a bundle with the names and shapes of `layout` is a change to, if its task has brought the model `sent`.
pub fn start_of(layout: &Layout, sent: &Model) -> Result<Model> {
    let mut zeros = Vec::new();
    let mut has_trained = false;
    for tensor in layout.tensors() {
        let unknown = || format!("the tensor {:?} belongs to no output", tensor.name);
        let name = Name::of(tensor).with_context(unknown)?;
        if name.dtype.is_empty() {
            has_trained = true;
        } else {
            let dtype = Dtype::from_name(name.dtype).with_context(unknown)?;
            zeros.push((tensor.name.clone(), dtype, tensor.shape.clone()));
        }
    }
    let trained = of_trained(&sent.select(|_| has_trained)?)?;
    Ok(trained.overlay(&Model::zeros(Layout::new(zeros, None)?))?)
}

/// The tensors of one `output`, under their own names.
pub fn part(bundle: &Model, output: &str) -> Result<Model, fedferry_tensor::Error> {
    bundle.renamed(|tensor| {
        let name = Name::of(tensor).filter(|name| name.output == output)?;
        Some(name.tensor.into())
    })
}
