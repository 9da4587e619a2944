//! Gathering a model's tensors from a message, its downloads and its tensor stream.

use std::collections::HashMap;

use fedferry_core::{Dxo, Map, Shareable, Value};

use super::form::Group;
use super::item::{self, Stored};
use super::outline::{self, META, Outlined, Type};
use super::{Flavor, Form, Params, Spool};
use crate::layout::MAX_HEADER;
use crate::{Dtype, Error, Model, TensorInfo};

const MAX_NESTED_MAPS: usize = 16_384;

/// A model that is being gathered.
#[derive(Default)]
pub(in crate::net) struct Found {
    form: Form,
    /// By flat name.
    pub(in crate::net) tensors: HashMap<String, Stored>,
    /// The flat names of the tensors that have a stand-in, and so no place in the form.
    outlined: Vec<String>,
    nested_maps: usize,
    name_bytes: usize,
}

/// A DXO's data and meta, with stand-ins. Data whose tensors came by stream is outlined once those are known.
pub(in crate::net) struct Outline {
    data: Option<Map>,
    meta: Map,
}

/// The tensors of a message, by flat name, that have yet to be stored.
#[derive(Default)]
pub(in crate::net) struct Wanted(Vec<(String, Origin)>);

enum Origin {
    Reference(Flavor, String),
    Inline(Flavor, Value),
    Scalar(Dtype, Vec<u8>),
}

impl Wanted {
    /// The flat names behind each id. A tensor that is there twice has one id.
    pub(in crate::net) fn references(&self, of: Flavor) -> HashMap<String, Vec<String>> {
        let mut names = HashMap::<_, Vec<_>>::new();
        for (name, origin) in &self.0 {
            if let Origin::Reference(flavor, id) = origin
                && *flavor == of
            {
                names.entry(id.clone()).or_default().push(name.clone());
            }
        }
        names
    }
}

impl Found {
    /// Goes on from a model that came by stream.
    pub(in crate::net) fn after(model: &Model, form: Form) -> Self {
        let stored = |info: &TensorInfo| (info.name.clone(), (model.clone(), info.name.clone()));
        Self {
            form,
            tensors: model.layout().tensors().iter().map(stored).collect(),
            ..Self::default()
        }
    }

    /// Adds the tensors of one chunk of a stream.
    pub(in crate::net) fn add_streamed(
        &mut self,
        parents: &[Value],
        chunk: &Model,
    ) -> Result<(), Error> {
        let mut group = self.group(parents)?;
        for TensorInfo { name: key, .. } in chunk.layout().tensors() {
            let name = self.flat_name(parents, &key.into())?;
            if self
                .tensors
                .insert(name.clone(), (chunk.clone(), key.clone()))
                .is_some()
            {
                return Err(Error::Damaged(format!("the tensor {name:?} came twice")));
            }
            group.tensors.push((key.into(), name, None));
        }
        self.form.groups.push(group);
        self.form.streamed = true;
        Ok(())
    }

    /// Notes what a message's DXO holds, and returns those of its tensors that are not here yet.
    pub(in crate::net) fn describe(&mut self, shareable: Shareable) -> Result<Wanted, Error> {
        let mut wanted = Wanted::default();
        let Dxo { data, meta, .. } = dxo_of(shareable)?;
        refuse_tensors(&meta)?;
        self.walk(&mut Vec::new(), data, &mut wanted)?;
        Ok(wanted)
    }

    /// As [`describe`](Self::describe), for a message that is to be kept as it is.
    pub(in crate::net) fn outline(
        &mut self,
        shareable: Shareable,
    ) -> Result<(Outline, Wanted), Error> {
        let mut wanted = Wanted::default();
        let Dxo { data, meta, .. } = dxo_of(shareable)?;
        let data = if self.form.streamed {
            self.walk(&mut Vec::new(), data, &mut wanted)?;
            None
        } else {
            Some(self.outline_map(&mut Vec::new(), data, &mut wanted)?)
        };
        let meta = self.outline_map(&mut vec![META.into()], meta, &mut wanted)?;
        Ok((Outline { data, meta }, wanted))
    }

