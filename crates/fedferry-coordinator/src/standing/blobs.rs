//! The files that submissions have brought, each stored once under its hash. All of it blocks.
//!
//! A job has a hard link to each of its own, so its folder is whole by itself. A file with no such link is removed.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fedferry_job::support::files;

use crate::wire::BlobId;

pub(super) struct Blobs {
    stored: PathBuf,
    /// It has a folder for each person, with what has yet to be checked.
    uploads: PathBuf,
}

impl Blobs {
    pub(super) fn open(folder: &Path) -> Result<Self> {
        let blobs = Self {
            stored: folder.join(".files"),
            uploads: folder.join(".uploads"),
        };
        files::create_durable_folder(&blobs.stored)?;
        files::create_durable_folder(&blobs.uploads)?;
        Ok(blobs)
    }

    /// A person's name is that of a cell, and so is safe in a path.
    pub(super) fn uploads_of(&self, person: &str) -> PathBuf {
        self.uploads.join(person)
    }

    /// Whether the server has it, or `person` has sent it.
    pub(super) fn has(&self, blob: &BlobId, person: &str) -> bool {
        let places = [&self.stored, &self.uploads_of(person)];
        places.iter().any(|it| it.join(blob.as_str()).exists())
    }

    /// Gives `blob` the name `target`, and says whether it was there. One that `person` has sent is checked first,
    /// and one that was stored before counts only if she `may_have` it.
    pub(super) fn link(
        &self,
        blob: &BlobId,
        person: &str,
        target: &Path,
        may_have: impl Fn(&Path) -> bool,
    ) -> Result<bool> {
        let stored = self.stored.join(blob.as_str());
        let sent = self.uploads_of(person).join(blob.as_str());
        if link_if_there(&stored, target)? {
            // It may have been damaged since, and then the person's own copy takes its place.
            if !blob.matches(target).unwrap_or(false) {
                files::discard(&stored);
            } else if may_have(target) {
                files::discard(&sent);
                return Ok(true);
            }
            files::discard(target);
        }
        // Linked before it is checked, so that a later upload cannot take its place meanwhile.
        if !link_if_there(&sent, target)? {
            return Ok(false);
        }
        let is_genuine = blob.matches(target);
        if matches!(is_genuine, Ok(true)) {
            fs::File::open(target)?.sync_all()?;
            _ = fs::hard_link(target, &stored); // another submission may have stored it meanwhile
        }
        files::discard(&sent);
        ensure!(
            is_genuine?,
            "a file has not arrived as it was signed; if it has changed meanwhile, submit the job again"
        );
        Ok(true)
    }

    pub(super) fn remove_unused(&self) {
        for entry in files::entries(&self.stored) {
            if entry.metadata().is_ok_and(|about| about.nlink() == 1) {
                files::discard(&entry.path());
            }
        }
    }

    pub(super) fn remove_abandoned_uploads(&self) {
        for person in files::entries(&self.uploads) {
            files::remove_abandoned(&person.path(), |_| true);
        }
    }
}

fn link_if_there(file: &Path, link: &Path) -> Result<bool> {
    match fs::hard_link(file, link) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        Err(error) => {
            Err(error).with_context(|| format!("cannot make the hard link {}", link.display()))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_stored_only_under_its_own_hash_and_lent_only_to_whoever_may_have_it() {
        let folder = tempfile::tempdir().unwrap();
        let blobs = Blobs::open(folder.path()).unwrap();
        let path = |name| folder.path().join(name);
        fs::write(path("file"), "secret").unwrap();
        let blob = BlobId::of_plain_file(&path("file")).unwrap();
        let send = |text| files::write(&blobs.uploads_of("ana").join(blob.as_str()), text).unwrap();
        send("forged");
        assert!(blobs.link(&blob, "ana", &path("forged"), |_| true).is_err());
        send("secret");
        assert!(blobs.link(&blob, "ana", &path("ana's"), |_| false).unwrap());
        assert!(!blobs.link(&blob, "ben", &path("ben's"), |_| false).unwrap());
        assert!(!path("ben's").exists());
        assert!(blobs.link(&blob, "ben", &path("ben's"), |_| true).unwrap());
    }
}
