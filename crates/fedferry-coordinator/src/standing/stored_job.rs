//! One job's folder on a standing server.
//!
//! ```text
//! job.json     its record. Replacing that is what changes a job
//! inputs-N/    what its latest submission has brought
//! out/         its output folder
//! log.jsonl    what the server has logged of it
//! ending.json  how it stood at its end
//! ```

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fedferry_job::support::{files, job_span};
use fedferry_net::Certificate;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use tracing::Span;

use crate::job::inbox::Inbox;
use crate::job::snapshot::Snapshot;
use crate::report::LocalJob;
use crate::wire::{BlobId, JobId, JobState, Signed};
use crate::workflow::study::checkpoint::StoredRun;

pub(super) const FORMAT_VERSION: u32 = 1;
const RECORD: &str = "job.json";
const ENDING: &str = "ending.json";
const INPUTS: &str = "inputs-";

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) format_version: u32,
    pub(super) owner: String,
    pub(super) name: String,
    /// The server counts each submission and each resumption. This is the number of the job's latest.
    pub(super) start: u64,
    /// That of the one which has brought its inputs.
    pub(super) inputs: u64,
    /// Where the lines of its latest start begin in its log.
    pub(super) log_from: u64,
    pub(super) state: JobState,
    pub(super) rounds: u64,
    /// As of its latest end.
    pub(super) rounds_done: u64,
    pub(super) error: Option<String>,
}

impl Record {
    pub(super) fn save_in(&self, folder: &Path) -> Result<()> {
        files::write_durably(&folder.join(RECORD), &serde_json::to_vec_pretty(self)?)
    }

    pub(super) fn inputs_in(&self, folder: &Path) -> PathBuf {
        folder.join(format!("{INPUTS}{}", self.inputs))
    }
}

/// What there is of a job from its start until its sites have been told of its end.
pub(super) struct Live {
    pub(super) inbox: Inbox,
    pub(super) shown: LocalJob,
    pub(super) signer: Certificate,
    pub(super) has_workflow: bool,
    pub(super) ended: CancellationToken,
}

/// What a job takes of the disk.
#[derive(Clone, Default)]
pub(super) struct Usage {
    /// The files of its inputs, which other jobs may have too.
    pub(super) shared: BTreeMap<BlobId, u64>,
    pub(super) own: u64,
}

pub(super) struct StoredJob {
    pub(super) id: JobId,
    pub(super) folder: PathBuf,
    record: Mutex<Record>,
    /// Held while the record is written, so that reading it never waits for the disk.
    saving: Mutex<()>,
    pub(super) live: Mutex<Option<Arc<Live>>>,
    pub(super) usage: Mutex<Usage>,
    /// Held while a person starts, stops or removes it.
    pub(super) changing: tokio::sync::Mutex<()>,
}

impl StoredJob {
    pub(super) fn new(id: JobId, folder: PathBuf, record: Record) -> Arc<Self> {
        Arc::new(Self {
            id,
            folder,
            record: Mutex::new(record),
            saving: Mutex::default(),
            live: Mutex::default(),
            usage: Mutex::default(),
            changing: tokio::sync::Mutex::default(),
        })
    }

    pub(super) fn open(id: JobId, folder: PathBuf) -> Result<Arc<Self>> {
        let path = folder.join(RECORD);
        let record = serde_json::from_value(files::read_versioned(&path, FORMAT_VERSION)?);
        let record = record.with_context(|| format!("cannot use {}", path.display()))?;
        let job = Self::new(id, folder, record);
        // The server may have been killed before it recorded this.
        if !matches!(job.record().state, JobState::Finished | JobState::Failed) {
            job.record.lock().rounds_done = job.rounds_in_output();
        }
        job.tidy();
        Ok(job)
    }

    pub(super) fn record(&self) -> Record {
        self.record.lock().clone()
    }

    pub(super) fn is_of(&self, owner: &str) -> bool {
        self.record.lock().owner == owner
    }

    pub(super) fn live(&self) -> Option<Arc<Live>> {
        self.live.lock().clone()
    }

    /// Lines that are logged within it go to the job's own log too.
    pub(super) fn span(&self) -> Span {
        job_span(self.id.as_str(), &self.record().name)
    }

    /// It waits for the last moments of a job whose end has been recorded.
    pub(super) async fn check_has_ended(&self, remedy: &str) -> Result<()> {
        let state = self.record().state;
        ensure!(
            state.has_ended(),
            "the job {} is {state}; {remedy}",
            self.id
        );
        if let Some(live) = self.live() {
            live.ended.cancelled().await;
        }
        Ok(())
    }

    /// The change holds while the server runs even if it cannot be saved, so that a job can end on a full disk.
    pub(super) fn update(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let _saving = self.saving.lock();
        let mut record = self.record();
        change(&mut record);
        let saved = record.save_in(&self.folder);
        *self.record.lock() = record;
        saved
    }

    pub(super) fn inputs(&self) -> PathBuf {
        self.record.lock().inputs_in(&self.folder)
    }

    pub(super) fn out(&self) -> PathBuf {
        self.folder.join("out")
    }

    pub(super) fn rounds_in_output(&self) -> u64 {
        StoredRun::open(&self.out()).map_or(0, |run| run.rounds_done())
    }

    pub(super) fn signed(&self) -> Result<Signed> {
        Signed::saved_in(&self.inputs())
    }

    pub(super) fn save_ending(&self, snapshot: &Snapshot) -> Result<()> {
        files::write_durably(&self.folder.join(ENDING), &serde_json::to_vec(snapshot)?)
    }

    /// `None` if it has ended before it ran.
    pub(super) fn ending(&self) -> Option<Snapshot> {
        files::read_json(&self.folder.join(ENDING)).ok()
    }

    /// Removes the inputs of other submissions, and counts what is left.
    pub(super) fn tidy(&self) {
        let inputs = self.inputs();
        for path in files::entries(&self.folder).map(|entry| entry.path()) {
            if files::name_of(&path).starts_with(INPUTS) && path != inputs {
                files::discard_folder(&path);
            }
        }
        // A job whose submission is damaged says so when it is next started.
        let named = self.signed().and_then(|signed| signed.read()?.files());
        let mut shared = BTreeMap::new();
        for (name, blob) in named.unwrap_or_default() {
            if let Ok(about) = inputs.join(name).metadata() {
                shared.insert(blob.id, about.len());
            }
        }
        self.usage.lock().shared = shared;
        self.measure();
    }

    /// Counts its own files again, and returns by how many bytes they have grown.
    pub(super) fn measure(&self) -> u64 {
        let own = unshared_bytes(&self.folder);
        own.saturating_sub(std::mem::replace(&mut self.usage.lock().own, own))
    }
}

/// Those of the files within `folder` that have no other name.
pub(super) fn unshared_bytes(folder: &Path) -> u64 {
    let bytes_of = |entry: std::fs::DirEntry| match entry.metadata() {
        Ok(about) if about.is_dir() => unshared_bytes(&entry.path()),
        Ok(about) if about.nlink() == 1 => about.len(),
        _ => 0,
    };
    files::entries(folder).map(bytes_of).sum()
}
