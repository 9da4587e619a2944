use std::path::PathBuf;

use crate::{Growing, Layout, Model, Progress};

/// A fedferry peer's wish to send a model.
#[derive(Debug)]
#[non_exhaustive]
pub struct Offer<'a> {
    /// The cell that sends.
    pub peer: &'a str,
    /// The task that the model belongs to. It is the peer's text, so keep it out of paths.
    pub task: &'a str,
    /// What the model holds.
    pub layout: &'a Layout,
}

/// Where an accepted model goes. By default that is the receiver's own memory or folder.
#[derive(Default)]
pub struct Placement {
    pub(super) path: Option<PathBuf>,
    pub(super) partial: Option<PathBuf>,
    pub(super) spare: Option<PathBuf>,
    pub(super) basis: Option<Model>,
    pub(super) durable: bool,
    pub(super) on_progress: Option<Box<dyn FnMut(Progress) + Send>>,
    pub(super) on_begin: Option<Box<dyn FnOnce(Growing) + Send>>,
}

impl Placement {
    /// Into the file `path`, which is replaced once the model is whole, verified and safe on disk.
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self {
            path: Some(path.into()),
            durable: true,
            ..Self::default()
        }
    }

    /// Until it is whole, the model that goes [`at`](Self::at) a path is kept in `partial`, on the same file system.
    /// That file outlives a failure and a crash, and the next transfer through it sends only what it lacks.
    pub fn resume_from(self, partial: impl Into<PathBuf>) -> Self {
        Self {
            partial: Some(partial.into()),
            ..self
        }
    }

    /// If the file to [resume from](Self::resume_from) is not there, `spare` becomes it and is written over, as
    /// [`ModelWriter::recycle`](crate::ModelWriter::recycle) does.
    pub fn recycle(self, spare: impl Into<PathBuf>) -> Self {
        Self {
            spare: Some(spare.into()),
            ..self
        }
    }

    /// Blocks that `basis` has in the same place are copied from it instead of sent.
    pub fn basis(self, basis: Option<Model>) -> Self {
        Self { basis, ..self }
    }

    /// Does not wait for the disk, as [`ModelWriter::finish_unsynced`](crate::ModelWriter::finish_unsynced).
    pub fn unsynced(self) -> Self {
        Self {
            durable: false,
            ..self
        }
    }

    /// Gives `on_begin` the model before its first block, so that each block can be used as soon as it is verified.
    /// That model is given up if this attempt fails.
    pub fn on_begin(self, on_begin: impl FnOnce(Growing) + Send + 'static) -> Self {
        Self {
            on_begin: Some(Box::new(on_begin)),
            ..self
        }
    }

    /// Calls `on_progress` after each block.
    pub fn on_progress(self, on_progress: impl FnMut(Progress) + Send + 'static) -> Self {
        Self {
            on_progress: Some(Box::new(on_progress)),
            ..self
        }
    }
}
