//! Cells: named endpoints that exchange requests and streams with each other and with NVFlare's cells.
//!
//! ```
//! use std::time::Duration;
//! use fedferry_net::{Cell, Message, Security};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), fedferry_net::Error> {
//! let server = Cell::builder("server").build()?;
//! server.handle("task", "echo", |request| async { Ok(request.message) });
//! let url = server.listen(&"tcp://127.0.0.1:0".parse()?, &Security::Clear).await?;
//!
//! let site = Cell::builder("site-1").build()?;
//! site.connect(&url, &Security::Clear, Some("server")).await?;
//! let reply = site.request("server", "task", "echo", Message::new("hi"), Duration::from_secs(5)).await?;
//! assert_eq!(reply.body.value().await?.as_str(), Some("hi"));
//! # Ok(()) }
//! ```

mod body;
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

pub use body::{Body, BodyWriter, Encoding};
pub use cell::{Builder, Cell};
pub use error::{Error, Stage};
pub use identity::{Certificate, Identity, Roots};
pub use message::{Arrival, Fault, Message, Request};
pub use name::{check_name, is_within};
pub use proxy::Proxy;
pub use settings::Settings;
pub use tls::{Security, Trust};
pub use url::{Scheme, Url};

/// No lock in this crate guards anything that a panic could leave half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
