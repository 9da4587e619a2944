//! The files of the models that a script holds. All that it does blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fedferry_job::support::{Meters, files, spare};
use fedferry_tensor::{Model, Progress};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tracing::Span;

use super::failure::{Failure, Outcome, Refusal};
use super::node::{Content, Id, Node};
use crate::workflow::study::checkpoint::open_checked;

/// A smaller file is made anew as quickly as it is written over.
const LEAST_SPARE: u64 = 1 << 20;

/// Each model's fingerprint, by its id.
pub(super) type Kept = BTreeMap<String, String>;

pub(super) struct Store {
    folder: PathBuf,
    meters: Meters,
    /// Cancelled once the job has ended.
    ended: CancellationToken,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// All that have a file, by id.
    models: BTreeMap<String, Model>,
    /// Those that the last finished step has recorded. A later attempt goes on from them.
    kept: BTreeSet<String>,
    /// Files that are no longer needed, to be written over.
    spares: Vec<PathBuf>,
}

impl Store {
    /// Opens the `kept` models, and removes all else.
    pub(super) fn open(
        folder: PathBuf,
        kept: &Kept,
        meters: Meters,
        ended: CancellationToken,
    ) -> Result<Self> {
        files::create_durable_folder(&folder)?;
        let store = Self {
            folder,
            meters,
            ended,
            state: Mutex::default(),
        };
        let mut state = store.state.lock();
        for (id, fingerprint) in kept {
            let model = open_checked(&store.file(id), Some(fingerprint))?;
            state.models.insert(id.clone(), model);
            state.kept.insert(id.clone());
        }
        drop(state);
        store.remove_all_but(kept.keys());
        Ok(store)
    }

    fn file(&self, id: &str) -> PathBuf {
        self.folder.join(format!("{id}.safetensors"))
    }

    /// Where a model is written whose id is not known yet.
    pub(super) fn draft(&self) -> PathBuf {
        self.file("new")
    }

    fn remove_all_but<'a>(&self, ids: impl Iterator<Item = &'a String>) {
        let needed: BTreeSet<_> = ids.map(|id| self.file(id)).collect();
        let paths = files::entries(&self.folder).map(|entry| entry.path());
        for path in paths.filter(|path| !needed.contains(path)) {
            files::discard(&path);
        }
    }

    /// The model with this id, if it has a file.
    pub(super) fn find(&self, id: &Id) -> Option<Node> {
        let model = self.state.lock().models.get(id.as_str())?.clone();
        Some(Node::new(id.clone(), Content::Stored(model)))
    }

    /// Takes over a `model` that is in the file `path`, on the same disk.
    pub(super) fn adopt(&self, id: Id, model: Model, path: &Path) -> Result<Node> {
        if let Some(known) = self.find(&id) {
            files::discard(path);
            return Ok(known);
        }
        let file = self.file(id.as_str());
        fs::rename(path, &file).with_context(|| format!("cannot write {}", file.display()))?;
        let mut state = self.state.lock();
        state.models.insert(id.to_string(), model.clone());
        Ok(Node::new(id, Content::Stored(model)))
    }

    /// Works out a formula into a file, without waiting for the disk. Returns the node's model, whatever that is.
    pub(super) fn settle(&self, node: &Node) -> Outcome<Model> {
        let Content::Formula { model, .. } = node.content() else {
            return node.model();
        };
        let content = match self.find(node.id()) {
            Some(known) => known.content(),
            None => match self.write(node.id(), &model) {
                Ok(written) => Content::Stored(written),
                Err(Failure::Caught(Refusal::Invalid(cause))) => Content::Faulty(cause),
                Err(other) => return Err(other),
            },
        };
        node.set(content);
        node.model()
    }

    fn write(&self, id: &Id, formula: &Model) -> Outcome<Model> {
        let spare = self.take_spare(formula.layout().data_len());
        let mut meter = self.meters.begin("working out a model", &Span::current());
        let go_on = |progress: Progress| {
            meter(progress.done, progress.total);
            !self.ended.is_cancelled()
        };
        let written =
            formula.save_over(&spare.unwrap_or_default(), &self.file(id.as_str()), go_on)?;
        let mut state = self.state.lock();
        state.models.insert(id.to_string(), written.clone());
        Ok(written)
    }

    /// A file to write so many `bytes` over, which nothing reads.
    pub(super) fn take_spare(&self, bytes: u64) -> Option<PathBuf> {
        let mut state = self.state.lock();
        let mut spares = std::iter::from_fn(|| state.spares.pop_if(|_| bytes >= LEAST_SPARE));
        spares.find(|file| spare::claim(file))
    }

    /// Returns once each of `nodes` that can have a file has one that would survive a power cut.
    pub(super) fn make_durable(&self, nodes: &[Node]) -> Result<Kept> {
        let mut kept = Kept::new();
        for node in nodes {
            if matches!(node.content(), Content::Formula { .. })
                && let Err(Failure::Fatal(error)) = self.settle(node)
            {
                return Err(error);
            }
            let (Content::Stored(model), id) = (node.content(), node.id().to_string()) else {
                continue;
            };
            let is_synced = kept.contains_key(&id) || self.state.lock().kept.contains(&id);
            if !is_synced {
                sync(&self.file(&id))?;
            }
            kept.insert(id, model.fingerprint()?);
        }
        Ok(kept)
    }

    /// Has the names of its files survive a power cut too.
    pub(super) fn sync_names(&self) -> Result<()> {
        sync(&self.folder)
    }

    /// Once a step has recorded that these are `kept`. The other files become spares.
    pub(super) fn keep_only(&self, kept: &Kept) {
        let mut state = self.state.lock();
        state.spares.drain(..).for_each(|it| files::discard(&it));
        state.kept = kept.keys().cloned().collect();
        let unneeded = state.models.extract_if(.., |id, _| !kept.contains_key(id));
        for (id, model) in Vec::from_iter(unneeded) {
            let file = self.file(&id);
            if model.layout().data_len() < LEAST_SPARE {
                files::discard(&file);
            } else {
                spare::keep(&file, &file.with_extension("spare"));
                state.spares.push(file.with_extension("spare"));
            }
        }
    }

    /// Between two steps: removes the files that are neither kept nor `held`. A formula that reads one has it open.
    pub(super) fn sweep(&self, held: &[Node]) {
        let held: BTreeSet<_> = held.iter().map(|node| node.id().as_str()).collect();
        let State { models, kept, .. } = &mut *self.state.lock();
        let is_unneeded =
            |id: &String, _: &mut _| !kept.contains(id) && !held.contains(id.as_str());
        for (id, _) in models.extract_if(.., is_unneeded) {
            files::discard(&self.file(&id));
        }
    }

    /// Leaves only what a later attempt goes on from.
    pub(super) fn close(&self) {
        self.remove_all_but(self.state.lock().kept.iter());
    }
}

pub(super) fn sync(path: &Path) -> Result<()> {
    let synced = File::open(path).and_then(|file| file.sync_all());
    synced.with_context(|| format!("cannot write {}", path.display()))
}
