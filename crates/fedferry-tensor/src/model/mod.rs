mod growing;

use std::any::Any;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::panic::RefUnwindSafe;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;
use std::{fmt, io};

use crate::{Error, Layout, Metadata, TensorInfo};

pub use growing::Growing;
pub(crate) use growing::{Feed, Growth};

/// A model on disk, in one file or several, read a piece at a time. Clones are cheap.
///
/// Its files stay open, so it can still be read after they are renamed or removed.
#[derive(Debug, Clone)]
pub struct Model {
    layout: Layout,
    /// In order, with no gaps.
    extents: Arc<[Extent]>,
    /// Of the blocks that it travels in, as far as they have been sent or received.
    pub(crate) hashes: Arc<OnceLock<Vec<OnceLock<[u8; 32]>>>>,
    /// If it is an earlier model plus a quantised change: what has made it, and can give that change again.
    pub(crate) quantizer: Option<Arc<dyn Codec>>,
    /// If its blocks are still being made: what a sender waits for.
    #[cfg_attr(not(feature = "net"), allow(dead_code))]
    pub(crate) growth: Option<Arc<Growth>>,
    left_out: Option<Arc<str>>,
}

#[derive(Debug)]
pub(crate) struct Source {
    pub(crate) file: File,
    pub(crate) path: PathBuf,
    /// Its length and time of change when it was opened, unless the file is our own.
    stamp: Option<(u64, SystemTime)>,
}

impl Source {
    /// A file that only we write.
    pub(crate) fn own(file: File, path: &Path) -> Arc<Self> {
        Arc::new(Self {
            file,
            path: path.into(),
            stamp: None,
        })
    }

    pub(crate) fn watched(file: File, path: &Path) -> Arc<Self> {
        Arc::new(Self {
            stamp: stamp(&file),
            file,
            path: path.into(),
        })
    }
}

fn stamp(file: &File) -> Option<(u64, SystemTime)> {
    file.metadata()
        .and_then(|about| Ok((about.len(), about.modified()?)))
        .ok()
}

/// What has made a model. Only the module that it is from looks into it.
pub(crate) trait Codec: Any + fmt::Debug + Send + Sync + RefUnwindSafe {}

/// A tensor or a whole model, whose bytes are made as they are read.
pub(crate) trait Computed: fmt::Debug + Send + Sync + RefUnwindSafe {
    fn fill(&self, position: u64, buffer: &mut [u8]) -> Result<(), Error>;

    /// As [`Model::check_unchanged`], for those that it is made from.
    fn check_unchanged(&self) -> Result<(), Error> {
        Ok(())
    }
}

#[derive(Debug, Clone)]
enum Origin {
    File(Arc<Source>),
    Computed(Arc<dyn Computed>),
}

impl Origin {
    fn file(&self) -> Option<&Arc<Source>> {
        match self {
            Self::File(source) => Some(source),
            Self::Computed(_) => None,
        }
    }

    fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::File(a), Self::File(b)) => Arc::ptr_eq(a, b),
            (Self::Computed(a), Self::Computed(b)) => Arc::ptr_eq(a, b),
            _ => false,
        }
    }

    fn check_unchanged(&self) -> Result<(), Error> {
        match self {
            Self::Computed(computed) => computed.check_unchanged(),
            Self::File(source) if source.stamp.is_some() && source.stamp != stamp(&source.file) => {
                let cause = "it changed while it was being read; try again";
                Err(Error::read(&source.path, cause))
            }
            Self::File(_) => Ok(()),
        }
    }

    fn read(&self, position: u64, buffer: &mut [u8]) -> Result<(), Error> {
        let source = match self {
            Self::File(source) => source,
            Self::Computed(tensor) => return tensor.fill(position, buffer),
        };
        source
            .file
            .read_exact_at(buffer, position)
            .map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => {
                    Error::read(&source.path, "it was cut short while it was being read")
                }
                _ => Error::read(&source.path, error),
            })
    }
}

/// A stretch of the model's data that lies in one piece in one file, or is computed.
#[derive(Debug, Clone)]
struct Extent {
    offset: u64,
    len: u64,
    source: Origin,
    position: u64,
}

impl Model {
    /// A model whose data starts at `position` in `source`.
    pub(crate) fn within(source: Arc<Source>, position: u64, layout: Layout) -> Self {
        Self::in_one_piece(Origin::File(source), position, layout)
    }

    fn in_one_piece(source: Origin, position: u64, layout: Layout) -> Self {
        let whole = Extent {
            offset: 0,
            len: layout.data_len(),
            source,
            position,
        };
        Self::of_extents(layout, vec![whole])
    }

    fn of_extents(layout: Layout, extents: Vec<Extent>) -> Self {
        Self {
            layout,
            extents: extents.into(),
            hashes: Arc::default(),
            quantizer: None,
            growth: None,
            left_out: None,
        }
    }

    /// A model with no file, whose every tensor is what `computed` gives for it.
    pub(crate) fn computed(
        layout: Layout,
        mut computed: impl FnMut(&TensorInfo) -> Result<Arc<dyn Computed>, Error>,
    ) -> Result<Self, Error> {
        let mut extents = Vec::new();
        for tensor in layout.tensors().iter().filter(|tensor| tensor.bytes > 0) {
            extents.push(Extent {
                offset: tensor.offset,
                len: tensor.bytes,
                source: Origin::Computed(computed(tensor)?),
                position: 0,
            });
        }
        Ok(Self::of_extents(layout, extents))
    }

