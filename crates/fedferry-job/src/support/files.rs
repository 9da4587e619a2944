//! Small files, read as people save them and written whole or not at all.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;

const MAX_TEXT: u64 = 16 << 20;
const MAX_TAIL: u64 = 8 << 10;
/// Files that are still being written are named like this, by the tensor crate too.
const DRAFT_PREFIX: &str = ".fedferry-";
const DRAFT_SUFFIX: &str = ".partial";
/// How long what a broken transfer left waits for its resumption.
const ABANDONED_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);

/// Whether anything has this name. A folder that cannot be searched, or a link that leads nowhere, is an error: either
/// may hide a guard.
pub fn is_there(path: &Path) -> Result<bool> {
    let unreadable = |path: &Path| format!("cannot read {}", path.display());
    for (depth, part) in path.ancestors().enumerate() {
        match fs::metadata(part) {
            Ok(_) => return Ok(depth == 0),
            Err(error) if error.kind() == io::ErrorKind::NotFound => ensure!(
                !part.is_symlink(),
                "{}: it is a link that leads nowhere; mend it or remove it",
                unreadable(part)
            ),
            Err(error) => return Err(error).with_context(|| unreadable(part)),
        }
    }
    Ok(false)
}

/// The sorted paths in a folder, or none if [`is_there`] says that there is no such folder.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    if !is_there(folder)? {
        return Ok(Vec::new());
    }
    let read = || -> io::Result<Vec<PathBuf>> {
        let entries = folder.read_dir()?;
        entries.map(|entry| Ok(entry?.path())).collect()
    };
    let mut paths = read().with_context(|| format!("cannot read {}", folder.display()))?;
    paths.sort();
    Ok(paths)
}

/// A path as it is written, or else as it is meant if it starts with `~` or has Windows' backslashes.
pub(crate) fn resolve(folder: &Path, written: &Path) -> PathBuf {
    let turned = PathBuf::from(written.to_string_lossy().replace('\\', "/"));
    let at_home = turned
        .strip_prefix("~")
        .ok()
        .and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    let mut readings = [folder.join(written), folder.join(turned)]
        .into_iter()
        .chain(at_home);
    readings
        .find(|path| path.exists())
        .unwrap_or_else(|| folder.join(written))
}

/// The last part of a path, as text.
pub fn name_of(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().into_owned()
}

/// Reads UTF-8, or UTF-16 with a byte-order mark as Windows tools write it.
pub fn read_text(path: &Path) -> Result<String> {
    let read = || {
        let about = fs::metadata(path)?;
        ensure!(!about.is_dir(), "it is a folder, not a file");
        let mut bytes = Vec::new();
        File::open(path)?
            .take(MAX_TEXT + 1)
            .read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() as u64 <= MAX_TEXT,
            "it is past the limit of {MAX_TEXT} bytes for a text file"
        );
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(!is_malformed, "it is not UTF-8 text; save it as UTF-8");
        Ok(text.into_owned())
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// As much of the start of any file as a text may have, with whatever is no text replaced.
pub(crate) fn read_text_start(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_TEXT).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// TOML knows no line that ends in a lone CR, as some old editors save them.
pub(crate) fn read_toml_text(path: &Path) -> Result<String> {
    Ok(read_text(path)?.replace("\r\n", "\n").replace('\r', "\n"))
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?)
        .with_context(|| format!("cannot use {}", path.display()))
}

/// Accepts every version of a stored format up to the `current` one.
pub fn check_version(version: u64, current: u32) -> Result<()> {
    ensure!(
        version > 0,
        "its format_version is 0, and versions count from 1"
    );
    ensure!(
        version <= current.into(),
        "its format_version is {version}, and this fedferry reads up to {current}; it needs a later fedferry"
    );
    Ok(())
}

/// Reads one of our own files, unless a later release wrote it.
pub fn read_versioned(path: &Path, current: u32) -> Result<serde_json::Value> {
    let json: serde_json::Value = read_json(path)?;
    let version = json["format_version"]
        .as_u64()
        .context("it has no format_version");
    version
        .and_then(|version| check_version(version, current))
        .with_context(|| format!("cannot use {}", path.display()))?;
    Ok(json)
}

