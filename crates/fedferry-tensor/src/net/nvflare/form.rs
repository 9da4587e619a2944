//! Between NVFlare's nested maps of Python objects and a model's flat names.

use std::collections::{HashMap, HashSet};

use fedferry_core::{Dxo, Map, Shareable, Value};

use super::spool::Spool;
use super::{Params, item};
use crate::layout::MAX_HEADER;
use crate::{Dtype, Error, Layout, Model, TensorInfo};

const MAX_NESTED_MAPS: usize = 16_384;

/// The Python type of a tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Flavor {
    /// `numpy.ndarray`.
    Numpy,
    /// `torch.Tensor`.
    Torch,
}

impl Flavor {
    pub(super) const ALL: [Self; 2] = [Self::Numpy, Self::Torch];

    pub(super) fn of(class: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|flavor| flavor.class_and_decomposer().0 == class)
    }

    pub(super) fn class_and_decomposer(self) -> (&'static str, &'static str) {
        match self {
            Self::Numpy => ("numpy.ndarray", "nvflare.app_common.decomposers.numpy_decomposers.NumpyArrayDecomposer"),
            Self::Torch => ("torch.Tensor", "nvflare.app_opt.pt.decomposers.TensorDecomposer"),
        }
    }

    /// Marks the datum that says where such tensors can be downloaded.
    pub(super) fn dot(self) -> u8 {
        if self == Self::Numpy { 3 } else { 6 }
    }
}

/// How a model came from NVFlare, so that a result can go back the same way.
#[derive(Debug, Clone, Default)]
pub struct Form {
    groups: Vec<Group>,
    streamed: bool,
}

/// Entries of one map.
#[derive(Debug, Clone, Default)]
pub(super) struct Group {
    /// The keys that lead to it.
    pub(super) parents: Vec<Value>,
    /// Each a key, a flat name, and the type if that is known.
    pub(super) tensors: Vec<(Value, String, Option<Flavor>)>,
    others: Vec<(Value, Value)>,
}

impl Form {
    /// Whether the tensors came by tensor stream.
    pub fn is_streamed(&self) -> bool {
        self.streamed
    }

    /// The type of its first tensor that has a known one.
    fn flavor(&self) -> Option<Flavor> {
        self.groups.iter().flat_map(|group| &group.tensors).find_map(|(.., flavor)| *flavor)
    }

    /// The places of the tensors in `layout`. One that this form does not know goes at the top, under its name.
    pub(super) fn groups_for(&self, layout: &Layout) -> Vec<Group> {
        let mut groups = self.groups.clone();
        groups.iter_mut().for_each(|group| group.tensors.retain(|(_, name, _)| layout.tensor(name).is_some()));
        let known: HashSet<_> = groups.iter().flat_map(|group| &group.tensors).map(|(_, name, _)| name).collect();
        let new = layout.tensors().iter().map(|info| &info.name).filter(|name| !known.contains(name));
        let flavor = self.flavor();
        let tensors = new.map(|name| (name.into(), name.clone(), flavor)).collect();
        groups.push(Group { tensors, ..Group::default() });
        groups
    }

    /// The nested maps, with what `stand_in` makes of each tensor in `layout`.
    pub(super) fn nest(
        &self,
        layout: &Layout,
        with_others: bool,
        mut stand_in: impl FnMut(&TensorInfo, Option<Flavor>) -> Result<Option<Value>, Error>,
    ) -> Result<Map, Error> {
        let mut top = Tree::default();
        for Group { parents, tensors, others } in self.groups_for(layout) {
            let mut entries = if with_others { others } else { Vec::new() };
            for (key, name, flavor) in tensors {
                let value = layout.tensor(&name).map(|info| stand_in(info, flavor)).transpose()?.flatten();
                entries.extend(value.map(|value| (key, value)));
            }
            if !entries.is_empty() {
                parents.into_iter().fold(&mut top, Tree::child).entries.extend(entries);
            }
        }
        Ok(top.into_map())
    }
}

#[derive(Default)]
struct Tree {
    entries: Vec<(Value, Value)>,
    children: Vec<(Value, Tree)>,
}

impl Tree {
    fn child(&mut self, key: Value) -> &mut Self {
        let index = self.children.iter().rposition(|(known, _)| *known == key).unwrap_or(self.children.len());
        if index == self.children.len() {
            self.children.push((key, Self::default()));
        }
        &mut self.children[index].1
    }

    fn into_map(self) -> Map {
        let children = self.children.into_iter().map(|(key, child)| (key, child.into_map().into()));
        self.entries.into_iter().chain(children).collect()
    }
}

/// A tensor on disk: a file that holds it, and its name there.
pub(super) type Stored = (Model, String);

/// A model that is being gathered.
#[derive(Default)]
pub(super) struct Found {
    form: Form,
    /// By flat name.
    pub(super) tensors: HashMap<String, Stored>,
    nested_maps: usize,
    name_bytes: usize,
}

/// The tensors of a message, by flat name, that have yet to be stored.
#[derive(Default)]
pub(super) struct Wanted(Vec<(String, Whence)>);

enum Whence {
    Reference(Flavor, String),
    Inline(Flavor, Value),
    Scalar(Dtype, Vec<u8>),
}

