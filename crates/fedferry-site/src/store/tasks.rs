//! What one task of a study leaves for later ones: local tensors, a residual, the trainer's state, and a result that may
//! be asked for again.
//!
//! An output folder can be copied while its job is stopped, and both can then go on. So in a kit, a job removes only
//! the files that it has made itself, and takes those that it starts from out of any study's folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fedferry_core::{Limits, Map, Value, msgpack};
use fedferry_job::proto::task::{MODEL, Task};
use fedferry_job::support::{files, spare};
use fedferry_pipe::{Outcome, Params};
use fedferry_tensor::Model;
use parking_lot::Mutex;

use super::workspace::file_for;

/// Residuals from the points at which a study has stopped. Each is as large as a model, and a study goes on without one.
const MAX_EARLIER_RESIDUALS: usize = 8;
const RESULT_VERSION: u32 = 1;
const RESULT_TENSORS: &str = "update.safetensors";
const RESULT_RECORD: &str = "update.msgpack";

/// That of one study, as one job uses it. All that it does blocks.
pub(crate) struct TaskStore {
    pub(super) local_tensors: PathBuf,
    pub(super) residuals: PathBuf,
    pub(super) result: PathBuf,
    /// Each copy of an output folder has its own files, so there no other study can need them.
    pub(super) is_in_kit: bool,
    pub(super) made: Mutex<BTreeSet<PathBuf>>,
}

/// What one task leaves for the next.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Carried {
    LocalTensors,
    /// The `f32` copies of those local tensors that have 16 bits.
    LocalCopies,
    /// What quantising a result has left out.
    Residual,
    /// It goes by an id of its own, and not by its task's.
    TrainerState,
}

impl Carried {
    /// What the names of its files begin with.
    fn prefix(self) -> &'static str {
        match self {
            Self::LocalTensors => "local",
            Self::LocalCopies => "copies",
            Self::Residual => "error",
            Self::TrainerState => "state",
        }
    }

    fn file_in(self, folder: &Path, id: &str) -> PathBuf {
        let file = file_for(folder, self.prefix(), id);
        match self {
            Self::TrainerState => file.with_extension("zip"),
            _ => file,
        }
    }
}

/// One task's part of the store.
#[derive(Clone)]
pub(crate) struct Entry {
    store: Arc<TaskStore>,
    task: String,
    after: Option<String>,
    kept: Option<String>,
}

/// All of a trainer's answer but its tensors.
#[derive(Clone)]
pub(crate) struct StoredResult {
    pub(crate) outcome: Outcome,
    /// The batches of metrics that it has logged for the task, as msgpack.
    pub(crate) logged: Vec<Value>,
    /// The id of the state that it has left.
    pub(crate) state: Option<String>,
    /// Whether it has charged a dataset's privacy budget for the task.
    pub(crate) is_charged: bool,
}

/// By output: the file of each of an answer's models.
pub(crate) type ResultFiles = BTreeMap<String, PathBuf>;

impl TaskStore {
    pub(crate) fn begin(self: &Arc<Self>, task: &Task) -> Entry {
        Entry {
            store: self.clone(),
            task: task.id.clone(),
            after: task.after.clone(),
            kept: task.kept.clone(),
        }
    }

    pub(crate) fn discard_result(&self) {
        files::discard_folder(&self.result);
    }

    /// The archive of the trainer's state with this `id`. It does not exist if it is lost. This job's others are removed.
    pub(super) fn state(&self, id: Option<&str>) -> Result<Option<PathBuf>> {
        let needed = id.map(|id| self.find(Carried::TrainerState, id));
        let needed = needed.transpose()?;
        self.keep_only(Carried::TrainerState, needed.as_slice(), usize::MAX);
        Ok(needed)
    }

    pub(super) fn new_state(&self, id: &str) -> Result<PathBuf> {
        self.new_file(Carried::TrainerState, id)
    }

    fn new_file(&self, kind: Carried, id: &str) -> Result<PathBuf> {
        let folder = self.folder(kind);
        files::create_durable_folder(folder)?;
        let file = kind.file_in(folder, id);
        self.made.lock().insert(file.clone());
        Ok(file)
    }

    /// It has the name of a draft, so it goes with those if it is not written over at once.
    fn spare_residual(&self) -> PathBuf {
        self.residuals.join(".fedferry-spare.partial")
    }

    fn stored_output(&self, name: &str) -> PathBuf {
        match name {
            MODEL => self.result.join(RESULT_TENSORS),
            _ => file_for(&self.result, "output", name),
        }
    }

