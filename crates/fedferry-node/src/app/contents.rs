//! Which files of a folder go into its app.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{MAX_DEPTH, MAX_ENTRIES, SIGNATURES, SIGNER};
use crate::kit::REGISTER;

/// An app travels in one frame.
const MAX_BYTES: u64 = 200 << 20;
const LEFT_OUT: [&str; 5] = [".git", "__pycache__", ".venv", SIGNATURES, SIGNER];
/// Those of an app's own settings and signatures.
const OWN_ENTRIES: usize = 8;

pub(super) struct Entry {
    pub(super) name: String,
    pub(super) content: Content,
}

pub(super) enum Content {
    File { path: PathBuf, is_executable: bool },
    Folder(Vec<Entry>),
}

/// What `folder` holds, by name. It reads no file, so an app that is past a limit is refused at once.
pub(super) fn list(folder: &Path, is_left_out: &dyn Fn(&Path) -> bool) -> Result<Vec<Entry>> {
    let mut lister = Lister {
        is_left_out,
        bytes: 0,
        entries: OWN_ENTRIES,
    };
    lister.list(folder, 1)
}

struct Lister<'a> {
    is_left_out: &'a dyn Fn(&Path) -> bool,
    bytes: u64,
    entries: usize,
}

impl Lister<'_> {
    /// Links are followed, since a site takes none.
    fn list(&mut self, folder: &Path, depth: usize) -> Result<Vec<Entry>> {
        ensure!(
            depth < MAX_DEPTH,
            "its folders nest deeper than {MAX_DEPTH}; does a link lead in a circle?"
        );
        let mut paths = fs::read_dir(folder)?
            .map(|entry| Ok(entry?.path()))
            .collect::<Result<Vec<PathBuf>>>()?;
        paths.sort();
        check_holds_no_key(folder, &paths)?;
        let mut entries = Vec::new();
        for path in paths {
            let name = path
                .file_name()
                .and_then(|name| name.to_str())
                .filter(|name| !name.contains('\\'));
            let name = name.with_context(|| {
                format!("rename {path:?}: a name must be UTF-8, with no backslash")
            })?;
            if !LEFT_OUT.contains(&name) && !(self.is_left_out)(&path) {
                entries.push(Entry {
                    name: name.into(),
                    content: self.content_of(&path, depth)?,
                });
            }
        }
        Ok(entries)
    }

    fn content_of(&mut self, path: &Path, depth: usize) -> Result<Content> {
        let shown = path.display();
        let about = fs::metadata(path).with_context(|| format!("cannot read {shown}"))?;
        self.bytes += about.len();
        self.entries += if about.is_dir() { 2 } else { 1 };
        ensure!(
            self.bytes <= MAX_BYTES && self.entries < MAX_ENTRIES,
            "with {shown} it is past the limit of {} MiB or {MAX_ENTRIES} files; keep models and data outside it",
            MAX_BYTES >> 20
        );
        if about.is_dir() {
            return Ok(Content::Folder(self.list(path, depth + 1)?));
        }
        ensure!(about.is_file(), "{shown} is neither a file nor a folder");
        Ok(Content::File {
            path: path.into(),
            is_executable: about.permissions().mode() & 0o100 != 0,
        })
    }
}

fn check_holds_no_key(folder: &Path, paths: &[PathBuf]) -> Result<()> {
    let is_kit = ["fed_server.json", "fed_client.json", "fed_admin.json"]
        .iter()
        .any(|name| folder.join(name).exists());
    let has_key = paths
        .iter()
        .any(|path| path.extension() == Some("key".as_ref()));
    ensure!(
        !(is_kit && has_key),
        "{} belongs to a kit, whose private key would go to every site; keep kits outside the app",
        folder.display()
    );
    ensure!(
        !(folder.join(REGISTER).exists() && folder.join("root.key").exists()),
        "{} holds the federation's root key, which would go to every site; keep it outside the app",
        folder.display()
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn too_many_files_are_refused_before_any_is_read() {
        let folder = tempfile::tempdir().unwrap();
        for name in 0..=MAX_ENTRIES {
            fs::write(folder.path().join(name.to_string()), "").unwrap();
        }
        let error = list(folder.path(), &|_| false).err().unwrap();
        assert!(error.to_string().contains("50000 files"), "{error}");
    }
}