    fn outline_map(
        &mut self,
        parents: &mut Vec<Value>,
        map: Map,
        wanted: &mut Wanted,
    ) -> Result<Map, Error> {
        let entries = map.into_iter().map(|(key, value)| {
            let value = self.outline_value(parents, &key, value, wanted)?;
            Ok((key, value))
        });
        entries.collect()
    }

    fn outline_value(
        &mut self,
        parents: &mut Vec<Value>,
        key: &Value,
        value: Value,
        wanted: &mut Wanted,
    ) -> Result<Value, Error> {
        if let Some(origin) = origin(&value) {
            let name = self.flat_name(parents, key)?;
            let of = match &origin {
                Origin::Reference(flavor, _) | Origin::Inline(flavor, _) => Type::Tensor(*flavor),
                Origin::Scalar(..) => Type::Scalar,
            };
            let stand_in = outline::stand_in(&name, of);
            self.outlined.push(name.clone());
            wanted.0.push((name, origin));
            return Ok(stand_in);
        }
        if !holds_tensor(&value) {
            return Ok(value);
        }
        let name = self.flat_name(parents, key)?;
        parents.push(key.clone());
        // A map first, since an `OrderedDict` travels as a list of pairs.
        let outlined = if let Some(map) = value.clone().into_map() {
            self.outline_map(parents, map, wanted)?.into()
        } else {
            let unknown = || {
                Error::Invalid(format!(
                    "the tensors under {name:?} are in neither a map nor a list"
                ))
            };
            let items = value.as_list().ok_or_else(unknown)?.iter().enumerate();
            items
                .map(|(index, item)| {
                    self.outline_value(parents, &index.into(), item.clone(), wanted)
                })
                .collect::<Result<_, _>>()?
        };
        parents.pop();
        Ok(outlined)
    }

    fn walk(
        &mut self,
        parents: &mut Vec<Value>,
        map: Map,
        wanted: &mut Wanted,
    ) -> Result<(), Error> {
        let mut group = self.group(parents)?;
        for (key, value) in map {
            let name = self.flat_name(parents, &key)?;
            if let Some(origin) = origin(&value) {
                if !self.tensors.contains_key(&name) {
                    let flavor = value
                        .as_object()
                        .and_then(|object| Flavor::of(&object.class));
                    group.tensors.push((key, name.clone(), flavor));
                    wanted.0.push((name, origin));
                }
            } else if !holds_tensor(&value) {
                group.others.push((key, value));
            } else {
                let unnamed = || {
                    Error::Invalid(format!(
                        "the tensors under {name:?} are not in a map, so they have no names"
                    ))
                };
                parents.push(key);
                self.walk(parents, value.into_map().ok_or_else(unnamed)?, wanted)?;
                parents.pop();
            }
        }
        self.form.groups.push(group);
        Ok(())
    }

    fn group(&mut self, parents: &[Value]) -> Result<Group, Error> {
        self.nested_maps += usize::from(!parents.is_empty());
        if self.nested_maps > MAX_NESTED_MAPS {
            return Err(Error::Invalid(format!(
                "the model is past the limit of {MAX_NESTED_MAPS} nested maps"
            )));
        }
        Ok(Group {
            parents: parents.into(),
            ..Group::default()
        })
    }

    fn flat_name(&mut self, parents: &[Value], key: &Value) -> Result<String, Error> {
        let name = parents
            .iter()
            .chain([key])
            .map(Value::to_key)
            .collect::<Vec<_>>()
            .join("/");
        self.name_bytes += name.len() + 1;
        if self.name_bytes as u64 > MAX_HEADER {
            return Err(Error::Invalid(format!(
                "the model's names are past the limit of {MAX_HEADER} bytes"
            )));
        }
        Ok(name)
    }

