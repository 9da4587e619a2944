//! Parts of models, and models made of parts. No data is copied.

use std::collections::HashSet;

use crate::{Error, Layout, Model, TensorInfo, mismatch};

/// Bytes of two tensors that are compared at a time.
const BLOCK: u64 = 64 << 10;

impl Model {
    /// The tensors that `is_wanted` picks, with its metadata, laid out as [`Layout::new`] does.
    pub fn select(&self, mut is_wanted: impl FnMut(&TensorInfo) -> bool) -> Result<Self, Error> {
        let tensors = self
            .layout()
            .tensors()
            .iter()
            .filter(|info| is_wanted(info));
        Self::gather(
            tensors.map(|info| (info.name.as_str(), self, info)),
            self.layout().metadata().cloned(),
        )
    }

    /// The tensors to which `new_name` gives one, under that name, and without metadata.
    pub fn renamed(&self, new_name: impl Fn(&TensorInfo) -> Option<String>) -> Result<Self, Error> {
        let tensors = self.layout().tensors().iter();
        let named: Vec<_> = tensors
            .filter_map(|info| Some((new_name(info)?, info)))
            .collect();
        let tensors = named
            .iter()
            .map(|(name, info)| (name.as_str(), self, *info));
        Self::gather(tensors, None)
    }

    /// The same tensors with the metadata of `other`. If it has that already, it is returned as it is.
    pub fn with_metadata_of(&self, other: &Layout) -> Result<Self, Error> {
        if self.layout().metadata() == other.metadata() {
            return Ok(self.clone());
        }
        let tensors = self.layout().tensors().iter();
        let tensors = tensors.map(|info| (info.name.as_str(), self, info));
        Self::gather(tensors, other.metadata().cloned())
    }

    /// A model without tensors.
    pub fn empty() -> Result<Self, Error> {
        Self::gather([], None)
    }

    /// The tensors of both, with its own metadata. Where both have a name, the tensor is that of `other`.
    pub fn overlay(&self, other: &Self) -> Result<Self, Error> {
        let kept = self
            .layout()
            .tensors()
            .iter()
            .filter(|info| other.layout().tensor(&info.name).is_none());
        let kept = kept.map(|info| (info.name.as_str(), self, info));
        let added = other
            .layout()
            .tensors()
            .iter()
            .map(|info| (info.name.as_str(), other, info));
        Self::gather(kept.chain(added), self.layout().metadata().cloned())
    }

    /// Its tensors that `start`, the model that it was trained from, has too. Any other must be tied to one of those,
    /// which is to say that it has the same values.
    pub fn without_tied(&self, start: &Layout) -> Result<Self, Error> {
        let untied = self.without_tied_copies(start)?;
        let mut tensors = untied.layout().tensors().iter();
        let Some(extra) = tensors.find(|info| start.tensor(&info.name).is_none()) else {
            return Ok(untied);
        };
        let names = mismatch::describe(untied.layout(), start, "the starting model");
        Err(Error::Invalid(format!(
            "it has the tensor {:?}, which the starting model lacks {names}",
            extra.name
        )))
    }

    /// As [`without_tied`](Self::without_tied), and each tensor must have the shape and dtype that it has in `start`,
    /// though a float may be of any type. So it holds nothing that `start` has no place for.
    pub fn fitting(&self, start: &Layout) -> Result<Self, Error> {
        let is_known = |info: &TensorInfo| start.tensor(&info.name).is_some();
        let known = if self.layout().tensors().iter().all(is_known) {
            self.clone()
        } else {
            self.without_tied(start)?
        };
        for has in known.layout().tensors() {
            let want = start.known_tensor(&has.name)?;
            if !has.can_follow(want) {
                return Err(Error::Invalid(mismatch::of_tensor(
                    has,
                    want,
                    "the starting model",
                )));
            }
        }
        Ok(known)
    }

    /// As [`without_tied`](Self::without_tied), but any other tensor stays.
    pub fn without_tied_copies(&self, start: &Layout) -> Result<Self, Error> {
        let mut tied = HashSet::new();
        for info in self.layout().tensors() {
            if start.tensor(&info.name).is_none() && is_tied(self, info, start)? {
                tied.insert(&info.name);
            }
        }
        self.select(|info| !tied.contains(&info.name))
    }
}

/// Whether `model` has the values of `extra` under an expected name too.
pub(crate) fn is_tied(model: &Model, extra: &TensorInfo, expected: &Layout) -> Result<bool, Error> {
    let alike = |other: &&TensorInfo| (other.dtype, &other.shape) == (extra.dtype, &extra.shape);
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    'candidates: for other in model
        .layout()
        .tensors()
        .iter()
        .filter(alike)
        .filter(|other| expected.tensor(&other.name).is_some())
    {
        for offset in (0..extra.bytes).step_by(BLOCK as usize) {
            for (buffer, tensor) in [(&mut ours, extra), (&mut theirs, other)] {
                buffer.resize(BLOCK.min(extra.bytes - offset) as usize, 0);
                model.read_at(tensor.offset + offset, buffer)?;
            }
            if ours != theirs {
                continue 'candidates;
            }
        }
        return Ok(true);
    }
    Ok(false)
}
