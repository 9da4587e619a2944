#![doc = include_str!("../README.md")]

mod arrays;
mod error;
mod handler;
mod message;
mod metrics;
mod pipes;
mod pooled;
mod spend;
mod task;
mod trainer;
pub mod workflow;

pub use arrays::{array, without_arrays};
pub use error::Error;
pub use fedferry_core as core;
pub use handler::{Event, Handler, Liveness};
pub use message::Message;
pub use metrics::{
    DataType, JsonLinesWriter, Metric, MetricBatch, MetricsReceiver, MetricsSender,
    MetricsSettings, MetricsWriter, TensorBoardWriter, Tracker,
};
pub use pipes::{FolderPipe, MemoryPipe, Pipe, UnixListener, UnixPipe};
pub use pooled::{Auc, Pooled, without_pooling};
pub use spend::Spend;
pub use task::{Outcome, Params, Task};
pub use trainer::Trainer;

/// No lock in this crate guards anything that a panic could leave half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
