//! A site's part in secure aggregation: it announces its update, checks the roster, and masks the update with it.

mod statement;
mod sums;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use fedferry_core::{Map, msgpack};
use fedferry_job::app::Native;
use fedferry_job::kit::{Fingerprint, Kit, KnownRevocations, SitePolicy};
use fedferry_job::proto::admin::JobDetails;
use fedferry_job::proto::secure::{Announced, Announcement, Roster};
use fedferry_job::proto::task::Task;
use fedferry_job::spec::SecureAggregation;
use fedferry_job::support::hashes;
use fedferry_tensor::Model;
use fedferry_tensor::masks::{MaskKey, Update};
use parking_lot::Mutex;
use serde_json::json;

use crate::store::tasks::{Entry, StoredResult, TaskStore};
use statement::{JobTerms, RoundTerms, Statement, Terms};

pub use sums::{SumRecord, SumRecords};

/// What a job's masks hang on.
pub(crate) struct SecureJob<'a> {
    pub(crate) id: &'a str,
    pub(crate) details: &'a JobDetails,
    /// That of its app's files.
    pub(crate) files_hash: String,
    pub(crate) kit: &'a Arc<Kit>,
    pub(crate) policy: &'a SitePolicy,
    pub(crate) sums: &'a SumRecords,
}

/// That of one job. All of its methods block.
pub(crate) struct Masker {
    kit: Arc<Kit>,
    peers: Option<Vec<Fingerprint>>,
    job: JobTerms,
    /// The hashes that the job's app goes by: its own, and then any that it had before it lost files.
    apps: Vec<String>,
    sums: SumRecords,
    /// The hash of the tensors that come once.
    fixed: OnceLock<String>,
    is_last_round: AtomicBool,
    waiting: Mutex<Option<Waiting>>,
}

/// A task whose result is to be masked.
pub(crate) struct Round {
    pub(super) terms: RoundTerms,
    pub(super) start: Model,
    /// The trainer's answer, unless that is the one that was kept before.
    pub(super) to_keep: Option<StoredResult>,
    /// One for each of [`Masker::apps`]. They are the same when the round is repeated, and otherwise not.
    update_ids: Vec<String>,
    entry: Entry,
}

impl Round {
    /// Returns once the answer whose tensors are in `file` is on disk, since the site may mask no other in its place.
    pub(super) fn keep_result(self, file: &Path) -> Result<()> {
        let id = self.update_ids.first().context("the job has no app")?;
        let keep = |result| self.entry.keep_result(id, &self.terms.model, file, result);
        self.to_keep.map_or(Ok(()), keep)
    }
}

/// An update that waits for its roster. Its key is nowhere but here.
struct Waiting {
    terms: Terms,
    announcement: Announcement,
    update: Update,
    key: MaskKey,
}

impl Masker {
    fn new(
        kit: Arc<Kit>,
        peers: Option<Vec<Fingerprint>>,
        job: JobTerms,
        sums: SumRecords,
    ) -> Self {
        Self {
            kit,
            peers,
            apps: vec![job.app.clone()],
            job,
            sums,
            fixed: OnceLock::new(),
            is_last_round: AtomicBool::new(false),
            waiting: Mutex::default(),
        }
    }

    pub(super) fn of_job(
        job: SecureJob<'_>,
        native: &Native,
        secure: SecureAggregation,
    ) -> Result<Self> {
        let terms = JobTerms {
            job: job.id.into(),
            study: job.details.study.clone().unwrap_or_default(),
            range: secure.as_written(job.details.sealed.is_range_unset).range(),
            tensors: hashes::of_bytes(json!(native.tensors).to_string().as_bytes()),
            app: job.files_hash,
        };
        let mut masker = Self::new(
            job.kit.clone(),
            job.policy.peers.clone(),
            terms,
            job.sums.clone(),
        );
        // The server's word is enough for this, since it only holds the site to more of its sums.
        if job.details.has_lost_files {
            masker.apps.extend(masker.sums.apps_of(&masker.job.study)?);
        }
        Ok(masker)
    }

