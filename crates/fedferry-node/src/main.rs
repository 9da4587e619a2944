//! The `fedferry` program: a site, a coordinator, and tools for model files.

mod app;
mod cli;
mod commands;
mod coordinator;
mod demo;
mod files;
mod job;
mod kit;
mod limits;
mod protocol;
mod site;
mod ui;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use cli::{Cli, Command};
use ui::Summary;

const INTERRUPTED: u8 = 130;

fn main() -> ExitCode {
    let Cli { command, json, limit } = Cli::read();
    limits::set(limit);
    ui::start_logging();
    let ending = tokio::runtime::Runtime::new().map_err(anyhow::Error::from).and_then(|runtime| {
        let ending = runtime.block_on(run(command));
        runtime.shutdown_timeout(Duration::from_secs(2));
        ending
    });
    let (message, status) = match ending {
        Ok(Some(summary)) => return summary.print(json),
        Ok(None) => ("interrupted".into(), INTERRUPTED),
        Err(error) => (format!("{error:#}"), 1),
    };
    tracing::error!("{message}");
    Summary { text: String::new(), json: json!({"ok": false, "error": message}) }.print(json);
    status.into()
}

/// Runs the command to its end, or until a signal makes it wind down, which gives `None`.
async fn run(command: Command) -> Result<Option<Summary>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    // A site runs until it is stopped, so for a service manager's signal that is success.
    let is_service = matches!(command, Command::Site { .. });
    let stop = CancellationToken::new();
    let mut work = tokio::spawn(commands::run(command, stop.clone()));
    let is_ordinary_end = tokio::select! {
        finished = &mut work => return finished?.map(Some),
        _ = interrupt.recv() => false,
        _ = terminate.recv() => is_service,
    };
    stop.cancel();
    let finished = work.await?;
    if is_ordinary_end { finished.map(Some) } else { Ok(None) }
}

/// Runs blocking work off the async threads.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Runs `work` unless `stop` comes first.
async fn unless_stopped<T>(stop: &CancellationToken, work: impl Future<Output = Result<T>>) -> Result<T> {
    stop.run_until_cancelled(work).await.unwrap_or_else(|| anyhow::bail!("interrupted"))
}

/// No lock in this program guards anything that a panic could leave half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
