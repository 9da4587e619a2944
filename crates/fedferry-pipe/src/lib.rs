//! The pipe between a site and its trainer. Tasks, results and metrics cross it; a model crosses as a file.
//!
//! A trainer is a program that its site starts:
//!
//! ```no_run
//! use fedferry_pipe::{Outcome, Trainer};
//!
//! let trainer = Trainer::connect()?;
//! while let Some(task) = trainer.next_task()? {
//!     // Read `task.model`, train, and write the result to `task.result`.
//!     trainer.add_scalar("loss", 0.25, task.round);
//!     trainer.submit(&task, Outcome::weights(100.0))?;
//! }
//! # Ok::<(), fedferry_pipe::Error>(())
//! ```

mod error;
mod handler;
mod message;
mod metric;
mod sender;
mod task;
mod trainer;
mod unix;

pub use error::Error;
pub use handler::{Event, Handler, Liveness};
pub use message::{Message, Pipe};
pub use metric::{Metric, MetricBatch};
pub use sender::MetricsSender;
pub use task::{Outcome, Params, Task};
pub use trainer::Trainer;
pub use unix::{UnixListener, UnixPipe};

/// No lock in this crate guards anything that a panic could leave half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
