//! A job's output folder, from which a later run goes on.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use fedferry_tensor::Model;
use serde::{Deserialize, Serialize};

use super::metrics::{self, Lengths};
use crate::job::Job;
use crate::{files, lock};

const FORMAT_VERSION: u32 = 1;
const MODEL: &str = "model.safetensors";
const CHECKPOINT: &str = "checkpoint";
const STATE: &str = "state.json";
/// One line for each finished round. The state says how many of them count.
const ROUNDS: &str = "rounds.jsonl";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct RoundRecord {
    pub(crate) round: u64,
    pub(crate) seconds: f64,
    pub(crate) sites: Vec<String>,
}

/// Replacing this file is what finishes a round.
#[derive(Clone, Serialize, Deserialize)]
struct State {
    format_version: u32,
    job_id: String,
    attempt: u64,
    name: String,
    /// BLAKE3 of the starting model's data.
    initial_model: String,
    rounds_done: u64,
    rounds_bytes: u64,
    /// Whether the sites were told of the end after the last of those rounds.
    closed: bool,
    #[serde(flatten)]
    metrics: Lengths,
}

/// A job that has stopped, and can be gone on with.
#[derive(Debug, thiserror::Error)]
#[error("{cause:#}\n{advice}")]
pub(crate) struct Unfinished {
    cause: anyhow::Error,
    pub(crate) advice: String,
}

#[derive(Clone)]
pub(super) struct Store(Arc<Inner>);

struct Inner {
    folder: PathBuf,
    state: Mutex<(State, Vec<RoundRecord>)>,
    _lock: File,
}

/// Whether `path` is some job's output folder.
pub(super) fn is_output(path: &Path) -> bool {
    path.join(CHECKPOINT).join(STATE).exists()
}

impl Store {
    /// Begins a new attempt, and returns the model that its first round starts from.
    pub(super) fn open(folder: &Path, job: &Job, initial: Model) -> Result<(Self, Model)> {
        let shown = folder.display();
        for name in [MODEL, metrics::LINES, CHECKPOINT]
            .into_iter()
            .filter(|_| !folder.join(CHECKPOINT).join("lock").exists() && !is_output(folder))
        {
            ensure!(
                !folder.join(name).exists(),
                "{shown} holds a {name} that no fedferry job wrote; use another --out"
            );
        }
        let lock = files::lock_folder(
            &folder.join(CHECKPOINT),
            &format!("another coordinator is using {shown}; use another --out"),
        )?;
        let mut state = State::fresh(job, &initial)?;
        if is_output(folder) {
            let earlier = State::read(&folder.join(CHECKPOINT).join(STATE))?;
            earlier.check_same_job(&state, job).with_context(|| format!("cannot go on in {shown}"))?;
            state =
                State { attempt: earlier.attempt + 1, name: state.name, initial_model: state.initial_model, ..earlier };
        }
        let (done, rounds) = (state.rounds_done, read_rounds(&folder.join(CHECKPOINT).join(ROUNDS), &state)?);
        let folder = std::path::absolute(folder)?;
        let store = Self(Arc::new(Inner { folder, state: Mutex::new((state, rounds)), _lock: lock }));
        let start = if done == 0 { initial } else { Model::open(&store.checkpoint(done))? };
        store.update(|_| {})?;
        store.clear_scratch(true);
        files::create_folder(&store.scratch())?;
        if (1..job.rounds).contains(&done) {
            tracing::info!("{shown} holds {done} finished rounds; going on from there");
        }
        Ok((store, start))
    }

    pub(super) fn folder(&self) -> &Path {
        &self.0.folder
    }

    pub(super) fn run_id(&self) -> String {
        let (state, _) = &*lock(&self.0.state);
        format!("{}-{}", state.job_id, state.attempt)
    }

    pub(super) fn rounds(&self) -> Vec<RoundRecord> {
        lock(&self.0.state).1.clone()
    }

    pub(super) fn kept_metrics(&self) -> Lengths {
        lock(&self.0.state).0.metrics.clone()
    }

    fn private(&self, name: &str) -> PathBuf {
        self.folder().join(CHECKPOINT).join(name)
    }

    /// Where the sites' results wait to be averaged.
    pub(super) fn scratch(&self) -> PathBuf {
        self.private("results")
    }

    /// Leaves the files of a finished round's results for the next round's to be written over.
    pub(super) fn recycle_results(&self) {
        let paths = self.scratch().read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let results = paths.filter(|path| path.extension() == Some("safetensors".as_ref()));
        results.for_each(|path| _ = fs::rename(&path, path.with_extension("spare")));
    }

    /// The file of the model after `rounds` rounds.
    pub(super) fn checkpoint(&self, rounds: u64) -> PathBuf {
        self.private(&format!("after-{rounds}.safetensors"))
    }

    /// Finishes a round whose checkpoint is on disk.
    pub(super) fn commit(&self, record: RoundRecord, metrics: Lengths) -> Result<()> {
        use std::os::unix::fs::FileExt;
        let (path, line) = (self.private(ROUNDS), format!("{}\n", serde_json::to_string(&record)?));
        let at = lock(&self.0.state).0.rounds_bytes;
        let file = File::options().create(true).write(true).truncate(false).open(&path);
        let written = file.and_then(|file| file.write_all_at(line.as_bytes(), at).and_then(|()| file.sync_data()));
        written.with_context(|| format!("cannot write {}", path.display()))?;
        self.update(|state| {
            state.closed = false;
            (state.rounds_done, state.rounds_bytes, state.metrics) =
                (record.round + 1, at + line.len() as u64, metrics);
        })?;
        _ = fs::remove_file(self.checkpoint(record.round)); // there is none before the first round
        lock(&self.0.state).1.push(record);
        Ok(())
    }