/// Replaces a file, for its owner only, so that a crash leaves the old content or the new.
pub fn write_durably(path: &Path, content: &[u8]) -> Result<()> {
    let write = || -> io::Result<()> {
        let folder = path.parent().unwrap_or(Path::new("."));
        let mut file = draft_in(folder)?;
        file.write_all(content)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        sync_folder(folder)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// A new file for its owner only, which goes unless it is given another name.
pub fn draft_in(folder: &Path) -> io::Result<tempfile::NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(DRAFT_PREFIX).suffix(DRAFT_SUFFIX);
    builder.tempfile_in(folder)
}

/// As [`write_durably`], for a file that holds no secret and may be copied to other users.
pub fn write_public(path: &Path, content: &[u8]) -> Result<()> {
    write_durably(path, content)?;
    fs::set_permissions(path, Permissions::from_mode(0o644))
        .with_context(|| format!("cannot write {}", path.display()))
}

pub fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

/// Whether fedferry gave a file this name while it was writing it.
pub fn is_draft(name: &str) -> bool {
    name.starts_with(DRAFT_PREFIX) && name.ends_with(DRAFT_SUFFIX)
}

/// Removes what a killed process was writing in a folder that is ours alone.
pub fn discard_drafts(folder: &Path) {
    for entry in entries(folder).filter(|entry| is_draft(&entry.file_name().to_string_lossy())) {
        discard(&entry.path());
    }
}

/// The entries of a folder, or none if it cannot be read. It is for tidying up; a guard needs [`list`].
pub fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    folder.read_dir().into_iter().flatten().flatten()
}

/// Removes a file that is of no more use. A failure only wastes space, so it is no error.
pub fn discard(path: &Path) {
    log_if_left(path, fs::remove_file(path));
}

/// As [`discard`], for a folder of our own and all that it holds.
pub fn discard_folder(path: &Path) {
    log_if_left(path, fs::remove_dir_all(path));
}

fn log_if_left(path: &Path, removal: io::Result<()>) {
    if let Err(error) = removal
        && error.kind() != io::ErrorKind::NotFound
    {
        tracing::debug!("cannot remove {}: {error}", path.display());
    }
}

/// Removes the files in `folder` that `is_ours` knows by name, and that nothing has written for a week.
pub fn remove_abandoned(folder: &Path, is_ours: impl Fn(&str) -> bool) {
    for entry in entries(folder) {
        let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        if is_ours(&entry.file_name().to_string_lossy())
            && age().is_some_and(|age| age > ABANDONED_AFTER)
        {
            discard(&entry.path());
        }
    }
}

pub fn write(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    if let Some(folder) = path.parent() {
        create_folder(folder)?;
    }
    fs::write(path, content).with_context(|| format!("cannot write {}", path.display()))
}

pub fn create_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format!("cannot create the folder {}", path.display()))
}

pub fn create_private_folder(path: &Path) -> Result<()> {
    if let Some(folder) = path.parent() {
        create_folder(folder)?;
    }
    let created = DirBuilder::new().recursive(true).mode(0o700).create(path);
    created.with_context(|| format!("cannot create the folder {}", path.display()))
}

/// Takes all rights to a file or folder from everyone but its owner.
pub fn make_private(path: &Path) -> Result<()> {
    let restrict = || -> io::Result<()> {
        let mode = fs::metadata(path)?.permissions().mode();
        if mode & 0o077 == 0 {
            return Ok(());
        }
        fs::set_permissions(path, Permissions::from_mode(mode & !0o077))
    };
    restrict().with_context(|| {
        format!(
            "cannot keep other users out of {}, which may hold private data; it must be yours, on a disk that keeps modes",
            path.display()
        )
    })
}

/// Opens a log to add to it. A new one is for its owner only.
pub fn append_privately(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.create(true).append(true).mode(0o600).open(path)
}

/// An empty private folder, in place of whatever an earlier process left there.
pub fn fresh_folder(path: &Path) -> Result<()> {
    discard_folder(path);
    create_private_folder(path)
}

