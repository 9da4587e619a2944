//! The header of a safetensors file.
//!
//! It is read here, not by the safetensors crate, which keeps just one of two tensors with the same name and does not
//! say which tensor is at fault. The tests check both directions against that crate.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Dtype, Error};

/// The format's own limit.
pub(crate) const MAX_HEADER: u64 = 100_000_000;
/// The header's length comes first, as a little-endian `u64`.
pub(crate) const LENGTH_FIELD: u64 = 8;
pub(crate) const MAX_TENSORS: usize = 1_000_000;
const METADATA_KEY: &str = "__metadata__";

/// Text that a model file carries beside its tensors.
pub type Metadata = BTreeMap<String, String>;

/// One tensor's description.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Its name: any text, never a path.
    pub name: String,
    /// The type of its values, which are little-endian and row-major.
    pub dtype: Dtype,
    /// Its dimensions.
    pub shape: Vec<u64>,
    /// Where it starts in the model's data.
    pub offset: u64,
    /// Its length in bytes.
    pub bytes: u64,
}

impl TensorInfo {
    /// Whether it can be a trained form of `start`: it has its shape, and its dtype or, for a float, any other.
    pub(crate) fn can_follow(&self, start: &Self) -> bool {
        let are_real = self.dtype.is_real() && start.dtype.is_real();
        self.shape == start.shape && (self.dtype == start.dtype || are_real)
    }
}

/// What a model holds and where: everything but the data. Clones are cheap.
#[derive(Debug, Clone)]
pub struct Layout(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    header: Vec<u8>,
    tensors: Vec<TensorInfo>,
    by_name: HashMap<String, usize>,
    metadata: Option<Metadata>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: [u64; 2],
}

impl Layout {
    /// Lays out tensors, each a name, dtype and shape. The widest dtypes go first, so that every tensor is aligned,
    /// and then names decide: the same tensors always give the same layout.
    pub fn new(
        tensors: impl IntoIterator<Item = (String, Dtype, Vec<u64>)>,
        metadata: Option<Metadata>,
    ) -> Result<Self, Error> {
        let mut tensors: Vec<_> = tensors.into_iter().collect();
        tensors.sort_by(|a, b| (Reverse(a.1.bits()), &a.0).cmp(&(Reverse(b.1.bits()), &b.0)));
        let (mut entries, mut end) = (Vec::new(), 0u64);
        for (name, dtype, shape) in tensors {
            if name == METADATA_KEY {
                return Err(Error::Invalid(format!(
                    "no tensor can be named {METADATA_KEY}"
                )));
            }
            let start = end;
            end = start.saturating_add(byte_len(&name, dtype, &shape).map_err(Error::Invalid)?);
            entries.push((
                name,
                Entry {
                    dtype: dtype.name().into(),
                    shape,
                    data_offsets: [start, end],
                },
            ));
        }
        let parsed = Header { entries, metadata };
        let mut header =
            serde_json::to_vec(&parsed).map_err(|error| Error::Invalid(error.to_string()))?;
        header.resize(header.len().next_multiple_of(8), b' ');
        Self::check(header, parsed).map_err(Error::Invalid)
    }

    /// Reads a header, without its length field.
    pub(crate) fn parse(header: Vec<u8>) -> Result<Self, String> {
        let parsed = serde_json::from_slice(&header)
            .map_err(|error| format!("its header is not valid safetensors JSON: {error}"))?;
        Self::check(header, parsed)
    }

