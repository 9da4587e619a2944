//! Files that one task leaves for later ones, such as local tensors.
//!
//! An output folder can be copied while its job is stopped, and both can then go on. So in a kit, a job removes only
//! the files that it has made itself, and takes those that it starts from out of any study's folder.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;

use crate::site::workspace::file_for;
use crate::support::files;

/// One study's folder of them, as one job uses it.
#[derive(Clone)]
pub(in crate::site) struct TaskFiles {
    folder: PathBuf,
    is_in_kit: bool,
    made: Arc<Mutex<BTreeSet<PathBuf>>>,
}

impl TaskFiles {
    pub(super) fn in_kit(folder: PathBuf) -> Self {
        Self {
            is_in_kit: true,
            ..Self::in_output(folder)
        }
    }

    /// Each copy of the output folder has these too, so no other can need them.
    pub(super) fn in_output(folder: PathBuf) -> Self {
        Self {
            folder,
            is_in_kit: false,
            made: Arc::default(),
        }
    }

    /// The file of this `kind` that `task` is to make.
    pub(in crate::site) fn new_file(&self, kind: &str, task: &str) -> Result<PathBuf> {
        files::create_durable_folder(&self.folder)?;
        let file = file_for(&self.folder, kind, task);
        self.made.lock().insert(file.clone());
        Ok(file)
    }

    /// The file that an earlier task has made. It does not exist if it is lost.
    pub(in crate::site) fn earlier_file(&self, kind: &str, task: &str) -> Result<PathBuf> {
        let file = file_for(&self.folder, kind, task);
        if !self.is_in_kit || files::is_there(&file)? {
            return Ok(file);
        }
        let studies = self.folder.parent().into_iter().flat_map(files::entries);
        let mut elsewhere = studies.map(|study| file_for(&study.path(), kind, task));
        if let Some(found) = elsewhere.find(|other| other.exists()) {
            files::create_durable_folder(&self.folder)?;
            let link = fs::hard_link(found, &file).and_then(|()| files::sync_folder(&self.folder));
            link.with_context(|| format!("cannot write {}", file.display()))?;
        }
        Ok(file)
    }

    /// Removes the files of this `kind` that only other tasks than these have left. Of those of the study's earlier
    /// jobs, the latest `most_earlier` stay.
    pub(in crate::site) fn keep_only(
        &self,
        kind: &str,
        tasks: &[&str],
        most_earlier: usize,
    ) -> Result<()> {
        let needed = tasks.iter().map(|task| self.earlier_file(kind, task));
        let needed = needed.collect::<Result<Vec<_>>>()?;
        files::discard_drafts(&self.folder);
        let mut made = self.made.lock();
        let mut earlier = Vec::new();
        for entry in files::entries(&self.folder) {
            let file = entry.path();
            if needed.contains(&file) || !entry.file_name().to_string_lossy().starts_with(kind) {
                continue;
            }
            if made.remove(&file) || !self.is_in_kit {
                files::discard(&file);
            } else {
                earlier.push(file);
            }
        }
        let written = |file: &Path| file.metadata().and_then(|about| about.modified()).ok();
        earlier.sort_by_cached_key(|file| written(file));
        for oldest in earlier.iter().rev().skip(most_earlier) {
            files::discard(oldest);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_removes_its_own_old_files_and_only_the_oldest_of_earlier_jobs() {
        let kit = tempfile::tempdir().unwrap();
        let folder = kit.path().join("study");
        for job in 0..20 {
            let files = TaskFiles::in_kit(folder.clone());
            for task in ["first", "last"].map(|name| format!("{job} {name}")) {
                fs::write(files.new_file("local", &task).unwrap(), "").unwrap();
                files.keep_only("local", &[&task], 8).unwrap();
            }
            let count = folder.read_dir().unwrap().count();
            assert_eq!(count, 1 + job.min(8));
        }
    }
}
