//! What the task loop does before and after its trainer, in a job with secure aggregation.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use fedferry_core::{Map, msgpack};
use fedferry_tensor::Model;
use serde_json::json;

use super::stored::{Answer, StoredUpdate};
use crate::proto::task::Task;
use crate::site::secure::{Masker, Round, RoundTerms};
use crate::support::hashes;

/// Its methods block.
pub(super) struct SecureRounds {
    masker: Arc<Masker>,
    stored: StoredUpdate,
    /// The hash of the trainer's settings.
    settings: String,
    /// The hash of the tensors that come once.
    fixed: OnceLock<String>,
    is_last_round: AtomicBool,
}

impl SecureRounds {
    pub(super) fn new(masker: Arc<Masker>, folder: PathBuf, settings: String) -> Self {
        Self {
            masker,
            stored: StoredUpdate(folder),
            settings,
            fixed: OnceLock::new(),
            is_last_round: AtomicBool::new(false),
        }
    }

    /// `start` is the task's model. A task that wants only scores has no round of its own.
    pub(super) fn begin(
        &self,
        task: &Task,
        start: Model,
        fixed: Option<&Model>,
    ) -> Result<Option<Round>> {
        self.masker.forget_announced();
        let model = start.fingerprint()?;
        self.stored.discard_unless_of(&model)?;
        if task.wants_scores_only {
            return Ok(None);
        }
        if let (Some(fixed), None) = (fixed, self.fixed.get()) {
            _ = self.fixed.set(fixed.fingerprint()?); // only this sets it
        }
        let told = Map::new()
            .with("name", &task.name)
            .with("rounds", task.total_rounds)
            .with("meta", task.meta.clone());
        let is_last = task.total_rounds == task.round.checked_add(1);
        self.is_last_round.store(is_last, Ordering::Relaxed);
        let terms = RoundTerms {
            round: task.round,
            task: task.id.clone(),
            model,
            told: hashes::of_bytes(&msgpack::encode(&told.into())?),
            fixed: self.fixed.get().cloned(),
        };
        let id_with = |app: &String| {
            let sources = json!([
                self.masker.job.study,
                app,
                self.settings,
                terms.round,
                terms.model,
                terms.told,
                terms.fixed,
                task.local_from
            ]);
            blake3::hash(sources.to_string().as_bytes()).to_string()
        };
        let update_ids = self.masker.apps.iter().map(id_with).collect();
        Ok(Some(Round {
            terms,
            start,
            update_ids,
        }))
    }

    /// The answer that the round has had before, if any. Its tensors are then in `result`.
    pub(super) fn recall(&self, round: &Round, result: &Path) -> Result<Option<Answer>> {
        let recalled = self
            .stored
            .recall(&round.update_ids, result)
            .unwrap_or_else(|error| {
                tracing::warn!("the stored update cannot be used: {error:#}");
                None
            });
        if recalled.is_none() {
            self.masker.check_is_first_update(round)?;
        }
        Ok(recalled)
    }

    pub(super) fn store(&self, round: &Round, result: &Path, answer: Answer) -> Result<()> {
        let id = round.update_ids.first().context("the job has no app")?;
        self.stored.store(id, &round.terms.model, result, answer)
    }

    /// The job has ended well. Before its last round that may only mean that this site was given up.
    pub(super) fn finish(&self) {
        if self.is_last_round.load(Ordering::Relaxed) {
            self.stored.discard();
        }
    }
}
