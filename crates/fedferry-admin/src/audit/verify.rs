//! Reading the record, and checking its chain.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use serde_json::Value as Json;

use super::AuditLog;
use super::line::{self, FORMAT_VERSION, Line, MAX_LINE};
use crate::store_error::{At, StoreError};

/// A stretch of the record that is unbroken.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Chain {
    /// The number of its first line. That is 1, unless the oldest files have been moved away.
    pub first_line: u64,
    /// The number of its last line, or 0 if it has none.
    pub last_line: u64,
    /// That line's hash, which depends on every line before it.
    pub last_hash: String,
}

impl AuditLog {
    /// Shows each line to `visit`, the oldest first, and fails at the first one that breaks the chain.
    pub fn verify(&self, mut visit: impl FnMut(&Json)) -> Result<Chain, StoreError> {
        let (parts, latest) = self.snapshot()?;
        let mut chain = Chain::default();
        for part in parts {
            chain.follow(File::open(&part).at(&part)?, &part, &mut visit)?;
        }
        chain.follow(latest, &self.path, &mut visit)?;
        Ok(chain)
    }

    /// The rotated files, and the whole lines that the current one has now.
    fn snapshot(&self) -> Result<(Vec<PathBuf>, impl Read), StoreError> {
        let path = &self.path;
        loop {
            let file = File::open(path).at(path)?;
            file.lock_shared().at(path)?;
            if self.is_current(&file).at(path)? {
                let parts = self.parts()?;
                let len = file.metadata().at(path)?.len();
                file.unlock().at(path)?;
                return Ok((parts, file.take(len)));
            }
        }
    }
}

impl Chain {
    fn follow(
        &mut self,
        file: impl Read,
        path: &Path,
        visit: &mut impl FnMut(&Json),
    ) -> Result<(), StoreError> {
        let mut reader = BufReader::new(file);
        for number in 1_u64.. {
            let mut bytes = Vec::new();
            let mut limited = (&mut reader).take(MAX_LINE as u64);
            if limited.read_until(b'\n', &mut bytes).at(path)? == 0 {
                break;
            }
            let line = self
                .add(&bytes)
                .map_err(|fault| format!("the chain is broken: line {number} {fault}"));
            visit(&line.at(path)?.fields);
        }
        Ok(())
    }

    /// The error says what is wrong with the line.
    fn add(&mut self, bytes: &[u8]) -> Result<Line, &'static str> {
        let line = line::decode(bytes).ok_or(if bytes.ends_with(b"\n") {
            "is damaged"
        } else {
            "is cut short. A crash can do that, and the next line that is written mends it"
        })?;
        let Line { link, fields, .. } = &line;
        if !line.is_intact {
            return Err("has been changed");
        }
        if fields["format_version"].as_u64() > Some(FORMAT_VERSION) {
            return Err("was written by a later fedferry");
        }
        let follows = link.number.checked_sub(1) == Some(self.last_line)
            && fields["previous"] == self.last_hash;
        let is_first = self.last_line == 0;
        if !(follows || (is_first && link.is_rotation)) {
            return Err(
                "does not follow the one before, so lines have been removed, added or moved",
            );
        }
        if is_first {
            self.first_line = link.number;
        }
        self.last_line = link.number;
        self.last_hash.clone_from(&link.hash);
        Ok(line)
    }
}
