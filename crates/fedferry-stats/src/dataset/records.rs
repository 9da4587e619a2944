//! The records of a file, whatever its encoding and its line ends, each with the number of its line.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use csv::ByteRecord;
use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

use super::{Dataset, unreadable};
use crate::error::{Error, Result};

/// Of one record, in bytes.
const MAX_RECORD: usize = 1 << 20;
const BUFFER: usize = 64 << 10;

/// A file as UTF-8, with a line feed at the end of each line.
struct Text {
    decoded: DecodeReaderBytes<File, Vec<u8>>,
    is_after_return: bool,
    has_ended: bool,
    /// How much more may be read for the present record.
    room: usize,
}

impl Text {
    /// Returns how many bytes are left.
    fn mend_line_ends(&mut self, bytes: &mut [u8]) -> usize {
        if !self.is_after_return && !bytes.contains(&b'\r') {
            return bytes.len();
        }
        let mut kept = 0;
        for index in 0..bytes.len() {
            let byte = bytes[index];
            if !(self.is_after_return && byte == b'\n') {
                bytes[kept] = if byte == b'\r' { b'\n' } else { byte };
                kept += 1;
            }
            self.is_after_return = byte == b'\r';
        }
        kept
    }
}

impl Read for Text {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !self.has_ended && !buffer.is_empty() {
            let len = self.decoded.read(buffer)?;
            if len == 0 {
                self.has_ended = true;
                buffer[0] = b'\n';
                return Ok(1);
            }
            let room = self.room.checked_sub(len);
            self.room = room.ok_or(io::ErrorKind::FileTooLarge)?;
            match self.mend_line_ends(&mut buffer[..len]) {
                0 => {}
                kept => return Ok(kept),
            }
        }
        Ok(0)
    }
}

pub(super) struct Records {
    reader: csv::Reader<Text>,
    /// The latest.
    pub(super) record: ByteRecord,
    /// Where that begins, from 1.
    pub(super) line: u64,
    /// Whether a quoted cell of it holds a line's end.
    pub(super) spans_lines: bool,
}

impl Records {
    pub(super) fn open(path: &Path, dataset: &Dataset, delimiter: u8) -> Result<Self> {
        // Opening a pipe would wait for ever.
        if !path.metadata().map_err(unreadable)?.is_file() {
            return Err(Error::data("it is no plain file; set path to a table"));
        }
        let text = Text {
            decoded: DecodeReaderBytesBuilder::new()
                .encoding(dataset.encoding())
                .bom_override(true)
                .utf8_passthru(true)
                .strip_bom(true)
                .build(File::open(path).map_err(unreadable)?),
            is_after_return: false,
            has_ended: false,
            room: 0,
        };
        let reader = csv::ReaderBuilder::new()
            .delimiter(delimiter)
            .terminator(csv::Terminator::Any(b'\n'))
            .has_headers(false)
            .flexible(true)
            .buffer_capacity(BUFFER)
            .from_reader(text);
        Ok(Self {
            reader,
            record: ByteRecord::new(),
            line: 0,
            spans_lines: false,
        })
    }

    /// Moves to the next record that has anything in it, and says whether there is one.
    pub(super) fn advance(&mut self) -> Result<bool> {
        loop {
            let start = self.reader.position().line();
            self.reader.get_mut().room = MAX_RECORD + BUFFER;
            let read = self.reader.read_byte_record(&mut self.record);
            if !read.map_err(|error| failure(error, start))? {
                return Ok(false);
            }
            // The reader passes over empty lines by itself, so the record need not begin where it did.
            let last = self.reader.position().line().saturating_sub(1);
            let bytes = self.record.as_slice();
            let mut line_ends = 0;
            if last > start {
                line_ends = bytes.iter().filter(|byte| **byte == b'\n').count() as u64;
            }
            self.line = last.saturating_sub(line_ends).max(start);
            self.spans_lines = line_ends > 0;
            if !bytes.trim_ascii().is_empty() {
                return Ok(true);
            }
        }
    }
}

fn failure(error: csv::Error, line: u64) -> Error {
    match error.into_kind() {
        csv::ErrorKind::Io(error) if error.kind() != io::ErrorKind::FileTooLarge => {
            unreadable(error)
        }
        _ => Error::data(format!(
            "line {line}: its row is past the limit of 1 MiB; look there for a quote that is never closed"
        )),
    }
}
