//! The forms in which NVFlare sends tensors, in its messages, its downloads and its tensor stream.
//!
//! All carry whole tensors, however large, so they go to disk and come from disk as their bytes pass.

mod flavor;
mod form;
pub(super) mod gather;
pub(super) mod item;
mod merge;
pub(super) mod outline;
mod spool;
pub(super) mod stream;
mod traffic;

pub use flavor::Flavor;
pub use form::{Form, Params};
pub use merge::MergeError;
pub(super) use merge::merge;
pub use outline::Outlined;
pub(super) use spool::Spool;
pub(super) use traffic::Traffic;