    fn check(
        header: Vec<u8>,
        Header {
            mut entries,
            metadata,
        }: Header,
    ) -> Result<Self, String> {
        if header.len() as u64 > MAX_HEADER || entries.len() > MAX_TENSORS {
            return Err(format!(
                "it is past the limit of {MAX_TENSORS} tensors or {MAX_HEADER} bytes of header"
            ));
        }
        entries.sort_by_key(|(_, entry)| entry.data_offsets);
        let (mut tensors, mut by_name, mut offset) = (Vec::new(), HashMap::new(), 0);
        for (
            name,
            Entry {
                dtype,
                shape,
                data_offsets: [start, end],
            },
        ) in entries
        {
            let dtype = Dtype::from_name(&dtype)
                .ok_or_else(|| format!("the tensor {name:?} has the unknown dtype {dtype:?}"))?;
            let bytes = byte_len(&name, dtype, &shape)?;
            if start != offset || end.checked_sub(start) != Some(bytes) || end > u64::MAX / 4 {
                return Err(format!(
                    "the tensor {name:?} should take {bytes} bytes from byte {offset}, not {start} to {end}"
                ));
            }
            if by_name.insert(name.clone(), tensors.len()).is_some() {
                return Err(format!("the tensor {name:?} is there twice"));
            }
            tensors.push(TensorInfo {
                name,
                dtype,
                shape,
                offset,
                bytes,
            });
            offset = end;
        }
        Ok(Self(Arc::new(Inner {
            header,
            tensors,
            by_name,
            metadata,
        })))
    }

    /// The tensors, in the order of their data.
    pub fn tensors(&self) -> &[TensorInfo] {
        &self.0.tensors
    }

    /// The tensor with this name.
    pub fn tensor(&self, name: &str) -> Option<&TensorInfo> {
        self.0
            .by_name
            .get(name)
            .map(|index| &self.0.tensors[*index])
    }

    /// Whether it has the names and shapes of `start`, and its dtypes but for those of floats, which may be any.
    pub fn can_follow(&self, start: &Self) -> bool {
        let follows = |old: &TensorInfo| {
            let new = self.tensor(&old.name);
            new.is_some_and(|new| new.can_follow(old))
        };
        self.tensors().len() == start.tensors().len() && start.tensors().iter().all(follows)
    }

    /// As [`tensor`](Self::tensor), for a name that has been checked.
    pub(crate) fn known_tensor(&self, name: &str) -> Result<&TensorInfo, Error> {
        self.tensor(name)
            .ok_or_else(|| Error::Invalid("a tensor vanished".into()))
    }

    /// The text beside the tensors, if there is any.
    pub fn metadata(&self) -> Option<&Metadata> {
        self.0.metadata.as_ref()
    }

    /// Bytes of tensor data.
    pub fn data_len(&self) -> u64 {
        self.tensors()
            .last()
            .map_or(0, |last| last.offset + last.bytes)
    }

    pub(crate) fn header(&self) -> &[u8] {
        &self.0.header
    }

    /// What a file with this layout holds before its data.
    pub(crate) fn file_start(&self) -> Vec<u8> {
        [&(self.header().len() as u64).to_le_bytes(), self.header()].concat()
    }

    /// Where the data starts in a file with this layout.
    pub fn data_start(&self) -> u64 {
        LENGTH_FIELD + self.header().len() as u64
    }
}

fn byte_len(name: &str, dtype: Dtype, shape: &[u64]) -> Result<u64, String> {
    let bits = shape
        .iter()
        .try_fold(dtype.bits(), |bits, dimension| bits.checked_mul(*dimension));
    let bytes = bits.filter(|bits| bits % 8 == 0).map(|bits| bits / 8);
    bytes.ok_or_else(|| {
        format!("the tensor {name:?} has a shape that {dtype} values cannot fill: {shape:?}")
    })
}

/// The header's JSON, with order and repeats kept.
struct Header {
    entries: Vec<(String, Entry)>,
    metadata: Option<Metadata>,
}

impl Serialize for Header {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeMap;
        let mut map = serializer.serialize_map(None)?;
        self.metadata
            .iter()
            .try_for_each(|metadata| map.serialize_entry(METADATA_KEY, metadata))?;
        self.entries
            .iter()
            .try_for_each(|(name, entry)| map.serialize_entry(name, entry))?;
        map.end()
    }
}

impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Header {
            entries: Vec::new(),
            metadata: None,
        })
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map from names to tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == METADATA_KEY {
                self.metadata = map.next_value()?;
            } else {
                self.entries.push((name, map.next_value()?));
            }
        }
        Ok(self)
    }
}
