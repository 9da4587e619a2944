//! A masked update, made as it is read.

use std::fmt;
use std::sync::Arc;

use super::fixed::{CHECK, FRACTION_BITS, Format, encode, for_dtype};
use super::roster::{MaskKey, Part, Roster};
use super::stream::CHECK_BYTES;
use super::update::{Buffers, Update};
use crate::model::Computed;
use crate::{Dtype, Error, Metadata, Model, TensorInfo};

/// Bytes that are masked at a time, so that they stay in the processor's cache from one stream to the next.
const PIECE: usize = 64 << 10;

struct MaskedTensor {
    whole: Arc<(Update, Part)>,
    name: String,
    /// As it is in the starting model.
    dtype: Dtype,
    format: Format,
    /// Where its mask starts in each stream.
    position: u64,
}

impl fmt::Debug for MaskedTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the masked tensor {:?}", self.name)
    }
}

impl Update {
    /// Its share of the mean change under the masks of `key`, as a model of unsigned integers that can be sent or saved.
    ///
    /// That has no file. Each part is made as it is read, always the same, and reading fails if a file has changed.
    pub fn mask(self, key: MaskKey, roster: &Roster) -> Result<Model, Error> {
        model(self, roster.part_of(&key)?)
    }
}

fn model(update: Update, part: Part) -> Result<Model, Error> {
    let range = update.range;
    let metadata = Metadata::from([
        (FRACTION_BITS.into(), range.fraction_bits().to_string()),
        (CHECK.into(), format!("{:032x}", check_value(&part)?)),
    ]);
    let start = update.start.layout().clone();
    let whole = Arc::new((update, part));
    let computed = |masked: &TensorInfo| {
        let dtype = start.tensor(&masked.name).map(|tensor| tensor.dtype);
        let found = dtype.and_then(|dtype| Some((dtype, range.format(dtype)?)));
        let (dtype, format) = found.ok_or_else(|| Error::Invalid("a tensor vanished".into()))?;
        Ok(Arc::new(MaskedTensor {
            whole: whole.clone(),
            name: masked.name.clone(),
            dtype,
            format,
            position: CHECK_BYTES as u64 + masked.offset,
        }) as Arc<dyn Computed>)
    };
    Model::computed(range.masked_layout(&start, Some(metadata))?, computed)
}

/// Two 64-bit ones, masked. So each adds up to the number of sites, if the masks cancel.
fn check_value(part: &Part) -> Result<u128, Error> {
    let mut ones = (1u128 << 64 | 1).to_le_bytes();
    for stream in &part.streams {
        stream.mask(0, &mut ones, 8, &mut Vec::new())?;
    }
    Ok(u128::from_le_bytes(ones))
}

impl MaskedTensor {
    fn fill_whole_values(&self, position: u64, out: &mut [u8]) -> Result<(), Error> {
        let (update, part) = &*self.whole;
        let Format {
            width, plain_width, ..
        } = self.format;
        let mut buffers = Buffers::default();
        let mut mask = Vec::new();
        for (position, out) in (position..).step_by(PIECE).zip(out.chunks_mut(PIECE)) {
            let offset = position / width as u64 * plain_width as u64;
            let pair = update.read(
                &self.name,
                offset,
                out.len() / width * plain_width,
                &mut buffers,
            )?;
            for_dtype!(self.dtype, encode(pair, self.format, part.share, out));
            for stream in &part.streams {
                stream.mask(self.position + position, out, width, &mut mask)?;
            }
        }
        Ok(())
    }
}

impl Computed for MaskedTensor {
    fn fill(&self, position: u64, buffer: &mut [u8]) -> Result<(), Error> {
        let width = self.format.width;
        let skipped = (position % width as u64) as usize;
        let filled = if skipped == 0 && buffer.len().is_multiple_of(width) {
            self.fill_whole_values(position, buffer)
        } else {
            let mut whole = vec![0; (skipped + buffer.len()).next_multiple_of(width)];
            let filled = self.fill_whole_values(position - skipped as u64, &mut whole);
            buffer.copy_from_slice(&whole[skipped..][..buffer.len()]);
            filled
        };
        // A second update under the same mask would show how the two differ.
        let filled = filled.and_then(|()| self.whole.0.check_unchanged());
        filled.inspect_err(|_| buffer.fill(0))
    }
}
