//! What the user sees: logs and progress on stderr, results on stdout.

pub(crate) mod logs;
mod terminal;

use std::io::{self, Write};
use std::process::ExitCode;

use fedferry_job::support::Summary;

pub(crate) use terminal::{LogFormat, Meter, Panel, meters, meters_for_log_files};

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
