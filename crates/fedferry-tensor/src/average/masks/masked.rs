//! A masked update, made as it is read.

use std::fmt;
use std::sync::Arc;

use super::dither::Dither;
use super::fixed::{CHECK, Format, encode};
use super::roster::{MaskKey, Part, Roster};
use super::stream::CHECK_BYTES;
use super::update::Update;
use crate::average::change::Run;
use crate::model::Computed;
use crate::{Error, Model, TensorInfo};

/// Bytes that are masked at a time, so that they stay in the processor's cache from one stream to the next.
const PIECE: usize = 32 << 10;

struct MaskedTensor {
    whole: Arc<(Update, Part)>,
    name: String,
    format: Format,
    /// That of its first value.
    dither: Dither,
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
        if self.is_wide() && !roster.is_wide() {
            return Err(Error::Invalid(
                "the update needs 64 bits a value, and no member of the roster says so; pass `Update::is_wide` to `Member::wide_if`".into(),
            ));
        }
        let part = roster.part_of(&key)?;
        let dither = Dither::new(&part.name, self.seed.as_deref().unwrap_or(roster.context()));
        let fixed_point = self.fixed_point.wide_if(roster.is_wide());
        let mut metadata = fixed_point.metadata();
        metadata.insert(CHECK.into(), format!("{:032x}", check_value(&part)?));

        let start = self.start.layout().clone();
        let whole = Arc::new((self, part));
        let computed = |masked: &TensorInfo| {
            let format = fixed_point.format(start.known_tensor(&masked.name)?);
            Ok(Arc::new(MaskedTensor {
                whole: whole.clone(),
                name: masked.name.clone(),
                format: format.ok_or_else(|| Error::Invalid("a tensor cannot be masked".into()))?,
                dither: dither.skip(masked.offset / 4),
                position: CHECK_BYTES as u64 + masked.offset,
            }) as Arc<dyn Computed>)
        };
        Model::computed(fixed_point.masked_layout(&start, Some(metadata))?, computed)
    }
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
        let width = self.format.width;
        let share = if update.unweighted.contains(&self.name) {
            part.equal_share
        } else {
            part.share
        };
        let mut run = Run::default();
        let mut mask = Vec::new();
        for (position, out) in (position..).step_by(PIECE).zip(out.chunks_mut(PIECE)) {
            let first = position / width as u64;
            let values = first..first + (out.len() / width) as u64;
            update.trained().read(&self.name, values, &mut run)?;
            encode(
                &run.changes,
                self.format,
                share,
                self.dither.skip(first),
                out,
            );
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
