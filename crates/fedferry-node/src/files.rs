//! Small files, read as people save them and written whole or not at all.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;

const MAX_TEXT: u64 = 16 << 20;
/// How long what a broken transfer left waits for its resumption.
const ABANDONED_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);

/// Reads UTF-8, or UTF-16 with a byte-order mark as Windows tools write it.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let read = || {
        let about = fs::metadata(path)?;
        ensure!(!about.is_dir(), "it is a folder, not a file");
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_TEXT + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_TEXT, "it is past the limit of {MAX_TEXT} bytes for a text file");
        let utf16 = |unit: fn([u8; 2]) -> u16| {
            String::from_utf16(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
        };
        let text = match bytes[..] {
            [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
            [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
            _ => String::from_utf8(bytes).ok(),
        };
        let text = text.context("it is not UTF-8 text; save it as UTF-8")?;
        Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).with_context(|| format!("cannot use {}", path.display()))
}

/// Reads one of our own files, unless a later release wrote it.
pub(crate) fn read_versioned(path: &Path, known: u32) -> Result<serde_json::Value> {
    let json: serde_json::Value = read_json(path)?;
    let (shown, version) = (path.display(), &json["format_version"]);
    ensure!(*version == known, "{shown} has format_version {version}; it needs a later fedferry");
    Ok(json)
}

/// Replaces a file, for its owner only, so that a crash leaves the old content or the new.
pub(crate) fn write_durably(path: &Path, content: &[u8]) -> Result<()> {
    let write = || -> io::Result<()> {
        let folder = path.parent().unwrap_or(Path::new("."));
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(content)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        sync_folder(folder)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

pub(crate) fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

/// Removes the files in `folder` that `is_ours` knows by name, and that nothing has written for a week.
pub(crate) fn remove_abandoned(folder: &Path, is_ours: impl Fn(&str) -> bool) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        if is_ours(&entry.file_name().to_string_lossy()) && age().is_some_and(|age| age > ABANDONED_AFTER) {
            _ = fs::remove_file(entry.path()); // it may be someone else's
        }
    }
}

pub(crate) fn write(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    path.parent().map(create_folder).transpose()?;
    fs::write(path, content).with_context(|| format!("cannot write {}", path.display()))
}

pub(crate) fn create_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format!("cannot create the folder {}", path.display()))
}

pub(crate) fn create_private_folder(path: &Path) -> Result<()> {
    path.parent().map(create_folder).transpose()?;
    let created = DirBuilder::new().recursive(true).mode(0o700).create(path);
    created.with_context(|| format!("cannot create the folder {}", path.display()))
}

/// An empty private folder, in place of whatever an earlier process left there.
pub(crate) fn fresh_folder(path: &Path) -> Result<()> {
    _ = fs::remove_dir_all(path); // there is usually none
    create_private_folder(path)
}

/// Locks `folder` for as long as the returned file is open. `taken` says what it means if another process has it.
pub(crate) fn lock_folder(folder: &Path, taken: &str) -> Result<File> {
    create_private_folder(folder)?;
    // A new folder's own name must be on disk before anything in it counts as durable.
    folder.ancestors().skip(1).take(3).for_each(|above| _ = sync_folder(&above.join(".")));
    let path = folder.join("lock");
    let file = File::create(&path).with_context(|| format!("cannot write {}", path.display()))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => bail!("{taken}"),
        Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {}", path.display())),
    }
}

/// The last lines of a log after its first `skip` bytes, or nothing if it cannot be read.
pub(crate) fn tail(path: &Path, skip: u64, lines: usize) -> String {
    let mut bytes = Vec::new();
    _ = File::open(path).and_then(|mut file| {
        file.seek(io::SeekFrom::Start(file.metadata()?.len().saturating_sub(8192).max(skip)))?;
        file.take(8192).read_to_end(&mut bytes)
    });
    let text = String::from_utf8_lossy(&bytes);
    let all: Vec<_> = text.trim_end().lines().collect();
    all[all.len().saturating_sub(lines)..].join("\n")
}