    pub(super) fn keep_metrics(&self, metrics: Lengths) -> Result<()> {
        self.update(|state| (state.metrics, state.closed) = (metrics, true))
    }

    pub(super) fn was_closed(&self) -> bool {
        lock(&self.0.state).0.closed
    }

    fn update(&self, change: impl FnOnce(&mut State)) -> Result<()> {
        let (current, _) = &mut *lock(&self.0.state);
        let mut state = current.clone();
        change(&mut state);
        files::write_durably(&self.private(STATE), &serde_json::to_vec_pretty(&state)?)?;
        *current = state;
        Ok(())
    }

    /// Removes what only a running attempt needs, and what one that was killed left. With `may_go_on`, the results that
    /// were on their way stay.
    pub(super) fn clear_scratch(&self, may_go_on: bool) {
        let latest = self.checkpoint(lock(&self.0.state).0.rounds_done);
        let kept = [latest, self.private(STATE), self.private(ROUNDS), self.private("lock")];
        let folders = [self.scratch(), self.private("")].map(|folder| folder.read_dir());
        for path in folders.into_iter().flatten().flatten().flatten().map(|entry| entry.path()) {
            let resumes =
                path == self.scratch() || path.with_extension("partial") == path && path.starts_with(self.scratch());
            if !(kept.contains(&path) || may_go_on && resumes) {
                _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)); // the next attempt tries again
            }
        }
    }

    /// Gives the last checkpoint the model's name too.
    pub(super) fn publish(&self) -> Result<PathBuf> {
        let latest = self.checkpoint(lock(&self.0.state).0.rounds_done);
        let (staged, model) = (self.private(MODEL), self.folder().join(MODEL));
        let copy = |_| fs::copy(&latest, &staged).and_then(|_| File::open(&staged)?.sync_all());
        let publish = fs::hard_link(&latest, &staged).or_else(copy).and_then(|()| fs::rename(&staged, &model));
        publish
            .and_then(|()| files::sync_folder(self.folder()))
            .with_context(|| format!("cannot write {}", model.display()))?;
        _ = fs::remove_file(staged); // renaming one link of a file to another leaves both
        Ok(model)
    }

    /// Adds to a failure how to go on, if there is something to go on from.
    pub(super) fn with_advice(&self, error: anyhow::Error) -> anyhow::Error {
        match lock(&self.0.state).0.rounds_done {
            0 => error,
            done => {
                let advice = format!(
                    "{done} rounds are kept; to go on from them, run again with --out {}",
                    self.folder().display()
                );
                Unfinished { cause: error, advice }.into()
            }
        }
    }
}

impl State {
    fn fresh(job: &Job, initial: &Model) -> Result<Self> {
        let mut hasher = blake3::Hasher::new();
        initial.scan(0, initial.layout().data_len(), |piece| anyhow::Ok(_ = hasher.update(piece)))?;
        Ok(Self {
            format_version: FORMAT_VERSION,
            job_id: uuid::Uuid::new_v4().to_string(),
            attempt: 1,
            name: job.name.clone(),
            initial_model: hasher.finalize().to_string(),
            rounds_done: 0,
            rounds_bytes: 0,
            closed: false,
            metrics: Lengths::default(),
        })
    }

    fn read(path: &Path) -> Result<Self> {
        let json = files::read_versioned(path, FORMAT_VERSION)?;
        let state: Self = serde_json::from_value(json).with_context(|| format!("cannot use {}", path.display()))?;
        crate::names::check_segment("a job's id", &state.job_id)?;
        ensure!(state.attempt < u64::MAX, "{} counts too many attempts", path.display());
        Ok(state)
    }

    fn check_same_job(&self, wanted: &Self, job: &Job) -> Result<()> {
        let (done, afresh) = (self.rounds_done, "to start afresh, use another --out");
        ensure!(done == 0 || self.name == wanted.name, "it holds {done} rounds of the job {:?}; {afresh}", self.name);
        ensure!(
            done == 0 || self.initial_model == wanted.initial_model,
            "its {done} rounds started from another model; {afresh}"
        );
        ensure!(done <= job.rounds, "it holds {done} rounds, more than the job's {}; {afresh}", job.rounds);
        Ok(())
    }
}

fn read_rounds(path: &Path, state: &State) -> Result<Vec<RoundRecord>> {
    let bytes = if state.rounds_done == 0 {
        Vec::new()
    } else {
        fs::read(path).with_context(|| format!("cannot read {}", path.display()))?
    };
    let rounds = serde_json::Deserializer::from_slice(&bytes).into_iter().take(state.rounds_done as usize);
    let rounds = rounds.collect::<Result<Vec<_>, _>>().ok().filter(|rounds| rounds.len() as u64 == state.rounds_done);
    rounds.with_context(|| format!("{} is damaged; to start afresh, use another --out", path.display()))
}
