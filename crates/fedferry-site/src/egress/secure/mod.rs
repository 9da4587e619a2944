//! A site's part in secure aggregation: it announces its update, checks the roster, and masks the update with it.

mod round;
mod statement;
mod sums;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use fedferry_core::{Map, Value, msgpack};
use fedferry_job::app::Native;
use fedferry_job::kit::{Fingerprint, Kit, KnownRevocations, SitePolicy};
use fedferry_job::proto::admin::JobDetails;
use fedferry_job::proto::bundle::BundleTerms;
use fedferry_job::proto::secure::{Announced, Announcement, Roster};
use fedferry_job::spec::SecureAggregation;
use fedferry_job::support::hashes;
use fedferry_stats::Question;
use fedferry_tensor::Model;
use fedferry_tensor::masks::{MaskKey, Update, mask_numbers};
use parking_lot::Mutex;
use serde_json::json;

use super::models::TaskInputs;
use crate::store::model_parts::ModelParts;
use crate::store::tasks::{ResultFiles, StoredResult, TaskStore};
use round::Summand;
use statement::{JobTerms, RoundTerms, Statement, Terms};

pub(crate) use round::Round;
pub use sums::{SumRecord, SumRecords};

/// What all analyses go by in place of an app. So one dataset is bound to one set of sites, whatever is asked of it.
const ANY_ANALYSIS: &str = "analysis";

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

/// An update that waits for its roster. Its key is nowhere but here.
struct Waiting {
    terms: Terms,
    announcement: Announcement,
    unmasked: Unmasked,
    key: MaskKey,
}

enum Unmasked {
    Update(Box<Update>),
    /// Of an analysis.
    Sums(Vec<f64>),
}

pub(crate) enum Masked {
    Update(Model),
    Sums { count: usize, bytes: Vec<u8> },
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
            analysis: native
                .analysis
                .as_ref()
                .map(|it| hashes::of_bytes(json!(it).to_string().as_bytes())),
            app: native
                .analysis
                .as_ref()
                .map_or(job.files_hash, |_| ANY_ANALYSIS.into()),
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

    /// `start` is the task's model. A task that wants only scores has no round.
    pub(super) fn begin(&self, start: Model, inputs: TaskInputs) -> Result<Option<Round>> {
        let TaskInputs {
            task,
            further,
            parts,
            settings,
            entry,
            ..
        } = inputs;
        self.waiting.lock().take(); // its round has gone on without it
        let mut model = start.fingerprint()?;
        for (name, other) in further {
            model = hashes::of_bytes(format!("{model} {name} {}", other.fingerprint()?).as_bytes());
        }
        entry.discard_result_unless_of(&model)?;
        let fixed = parts.as_ref().map(ModelParts::fixed).transpose()?;
        if task.wants_scores_only() {
            return Ok(None);
        }
        if let (Some(fixed), None) = (fixed, self.fixed.get()) {
            _ = self.fixed.set(fixed.fingerprint()?); // only this sets it
        }
        let bundle = BundleTerms::read(&task.for_site);
        let mut told = Map::new()
            .with("name", &task.name)
            .with("rounds", task.total_rounds)
            .with("meta", task.meta.clone());
        if let Some(bundle) = &bundle {
            told.insert("round", task.round);
            told.insert("unweighted", Value::from_iter(&bundle.unweighted));
        }
        let is_last = task.total_rounds == task.round.checked_add(1);
        self.is_last_round.store(is_last, Ordering::Relaxed);
        let terms = RoundTerms {
            round: bundle.as_ref().map_or(task.round, |bundle| bundle.step),
            task: task.id.clone(),
            model,
            told: hashes::of_bytes(&msgpack::encode(&told.into())?),
            fixed: self.fixed.get().cloned(),
            ..RoundTerms::default()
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
            bundle,
            to_keep: None,
            entry,
        }))
    }

    /// The answer that the round has had before, if any. Its files are then in `scratch`.
    pub(super) fn earlier_result(
        &self,
        round: &Round,
        scratch: &Path,
    ) -> Result<Option<(StoredResult, ResultFiles)>> {
        let earlier = round
            .entry
            .earlier_result(&round.update_ids, scratch)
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
    pub(super) fn announce(&self, summand: Summand, weight: f64) -> Result<Announced> {
        let round = summand.terms;
        ensure!(
            weight.is_finite() && weight >= 0.0,
            "its weight must be a number, 0 or more"
        );
        let check = if summand.is_difference {
            Update::of_difference
        } else {
            Update::new
        };
        let seed = round.round.to_le_bytes();
        let update = check(summand.start, summand.result, self.job.range)?
            .with_seed(&seed)
            .with_unweighted(summand.unweighted);
        self.hold(Unmasked::Update(Box::new(update)), round, weight)
    }

    /// For the sums with which the site answers a `question` on a `dataset`.
    pub(super) fn announce_sums(
        &self,
        task_id: &str,
        dataset: &str,
        question: &Question,
        sums: Vec<f64>,
    ) -> Result<Announced> {
        let round = RoundTerms {
            task: task_id.into(),
            told: hashes::of_bytes(&serde_json::to_vec(question)?),
            model: hashes::of_bytes(format!("the dataset {dataset}").as_bytes()),
            weighting: [("sums".into(), false)].into(),
            ..RoundTerms::default()
        };
        self.hold(Unmasked::Sums(sums), round, 1.0)
    }

    /// Keeps it until the roster comes.
    fn hold(&self, unmasked: Unmasked, round: RoundTerms, weight: f64) -> Result<Announced> {
        let mut sums = self.sums.find(&round.model, &self.apps)?;
        // A sum of no outputs tells nothing, and so binds nobody.
        sums.retain(|_| !round.weighting.is_empty());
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
            is_wide: matches!(&unmasked, Unmasked::Update(it) if it.is_wide()),
        };
        let announcement = statement.sign(&self.kit.identity)?;
        *self.waiting.lock() = Some(Waiting {
            terms,
            announcement: announcement.clone(),
            unmasked,
            key,
        });
        Ok(Announced {
            announcement,
            required_sites: sums.first().map(SumRecord::sites).unwrap_or_default(),
        })
    }

    /// Returns the masked update and the roster's sites, once the record of their sum is on disk. The key is used up even by a
    /// roster that is refused.
    pub(crate) fn mask(&self, roster: Roster) -> Result<(Masked, Vec<String>)> {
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
        let members = statement::roster_of(&verified, &announced.terms)?;
        let masked = match announced.unmasked {
            Unmasked::Update(update) => Masked::Update(update.mask(announced.key, &members)?),
            Unmasked::Sums(sums) => Masked::Sums {
                count: sums.len(),
                bytes: mask_numbers(&sums, announced.key, &members)?,
            },
        };
        let sum = SumRecord::new(&announced.terms, &verified);
        let sites = sum.sites();
        if !announced.terms.round.weighting.is_empty() {
            self.sums.enter(sum, &self.apps)?;
        }
        Ok((masked, sites))
    }
}
