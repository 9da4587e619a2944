//! Quantising each block once, for the model's file, its error and any number of receivers.

use std::any::Any;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use super::{Hash, blocks, hash_of, steps};
use crate::average::quantize::group::Rounded;
use crate::average::quantize::{Quantizer, error_offset};
use crate::blocks::{BLOCK, for_each_block, pieces};
use crate::model::{Codec, Feed};
use crate::writer::SYNC_EVERY;
use crate::{Dtype, Error, Growing, Model, ModelWriter, Progress, Quantized};

/// Saves a [`Quantized`] in one pass, and keeps its coded blocks for sending. Saving and sending its two models each
/// by itself would round every block once for each.
#[derive(Debug)]
pub struct QuantizedWriter {
    feed: Feed,
    /// As it is computed.
    model: Model,
    values: Option<ModelWriter>,
    error: ModelWriter,
    kept: Arc<KeptSteps>,
}

impl QuantizedWriter {
    /// `error` has the layout of the error, or of some of its tensors. `values` has that of the model, if that is to
    /// have a file. The coded blocks go into a file without a name, beside the error's.
    pub fn new(
        quantized: &Quantized,
        values: Option<ModelWriter>,
        error: ModelWriter,
    ) -> Result<Self, Error> {
        let model = quantized.model.clone();
        check_layouts(quantized, values.as_ref(), &error)?;
        let (file, folder) = error.scratch()?;
        let kept = Arc::new(KeptSteps {
            file,
            folder,
            len: AtomicU64::new(0),
            places: blocks(model.layout()).map(|_| OnceLock::new()).collect(),
        });
        let mut source = match &values {
            Some(writer) => writer.reader()?,
            None => model.clone(),
        };
        source.quantizer = Some(kept.clone());
        Ok(Self {
            feed: Feed::new(source),
            model,
            values,
            error,
            kept,
        })
    }

    /// The model, which can be sent while [`write`](Self::write) is at work.
    pub fn growing(&self) -> Growing {
        self.feed.growing().clone()
    }

    /// Returns once the files would survive a power cut. `go_on` hears of the progress, and cancels the work by
    /// returning false.
    pub fn write(self, mut go_on: impl FnMut(Progress) -> bool) -> Result<Quantized, Error> {
        let quantizer = Quantizer::of(&self.model)
            .ok_or_else(|| Error::Invalid("the model has been written already".into()))?;
        let worker = || {
            let (writer, mut rounded) = (&self, Rounded::new(true));
            move |offset, len| writer.write_block(quantizer, offset, len, &mut rounded)
        };
        let mut synced = 0;
        for_each_block(self.model.layout(), worker, |progress| {
            if progress.done >= synced + SYNC_EVERY {
                synced = progress.done;
                let mut writers = self.values.iter().chain([&self.error]);
                writers.try_for_each(ModelWriter::sync_so_far)?;
            }
            go_on(progress).then_some(()).ok_or(Error::Cancelled)
        })?;
        quantizer.check_unchanged()?;

        let finish = |mut writer: ModelWriter| {
            writer.set_whole();
            writer.finish()
        };
        let error = finish(self.error)?;
        let model = self.values.map_or(Ok(self.model), finish)?;
        let model = self.feed.finish(model);
        Ok(Quantized { model, error })
    }

    fn write_block(
        &self,
        quantizer: &Quantizer,
        offset: u64,
        len: usize,
        rounded: &mut Rounded,
    ) -> Result<(), Error> {
        rounded.clear();
        for piece in pieces(self.model.layout(), offset, len) {
            quantizer.round(piece, rounded)?;
            if let Some(error) = &mut rounded.error {
                if let Some(tensor) = self.error.layout.tensor(&piece.tensor.name) {
                    let place = tensor.offset + error_offset(piece);
                    self.error.write_scattered(place, error)?;
                }
                error.clear();
            }
        }
        if let Some(writer) = &self.values {
            writer.write_scattered(offset, &rounded.values)?;
        }
        if let Some(coded) = steps::encode(&rounded.codes, quantizer.rounding, len) {
            let start = hash_of(&quantizer.start, offset, len, &mut Vec::new())?;
            self.kept.keep((offset / BLOCK) as usize, start, &coded)?;
        }
        self.feed.add_data(offset, &rounded.values);
        Ok(())
    }
}

fn check_layouts(
    quantized: &Quantized,
    values: Option<&ModelWriter>,
    error: &ModelWriter,
) -> Result<(), Error> {
    let header = quantized.model.layout().header();
    let values_fit = values.is_none_or(|writer| writer.layout.header() == header);
    let errors_fit = error.layout.tensors().iter().all(|tensor| {
        let made = quantized.error.layout().tensor(&tensor.name);
        tensor.dtype == Dtype::F32 && made.is_some_and(|made| made.shape == tensor.shape)
    });
    if values_fit && errors_fit {
        return Ok(());
    }
    Err(Error::Invalid(
        "the files do not have the layouts of the quantised model and its error".into(),
    ))
}

/// The coded blocks of a quantised model. It holds none of the models that they were made from.
#[derive(Debug)]
pub(super) struct KeptSteps {
    file: File,
    folder: PathBuf,
    len: AtomicU64,
    /// By block, for those that are shorter coded.
    places: Vec<OnceLock<Place>>,
}

#[derive(Debug)]
struct Place {
    /// That of the block which the steps start from.
    start: Hash,
    position: u64,
    len: usize,
}

impl Codec for KeptSteps {}

impl KeptSteps {
    pub(super) fn of(model: &Model) -> Option<&Self> {
        let maker: &dyn Any = model.quantizer.as_deref()?;
        maker.downcast_ref()
    }

    fn keep(&self, index: usize, start: Hash, coded: &[u8]) -> Result<(), Error> {
        let len = coded.len();
        let position = self.len.fetch_add(len as u64, Ordering::Relaxed);
        let written = self.file.write_all_at(coded, position);
        written.map_err(|error| Error::write(&self.folder, error))?;
        self.places[index].get_or_init(|| Place {
            start,
            position,
            len,
        });
        Ok(())
    }

    /// A coded block, if it is of use to a receiver that has the block with the hash `held`.
    pub(super) fn read(&self, index: usize, held: Hash) -> Option<Vec<u8>> {
        let place = self.places.get(index)?.get()?;
        if place.start != held {
            return None;
        }
        let mut coded = vec![0; place.len];
        self.file.read_exact_at(&mut coded, place.position).ok()?;
        Some(coded)
    }
}
