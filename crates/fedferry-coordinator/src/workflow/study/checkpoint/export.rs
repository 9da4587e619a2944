//! What a copy of an output folder is made of, taken while its job may be running.
//!
//! It has the results and their records, and not the checkpoints that a job goes on from.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, ensure};
use fedferry_job::support::files;
use fedferry_tensor::Model;

use super::history::History;
use super::names::{
    BEST, BEST_FOLDER, CHECKPOINT, EVALUATION, EVALUATIONS, HISTORY, LATEST, ROUNDS, STATE,
};
use super::stored::StoredRun;
use crate::job::metrics::{self, Lengths};

/// A quick job may finish a round between the reading of its state and the opening of its model.
const ATTEMPTS: usize = 100;
/// How the names of earlier final models begin. Those are never written again.
const SET_ASIDE: &str = "model-";

/// Each is by its path within the folder.
#[derive(Default)]
pub(crate) struct Export {
    pub(crate) study: String,
    /// They are open, so the job cannot write over them.
    pub(crate) models: BTreeMap<PathBuf, Model>,
    /// The number of bytes that count. A running job only adds to those.
    pub(crate) files: BTreeMap<PathBuf, u64>,
    /// Files that a job replaces, with their content.
    pub(crate) texts: BTreeMap<PathBuf, String>,
}

impl Export {
    /// `initial` is the path of the job's starting model. It blocks.
    pub(crate) fn of(folder: &Path, initial: &Path, is_running: bool) -> Result<Self> {
        let take = || Self::take(StoredRun::open(folder)?, initial, is_running);
        let mut export = take();
        for _ in 1..ATTEMPTS {
            if export.is_ok() || !is_running {
                break;
            }
            export = take();
        }
        export
    }

    /// Where the copy's state is. It makes a folder an output folder, and so is written last.
    pub(crate) fn state_file() -> PathBuf {
        Path::new(CHECKPOINT).join(STATE)
    }

    /// Whether a copy can have this file. The rest of `checkpoint` holds single sites' updates, among other things.
    pub(crate) fn may_have(name: &Path) -> bool {
        let records = [ROUNDS, EVALUATIONS].map(|it| Path::new(CHECKPOINT).join(it));
        let first = name.components().find(|it| *it != Component::CurDir);
        let is_private = first.is_some_and(|it| it.as_os_str() == CHECKPOINT);
        !is_private || records.iter().any(|it| it == name)
    }

    fn take(run: StoredRun, initial: &Path, is_running: bool) -> Result<Self> {
        let mut export = Self {
            study: run.study_id().into(),
            ..Self::default()
        };
        let is_finished = run.is_finished();
        if !is_finished {
            export.add_models_so_far(&run, initial)?;
        }
        let folder = run.files.folder();
        for path in files::list(folder)? {
            let name = files::name_of(&path);
            let is_record =
                [CHECKPOINT, EVALUATION, metrics::LINES, metrics::EVENTS].contains(&name.as_str());
            let is_still =
                is_finished || name.starts_with(SET_ASIDE) || (name == BEST_FOLDER && !is_running);
            if is_still && !is_record && !name.starts_with('.') && path != run.files.report() {
                export.add_whole(folder, name.into())?;
            }
        }
        export.add_records(run, is_running)?;
        Ok(export)
    }

    /// The latest model and the best, each made whole from its checkpoint, or what a workflow has saved so far.
    fn add_models_so_far(&mut self, run: &StoredRun, initial: &Path) -> Result<()> {
        let latest = Some((LATEST, run.state.rounds_done, &run.state.checkpoint));
        let latest = latest.filter(|_| run.state.journal.is_none());
        for file in run.saved().values() {
            self.models
                .insert(files::name_of(file).into(), Model::open(file)?);
        }
        let best = run
            .best()
            .map(|best| (BEST, best.number(), &best.checkpoint));
        let mut shared = Vec::new();
        for (name, rounds, hash) in best.into_iter().chain(latest).filter(|it| it.1 > 0) {
            shared.push((name, Model::open(&run.files.model_after(rounds))?, hash));
        }
        for (name, shared, hash) in shared {
            ensure!(
                Some(shared.fingerprint()?) == *hash,
                "the checkpoint for {name} is damaged: its hash is not the one recorded"
            );
            let whole = if run.has_parts() {
                Model::open(initial)?.overlay(&shared)?
            } else {
                shared
            };
            self.models.insert(name.into(), whole);
        }
        Ok(())
    }

    fn add_whole(&mut self, folder: &Path, name: PathBuf) -> Result<()> {
        let path = folder.join(&name);
        if path.is_dir() {
            for inner in files::list(&path)? {
                self.add_whole(folder, name.join(files::name_of(&inner)))?;
            }
        } else if name.extension() == Some("safetensors".as_ref()) {
            self.models.insert(name, Model::open(&path)?);
        } else {
            self.files.insert(name, path.metadata()?.len());
        }
        Ok(())
    }

    fn add_records(&mut self, run: StoredRun, is_running: bool) -> Result<()> {
        let (state, private) = (&run.state, Path::new(CHECKPOINT));
        let records = [
            (private.join(ROUNDS), state.rounds_bytes),
            (private.join(EVALUATIONS), state.evaluations.records_bytes),
            (EVALUATION.into(), state.evaluations.lines_bytes),
        ];
        self.files
            .extend(records.into_iter().filter(|(_, len)| *len > 0));
        // What a running job has logged since its last step may yet be taken back.
        let metrics = if is_running {
            state.metrics.clone()
        } else {
            Lengths::whole(run.files.folder())
        };
        self.files.extend(metrics.by_file());
        self.texts
            .insert(Self::state_file(), serde_json::to_string_pretty(state)?);
        let history = History {
            periods: run.periods,
        };
        self.texts.insert(
            private.join(HISTORY),
            serde_json::to_string_pretty(&history)?,
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_the_checkpoint_only_the_records_are_given_out() {
        let may_have = |name: &str| Export::may_have(name.as_ref());
        assert!(may_have("metrics.jsonl") && may_have("checkpoint/rounds.jsonl"));
        assert!(may_have("tb_events/checkpoint/events"));
        assert!(!may_have("checkpoint/results/site-1.safetensors"));
        assert!(!may_have("./checkpoint//results/site-1.safetensors"));
    }
}
