//! A folder that results are fetched into. Only what an earlier fetch of the same job has written there is replaced,
//! and only if it has not been changed since. All of it blocks.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fedferry_job::support::files;
use fedferry_job::support::names::MODEL;
use fedferry_tensor::Model;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::wire::{BlobId, JobId, Manifest};
use crate::workflow::study::checkpoint::{
    Export, OutputFiles, StoredRun, check_nothing_is_replaced, is_output,
};
use fedferry_job::support::names::check_is_inside;

const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Record {
    format_version: u32,
    job: JobId,
    /// By path: the hashes that each file may have. It has two while it is being replaced.
    files: BTreeMap<PathBuf, Vec<String>>,
}

impl Record {
    fn read(path: &Path) -> Result<Self> {
        let read = serde_json::from_value(files::read_versioned(path, FORMAT_VERSION)?);
        read.with_context(|| format!("cannot use {}", path.display()))
    }
}

pub(super) struct Fetched {
    output: OutputFiles,
    arriving: PathBuf,
    record: Record,
    _lock: File,
}

/// Checks that a new job's results can go into `folder`, before that job is submitted.
pub fn check_can_fetch_into(folder: &Path) -> Result<()> {
    check_nothing_is_replaced(folder)?;
    ensure!(
        !is_output(folder) && !files::is_there(&OutputFiles::at(folder)?.fetch_record())?,
        "{} holds the results of another job; use another --out, or go on with that job by `fedferry resume`",
        folder.display()
    );
    Ok(())
}

/// The id of the job whose results go into `folder`. A new one is recorded before it is submitted, so that a command which
/// is cut short and run again submits nothing twice.
pub(super) fn claim(folder: &Path) -> Result<JobId> {
    let path = OutputFiles::at(folder)?.fetch_record();
    if files::is_there(&path)? {
        return Ok(Record::read(&path)?.job);
    }
    let id = JobId::random();
    Fetched::open(folder, &id)?.save(BTreeMap::new())?;
    Ok(id)
}

fn hash_of(path: &Path) -> Result<String> {
    Ok(BlobId::of_plain_file(path)?.as_str().into())
}

impl Fetched {
    pub(super) fn open(folder: &Path, id: &JobId) -> Result<Self> {
        let output = OutputFiles::at(folder)?;
        let path = output.fetch_record();
        let mut record = Record {
            format_version: FORMAT_VERSION,
            job: id.clone(),
            files: BTreeMap::new(),
        };
        if !files::is_there(&path)? {
            check_can_fetch_into(folder)?;
        }
        let taken = format!(
            "another command is using {}; use another --out",
            folder.display()
        );
        let lock = files::lock_folder(&output.own_folder(), &taken)?;
        if files::is_there(&path)? {
            record = Record::read(&path)?;
        }
        ensure!(
            record.job == *id,
            "{} holds the results of the job {}; use another --out",
            folder.display(),
            record.job
        );
        record
            .files
            .keys()
            .try_for_each(|name| check_is_inside(name))?;
        let arriving = output.own_folder().join("arriving");
        files::create_folder(&arriving)?;
        Ok(Self {
            output,
            arriving,
            record,
            _lock: lock,
        })
    }

    pub(super) fn arriving(&self) -> &Path {
        &self.arriving
    }

    /// Where the file `name` is until all have arrived.
    pub(super) fn arrival_of(&self, name: &Path) -> PathBuf {
        let hash = blake3::hash(name.as_os_str().as_encoded_bytes());
        self.arriving.join(&hash.to_hex()[..32])
    }

    /// One that is here already, and may have blocks in common with the model `name`.
    pub(super) fn model_like(&self, name: &Path) -> Option<Model> {
        let candidates = [
            self.output.folder().join(name),
            self.arrival_of(MODEL.as_ref()),
            self.output.latest_model(),
        ];
        candidates.iter().find_map(|path| Model::open(path).ok())
    }

    /// Checks that nothing of the user's would be replaced or removed.
    pub(super) fn check_can_take(&self, manifest: &Manifest) -> Result<()> {
        let folder = self.output.folder();
        names_in(manifest).try_for_each(|name| check_is_inside(name))?;
        ensure!(
            !is_output(folder) || StoredRun::open(folder)?.study_id() == manifest.study,
            "{} holds the results of another study; use another --out",
            folder.display()
        );
        for name in names_in(manifest).chain(self.record.files.keys()).unique() {
            let path = folder.join(name);
            let is_ours = |hash| {
                self.record
                    .files
                    .get(name)
                    .is_some_and(|it| it.contains(&hash))
            };
            ensure!(
                path.symlink_metadata().is_err() || hash_of(&path).is_ok_and(is_ours),
                "{} is not as a fetch has written it, and would be lost; move it, or use another --out",
                path.display()
            );
        }
        Ok(())
    }

    /// Puts the files of `manifest` in place, once they have arrived. After a crash, the next fetch mends the folder.
    pub(super) fn install(&self, manifest: &Manifest) -> Result<()> {
        let folder = self.output.folder();
        for (name, text) in &manifest.texts {
            files::write_durably(&self.arrival_of(name), text.as_bytes())?;
        }
        let mut new = BTreeMap::new();
        let mut either = self.record.files.clone();
        for name in names_in(manifest) {
            let hash = hash_of(&self.arrival_of(name))?;
            either.entry(name.clone()).or_default().push(hash.clone());
            new.insert(name.clone(), vec![hash]);
        }
        self.save(either)?;

        // Such as the final model of a job that has been given more rounds since.
        for name in self.record.files.keys().filter(|it| !new.contains_key(*it)) {
            files::discard(&folder.join(name));
            for emptied in name.ancestors().skip(1).filter(|it| *it != Path::new("")) {
                _ = fs::remove_dir(folder.join(emptied)); // it stays if it holds anything
            }
        }
        for name in new
            .keys()
            .sorted_by_key(|name| **name == Export::state_file())
        {
            let path = folder.join(name);
            let parent = path.parent().unwrap_or(folder);
            files::create_folder(parent)?;
            let moved =
                fs::rename(self.arrival_of(name), &path).and_then(|()| files::sync_folder(parent));
            moved.with_context(|| format!("cannot write {}", path.display()))?;
        }
        files::discard_folder(&self.arriving);
        self.save(new)
    }

    fn save(&self, files: BTreeMap<PathBuf, Vec<String>>) -> Result<()> {
        let record = Record {
            format_version: FORMAT_VERSION,
            job: self.record.job.clone(),
            files,
        };
        files::write_durably(
            &self.output.fetch_record(),
            &serde_json::to_vec_pretty(&record)?,
        )
    }
}

fn names_in(manifest: &Manifest) -> impl Iterator<Item = &PathBuf> {
    let models = manifest.models.iter();
    models
        .chain(manifest.files.keys())
        .chain(manifest.texts.keys())
}
