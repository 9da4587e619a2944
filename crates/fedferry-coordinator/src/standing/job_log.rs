//! Each job's own copy of what the server logs of it, so that its owner misses no warning. All of it blocks.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use fedferry_job::support::files;

use crate::wire::{JobId, LogLine, PIECE};

const LOG: &str = "log.jsonl";
const EARLIER_LOG: &str = "log.1.jsonl";
/// Of one line's message, in bytes.
const MAX_MESSAGE: usize = 64 << 10;

#[derive(Clone)]
pub struct JobLogs {
    folder: PathBuf,
    /// Of one job's two files together.
    most_bytes: u64,
}

impl JobLogs {
    pub(super) fn new(folder: &Path, most_bytes: u64) -> Self {
        Self {
            folder: folder.into(),
            most_bytes,
        }
    }

    /// `job` is the id in the line's span.
    pub fn append(&self, job: &str, is_warning: bool, message: &str) {
        let Ok(id) = job.parse::<JobId>() else {
            return;
        };
        let line = LogLine {
            time: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            is_warning,
            message: message[..message.floor_char_boundary(MAX_MESSAGE)].into(),
        };
        // A failure cannot be logged from within the log, and the line stands in the server's own anyway.
        _ = self.write(&self.folder.join(id.as_str()), &line);
    }

    fn write(&self, folder: &Path, line: &LogLine) -> io::Result<()> {
        if len(folder) > self.most_bytes / 2 {
            fs::rename(folder.join(LOG), folder.join(EARLIER_LOG))?;
        }
        let text = serde_json::to_string(line)? + "\n";
        files::append_privately(&folder.join(LOG))?.write_all(text.as_bytes())
    }
}

/// That of the log in a job's `folder`.
pub(super) fn len(folder: &Path) -> u64 {
    folder.join(LOG).metadata().map_or(0, |about| about.len())
}

/// Some lines from the place `from`, and the place after them.
pub(super) fn read(folder: &Path, from: u64) -> (Vec<LogLine>, u64) {
    // A log that is shorter than that has been begun anew.
    let from = if from > len(folder) { 0 } else { from };
    let (mut lines, mut end) = (Vec::new(), from);
    let mut read = || {
        let mut file = BufReader::new(File::open(folder.join(LOG))?);
        file.seek(SeekFrom::Start(from))?;
        let mut line = Vec::new();
        while end - from < PIECE && file.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n")
        {
            end += line.len() as u64;
            lines.extend(serde_json::from_slice(&line).ok()); // a crash may have cut one short
            line.clear();
        }
        io::Result::Ok(())
    };
    _ = read(); // nothing has been logged yet
    (lines, end)
}
