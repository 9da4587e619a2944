#![doc = include_str!("../README.md")]

mod body;
mod buffer;
mod cell;
mod cipher;
mod dial;
mod encoding;
mod error;
mod exchange;
mod greeting;
mod header;
mod identity;
mod inbound;
mod keyring;
mod link;
mod linux;
mod listen;
mod message;
mod name;
mod pending;
mod proxy;
mod revocations;
mod route;
mod router;
mod serve;
mod settings;
mod tls;
mod transport;
mod url;
mod work;

pub use body::{Body, BodyWriter};
#[doc(hidden)] // for fedferry-tensor, which depends on this exact version
pub use buffer::Buffer;
pub use cell::{Builder, Cell};
pub use encoding::Encoding;
pub use error::{DialFailure, Error, Stage};
pub use fedferry_core as core;
pub use identity::{Certificate, Identity, Roots};
pub use message::{Arrival, Fault, Message, Request};
pub use name::check_name;
pub use proxy::Proxy;
pub use revocations::Revocations;
pub use settings::Settings;
pub use tls::{Security, Trust};
pub use url::{Scheme, Url};
pub use work::Workers;
