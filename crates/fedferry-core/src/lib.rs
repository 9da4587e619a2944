#![doc = include_str!("../README.md")]

mod buffer;
mod error;
pub mod fobs;
mod frame;
pub mod msgpack;
mod protocol;
#[cfg(feature = "serde")]
mod serialize;
mod shareable;
pub mod stream;
mod value;

pub use buffer::{AppendBuffer, view};
pub use error::Error;
pub use frame::{Frame, FrameKind};
pub use msgpack::Limits;
pub use protocol::{OtherProtocol, Protocol};
pub use shareable::{Dxo, Shareable};
pub use value::{Map, Object, Pairs, Spilled, Value};
