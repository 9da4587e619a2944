//! What a job's processes print. It goes into files of bounded size, and its end is also kept in memory, so that the
//! cause of a failure can be shown even when the disk is full.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, PipeReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fedferry_job::support::files;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

/// Room for a long traceback, and for what a launcher prints after it.
const END_BYTES: usize = 64 << 10;

/// Where and how what is printed is kept.
pub struct Log {
    path: PathBuf,
    limit: u64,
    /// How Python's tracebacks begin a path within the copy of an app, and the same for the user's own folder.
    renaming: Option<[String; 2]>,
}

impl Log {
    pub fn at(path: &Path, limit: u64) -> Self {
        Self {
            path: path.into(),
            limit,
            renaming: None,
        }
    }

    /// This with tracebacks that name the files in `own`, and not their copies in `copy`.
    pub(super) fn naming(self, own: &Path, copy: &Path) -> io::Result<Self> {
        let start_of = |folder: &Path| format!("File \"{}", folder.join("").display());
        Ok(Self {
            renaming: Some([start_of(&copy.canonicalize()?), start_of(own)]),
            ..self
        })
    }

    /// Python writes each frame at once, so no path is split between two reads unless the pipe was full.
    fn renamed(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        let [copy, own] = self.renaming.as_ref()?;
        let rename = |chunk: std::str::Utf8Chunk<'_>| {
            [chunk.valid().replace(copy, own).as_bytes(), chunk.invalid()].concat()
        };
        Some(bytes.utf8_chunks().flat_map(rename).collect())
    }
}

#[derive(Clone)]
pub(super) struct Printed {
    pub(super) path: PathBuf,
    end: Arc<Mutex<VecDeque<u8>>>,
    /// Cancelled once nobody can print any more.
    pub(super) closed: CancellationToken,
}

impl Printed {
    /// For a log that another process writes.
    pub(super) fn at(path: &Path) -> Self {
        Self {
            path: path.into(),
            end: Arc::default(),
            closed: CancellationToken::new(),
        }
    }

    /// Adds all that comes through `pipe` to a log, and shows it on any `terminal`.
    pub(super) fn collect(
        mut pipe: PipeReader,
        settings: Log,
        mut terminal: Option<File>,
    ) -> io::Result<Self> {
        let mut log = RotatingLog::open(&settings.path, settings.limit)?;
        let printed = Self::at(&settings.path);
        let shared = printed.clone();
        let span = tracing::Span::current();
        std::thread::Builder::new().spawn(move || {
            let _job = span.enter();
            let _closes = shared.closed.clone().drop_guard();
            let mut buffer = vec![0; END_BYTES.min(log.part_limit as usize)];
            loop {
                match pipe.read(&mut buffer) {
                    Ok(len @ 1..) => {
                        let renamed = settings.renamed(&buffer[..len]);
                        let bytes = renamed.as_deref().unwrap_or(&buffer[..len]);
                        shared.remember(bytes);
                        log.add(bytes);
                        terminal.take_if(|terminal| terminal.write_all(bytes).is_err());
                    }
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    Ok(0) | Err(_) => return,
                }
            }
        })?;
        Ok(printed)
    }

    pub(super) fn remember(&self, bytes: &[u8]) {
        let mut end = self.end.lock();
        end.extend(bytes);
        let surplus = end.len().saturating_sub(END_BYTES);
        end.drain(..surplus);
    }

    pub(super) fn end(&self) -> String {
        String::from_utf8_lossy(self.end.lock().make_contiguous()).into_owned()
    }
}

/// `log.txt` is the latest part. Once there are more, `log.start.txt` is the first, and `log.previous.txt` the last but one.
struct RotatingLog {
    path: PathBuf,
    file: File,
    len: u64,
    part_limit: u64,
    has_failed: bool,
}

impl RotatingLog {
    fn open(path: &Path, limit: u64) -> io::Result<Self> {
        let file = files::append_privately(path)?;
        Ok(Self {
            path: path.into(),
            len: file.metadata()?.len(),
            file,
            part_limit: limit / 3,
            has_failed: false,
        })
    }

    /// A log that cannot be written does not stop its job.
    fn add(&mut self, bytes: &[u8]) {
        if let Err(error) = self.write(bytes)
            && !std::mem::replace(&mut self.has_failed, true)
        {
            tracing::warn!("cannot write {}: {error}", self.path.display());
        }
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.len + bytes.len() as u64 > self.part_limit {
            self.rotate()?;
        }
        self.file.write_all(bytes)?;
        self.len += bytes.len() as u64;
        Ok(())
    }

    fn rotate(&mut self) -> io::Result<()> {
        let ending = self.path.extension().unwrap_or_default().display();
        let [start, previous] =
            ["start", "previous"].map(|part| self.path.with_extension(format!("{part}.{ending}")));
        if start.exists() {
            fs::rename(&self.path, previous)?;
        } else {
            fs::rename(&self.path, start)?;
            tracing::info!(
                "{} is rotated from now on, to stay within --limit log",
                self.path.display()
            );
        }
        self.file = files::append_privately(&self.path)?;
        self.len = 0;
        Ok(())
    }
}
