//! The streaming core: NVFlare's frames, FOBS values and streams, with no sockets, threads or clock.
//!
//! ```
//! use fedferry_core::{Limits, Shareable, fobs};
//!
//! let task = Shareable::new().with_header("current_round", 3);
//! let bytes = fobs::encode(&task.into())?;
//! let task = Shareable::try_from(fobs::decode(bytes, Limits::default())?.value)?;
//! assert_eq!(task.headers.u64("current_round"), Some(3));
//! # Ok::<(), fedferry_core::Error>(())
//! ```

mod buffer;
mod error;
pub mod fobs;
mod frame;
pub mod msgpack;
mod shareable;
pub mod stream;
mod value;

pub use buffer::AppendBuffer;
pub use error::Error;
pub use frame::{Frame, FrameKind};
pub use msgpack::Limits;
pub use shareable::{Dxo, Shareable};
pub use value::{Map, Object, Spilled, Value};