/// A private folder whose own name is on disk, as it must be before anything in it counts as durable.
pub fn create_durable_folder(folder: &Path) -> Result<()> {
    create_private_folder(folder)?;
    for above in folder.ancestors().skip(1).take(3) {
        _ = sync_folder(&above.join(".")); // one that we may not open is not new
    }
    Ok(())
}

/// Locks `folder` for as long as the returned file is open. `taken` says what it means if another process has it.
pub fn lock_folder(folder: &Path, taken: &str) -> Result<File> {
    create_durable_folder(folder)?;
    let path = folder.join("lock");
    let file = File::create(&path).with_context(|| format!("cannot write {}", path.display()))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => bail!("{taken}"),
        Err(TryLockError::Error(error)) => {
            Err(error).with_context(|| format!("cannot lock {}", path.display()))
        }
    }
}

/// Whether a process holds the lock of [`lock_folder`].
pub fn is_locked(folder: &Path) -> bool {
    is_held(&folder.join("lock"))
}

/// Whether someone has this file locked for themselves. NFS grants a reader only a shared lock, so it tries that.
pub fn is_held(path: &Path) -> bool {
    let file = File::open(path);
    file.is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// Renames whatever is at `path`, to `stem` or else the first free name like it.
pub fn set_aside(path: &Path, stem: &str) -> Result<()> {
    if !path.is_symlink() && !is_there(path)? {
        return Ok(());
    }
    let ending = path.extension().map(|it| format!(".{}", it.display()));
    let ending = ending.unwrap_or_default();
    let mut kept = path.with_file_name(format!("{stem}{ending}"));
    let mut copy = 1;
    while kept.symlink_metadata().is_ok() {
        copy += 1;
        kept.set_file_name(format!("{stem}.{copy}{ending}"));
    }
    let rename = fs::rename(path, &kept).and_then(|()| path.parent().map_or(Ok(()), sync_folder));
    rename.with_context(|| format!("cannot rename {}", path.display()))?;
    tracing::info!("what was there is kept as {}", kept.display());
    Ok(())
}

/// The last lines of a log, or nothing if it cannot be read.
pub fn tail(path: &Path, lines: usize) -> String {
    let bytes = last_bytes(path, MAX_TAIL).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let all: Vec<_> = text.trim_end().lines().collect();
    all[all.len().saturating_sub(lines)..].join("\n")
}

pub fn last_bytes(path: &Path, most: u64) -> io::Result<Vec<u8>> {
    let mut file = File::open(path)?;
    file.seek(io::SeekFrom::Start(
        file.metadata()?.len().saturating_sub(most),
    ))?;
    let mut bytes = Vec::new();
    file.take(most).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Logs an `error` in one of the site's own files, which may quote that file, and returns one that the server may hear.
pub fn unusable_at_site(file: &str, error: &anyhow::Error) -> anyhow::Error {
    tracing::warn!("{error:#}");
    anyhow::anyhow!("the site cannot use its {file}; its log says why")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_missing_name_counts_as_absent() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().join(name);
        fs::write(path("file"), "").unwrap();
        std::os::unix::fs::symlink("nowhere", path("dangling")).unwrap();
        std::os::unix::fs::symlink("circle", path("circle")).unwrap();
        assert!(is_there(&path("file")).unwrap());
        assert!(!is_there(&path("missing/below")).unwrap());
        assert!(!is_there(Path::new("missing")).unwrap());
        for name in ["dangling", "dangling/below", "circle", "file/below"] {
            assert!(is_there(&path(name)).is_err(), "{name}");
            assert!(list(&path(name)).is_err(), "{name}");
        }
    }

    #[test]
    fn every_version_up_to_the_current_one_is_read() {
        let accepted: Vec<_> = (0..5)
            .filter(|version| check_version(*version, 3).is_ok())
            .collect();
        assert_eq!(accepted, [1, 2, 3]);
        assert!(
            check_version(4, 3)
                .unwrap_err()
                .to_string()
                .contains("a later fedferry")
        );
    }
}
