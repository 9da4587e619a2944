//! The admin commands that a server sends to a site, processed synchronously over an [`Engine`] that you supply.
//!
//! ```
//! use fedferry_admin::{AdminMessage, Dispatcher, Engine, topic};
//! use fedferry_core::Map;
//! use fedferry_resource::{Allocation, ListPool, Manager};
//!
//! struct Site(Manager);
//!
//! impl Engine for Site {
//!     fn resources(&self) -> &Manager { &self.0 }
//!     fn start_job(&self, _: &str, _: &Map, _: Allocation) -> Result<(), String> { Err("nothing is deployed".into()) }
//!     fn abort_job(&self, _: &str) -> bool { false }
//! }
//!
//! let site = Site(Manager::new(ListPool::new([("gpu", ["0"])])?));
//! let reply = Dispatcher::standard().dispatch(&site, &AdminMessage::new(topic::REPORT_RESOURCES, ()));
//! assert_eq!(reply.body.as_str(), Some(r#"{"allocated_resources":{},"reserved_resources":{},"resources":{"gpu":["0"]}}"#));
//! # Ok::<(), fedferry_resource::ConfigError>(())
//! ```

mod dispatcher;
mod message;
mod policy;
mod processors;
mod report;

pub use dispatcher::{Dispatcher, Engine};
pub use message::{AdminMessage, header, topic};
pub use policy::{Person, Policy, PolicyError};