    /// `start` is the task's model, and `settings` the hash of the trainer's. A task that wants only scores has no round.
    pub(super) fn begin(
        &self,
        task: &Task,
        start: Model,
        fixed: Option<Model>,
        settings: &str,
        entry: Entry,
    ) -> Result<Option<Round>> {
        self.waiting.lock().take(); // its round has gone on without it
        let model = start.fingerprint()?;
        entry.discard_result_unless_of(&model)?;
        if task.wants_scores_only() {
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
        // A kept result is found by this, so its parts and their order must stay.
        let id_with = |app: &String| {
            let sources = json!([
                self.job.study,
                app,
                settings,
                terms.round,
                terms.model,
                terms.told,
                terms.fixed,
                task.after
            ]);
            blake3::hash(sources.to_string().as_bytes()).to_string()
        };
        Ok(Some(Round {
            update_ids: self.apps.iter().map(id_with).collect(),
            terms,
            start,
            to_keep: None,
            entry,
        }))
    }

    /// The answer that the round has had before, if any. Its tensors are then in `file`.
    pub(super) fn earlier_result(
        &self,
        round: &Round,
        file: &Path,
    ) -> Result<Option<StoredResult>> {
        let earlier = round
            .entry
            .earlier_result(&round.update_ids, file)
            .unwrap_or_else(|error| {
                tracing::warn!("the stored update cannot be used: {error:#}");
                None
            });
        if earlier.is_none() {
            self.check_is_first_update(&round.terms)?;
        }
        Ok(earlier)
    }

    /// The job has ended well. Before its last round that may only mean that this site was given up.
    pub(super) fn finish(&self, store: &TaskStore) {
        if self.is_last_round.load(Ordering::Relaxed) {
            store.discard_result();
        }
    }

    /// Fails if the site has masked an update in this very round, and so must not make another for it.
    fn check_is_first_update(&self, round: &RoundTerms) -> Result<()> {
        let sums = self.sums.find(&round.model, &self.apps)?;
        match sums
            .iter()
            .find(|sum| sum.has_masked_in(&self.job.study, round.round))
        {
            Some(sum) => bail!(
                "the site has masked an update for this round before, and that is lost or had other settings. A second would show how the two differ; restore the settings, use another --out or a new submission, or have the site's operator allow it with `fedferry forget KIT {}`",
                sum.id()
            ),
            None => Ok(()),
        }
    }

    /// Checks the update against the range.
    pub(crate) fn announce(
        &self,
        round: RoundTerms,
        start: Model,
        result: Model,
        is_difference: bool,
        weight: f64,
    ) -> Result<Announced> {
        ensure!(
            weight.is_finite() && weight >= 0.0,
            "its weight must be a number, 0 or more"
        );
        let check = if is_difference {
            Update::of_difference
        } else {
            Update::new
        };
        let seed = round.round.to_le_bytes();
        let update = check(start, result, self.job.range)?.with_seed(&seed);
        let sums = self.sums.find(&round.model, &self.apps)?;
        let key = MaskKey::generate()?;
        let terms = Terms {
            job: self.job.clone(),
            round,
        };
        let statement = Statement {
            terms: terms.clone(),
            site: self.kit.name.clone(),
            weight,
            key: key.public(),
            is_wide: update.is_wide(),
        };
        let announcement = statement.sign(&self.kit.identity)?;
        *self.waiting.lock() = Some(Waiting {
            terms,
            announcement: announcement.clone(),
            update,
            key,
        });
        Ok(Announced {
            announcement,
            required_sites: sums.first().map(SumRecord::sites).unwrap_or_default(),
        })
    }

    /// Returns the masked update and the roster's sites, once the record of their sum is on disk. The key is used up even by a
    /// roster that is refused.
    pub(crate) fn mask(&self, roster: Roster) -> Result<(Model, Vec<String>)> {
        let announced = self
            .waiting
            .lock()
            .take()
            .context("the site has announced no update")?;
        ensure!(
            roster.announcements.contains(&announced.announcement),
            "it lacks this site's own announcement"
        );
        let revoked = KnownRevocations::of_kit(&self.kit).learn(roster.revoked.as_deref())?;
        let verified = statement::verify_all(
            &roster.announcements,
            &announced.terms,
            &self.kit,
            self.peers.as_deref(),
            revoked.as_ref(),
        )?;
        let masked = announced.update.mask(
            announced.key,
            &statement::roster_of(&verified, &announced.terms)?,
        )?;
        let sum = SumRecord::new(&announced.terms, &verified);
        let sites = sum.sites();
        self.sums.enter(sum, &self.apps)?;
        Ok((masked, sites))
    }
}