    fn folder(&self, kind: Carried) -> &Path {
        match kind {
            Carried::Residual => &self.residuals,
            _ => &self.local_tensors,
        }
    }

    /// The file that an earlier task has made. It does not exist if it is lost.
    fn find(&self, kind: Carried, task: &str) -> Result<PathBuf> {
        let folder = self.folder(kind);
        let file = kind.file_in(folder, task);
        if !self.is_in_kit || files::is_there(&file)? {
            return Ok(file);
        }
        let studies = folder.parent().into_iter().flat_map(files::entries);
        let mut elsewhere = studies.map(|study| kind.file_in(&study.path(), task));
        if let Some(found) = elsewhere.find(|other| other.exists()) {
            files::create_durable_folder(folder)?;
            let link = fs::hard_link(found, &file).and_then(|()| files::sync_folder(folder));
            link.with_context(|| format!("cannot write {}", file.display()))?;
        }
        Ok(file)
    }

    /// Removes the other files of this `kind`. Of those of the study's earlier jobs, the latest `most_earlier` stay.
    fn keep_only(&self, kind: Carried, needed: &[PathBuf], most_earlier: usize) {
        files::discard_drafts(self.folder(kind));
        let mut made = self.made.lock();
        let mut earlier = Vec::new();
        for file in files::entries(self.folder(kind)).map(|entry| entry.path()) {
            if needed.contains(&file) || !files::name_of(&file).starts_with(kind.prefix()) {
                continue;
            }
            if !made.remove(&file) && self.is_in_kit {
                earlier.push(file);
            } else if kind == Carried::Residual {
                spare::keep(&file, &self.spare_residual());
            } else {
                files::discard(&file);
            }
        }
        earlier.sort_by_cached_key(|file| file.metadata().and_then(|about| about.modified()).ok());
        for oldest in earlier.iter().rev().skip(most_earlier) {
            files::discard(oldest);
        }
    }
}

impl Entry {
    /// The file that the last task to count has left, if there was such a task. It does not exist if it is lost.
    /// Files of this `kind` that no task can go on from any more are removed.
    pub(crate) fn carried(&self, kind: Carried) -> Result<Option<PathBuf>> {
        // The best model needs its local tensors, and no residual.
        let (kept, most_earlier) = match kind {
            Carried::Residual => (None, MAX_EARLIER_RESIDUALS),
            _ => (self.kept.as_ref(), usize::MAX),
        };
        let needed = self
            .after
            .iter()
            .chain(kept)
            .map(|task| self.store.find(kind, task));
        let needed = needed.collect::<Result<Vec<_>>>()?;
        self.store.keep_only(kind, &needed, most_earlier);
        Ok(self.after.as_ref().and(needed.into_iter().next()))
    }

    /// A residual that [`carried`](Self::carried) has found to be needed no more, if this file exists.
    pub(crate) fn spare_residual(&self) -> PathBuf {
        self.store.spare_residual()
    }

    /// Where this task keeps what it leaves. That must be on disk before its result can count.
    pub(crate) fn new_file(&self, kind: Carried) -> Result<PathBuf> {
        self.store.new_file(kind, &self.task)
    }

    /// Keeps the trainer's answer, whose tensors are in `written`, and returns once it is on disk. `id` is a hash of all
    /// that it was made from, and `model` that of its models alone.
    pub(crate) fn keep_result(
        &self,
        id: &str,
        model: &str,
        written: &ResultFiles,
        result: StoredResult,
    ) -> Result<()> {
        let folder = &self.store.result;
        self.store.discard_result();
        files::create_durable_folder(folder)?;
        let mut hashes = Map::new();
        for (name, file) in written {
            let tensors = self.store.stored_output(name);
            fs::hard_link(file, &tensors)
                .and_then(|()| File::open(&tensors)?.sync_all())
                .with_context(|| format!("cannot write {}", tensors.display()))?;
            hashes.insert(name, Model::open(&tensors)?.fingerprint()?);
        }
        let outcome = result.outcome;
        let record = Map::new()
            .with("format_version", u64::from(RESULT_VERSION))
            .with("id", id)
            .with("model", model)
            .with("hash", hashes.remove(MODEL))
            .with("outputs", hashes)
            .with("state", result.state)
            .with("is_charged", result.is_charged)
            .with("is_difference", outcome.params == Some(Params::Difference))
            .with("scores", outcome.metrics)
            .with("meta", outcome.meta)
            .with("logged", Value::from_iter(result.logged));
        files::write_durably(
            &folder.join(RESULT_RECORD),
            &msgpack::encode(&record.into())?,
        )
    }

