//! What every way of running a trainer can do.

use std::convert::Infallible;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use fedferry_job::datasets::DatasetPaths;
use fedferry_job::support::socket::Listener;
use fedferry_pipe::Pipe;
use futures_util::future::{BoxFuture, pending};
use futures_util::stream::{self, BoxStream};
use tokio::process::Command;
use tokio::sync::watch;

use crate::images::Image;
use crate::processes::Processes;
use crate::program::Program;

/// The scheduler's reason, while a trainer waits in a queue.
pub type Queued = watch::Sender<Option<String>>;

/// A pipe for each of a trainer's processes that connects.
pub type Connections = BoxStream<'static, io::Result<Box<dyn Pipe>>>;

pub struct Launched {
    /// To watch the trainer, and to end it.
    pub processes: Processes,
    pub connections: Connections,
}

pub trait Launcher: Send + Sync {
    /// How trainers run, as the end of a sentence.
    fn describe(&self) -> String;

    /// Starts a trainer without waiting for it. `number` counts its earlier starts in this job.
    fn start(&self, program: &Program, number: u64, queued: &Queued) -> Result<Launched>;

    /// Starts the site's Python, or that of a job's `image`, as trainers have it. It takes that Python's arguments.
    fn python(&self, image: Option<&Image>) -> Result<Command>;

    /// Fails if it could not show a trainer just the datasets that its job lists. An error names no path.
    fn check_datasets(&self, _datasets: &DatasetPaths) -> Result<()> {
        Ok(())
    }

    /// Follows its trainers while the site runs, and ends those that an earlier process of the site has left. Those
    /// on this machine need neither, since the site finds them by their [`Mark`](super::Mark).
    fn keep_watch(&self) -> BoxFuture<'_, Infallible> {
        Box::pin(pending())
    }

    /// How much longer than on one machine a word from the trainer, or of its end, may take.
    fn slack(&self) -> Duration {
        Duration::ZERO
    }

    /// Where the site is to read the result that a trainer has `written`.
    fn take_result(&self, _program: &Program, written: &Path) -> Result<PathBuf> {
        Ok(written.into())
    }

    /// What the operator should bear in mind when a trainer has failed.
    fn reminder(&self) -> Option<String> {
        None
    }
}

/// A socket for a trainer on this machine, and those who connect to it. It goes when they are no longer awaited.
pub(super) fn listen(folder: &Path, number: u64) -> Result<(PathBuf, Connections)> {
    let socket = folder.join(format!("p{number}.sock"));
    let listener = Listener::bind(&socket)?;
    let removed_at_the_end = tempfile::TempPath::try_from_path(&socket)?;
    let connections = stream::unfold((listener, removed_at_the_end), |held| async {
        let pipe = held.0.accept().await;
        Some((pipe.map(|pipe| Box::new(pipe) as Box<dyn Pipe>), held))
    });
    Ok((socket, Box::pin(connections)))
}