impl Wanted {
    /// The flat names behind each id. A tensor that is there twice has one id.
    pub(super) fn references(&self, of: Flavor) -> HashMap<String, Vec<String>> {
        let mut names = HashMap::<_, Vec<_>>::new();
        for (name, whence) in &self.0 {
            if let Whence::Reference(flavor, id) = whence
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
    pub(super) fn after(model: &Model, form: Form) -> Self {
        let stored = |info: &TensorInfo| (info.name.clone(), (model.clone(), info.name.clone()));
        Self { form, tensors: model.layout().tensors().iter().map(stored).collect(), ..Self::default() }
    }

    /// Adds the tensors of one chunk of a stream.
    pub(super) fn add_streamed(&mut self, parents: &[Value], chunk: &Model) -> Result<(), Error> {
        let mut group = self.group(parents)?;
        for TensorInfo { name: key, .. } in chunk.layout().tensors() {
            let name = self.flat_name(parents, &key.into())?;
            if self.tensors.insert(name.clone(), (chunk.clone(), key.clone())).is_some() {
                return Err(Error::Damaged(format!("the tensor {name:?} came twice")));
            }
            group.tensors.push((key.into(), name, None));
        }
        self.form.groups.push(group);
        self.form.streamed = true;
        Ok(())
    }

    /// Notes what a message's DXO holds, and returns those of its tensors that are not here yet.
    pub(super) fn describe(&mut self, mut shareable: Shareable) -> Result<Wanted, Error> {
        let mut wanted = Wanted::default();
        let dxo = shareable.fields.remove("DXO").map(Dxo::try_from).transpose().map_err(fedferry_net::Error::from)?;
        let Dxo { data, meta, .. } = dxo.unwrap_or_else(|| Dxo::new("", Map::new()));
        let mut beside = meta.iter().chain(shareable.headers.iter()).chain(shareable.fields.iter());
        if let Some((key, _)) = beside.find(|(_, value)| holds_tensor(value)) {
            return Err(Error::Invalid(format!("it has tensors beside its model, under {:?}", key.to_key())));
        }
        self.walk(&mut Vec::new(), data, &mut wanted).map(|()| wanted)
    }

    fn walk(&mut self, parents: &mut Vec<Value>, map: Map, wanted: &mut Wanted) -> Result<(), Error> {
        let mut group = self.group(parents)?;
        for (key, value) in map {
            let name = self.flat_name(parents, &key)?;
            if let Some(whence) = whence(&value) {
                if !self.tensors.contains_key(&name) {
                    let flavor = value.as_object().and_then(|object| Flavor::of(&object.class));
                    group.tensors.push((key, name.clone(), flavor));
                    wanted.0.push((name, whence));
                }
            } else if !holds_tensor(&value) {
                group.others.push((key, value));
            } else {
                let unnamed =
                    || Error::Invalid(format!("the tensors under {name:?} are not in a map, so they have no names"));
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
            return Err(Error::Invalid(format!("the model is past the limit of {MAX_NESTED_MAPS} nested maps")));
        }
        Ok(Group { parents: parents.into(), ..Group::default() })
    }

    fn flat_name(&mut self, parents: &[Value], key: &Value) -> Result<String, Error> {
        let name = parents.iter().chain([key]).map(Value::to_key).collect::<Vec<_>>().join("/");
        self.name_bytes += name.len() + 1;
        if self.name_bytes as u64 > MAX_HEADER {
            return Err(Error::Invalid(format!("the model's names are past the limit of {MAX_HEADER} bytes")));
        }
        Ok(name)
    }

    /// Adds what came in the message itself, whose bytes are in `spool`.
    pub(super) fn finish(mut self, wanted: Wanted, spool: &mut Spool) -> Result<Params, Error> {
        for (name, whence) in wanted.0 {
            let stored = match whence {
                Whence::Reference(..) => continue,
                Whence::Inline(flavor, bytes) => item::read_inline(spool, flavor, &bytes),
                Whence::Scalar(dtype, bytes) => {
                    spool.append(&bytes).and_then(|position| item::bare(spool, position, dtype, Vec::new()))
                }
            };
            let stored = stored.map_err(|error| Error::Invalid(format!("cannot use the tensor {name:?}: {error}")))?;
            self.tensors.insert(name, stored);
        }
        let names = self.form.groups.iter().flat_map(|group| &group.tensors).map(|(_, name, _)| name.as_str());
        let tensors = names.map(|name| {
            let found = self.tensors.get(name).and_then(|(file, key)| Some((name, file, file.layout().tensor(key)?)));
            found.ok_or_else(|| Error::Damaged(format!("the tensor {name:?} never came")))
        });
        Ok(Params { model: Model::gather(tensors.collect::<Result<Vec<_>, _>>()?, None)?, form: self.form })
    }
}

/// Where the bytes of `value` are, if it is a tensor. NumPy turns an array with no dimensions into a scalar at the
/// first sum, so scalars count too.
fn whence(value: &Value) -> Option<Whence> {
    let object = value.as_object()?;
    Some(match &*object.class {
        "numpy.float32" => Whence::Scalar(Dtype::F32, (value.as_f64()? as f32).to_le_bytes().into()),
        "numpy.float64" => Whence::Scalar(Dtype::F64, value.as_f64()?.to_le_bytes().into()),
        "numpy.int32" => Whence::Scalar(Dtype::I32, (value.as_i64()? as i32).to_le_bytes().into()),
        "numpy.int64" => Whence::Scalar(Dtype::I64, value.as_i64()?.to_le_bytes().into()),
        class => match (Flavor::of(class)?, object.data.as_map()?.get("data")?) {
            (flavor, Value::Str(id)) => Whence::Reference(flavor, id.clone()),
            (flavor, bytes) => Whence::Inline(flavor, bytes.clone()),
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
