#![doc = include_str!("../README.md")]

mod body;
mod buffer;
mod cell;
mod cipher;
mod connect;
mod error;
mod exchange;
mod header;
mod hub;
mod identity;
mod inbound;
mod link;
mod linux;
mod message;
mod name;
mod path;
mod proxy;
mod secure;
mod serve;
mod settings;
mod tls;
mod transport;
mod url;
mod work;

pub use body::{Body, BodyWriter, Encoding};
#[doc(hidden)] // for fedferry-tensor, which depends on this exact version
pub use buffer::Buffer;
pub use cell::{Builder, Cell};
pub use error::{Error, Stage};
pub use fedferry_core as core;
pub use identity::{Certificate, Identity, Roots};
pub use message::{Arrival, Fault, Message, Request};
pub use name::check_name;
pub use proxy::Proxy;
pub use settings::Settings;
pub use tls::{Security, Trust};
pub use url::{Scheme, Url};
pub use work::Workers;

/// No lock in this crate guards anything that a panic could leave half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