    /// Adds what came in the message itself, whose bytes are in `spool`.
    pub(in crate::net) fn finish(
        mut self,
        wanted: Wanted,
        spool: &mut Spool,
    ) -> Result<Params, Error> {
        for (name, origin) in wanted.0 {
            let stored = match origin {
                Origin::Reference(..) => continue,
                Origin::Inline(flavor, bytes) => item::read_inline(spool, flavor, &bytes),
                Origin::Scalar(dtype, bytes) => spool
                    .append(&bytes)
                    .and_then(|position| item::bare(spool, position, dtype, Vec::new())),
            };
            let stored = stored.map_err(|error| {
                Error::Invalid(format!("cannot use the tensor {name:?}: {error}"))
            })?;
            self.tensors.insert(name, stored);
        }
        let names = self
            .form
            .groups
            .iter()
            .flat_map(|group| &group.tensors)
            .map(|(_, name, _)| name.as_str())
            .chain(self.outlined.iter().map(String::as_str));
        let tensors = names.map(|name| {
            let found = self
                .tensors
                .get(name)
                .and_then(|(file, key)| Some((name, file, file.layout().tensor(key)?)));
            found.ok_or_else(|| Error::Damaged(format!("the tensor {name:?} never came")))
        });
        Ok(Params {
            model: Model::gather(tensors.collect::<Result<Vec<_>, _>>()?, None)?,
            form: self.form,
        })
    }
}

impl Outline {
    /// `gathered` has all of its tensors.
    pub(in crate::net) fn with_tensors(self, gathered: Params) -> Result<Outlined, Error> {
        let Params {
            model: tensors,
            form,
        } = gathered;
        let model = outline::without_meta(&tensors)?;
        let data = match self.data {
            Some(data) => data,
            None => form.nest(model.layout(), true, |info, flavor| {
                Ok(Some(outline::stand_in(
                    &info.name,
                    flavor.map_or(Type::Unknown, Type::Tensor),
                )))
            })?,
        };
        Ok(Outlined {
            data,
            meta: self.meta,
            tensors,
            params: Params { model, form },
        })
    }
}

/// A task such as `submit_model` has none, which counts as an empty one.
fn dxo_of(mut shareable: Shareable) -> Result<Dxo, Error> {
    let dxo = shareable
        .fields
        .remove("DXO")
        .map(Dxo::try_from)
        .transpose()
        .map_err(fedferry_net::Error::from)?;
    refuse_tensors(&shareable.headers)?;
    refuse_tensors(&shareable.fields)?;
    Ok(dxo.unwrap_or_else(|| Dxo::new("", Map::new())))
}

fn refuse_tensors(beside: &Map) -> Result<(), Error> {
    match beside.iter().find(|(_, value)| holds_tensor(value)) {
        Some((key, _)) => Err(Error::Invalid(format!(
            "it has tensors beside its model, under {:?}",
            key.to_key()
        ))),
        None => Ok(()),
    }
}

/// Where the bytes of `value` are, if it is a tensor. NumPy turns an array with no dimensions into a scalar at the
/// first sum, so scalars count too.
fn origin(value: &Value) -> Option<Origin> {
    let object = value.as_object()?;
    Some(match &*object.class {
        "numpy.float32" => {
            Origin::Scalar(Dtype::F32, (value.as_f64()? as f32).to_le_bytes().into())
        }
        "numpy.float64" => Origin::Scalar(Dtype::F64, value.as_f64()?.to_le_bytes().into()),
        "numpy.int32" => Origin::Scalar(Dtype::I32, (value.as_i64()? as i32).to_le_bytes().into()),
        "numpy.int64" => Origin::Scalar(Dtype::I64, value.as_i64()?.to_le_bytes().into()),
        class => match (Flavor::of(class)?, object.data.as_map()?.get("data")?) {
            (flavor, Value::Str(id)) => Origin::Reference(flavor, id.clone()),
            (flavor, bytes) => Origin::Inline(flavor, bytes.clone()),
        },
    })
}

fn holds_tensor(value: &Value) -> bool {
    match value {
        Value::List(items) => items.iter().any(holds_tensor),
        Value::Map(map) => map.iter().any(|(_, value)| holds_tensor(value)),
        Value::Object(object) => {
            Flavor::of(&object.class).is_some()
                || object.class.ends_with("LazyDownloadRef")
                || holds_tensor(&object.data)
        }
        _ => false,
    }
}