    /// The kept answer, if it has one of these `ids`. Its models then get further names in `scratch`, which go with it.
    pub(crate) fn earlier_result(
        &self,
        ids: &[String],
        scratch: &Path,
    ) -> Result<Option<(StoredResult, ResultFiles)>> {
        let is_wanted = |record: &Map| ids.iter().any(|id| record.str("id") == Some(id));
        let Some(record) = self.result_record()?.filter(is_wanted) else {
            return Ok(None);
        };
        let mut outcome = Outcome::scores(record.map("scores").cloned().unwrap_or_default());
        outcome.meta = record.map("meta").cloned().unwrap_or_default();
        let mut hashes = record.map("outputs").cloned().unwrap_or_default();
        outcome.models = hashes.iter().map(|(name, _)| name.to_key()).collect();
        if let Some(hash) = record.str("hash") {
            hashes.insert(MODEL, hash);
            outcome.params = Some(if record.is_set("is_difference") {
                Params::Difference
            } else {
                Params::Full
            });
        }
        let mut linked = ResultFiles::new();
        for (name, hash) in hashes {
            let name = name.to_key();
            let tensors = self.store.stored_output(&name);
            ensure!(
                hash.as_str() == Some(&Model::open(&tensors)?.fingerprint()?),
                "{} is damaged",
                tensors.display()
            );
            let file = file_for(scratch, "stored", &format!("{} {name}", self.task));
            files::discard(&file);
            fs::hard_link(&tensors, &file)?;
            linked.insert(name, file);
        }
        let result = StoredResult {
            outcome,
            logged: record.list("logged").into(),
            state: record.str("state").map(String::from),
            is_charged: record.is_set("is_charged"),
        };
        Ok(Some((result, linked)))
    }

    /// A task with another model shows that the kept answer's round has counted.
    pub(crate) fn discard_result_unless_of(&self, model: &str) -> Result<()> {
        let record = self.result_record()?;
        if record.is_none_or(|record| record.str("model") != Some(model)) {
            self.store.discard_result();
        }
        Ok(())
    }

    /// `None` if there is none or it is damaged. One that cannot be read now may be whole, so that is an error.
    fn result_record(&self) -> Result<Option<Map>> {
        let path = self.store.result.join(RESULT_RECORD);
        if !files::is_there(&path)? {
            return Ok(None);
        }
        let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let record = msgpack::decode(bytes.into(), Limits::default()).ok();
        let is_known = |record: &Map| record.u64("format_version") == Some(RESULT_VERSION.into());
        Ok(record.and_then(Value::into_map).filter(is_known))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn store_in(folder: &Path) -> Arc<TaskStore> {
        Arc::new(TaskStore {
            local_tensors: folder.into(),
            residuals: folder.into(),
            result: folder.into(),
            is_in_kit: true,
            made: Mutex::default(),
        })
    }

    #[test]
    fn a_job_removes_its_own_old_files_and_only_the_oldest_of_earlier_jobs() {
        let kit = tempfile::tempdir().unwrap();
        let folder = kit.path().join("study");
        for job in 0..20 {
            let store = store_in(&folder);
            for id in ["first", "last"].map(|name| format!("{job} {name}")) {
                let entry = store.begin(&Task {
                    after: Some(id.clone()),
                    id,
                    ..Task::default()
                });
                let file = entry.new_file(Carried::Residual).unwrap();
                fs::write(&file, "").unwrap();
                assert_eq!(entry.carried(Carried::Residual).unwrap(), Some(file));
            }
            assert!(fs::remove_file(store.spare_residual()).is_ok());
            assert_eq!(folder.read_dir().unwrap().count(), 1 + job.min(8));
        }
    }

    #[test]
    fn a_result_of_format_1_is_recalled_unless_it_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let golden = Path::new("../fedferry-node/tests/golden/secure-v1/update");
        for name in [RESULT_TENSORS, RESULT_RECORD] {
            fs::copy(golden.join(name), folder.path().join(name)).unwrap();
        }
        let entry = store_in(folder.path()).begin(&Task::default());
        let record = entry.result_record().unwrap().unwrap();
        let id = [record.str("id").unwrap().to_owned()];
        let scratch = folder.path();
        assert!(
            entry
                .earlier_result(&["another".into()], scratch)
                .unwrap()
                .is_none()
        );
        let (result, linked) = entry.earlier_result(&id, scratch).unwrap().unwrap();
        let file = &linked[MODEL];
        assert_eq!(
            (result.outcome, result.logged.len()),
            (Outcome::weights(1.0), 1)
        );

        let mut bytes = fs::read(file).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(file, bytes).unwrap();
        assert!(entry.earlier_result(&id, scratch).is_err());
    }
}
