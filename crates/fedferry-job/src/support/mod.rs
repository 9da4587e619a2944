//! Plumbing that every part of the program uses. It knows nothing of sites, jobs or messages.

pub mod files;
pub mod hashes;
pub mod http;
pub mod limits;
pub mod linux;
pub mod names;
pub mod socket;
pub mod spare;
mod words;

use std::path::Path;

use anyhow::{Context, Result};
use fedferry_tensor::Model;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span};

pub use limits::Limits;
pub use words::{
    Meter, Meters, Summary, Unfinished, a_few, bounded_cause, columns, counted, duration,
    first_line, job_span, printable, size,
};

/// Runs blocking work off the async threads, as part of the same job in the log.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let span = Span::current();
    tokio::task::spawn_blocking(move || span.in_scope(work)).await?
}

/// Starts a task, as part of the same job in the log.
pub fn spawn<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
    tokio::spawn(work.in_current_span())
}

/// Runs `work` unless `stop` comes first.
pub async fn unless_stopped<T>(
    stop: &CancellationToken,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let outcome = stop.run_until_cancelled(work).await;
    outcome.context("interrupted")?
}

/// Opens a model that the user has named, and warns of any weights in its folder that are not part of it.
pub fn open_model(path: &Path) -> Result<Model> {
    let model = Model::open(path)?;
    if let Some(note) = model.left_out() {
        tracing::warn!("{note}");
    }
    Ok(model)
}
