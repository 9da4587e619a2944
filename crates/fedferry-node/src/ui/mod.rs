//! What the user sees: logs and progress on stderr, results on stdout.

pub(crate) mod logs;
mod meter;
mod panel;
mod terminal;

use std::io::{self, Write};
use std::process::ExitCode;

pub(crate) use meter::Meter;
pub(crate) use panel::Panel;
pub(crate) use terminal::LogFormat;

/// A command's result, for people and for programs.
pub(crate) struct Summary {
    pub(crate) text: String,
    pub(crate) json: serde_json::Value,
}

impl Summary {
    /// For a command that has nothing to say but that it has ended well.
    pub(crate) fn done() -> Self {
        Self {
            text: String::new(),
            json: serde_json::json!({"ok": true}),
        }
    }

    pub(crate) fn print(self, json: bool) -> ExitCode {
        let is_failure = self.json["ok"] == false;
        let text = if json {
            self.json.to_string()
        } else {
            self.text
        };
        match if text.is_empty() {
            Ok(())
        } else {
            writeln!(io::stdout(), "{text}")
        } {
            // A reader such as `head` may stop early.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                tracing::error!("cannot write the result: {error}");
                ExitCode::FAILURE
            }
            _ if is_failure => ExitCode::FAILURE,
            _ => ExitCode::SUCCESS,
        }
    }
}

/// Text from a file or a peer, with its control characters spelt out so that it cannot steer a terminal.
pub(crate) fn printable(text: &str) -> String {
    // Some viewers also break lines at the first two of these, and the others turn text around.
    let steers = |char: char| {
        char.is_control() || matches!(char, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.chars()
        .map(|char| {
            if steers(char) {
                char.escape_default().to_string()
            } else {
                char.into()
            }
        })
        .collect()
}
