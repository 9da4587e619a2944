#![doc = include_str!("../README.md")]

mod buffer;
mod error;
pub mod fobs;
mod frame;
mod map;
pub mod msgpack;
#[cfg(feature = "serde")]
mod serialize;
mod shareable;
pub mod stream;
mod value;

pub use buffer::{AppendBuffer, view};
pub use error::Error;
pub use frame::{Frame, FrameKind};
pub use map::{Map, Pairs};
pub use msgpack::Limits;
pub use shareable::{Dxo, Shareable};
pub use value::{Object, Spilled, Value};
