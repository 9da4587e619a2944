//! What an output folder has for a researcher's own workflow: how far its journal goes, and the models that it saves.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use fedferry_job::proto::task::MODEL;
use fedferry_job::support::files;
use fedferry_tensor::Model;

use super::OutputFolder;
use super::history::listed;
use super::names::MODEL_FOLDER;
use super::state::{AFRESH, JournalMark};
use crate::job::metrics::Lengths;

impl OutputFolder {
    pub(crate) fn journal(&self) -> JournalMark {
        self.state.lock().journal.clone().unwrap_or_default()
    }

    pub(crate) fn commit_end(&self, mark: JournalMark, metrics: Lengths) -> Result<()> {
        self.update(|state| {
            state.journal = Some(mark);
            state.metrics = metrics;
        })
    }

    /// Whether the model with this `id` is saved under `name`.
    pub(crate) fn has_saved(&self, name: &str, id: &str) -> bool {
        let state = self.state.lock();
        let saved = state
            .journal
            .as_ref()
            .and_then(|it| it.saved_from.get(name));
        saved.is_some_and(|it| it == id) && self.files.saved(name).exists()
    }

    pub(crate) fn note_saved(&self, name: &str, id: &str) -> Result<()> {
        let mut mark = self.journal();
        mark.saved_from.insert(name.into(), id.into());
        self.update(|state| state.journal = Some(mark))
    }

    /// Only the script's own saves along the way are replaced. Any other file is set aside, unless it is the same.
    pub(crate) fn save(&self, name: &str, model: &Model, rounds_before: u64) -> Result<()> {
        let (mut mark, path) = (self.journal(), self.files.saved(name));
        let is_ours = mark.saved.contains(name);
        let is_replaceable = is_ours && !mark.last_saved.contains(name);
        if !is_replaceable {
            let there = Model::open(&path).and_then(|it| it.fingerprint()).ok();
            let is_same = there.is_some() && there == Some(model.fingerprint()?);
            if !is_same {
                self.set_aside_saved(name, is_ours.then_some(rounds_before))?;
                mark.last_saved.remove(name);
            }
            mark.saved.insert(name.into());
            self.update(|state| state.journal = Some(mark))?;
            if is_same {
                return Ok(());
            }
        }
        self.publishing(|publisher| publisher.write_saved(model, name))
    }

    /// Sets aside the models of the last end, but for those that the script has just saved `again`.
    pub(crate) fn set_aside_last_saved(&self, again: &BTreeSet<String>, rounds: u64) -> Result<()> {
        let mut mark = self.journal();
        let stale = mark.last_saved.extract_if(.., |it| !again.contains(it));
        let stale: Vec<_> = stale.collect();
        if stale.is_empty() {
            return Ok(());
        }
        for name in stale {
            self.set_aside_saved(&name, Some(rounds))?;
        }
        self.update(|state| state.journal = Some(mark))
    }

    /// `rounds` are those that it was made by, if that is known.
    pub(crate) fn set_aside_saved(&self, name: &str, rounds: Option<u64>) -> Result<()> {
        let stem = match rounds {
            Some(rounds) => format!("{name}-after-{rounds}"),
            None => format!("{name}-earlier"),
        };
        if name == MODEL && self.state.lock().claimed.contains(MODEL_FOLDER) {
            files::set_aside(&self.files.public(MODEL_FOLDER), &stem)?;
        }
        files::set_aside(&self.files.saved(name), &stem)
    }

    /// For the first step that a workflow runs in this attempt.
    pub(crate) fn announce_changes(&self, round: u64) {
        if !self.changes.is_empty() {
            let changes = listed(&self.changes);
            tracing::warn!(
                "from round {round} on, the job differs from the rounds before: {changes}"
            );
        }
    }

    /// For a workflow that has ended without running any step in this attempt.
    pub(crate) fn check_is_unchanged(&self) -> Result<()> {
        ensure!(
            self.changes.is_empty(),
            "the workflow has asked for no new step, so its results would be those from before this change: {}. Add rounds to go on with it, or {AFRESH}",
            listed(&self.changes)
        );
        Ok(())
    }
}
