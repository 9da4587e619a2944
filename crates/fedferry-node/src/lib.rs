//! The `fedferry` program: a site, a coordinator, and tools for model files.
//!
//! This is a library only for a quicker build: cargo starts on a library while its dependencies are still being
//! optimised, and on a binary only after that. It has no interface for other programs.

mod cli;
mod commands;
mod demo;
mod signals;
mod ui;

use std::fmt;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use fedferry_job::support::{Limits, Summary, Unfinished};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use cli::{Cli, Command};
use commands::GlobalOptions;
use signals::{Signals, Stop};
use ui::logs::Log;

const INTERRUPTED: u8 = 130;

#[doc(hidden)]
pub fn main() -> ExitCode {
    let cli = Cli::read();
    fedferry_job::support::linux::limit_heaps();
    let options = GlobalOptions {
        limits: Limits::with(&cli.limit),
        log: Log::start(cli.log_format, cli.log_level),
    };
    let ending = tokio::runtime::Runtime::new()
        .map_err(anyhow::Error::from)
        .and_then(|runtime| {
            let ending = runtime.block_on(run(cli.command, options));
            runtime.shutdown_timeout(Duration::from_secs(2));
            ending
        });
    let (message, status) = match ending {
        Ok(summary) => return ui::print(summary, cli.json),
        Err(error) => (
            format!("{error:#}"),
            error.downcast_ref().map_or(1, Interrupted::status),
        ),
    };
    tracing::error!("{message}");
    let failure = Summary {
        text: String::new(),
        json: json!({"ok": false, "error": message}),
    };
    ui::print(failure, cli.json);
    status.into()
}

/// A signal has ended the command.
#[derive(Debug)]
struct Interrupted {
    by: Stop,
    /// How to go on.
    advice: Option<String>,
}

impl Interrupted {
    fn is_usual(&self) -> bool {
        [Stop::INTERRUPT, Stop::TERMINATE].contains(&self.by)
    }

    fn status(&self) -> u8 {
        if self.is_usual() {
            INTERRUPTED
        } else {
            128 + self.by.number as u8
        }
    }
}

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("interrupted")?;
        if !self.is_usual() {
            write!(f, " by {}", self.by.name)?;
        }
        self.advice
            .iter()
            .try_for_each(|advice| write!(f, "\n{advice}"))
    }
}

impl std::error::Error for Interrupted {}

/// Runs the command to its end, or until a signal makes it wind down. Ctrl-C cuts that short.
async fn run(command: Command, options: GlobalOptions) -> Result<Summary> {
    let mut signals = Signals::listen()?;
    let is_service = command.is_service();
    let stop = CancellationToken::new();
    let mut work = tokio::spawn(commands::run(command, options, stop.clone()));
    let by = tokio::select! {
        finished = &mut work => return finished?,
        by = signals.next() => by,
    };
    stop.cancel();
    let finished = tokio::select! {
        finished = work => finished?,
        () = signals.interrupt() => bail!(Interrupted { by: Stop::INTERRUPT, advice: None }),
    };
    // A service runs until it is stopped, so for a service manager's signal that is success.
    if is_service && by == Stop::TERMINATE {
        return finished;
    }
    let advice = finished
        .err()
        .and_then(|error| Some(error.downcast_ref::<Unfinished>()?.advice.clone()));
    bail!(Interrupted { by, advice })
}
