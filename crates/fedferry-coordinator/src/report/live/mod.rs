//! A job while it runs, and how it has ended.

mod job;
mod metrics;
mod monitor;
mod page;
mod update;
mod viewers;

pub(crate) use job::{LocalJob, Shown, history_of};
pub(crate) use viewers::StatusSocket;
pub use viewers::{Viewers, ask_status};
