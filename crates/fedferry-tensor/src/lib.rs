//! Model files, exact federated averaging and, with the `net` feature, verified transfer between cells.
//!
//! Nothing here holds a whole model or a whole tensor in memory, unless the caller asks for it.
//!
//! ```
//! use fedferry_tensor::{Average, Dtype, Layout, Model, ModelWriter};
//!
//! let folder = tempfile::tempdir()?;
//! let layout = Layout::new([("w".to_owned(), Dtype::F32, vec![1])], None)?;
//! let mut average = Average::new();
//! for (site, value, weight) in [("a", 1.0f32, 3.0), ("b", 5.0, 1.0)] {
//!     let mut writer = ModelWriter::create(&folder.path().join(site), layout.clone())?;
//!     writer.write(&value.to_le_bytes())?;
//!     average.add(site, writer.finish()?, weight);
//! }
//! let mean: Model = average.write(&folder.path().join("mean.safetensors"), |_| true)?;
//! assert_eq!(mean.read("w")?, 2.0f32.to_le_bytes());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod average;
mod dtype;
mod error;
mod layout;
mod mapped;
mod model;
#[cfg(feature = "net")]
pub mod net;
#[cfg(feature = "net")]
mod npy;
mod open;
mod writer;

pub use average::Average;
pub use dtype::Dtype;
pub use error::Error;
pub use layout::{Layout, Metadata, TensorInfo};
pub use mapped::MappedModel;
pub use model::Model;
pub use writer::ModelWriter;

/// How far a long piece of work has come, in bytes of tensor data.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub struct Progress {
    /// Bytes dealt with.
    pub done: u64,
    /// Bytes in all.
    pub total: u64,
}
