//! The messages between a site and its server, each a type with its encoding.
//!
//! NVFlare's header names stand in this folder and nowhere else in the program. Those that start with `fedferry` are
//! our own additions, which NVFlare ignores.

pub mod admin;
mod context;
pub mod job;
pub mod membership;
pub mod outcome;
pub mod seal;
pub mod secure;
pub mod task;
pub mod worker;

pub use context::{JobContext, SiteContext};

/// The NVFlare whose protocol this is, and whose worker a site can start.
pub const NVFLARE_RELEASE: &str = "2.9";

/// The items of a list that are text.
fn texts(list: &[fedferry_core::Value]) -> Vec<String> {
    let texts = list.iter().filter_map(|item| item.as_str());
    texts.map(String::from).collect()
}
