//! A message just as NVFlare has it, with a stand-in where each tensor was.

use fedferry_core::{Map, Value};

use super::{Flavor, Params};
use crate::{Error, Model, TensorInfo};

/// The flat name of a tensor in a DXO's meta starts with this key.
pub(super) const META: &str = "fedferry_meta";
const NAME: &str = "fedferry_tensor";
const TYPE: &str = "type";

/// A DXO with its order, its nesting and its other values kept, and its tensors in a model.
///
/// A tensor's stand-in is a map. Its `fedferry_tensor` is the tensor's flat name, which starts with `fedferry_meta/`
/// in the meta. Its `type` is `numpy`, `torch`, `scalar` for one of NumPy's numbers, or nil if a stream brought it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Outlined {
    /// The DXO's data, with stand-ins.
    pub data: Map,
    /// The DXO's meta, with stand-ins.
    pub meta: Map,
    /// The tensors of both.
    pub tensors: Model,
    /// The tensors of the data alone.
    pub params: Params,
}

pub(super) enum Type {
    Tensor(Flavor),
    Scalar,
    Unknown,
}

pub(super) fn stand_in(name: &str, of: Type) -> Value {
    let of = match of {
        Type::Tensor(Flavor::Numpy) => Some("numpy"),
        Type::Tensor(Flavor::Torch) => Some("torch"),
        Type::Scalar => Some("scalar"),
        Type::Unknown => None,
    };
    Map::new().with(NAME, name).with(TYPE, of).into()
}

pub(in crate::net) fn without_meta(tensors: &Model) -> Result<Model, Error> {
    let prefix = format!("{META}/");
    tensors.select(|info| !info.name.starts_with(&prefix))
}

type Fill<'a> = dyn FnMut(&TensorInfo, Flavor) -> Result<Option<Value>, Error> + 'a;

/// `map` with what `make` gives in the place of each stand-in. Where it gives nothing, the entry is left out.
pub(in crate::net) fn fill(map: Map, tensors: &Model, make: &mut Fill<'_>) -> Result<Map, Error> {
    let mut entries = Vec::new();
    for (key, value) in map {
        entries.extend(fill_value(value, tensors, make)?.map(|value| (key, value)));
    }
    Ok(entries.into_iter().collect())
}

fn fill_value(value: Value, tensors: &Model, make: &mut Fill<'_>) -> Result<Option<Value>, Error> {
    match value {
        Value::Map(map) => {
            let Some(name) = map.str(NAME) else {
                return Ok(Some(fill(map, tensors, make)?.into()));
            };
            let lacking = || Error::Invalid(format!("the result lacks the tensor {name:?}"));
            let info = tensors.layout().tensor(name).ok_or_else(lacking)?;
            let is_torch = map.str(TYPE) == Some("torch");
            make(
                info,
                if is_torch {
                    Flavor::Torch
                } else {
                    Flavor::Numpy
                },
            )
        }
        Value::List(items) => {
            let mut filled = Vec::new();
            for item in items {
                let unnamed = || {
                    Error::Invalid("a tensor stream cannot carry tensors that are in a list".into())
                };
                filled.push(fill_value(item, tensors, make)?.ok_or_else(unnamed)?);
            }
            Ok(Some(Value::List(filled)))
        }
        other => Ok(Some(other)),
    }
}