    /// A model with no file, whose data is what `computed` gives.
    pub(crate) fn made_by(layout: Layout, computed: Arc<dyn Computed>) -> Self {
        Self::in_one_piece(Origin::Computed(computed), 0, layout)
    }

    /// Tensors of other models under the given names, laid out as [`Layout::new`] does. No data is copied.
    pub(crate) fn gather<'a>(
        tensors: impl IntoIterator<Item = (&'a str, &'a Model, &'a TensorInfo)>,
        metadata: Option<Metadata>,
    ) -> Result<Self, Error> {
        let tensors: Vec<_> = tensors.into_iter().collect();
        let described = tensors
            .iter()
            .map(|(name, _, info)| (name.to_string(), info.dtype, info.shape.clone()));
        let layout = Layout::new(described, metadata)?;
        let mut placed: Vec<_> = tensors
            .iter()
            .filter_map(|(name, model, info)| Some((layout.tensor(name)?.offset, model, info)))
            .collect();
        placed.sort_by_key(|(offset, ..)| *offset);
        let mut extents: Vec<Extent> = Vec::new();
        for (offset, model, info) in placed {
            for piece in model.pieces(info.offset, info.bytes) {
                match extents.last_mut() {
                    Some(last)
                        if last.source.is_same(&piece.source)
                            && last.position + last.len == piece.position =>
                    {
                        last.len += piece.len;
                    }
                    _ => extents.push(Extent {
                        offset: offset + (piece.offset - info.offset),
                        ..piece
                    }),
                }
            }
        }
        Ok(Self::of_extents(layout, extents))
    }

    /// The same tensors, laid out as [`Layout::new`] does. No data is copied.
    pub fn aligned(&self) -> Result<Self, Error> {
        self.select(|_| true)
    }

    /// If it was opened from a folder with further weights: a sentence for the user on which those are, and why.
    pub fn left_out(&self) -> Option<&str> {
        self.left_out.as_deref()
    }

    pub(crate) fn with_left_out(self, note: String) -> Self {
        Self {
            left_out: Some(note.into()),
            ..self
        }
    }

    pub(crate) fn reads(&self, path: &Path) -> bool {
        self.extents
            .iter()
            .filter_map(|extent| extent.source.file())
            .any(|source| source.path == path)
    }

    /// What it holds.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Fills `buffer` from `offset` in the model's data.
    pub fn read_at(&self, offset: u64, mut buffer: &mut [u8]) -> Result<(), Error> {
        if offset.saturating_add(buffer.len() as u64) > self.layout.data_len() {
            return Err(Error::Invalid(format!(
                "the model has only {} bytes of data",
                self.layout.data_len()
            )));
        }
        for Extent {
            len,
            source,
            position,
            ..
        } in self.pieces(offset, buffer.len() as u64)
        {
            let (part, rest) = buffer.split_at_mut(len as usize);
            source.read(position, part)?;
            buffer = rest;
        }
        Ok(())
    }

    /// One whole tensor, in memory.
    pub fn read(&self, name: &str) -> Result<Vec<u8>, Error> {
        let info = self
            .layout
            .tensor(name)
            .ok_or_else(|| Error::Invalid(format!("the model has no tensor {name:?}")))?;
        let mut data = vec![0; info.bytes as usize];
        self.read_at(info.offset, &mut data)?;
        Ok(data)
    }

    /// Shows `len` bytes from `offset` to `visit`, a piece at a time.
    pub fn scan<E: From<Error>>(
        &self,
        offset: u64,
        len: u64,
        mut visit: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        const PIECE: u64 = 512 << 10;
        let mut buffer = vec![0; len.min(PIECE) as usize];
        for done in (0..len).step_by(PIECE as usize) {
            let piece = &mut buffer[..PIECE.min(len - done) as usize];
            self.read_at(offset.saturating_add(done), piece)?;
            visit(piece)?;
        }
        Ok(())
    }

    /// Checks that nobody has written to its files since they were opened, which could mix two models.
    pub fn check_unchanged(&self) -> Result<(), Error> {
        let mut runs = self.extents.chunk_by(|a, b| a.source.is_same(&b.source));
        runs.try_for_each(|run| run[0].source.check_unchanged())
    }

    /// The parts of the extents that hold a range of the data.
    fn pieces(&self, offset: u64, len: u64) -> impl Iterator<Item = Extent> {
        let (first, end) = (
            self.extents
                .partition_point(|extent| extent.offset + extent.len <= offset),
            offset + len,
        );
        self.extents[first..]
            .iter()
            .take_while(move |extent| len > 0 && extent.offset < end)
            .map(move |extent| {
                let start = extent.offset.max(offset);
                let (len, position) = (
                    (extent.offset + extent.len).min(end) - start,
                    extent.position + (start - extent.offset),
                );
                Extent {
                    offset: start,
                    len,
                    source: extent.source.clone(),
                    position,
                }
            })
    }
}
