//! A record that only grows: one JSON object a line, each bound to the one before by a hash.

mod line;
mod verify;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::json;

pub use verify::Chain;

use crate::store_error::{At, StoreError};
use line::{Link, MAX_LINE};

/// An audit record, to which several threads and processes can add at once.
///
/// Its chain shows a line that was changed, removed or added by hand. It cannot show that the last lines were cut off,
/// or that someone who may write the files has made the whole chain anew: for that, keep [`Chain::last_hash`] elsewhere.
#[derive(Debug, Clone)]
pub struct AuditLog {
    path: PathBuf,
    rotate_at: u64,
}

impl AuditLog {
    /// The record in the file `path`, such as `audit.jsonl`. That is made by the first line.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            rotate_at: u64::MAX,
        }
    }

    /// This, beginning a new file whenever one has `bytes`. The full one is renamed after its last line, as in
    /// `audit.0000001234.jsonl`, and is never removed.
    pub fn rotating_at(self, bytes: u64) -> Self {
        Self {
            rotate_at: bytes,
            ..self
        }
    }

    /// Adds the fields of `entry` as a line of at most 4 MiB, and returns once that would survive a power cut. The
    /// record's own keys are `format_version`, `line`, `time`, `previous` and `chain`.
    pub fn append(&self, entry: &impl Serialize) -> Result<(), StoreError> {
        self.add(entry)?.sync_data().at(&self.path)
    }

    /// As [`append`](Self::append), without waiting for the disk.
    pub fn append_unsynced(&self, entry: &impl Serialize) -> Result<(), StoreError> {
        self.add(entry).map(drop)
    }

    fn add(&self, entry: &impl Serialize) -> Result<File, StoreError> {
        let path = &self.path;
        loop {
            let file = self.lock().at(path)?;
            let latest = self.make_ready(&file)?;
            if file.metadata().at(path)?.len() < self.rotate_at.max(1) || latest.is_rotation {
                write_after(&file, &latest, entry).at(path)?;
                file.unlock().at(path)?;
                return Ok(file);
            }
            file.sync_data().at(path)?;
            fs::rename(path, self.part(latest.number)).at(path)?;
        }
    }

    fn lock(&self) -> io::Result<File> {
        loop {
            let file = File::options()
                .read(true)
                .append(true)
                .create(true)
                .mode(0o600)
                .open(&self.path)?;
            file.lock()?;
            if self.is_current(&file)? {
                return Ok(file);
            }
        }
    }

    /// Another process may have rotated `file` while its lock was awaited.
    fn is_current(&self, file: &File) -> io::Result<bool> {
        let open = file.metadata()?.ino();
        Ok(self.path.metadata().is_ok_and(|named| named.ino() == open))
    }

    /// Returns the line that the next one follows. First it mends a line that a crash has cut short, and joins a
    /// new file to the one before.
    fn make_ready(&self, file: &File) -> Result<Link, StoreError> {
        let path = &self.path;
        let cut_bytes = drop_unfinished_line(file).at(path)?;
        let mut latest = match last_link(file, path)? {
            Some(link) => link,
            None => self.begin(file)?,
        };
        if cut_bytes > 0 {
            let entry = json!({"event": "mended", "dropped_bytes": cut_bytes});
            latest = write_after(file, &latest, &entry).at(path)?;
        }
        Ok(latest)
    }

    fn begin(&self, empty: &File) -> Result<Link, StoreError> {
        File::open(self.folder())
            .and_then(|folder| folder.sync_all())
            .at(&self.path)?;
        let Some(part) = self.parts()?.pop() else {
            return Ok(Link::default());
        };
        let before = last_link(&File::open(&part).at(&part)?, &part)?;
        let entry = json!({"event": line::ROTATED});
        write_after(empty, &before.unwrap_or_default(), &entry).at(&self.path)
    }

    fn folder(&self) -> &Path {
        let parent = self.path.parent();
        parent
            .filter(|it| !it.as_os_str().is_empty())
            .unwrap_or(Path::new("."))
    }

    fn part(&self, last_line: u64) -> PathBuf {
        let ending = self.path.extension().unwrap_or_default().display();
        self.path
            .with_extension(format!("{last_line:010}.{ending}"))
    }

    /// The files that have been rotated, the oldest first.
    fn parts(&self) -> Result<Vec<PathBuf>, StoreError> {
        let mut numbers = Vec::new();
        for entry in fs::read_dir(self.folder()).at(self.folder())?.flatten() {
            let name = PathBuf::from(entry.file_name());
            let number = name.with_extension("");
            let number = number.extension().and_then(|it| it.to_str()?.parse().ok());
            numbers.extend(number.filter(|number| self.part(*number).ends_with(&name)));
        }
        numbers.sort_unstable();
        Ok(numbers
            .into_iter()
            .map(|number| self.part(number))
            .collect())
    }
}

/// After a failure the file is as it was.
fn write_after(mut file: &File, latest: &Link, entry: &impl Serialize) -> io::Result<Link> {
    let (text, link) = line::encode(latest, entry)?;
    let len = file.metadata()?.len();
    if let Err(error) = file.write_all(text.as_bytes()) {
        file.set_len(len)?;
        return Err(error);
    }
    Ok(link)
}

/// What follows the last line break before the file's final byte, with that byte.
fn last_line(file: &File) -> io::Result<Vec<u8>> {
    let len = file.metadata()?.len();
    let mut span = 4096;
    loop {
        let mut tail = vec![0; span.min(len) as usize];
        let start = len - tail.len() as u64;
        file.read_exact_at(&mut tail, start)?;
        let before_end = &tail[..tail.len().saturating_sub(1)];
        match before_end.iter().rposition(|byte| *byte == b'\n') {
            Some(index) => return Ok(tail.split_off(index + 1)),
            None if start == 0 => return Ok(tail),
            None if span > MAX_LINE as u64 => {
                return Err(io::Error::other("its last line is too long"));
            }
            None => span *= 8,
        }
    }
}

/// Returns how many bytes it has dropped. Nothing was done on the strength of such a line, since writing it failed.
fn drop_unfinished_line(mut file: &File) -> io::Result<u64> {
    let last = last_line(file)?;
    if last.is_empty() || last.ends_with(b"\n") {
        return Ok(0);
    }
    if line::decode(&last).is_some() {
        return file.write_all(b"\n").map(|()| 0);
    }
    file.set_len(file.metadata()?.len() - last.len() as u64)?;
    Ok(last.len() as u64)
}

fn last_link(file: &File, path: &Path) -> Result<Option<Link>, StoreError> {
    let last = last_line(file).at(path)?;
    if last.is_empty() {
        return Ok(None);
    }
    let damaged = "its last line is damaged; move the file elsewhere and keep it, so that a new one can begin";
    Ok(Some(line::decode(&last).ok_or(damaged).at(path)?.link))
}
