//! A model less the one that it was trained from.

use std::path::Path;

use super::number::{Bf16, F16, Number, for_dtype, widen};
use crate::{Dtype, Error, Layout, Model, ModelWriter, TensorInfo};

/// Values that are subtracted at a time.
const VALUES: u64 = 16 << 10;

impl Model {
    /// Writes each of its tensors less that of `start`, without syncing the file.
    ///
    /// A value that has not changed gives 0, even an infinity, and integers wrap around. Of two floating-point dtypes
    /// the wider is used. A tensor that `start` lacks is refused, unless it is tied to one that `start` has.
    pub fn write_difference(&self, start: &Model, path: &Path) -> Result<Model, Error> {
        let mut described = Vec::new();
        for new in self.without_tied(start.layout())?.layout().tensors() {
            if let Some(old) = start.layout().tensor(&new.name) {
                described.push((new.name.clone(), common_dtype(new, old)?, new.shape.clone()));
            }
        }
        let layout = Layout::new(described, self.layout().metadata().cloned())?;
        let mut writer = ModelWriter::create(path, layout.clone())?;
        for tensor in layout.tensors() {
            let step = VALUES * tensor.dtype.bits() / 8;
            for index in 0..tensor.bytes.div_ceil(step) {
                let new = Values::read(self, &tensor.name, index)?;
                let old = Values::read(start, &tensor.name, index)?;
                writer.write(&subtract(&new, &old, tensor)?)?;
            }
        }
        writer.finish_unsynced()
    }
}

fn common_dtype(new: &TensorInfo, old: &TensorInfo) -> Result<Dtype, Error> {
    if new.shape == old.shape && new.dtype == old.dtype {
        Ok(new.dtype)
    } else if new.can_follow(old) {
        let has_f64 = [new.dtype, old.dtype].contains(&Dtype::F64);
        Ok(if has_f64 { Dtype::F64 } else { Dtype::F32 })
    } else {
        Err(Error::Invalid(format!(
            "{:?} is {} {:?}, but {} {:?} in the starting model",
            new.name, new.dtype, new.shape, old.dtype, old.shape
        )))
    }
}

/// One run of a tensor's values.
struct Values {
    dtype: Dtype,
    bytes: Vec<u8>,
}

impl Values {
    fn read(model: &Model, name: &str, index: u64) -> Result<Self, Error> {
        let tensor = model.layout().known_tensor(name)?;
        let step = VALUES * tensor.dtype.bits() / 8;
        let mut bytes = vec![0; step.min(tensor.bytes - index * step) as usize];
        model.read_at(tensor.offset + index * step, &mut bytes)?;
        Ok(Self {
            dtype: tensor.dtype,
            bytes,
        })
    }

    /// `None` unless they are floating-point numbers that can be added.
    fn widened(&self) -> Option<Vec<f64>> {
        if !(self.dtype.is_real() || self.dtype == Dtype::C64) {
            return None;
        }
        let mut values = Vec::new();
        for_dtype!(self.dtype, widen(&self.bytes, &mut values));
        Some(values)
    }
}

fn subtract(new: &Values, old: &Values, tensor: &TensorInfo) -> Result<Vec<u8>, Error> {
    let TensorInfo { name, dtype, .. } = tensor;
    if let (Some(new), Some(old)) = (new.widened(), old.widened()) {
        let change = |(new, old): (f64, f64)| {
            if new.to_bits() == old.to_bits() {
                0.0
            } else {
                new - old
            }
        };
        let changes = new.into_iter().zip(old).map(change);
        return Ok(match dtype {
            Dtype::F16 => changes.flat_map(F16::write).collect(),
            Dtype::BF16 => changes.flat_map(Bf16::write).collect(),
            Dtype::F64 => changes.flat_map(f64::write).collect(),
            _ => changes.flat_map(f32::write).collect(),
        });
    }
    match dtype {
        _ if new.bytes == old.bytes => Ok(vec![0; new.bytes.len()]),
        Dtype::I8
        | Dtype::U8
        | Dtype::I16
        | Dtype::U16
        | Dtype::I32
        | Dtype::U32
        | Dtype::I64
        | Dtype::U64 => Ok(subtract_integers(
            &new.bytes,
            &old.bytes,
            dtype.bits() as usize / 8,
        )),
        _ => Err(Error::Invalid(format!(
            "{name:?} has changed, and {dtype} values cannot be subtracted"
        ))),
    }
}

fn subtract_integers(new: &[u8], old: &[u8], width: usize) -> Vec<u8> {
    let read = |bytes: &[u8]| {
        bytes
            .iter()
            .rfold(0, |value, byte| value << 8 | u64::from(*byte))
    };
    let pairs = new.chunks(width).zip(old.chunks(width));
    let changes = pairs.map(|(new, old)| read(new).wrapping_sub(read(old)));
    changes
        .flat_map(|change| change.to_le_bytes().into_iter().take(width))
        .collect()
}
