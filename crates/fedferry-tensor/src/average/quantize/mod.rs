//! A model's change in a few bits a value, or less.

pub(crate) mod codes;
mod dense;
pub(crate) mod group;
mod other_type;
mod rounding;
mod sparse;

use std::collections::BTreeSet;
use std::sync::Arc;

use super::change::{Run, Trained};
use super::number::for_dtype;
use crate::blocks::Piece;
use crate::model::{Codec, Computed};
use crate::{Dtype, Error, Layout, Model, TensorInfo};
use group::{Inputs, Rounded, width_of};
use other_type::convert;

pub use rounding::{Bits, Rounding};

/// Vectors of up to so many values go exactly. They are biases and the statistics of norms, which take next to no room.
const SMALL_TENSOR: u64 = 8192;
/// The bytes of one value's rounding error.
const ERROR_WIDTH: u64 = 4;

/// A trained model whose change is [rounded](Rounding), and the error of that rounding. The same inputs give the same bytes.
///
/// These stay exact: tensors that are not `f16`, `bf16`, `f32` or `f64`, vectors of up to 8,192 values,
/// any such small tensor under [`Rounding::Largest`], each group in which a value has changed to or from one that is
/// not finite, and each group of a positive tensor in which a value would be rounded from above 0 to 0 or below.
///
/// Both models are computed as they are read, from the files of the inputs.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Quantized {
    /// The starting model plus the rounded change. To a receiver whose basis is that starting model, this or a saved
    /// copy of it travels as the steps alone.
    pub model: Model,
    /// What the rounding has left out, in `f32`. Carry it into the next round, and nothing is lost for good.
    pub error: Model,
}

impl Quantized {
    /// Rounds the change from `start` to `trained`, plus the error that is `carried` from the round before.
    ///
    /// `trained` must have the tensors of `start`, though its floats may be of any type. What the type of `start` cannot
    /// hold of those is part of the error. For a tensor that `carried` lacks, nothing is carried. The
    /// [positive tensors](Model::positive_tensors) are looked for among the vectors of `start`, as variances are those.
    pub fn new(
        trained: &Model,
        start: &Model,
        carried: Option<&Model>,
        rounding: impl Into<Rounding>,
    ) -> Result<Self, Error> {
        let vectors = start.select(|tensor| tensor.shape.len() == 1)?;
        Self::keeping_positive(
            trained,
            start,
            carried,
            rounding,
            vectors.positive_tensors()?,
        )
    }

    /// As [`new`](Self::new), with the names of the positive tensors, which may have any shape.
    pub fn keeping_positive(
        trained: &Model,
        start: &Model,
        carried: Option<&Model>,
        rounding: impl Into<Rounding>,
        positive: BTreeSet<String>,
    ) -> Result<Self, Error> {
        let rounding = rounding.into();
        rounding.check()?;
        let aligned = start.aligned()?;
        let layout = aligned.layout().clone();
        let trained = trained.aligned()?;
        if !trained.layout().can_follow(&layout) {
            return Err(Error::Invalid(
                "the trained model's names, dtypes or shapes are not those of the starting model"
                    .into(),
            ));
        }
        let with_errors = layout.tensors().iter().filter(|tensor| {
            is_rounded(tensor, rounding) || is_of_other_type(trained.layout(), tensor)
        });
        let errors = Layout::new(
            with_errors.map(|tensor| (tensor.name.clone(), Dtype::F32, tensor.shape.clone())),
            None,
        )?;
        carried
            .map(|carried| check_carried(carried.layout(), &layout))
            .transpose()?;

        // As it was given if possible, since it may know the hashes of its blocks.
        let mut start = if start.layout().tensors() == layout.tensors() {
            start.clone()
        } else {
            aligned
        };
        start.quantizer = None; // or each round's files would stay open for good
        let quantizer = Arc::new(Quantizer {
            trained,
            start,
            carried: carried.cloned(),
            positive,
            rounding,
        });
        let computed = |made: &Layout, output| {
            Model::computed(made.clone(), |tensor| {
                let tensor = layout.known_tensor(&tensor.name)?;
                Ok(Arc::new(ComputedTensor {
                    quantizer: quantizer.clone(),
                    tensor: tensor.clone(),
                    output,
                }))
            })
        };
        let mut model = computed(&layout, Output::Values)?;
        let error = computed(&errors, Output::Error)?;
        model.quantizer = Some(quantizer);
        Ok(Self { model, error })
    }
}

fn is_rounded(tensor: &TensorInfo, rounding: Rounding) -> bool {
    let is_small = tensor.bytes * 8 / tensor.dtype.bits() <= SMALL_TENSOR;
    // If only its largest changes were sent, a small matrix would hardly learn.
    let stays_exact = tensor.shape.len() <= 1 || matches!(rounding, Rounding::Largest(_));
    width_of(tensor).is_some() && !(is_small && stays_exact)
}

fn is_of_other_type(trained: &Layout, tensor: &TensorInfo) -> bool {
    let theirs = trained.tensor(&tensor.name);
    theirs.is_some_and(|theirs| theirs.dtype != tensor.dtype)
}

fn check_carried(carried: &Layout, model: &Layout) -> Result<(), Error> {
    let fits = |error: &&TensorInfo| {
        let tensor = model.tensor(&error.name);
        error.dtype == Dtype::F32 && tensor.is_some_and(|tensor| error.can_follow(tensor))
    };
    match carried.tensors().iter().find(|tensor| !fits(tensor)) {
        Some(tensor) => Err(Error::Invalid(format!(
            "the carried error of {:?} is that of another model",
            tensor.name
        ))),
        None => Ok(()),
    }
}

