//! How a job ended at a site.

use std::path::Path;

use fedferry_core::Map;
use serde::{Deserialize, Serialize};

use crate::support::bounded_cause;

/// NVFlare's codes. A stock worker may name others.
pub mod code {
    pub const DONE: i64 = 0;
    /// A failure that leaves the job's fate to the server.
    pub const LATE_FAILURE: i64 = 1;
    pub const ABORTED: i64 = 9;
    pub const EXCEPTION: i64 = 101;
    /// The site failed the job, which was not at fault.
    pub const INFRASTRUCTURE: i64 = 104;
}

/// A site also stores this, in `site.json`.
#[derive(Clone, Serialize, Deserialize)]
pub struct ExitReport {
    pub code: i64,
    pub reason: Option<String>,
}

impl ExitReport {
    pub const DONE: Self = Self {
        code: code::DONE,
        reason: None,
    };

    pub fn failed(code: i64, reason: impl std::fmt::Display) -> Self {
        Self {
            code,
            reason: Some(format!("{reason:#}")),
        }
    }

    pub fn is_done(&self) -> bool {
        self.code == code::DONE
    }
}

#[derive(Clone)]
pub struct JobOutcome {
    pub job: String,
    pub ending: ExitReport,
}

impl JobOutcome {
    pub(super) fn encode(&self) -> Map {
        Map::new()
            .with("job_id", &self.job)
            .with("code", self.ending.code)
            .with("reason", self.ending.reason.as_deref())
    }

    pub(super) fn decode(fields: &Map) -> Self {
        let code = fields.get("code").and_then(|code| code.as_i64());
        let reason = fields.str("reason").map(bounded_cause);
        Self {
            job: fields.str("job_id").unwrap_or_default().into(),
            ending: ExitReport {
                code: code.unwrap_or(code::EXCEPTION),
                reason,
            },
        }
    }
}

/// In a failure's cause, all that follows this may be what a trainer has printed. Stored outcomes have it too.
const QUOTE: &str = " ends with:\n";

/// The end of a log, as part of a failure's cause.
pub fn quote_log(log: &Path, end: &str) -> String {
    format!("{}{QUOTE}{end}", log.display())
}

/// What a `cause` says before it quotes a log, if it does. Nothing marks where a quotation ends.
pub fn before_quoted_log(cause: &str) -> Option<&str> {
    Some(cause.split_once(QUOTE)?.0)
}

/// A site adds this to a trainer's failure, since the trainer's own words stay there.
pub const MISSES_A_FILE: &str = "it seems to miss a file";

/// Whether `text`, which is a failure's cause or what a trainer has printed, tells of a missing file.
pub fn tells_of_missing_file(text: &str) -> bool {
    let signs = [
        MISSES_A_FILE,
        "No such file",
        "FileNotFoundError",
        "ModuleNotFoundError",
        ": not found",
    ];
    signs.iter().any(|sign| text.contains(sign))
}
