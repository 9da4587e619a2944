#![doc = include_str!("../README.md")]

mod average;
mod blocks;
mod dtype;
mod error;
mod folder;
mod layout;
mod linux;
mod mapped;
mod mismatch;
mod model;
#[cfg(feature = "net")]
pub mod net;
mod npy;
mod npz;
mod open;
mod parts;
mod writer;

#[cfg(feature = "masks")]
pub use average::masks;
pub use average::{
    Average, Bits, Operand, Operation, Optimizer, Quantized, Reducer, Rounding, Stepped,
};
pub use dtype::Dtype;
pub use error::Error;
pub use folder::FolderFiles;
pub use layout::{Layout, Metadata, TensorInfo};
pub use mapped::MappedModel;
pub use model::{Growing, Model};
pub use writer::ModelWriter;

/// How far a long piece of work has come, in bytes of tensor data.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub struct Progress {
    /// Bytes dealt with.
    pub done: u64,
    /// Bytes in all, or 0 if that is not known.
    pub total: u64,
}
