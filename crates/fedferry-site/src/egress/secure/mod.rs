//! A site's part in secure aggregation: it announces its update, checks the roster, masks the update with it, and
//! releases its seed.

mod bond;
mod other_sum;
mod round;
mod statement;
mod sums;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use fedferry_admin::Approvals;
use fedferry_core::{Map, Value, msgpack};
use fedferry_job::app::Native;
use fedferry_job::kit::{Fingerprint, Kit, KnownRevocations, SitePolicy};
use fedferry_job::proto::admin::JobDetails;
use fedferry_job::proto::bundle::BundleTerms;
use fedferry_job::proto::secure::{Announced, Announcement, Plan, Roster};
use fedferry_job::proto::task::Task;
use fedferry_job::spec::SecureAggregation;
use fedferry_job::support::hashes;
use fedferry_stats::Question;
use fedferry_tensor::Model;
use fedferry_tensor::masks::{MaskKey, Seed, Update, mask_numbers};
use parking_lot::Mutex;
use serde_json::json;

use super::models::TaskInputs;
use crate::store::model_parts::ModelParts;
use crate::store::tasks::{ResultFiles, StoredResult, TaskStore};
use crate::store::workspace::Workspace;
use bond::{Bonds, NewSum, Subject};
use round::Summand;
use statement::{JobTerms, RoundTerms, Statement, Terms};

pub use other_sum::OtherSum;
pub(crate) use round::Round;
pub use sums::{SumRecord, SumRecords};

const NO_SEED: &str = "the site has no seed, since it has masked no update";

/// What a job's masks hang on.
pub(crate) struct SecureJob<'a> {
    pub(crate) id: &'a str,
    pub(crate) name: &'a str,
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
    bonds: Bonds,
    /// The hash of the tensors that come once.
    fixed: OnceLock<String>,
    is_last_round: AtomicBool,
    /// There is one place for both stages, so an old seed is gone before there is a new key.
    pending: Mutex<Option<Pending>>,
}

enum Pending {
    Announced(Box<Waiting>),
    Masked(Box<MaskedUpdate>),
}

/// A sum that cannot be opened without this site's seed, which is nowhere but here.
struct MaskedUpdate {
    seed: Seed,
    sites: BTreeSet<String>,
    sum: NewSum,
}

/// An update that waits for its roster. Its key is nowhere but here.
struct Waiting {
    terms: Terms,
    plan: Plan,
    announcement: Announcement,
    unmasked: Unmasked,
    key: MaskKey,
}

enum Unmasked {
    Update(Box<Update>),
    /// Of an analysis.
    Sums(Vec<f64>),
}

pub(super) enum Masked {
    Update(Model),
    Sums { count: usize, bytes: Vec<u8> },
}

impl Masker {
    fn new(kit: Arc<Kit>, peers: Option<Vec<Fingerprint>>, job: JobTerms, bonds: Bonds) -> Self {
        Self {
            kit,
            peers,
            apps: vec![job.app.clone()],
            job,
            bonds,
            fixed: OnceLock::new(),
            is_last_round: AtomicBool::new(false),
            pending: Mutex::default(),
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
            app: job.files_hash,
        };
        let bonds = Bonds {
            sums: job.sums.clone(),
            approvals: Approvals::new(Workspace::new(&job.kit.folder).apps()),
            job_name: job.name.into(),
            datasets: match &native.analysis {
                Some(analysis) => vec![analysis.dataset.clone()],
                None => native.datasets.clone(),
            },
        };
        let mut masker = Self::new(job.kit.clone(), job.policy.peers.clone(), terms, bonds);
        // The server's word is enough for this, since it only lets the site find a stored update of the same study.
        if job.details.has_lost_files {
            masker.apps.extend(job.sums.apps_of(&masker.job.study)?);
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
        self.pending.lock().take(); // its round has gone on without it
        let mut model = start.fingerprint()?;
        let plan = Plan {
            model: (!start.layout().tensors().is_empty()).then(|| model.clone()),
            ..Plan::read(&task.for_site)
        };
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
            plan,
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
            self.check_is_first_update(&round.plan, round.terms.round)?;
        }
        Ok(earlier)
    }

    /// The job has ended well. Before its last round that may only mean that this site was given up.
    pub(super) fn finish(&self, store: &TaskStore) {
        if self.is_last_round.load(Ordering::Relaxed) {
            store.discard_result();
        }
    }