/// What a [`Quantized`] is computed from.
#[derive(Debug)]
pub(crate) struct Quantizer {
    trained: Model,
    pub(crate) start: Model,
    carried: Option<Model>,
    positive: BTreeSet<String>,
    pub(crate) rounding: Rounding,
}

impl Codec for Quantizer {}

impl Quantizer {
    /// The one that has made `model`, if that is quantised.
    #[cfg(feature = "net")]
    pub(crate) fn of(model: &Model) -> Option<&Self> {
        let maker: &dyn std::any::Any = model.quantizer.as_deref()?;
        maker.downcast_ref()
    }

    /// Adds a piece of the starting model's layout, which is of whole groups, to `rounded`.
    pub(crate) fn round(&self, piece: Piece<'_>, rounded: &mut Rounded) -> Result<(), Error> {
        let Some(width) = self.width_if_inexact(piece.tensor) else {
            group::keep_exact(
                piece,
                &read_piece(&self.trained, piece)?,
                self.rounding,
                rounded,
            );
            return Ok(());
        };
        let name = &piece.tensor.name;
        let is_positive = self.positive.contains(name);
        let mut carried = self.read_carried(piece, width)?;
        let trained = if is_of_other_type(self.trained.layout(), piece.tensor) {
            let first = (piece.offset - piece.tensor.offset) / width;
            let mut run = Run::default();
            let trained = Trained {
                start: &self.start,
                result: &self.trained,
                is_difference: false,
            };
            trained.read(name, first..first + piece.len as u64 / width, &mut run)?;
            for_dtype!(
                piece.tensor.dtype,
                convert(
                    run,
                    &mut carried,
                    is_positive,
                    is_rounded(piece.tensor, self.rounding)
                )
            )
        } else {
            read_piece(&self.trained, piece)?
        };
        if !is_rounded(piece.tensor, self.rounding) {
            group::keep_exact(piece, &trained, self.rounding, rounded);
            rounded
                .error
                .iter_mut()
                .for_each(|error| error.extend(&carried));
            return Ok(());
        }
        let inputs = Inputs {
            trained: &trained,
            start: &read_piece(&self.start, piece)?,
            carried: &carried,
            rounding: self.rounding,
            is_positive,
        };
        group::round(piece, &inputs, rounded);
        Ok(())
    }

    /// The bytes of one value of a tensor that has an error.
    fn width_if_inexact(&self, tensor: &TensorInfo) -> Option<u64> {
        let has_error =
            is_rounded(tensor, self.rounding) || is_of_other_type(self.trained.layout(), tensor);
        width_of(tensor).filter(|_| has_error)
    }

    fn read_carried(&self, piece: Piece<'_>, width: u64) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; (piece.len as u64 / width * ERROR_WIDTH) as usize];
        if let Some(carried) = &self.carried
            && let Some(tensor) = carried.layout().tensor(&piece.tensor.name)
        {
            carried.read_at(tensor.offset + error_offset(piece), &mut bytes)?;
        }
        Ok(bytes)
    }

    pub(crate) fn check_unchanged(&self) -> Result<(), Error> {
        let models = [&self.trained, &self.start].into_iter();
        models
            .chain(&self.carried)
            .try_for_each(Model::check_unchanged)
    }
}

/// Where the error of a piece is within that of its tensor.
pub(crate) fn error_offset(piece: Piece<'_>) -> u64 {
    (piece.offset - piece.tensor.offset) * 8 / piece.tensor.dtype.bits() * ERROR_WIDTH
}

/// `model` has the piece's tensor in the same dtype, though maybe in another place.
fn read_piece(model: &Model, piece: Piece<'_>) -> Result<Vec<u8>, Error> {
    let tensor = model.layout().known_tensor(&piece.tensor.name)?;
    let mut bytes = vec![0; piece.len];
    model.read_at(
        tensor.offset + (piece.offset - piece.tensor.offset),
        &mut bytes,
    )?;
    Ok(bytes)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Output {
    Values,
    Error,
}

#[derive(Debug)]
struct ComputedTensor {
    quantizer: Arc<Quantizer>,
    /// In the starting model.
    tensor: TensorInfo,
    output: Output,
}

impl Computed for ComputedTensor {
    fn fill(&self, position: u64, buffer: &mut [u8]) -> Result<(), Error> {
        let Self {
            quantizer,
            tensor,
            output,
        } = self;
        let Some(width) = quantizer.width_if_inexact(tensor) else {
            let trained = &quantizer.trained;
            let offset = trained.layout().known_tensor(&tensor.name)?.offset;
            trained.read_at(offset + position, buffer)?;
            return quantizer.check_unchanged();
        };
        let made_width = if *output == Output::Error {
            ERROR_WIDTH
        } else {
            width
        };
        // What is asked for, in the starting model's data and widened to whole groups.
        let from = tensor.offset + position / made_width * width;
        let to = tensor.offset + (position + buffer.len() as u64).div_ceil(made_width) * width;
        let group = quantizer.rounding.group() * width;
        let from = (from - from % group).max(tensor.offset);
        let to = to.next_multiple_of(group).min(tensor.offset + tensor.bytes);

        let mut rounded = Rounded::new(*output == Output::Error);
        quantizer.round(
            Piece {
                tensor,
                offset: from,
                len: (to - from) as usize,
            },
            &mut rounded,
        )?;
        let made = rounded.error.unwrap_or(rounded.values);
        let skipped = position - (from - tensor.offset) / width * made_width;
        buffer.copy_from_slice(&made[skipped as usize..][..buffer.len()]);
        quantizer.check_unchanged()
    }
}
