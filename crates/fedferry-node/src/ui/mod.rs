//! What the user sees: logs and progress on stderr, results on stdout.

pub(crate) mod logs;
mod terminal;

use std::io::{self, IsTerminal, Write};
use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use fedferry_coordinator::{ServerOptions, Viewers};
use fedferry_job::support::{Limits, Summary};

pub(crate) use terminal::{LogFormat, Meter, leave_terminal_alone, meters};

const SITES_IN_PANEL: usize = 12;

pub(crate) fn server_options(limits: Limits) -> ServerOptions {
    ServerOptions {
        limits,
        transfer_meters: terminal::meters_for_log_files(),
        work_meters: meters(),
    }
}

/// With a panel, if the log goes to a terminal.
pub(crate) async fn viewers(monitor: Option<SocketAddr>) -> Result<Viewers> {
    let mut viewers = Viewers::listen(monitor).await?;
    if let Some(mut panel) = terminal::Panel::open() {
        viewers.show_with(move |snapshot| panel.show(snapshot.lines(SITES_IN_PANEL)));
    }
    Ok(viewers)
}

/// Asks at the terminal. Without one, it fails with the `remedy`.
pub(crate) fn confirm(question: &str, remedy: &str) -> Result<bool> {
    ensure!(
        io::stdin().is_terminal() && io::stderr().is_terminal(),
        "{remedy}"
    );
    write!(io::stderr(), "{question} [yes/no] ")?;
    let mut reply = String::new();
    io::stdin().read_line(&mut reply)?;
    Ok(["y", "yes"].contains(&reply.trim().to_lowercase().as_str()))
}

pub(crate) fn print(summary: Summary, json: bool) -> ExitCode {
    let is_failure = summary.json["ok"] == false;
    let text = if json {
        summary.json.to_string()
    } else {
        summary.text
    };
    // A reader such as `head` may stop early.
    if !text.is_empty()
        && let Err(error) = writeln!(io::stdout(), "{text}")
        && error.kind() != io::ErrorKind::BrokenPipe
    {
        tracing::error!("cannot write the result: {error}");
        return ExitCode::FAILURE;
    }
    if is_failure {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    }
}