    /// Fails if the site has released an update in this very round, and so must not make another for it.
    fn check_is_first_update(&self, plan: &Plan, round: u64) -> Result<()> {
        for subject in self.bonds.subjects(plan) {
            let sums = self.bonds.sums.find(&subject.key())?;
            if let Some(sum) = sums
                .iter()
                .find(|it| it.has_masked_in(&self.job.study, round))
            {
                bail!(
                    "the site has masked an update for this round before, and that is lost or had other settings. A second would show how the two differ; restore the settings, use another --out or a new submission, or have the site's operator allow it with `fedferry forget KIT {}`",
                    sum.id()
                );
            }
        }
        Ok(())
    }

    /// Fails if the site could add to no sum that the plan allows.
    pub(super) fn check_plan(&self, plan: &Plan) -> Result<()> {
        self.bonds.required_sites(plan).map(drop)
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
            .with_dither(&seed)
            .with_unweighted(summand.unweighted);
        let unmasked = Unmasked::Update(Box::new(update));
        self.hold(unmasked, round, summand.plan, weight)
    }

    /// For the sums with which the site answers a `question` on a `dataset`.
    pub(super) fn announce_sums(
        &self,
        task: &Task,
        dataset: &str,
        question: &Question,
        sums: Vec<f64>,
    ) -> Result<Announced> {
        let round = RoundTerms {
            task: task.id.clone(),
            told: hashes::of_bytes(&serde_json::to_vec(question)?),
            model: Subject::Dataset(dataset.into()).key(),
            weighting: [("sums".into(), false)].into(),
            ..RoundTerms::default()
        };
        let plan = Plan {
            model: None,
            ..Plan::read(&task.for_site)
        };
        self.hold(Unmasked::Sums(sums), round, plan, 1.0)
    }

    /// Keeps it until the roster comes.
    fn hold(
        &self,
        unmasked: Unmasked,
        round: RoundTerms,
        plan: Plan,
        weight: f64,
    ) -> Result<Announced> {
        self.pending.lock().take();
        let required_sites = match round.binds() {
            true => self.bonds.required_sites(&plan)?,
            false => BTreeSet::new(),
        };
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
        *self.pending.lock() = Some(Pending::Announced(Box::new(Waiting {
            terms,
            plan,
            announcement: announcement.clone(),
            unmasked,
            key,
        })));
        Ok(Announced {
            announcement,
            required_sites,
        })
    }

    /// Returns the masked update and the roster's sites. The key is used up even by a roster that is refused.
    pub(super) fn mask(&self, roster: Roster) -> Result<(Masked, BTreeSet<String>)> {
        let Some(Pending::Announced(announced)) = self.pending.lock().take() else {
            bail!("the site has announced no update");
        };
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
        let mut subjects = self.bonds.subjects(&announced.plan);
        subjects.retain(|_| announced.terms.round.binds());
        let with_record = |subject: Subject| {
            let record = SumRecord::new(subject.key(), &announced.terms, &verified);
            (subject, record)
        };
        let sum = NewSum {
            records: subjects.into_iter().map(with_record).collect(),
            plan: announced.plan,
        };
        // Only to spare an upload. The check that counts comes with the release.
        self.bonds.check(&sum)?;

        let seed = Seed::generate()?;
        let masked = match announced.unmasked {
            Unmasked::Update(update) => {
                Masked::Update(seed.cover(&update.mask(announced.key, &members)?)?)
            }
            Unmasked::Sums(sums) => {
                let mut bytes = mask_numbers(&sums, announced.key, &members)?;
                seed.cover_numbers(&mut bytes)?;
                let count = sums.len();
                Masked::Sums { count, bytes }
            }
        };
        let sites = BTreeSet::from_iter(verified.into_iter().map(|it| it.statement.site));
        *self.pending.lock() = Some(Pending::Masked(Box::new(MaskedUpdate {
            seed,
            sites: sites.clone(),
            sum,
        })));
        Ok((masked, sites))
    }

    pub(super) fn check_has_seed(&self) -> Result<()> {
        let has_seed = matches!(*self.pending.lock(), Some(Pending::Masked(_)));
        has_seed.then_some(()).context(NO_SEED)
    }

    /// Returns the seed and the roster's sites, once the record of their sum is on disk.
    pub(super) fn release(&self) -> Result<([u8; 32], BTreeSet<String>)> {
        let Some(Pending::Masked(shut)) = self.pending.lock().take() else {
            bail!(NO_SEED);
        };
        self.bonds.enter(&shut.sum)?;
        Ok((shut.seed.release(), shut.sites))
    }
}
