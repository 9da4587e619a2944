//! A site's records of the sums that it has added to.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use fedferry_job::proto::task::MODEL;
use fedferry_job::support::files;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::statement::{Terms, Verified};
use crate::store::workspace::Workspace;

const FORMAT_VERSION: u32 = 1;
const ID_DIGITS: usize = 32;

#[derive(Clone, Serialize, Deserialize)]
pub struct SumRecord {
    /// The name of its file.
    #[serde(skip)]
    id: String,
    format_version: u32,
    /// The hash of a model, or of a dataset's name.
    model: String,
    /// Of the first sum.
    app: String,
    /// Of the latest sum.
    pub job: String,
    pub round: u64,
    /// The fingerprint of each site's key. A name alone would not do, since the root can certify any name.
    keys: BTreeMap<String, String>,
    /// The sites with a weight above 0. To lose its weight is to leave the sum.
    weighted: BTreeSet<String>,
    /// Each study and round for which the site has released an update of this model.
    masked_in: BTreeSet<(String, u64)>,
    /// For each output that it has added: whether that was weighted. Two weightings of one output tell more than either.
    #[serde(default = "weighted_model")]
    weighting: BTreeMap<String, bool>,
}

fn weighted_model() -> BTreeMap<String, bool> {
    [(MODEL.into(), true)].into()
}

impl SumRecord {
    pub(super) fn new(model: String, terms: &Terms, roster: &[Verified]) -> Self {
        let key_of = |it: &Verified| (it.statement.site.clone(), it.signer.to_string());
        let weighted = roster.iter().filter(|it| it.statement.weight > 0.0);
        let mut sum = Self {
            id: String::new(),
            format_version: FORMAT_VERSION,
            model,
            app: terms.job.app.clone(),
            job: terms.job.job.clone(),
            round: terms.round.round,
            keys: roster.iter().map(key_of).collect(),
            weighted: weighted.map(|it| it.statement.site.clone()).collect(),
            masked_in: [(terms.job.study.clone(), terms.round.round)].into(),
            weighting: terms.round.weighting.clone(),
        };
        let sources = json!([sum.model, sum.keys, sum.weighted]).to_string();
        sum.id = blake3::hash(sources.as_bytes()).to_hex()[..ID_DIGITS].into();
        sum
    }

    pub(super) fn model(&self) -> &str {
        &self.model
    }

    pub fn sites(&self) -> BTreeSet<String> {
        self.keys.keys().cloned().collect()
    }

    pub(super) fn has_masked_in(&self, study: &str, round: u64) -> bool {
        self.masked_in.contains(&(study.into(), round))
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub(super) fn has_sites_of(&self, other: &Self) -> bool {
        (&self.keys, &self.weighted) == (&other.keys, &other.weighted)
    }

    /// Takes in a `later` sum of the same sites.
    pub(super) fn add(&mut self, later: &Self) -> Result<()> {
        for (output, is_weighted) in &later.weighting {
            let was_weighted = self.weighting.entry(output.clone()).or_insert(*is_weighted);
            ensure!(
                was_weighted == is_weighted,
                "for this model the site has added its output {output} to a sum with another weighting, and two such sums may reveal a site; only its operator can lift that, with `fedferry forget KIT {}`",
                self.id
            );
        }
        self.job.clone_from(&later.job);
        self.round = later.round;
        self.masked_in.extend(later.masked_in.iter().cloned());
        Ok(())
    }
}

#[derive(Clone)]
pub struct SumRecords {
    folder: PathBuf,
    /// By id: the model of each record that has been read. A file's name does not tell that.
    models: Arc<Mutex<HashMap<String, String>>>,
    /// Jobs run side by side, and only one process runs on a kit.
    pub(super) entering: Arc<Mutex<()>>,
}

impl SumRecords {
    pub fn of_kit(kit: &Path) -> Self {
        Self {
            folder: Workspace::new(kit).sums(),
            models: Arc::default(),
            entering: Arc::default(),
        }
    }

    fn file(&self, id: &str) -> PathBuf {
        self.folder.join(format!("{id}.json"))
    }

    /// Those for the model, in the order of their ids. A file that cannot be read is an error, never a missing record.
    pub(super) fn find(&self, model: &str) -> Result<Vec<SumRecord>> {
        let mut models = self.models.lock();
        let mut sums = Vec::new();
        for id in self.ids()? {
            if models.get(&id).is_none_or(|known| known == model) {
                let sum = self.read(&id)?;
                models.insert(id, sum.model.clone());
                sums.extend((sum.model == model).then_some(sum));
            }
        }
        sums.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(sums)
    }

    /// The apps with which the site has masked an update in a study.
    pub(super) fn apps_of(&self, study: &str) -> Result<BTreeSet<String>> {
        let mut apps = BTreeSet::new();
        for id in self.ids()? {
            let sum = self.read(&id)?;
            if sum.masked_in.iter().any(|(other, _)| other == study) {
                apps.insert(sum.app);
            }
        }
        Ok(apps)
    }

    pub fn read(&self, id: &str) -> Result<SumRecord> {
        let read = || {
            let json = files::read_versioned(&self.file(id), FORMAT_VERSION)?;
            anyhow::Ok(SumRecord {
                id: id.into(),
                ..serde_json::from_value(json)?
            })
        };
        read().with_context(|| format!("the site cannot read its record of the sum {id}; restore that, or give it up with `fedferry forget KIT {id}`"))
    }

    /// Returns once it is on disk.
    pub(super) fn write(&self, sum: &SumRecord) -> Result<()> {
        files::create_durable_folder(&self.folder)?;
        files::write_durably(&self.file(&sum.id), &serde_json::to_vec(sum)?)
    }

    pub fn ids(&self) -> Result<Vec<String>> {
        let id = |path: &PathBuf| files::name_of(path).strip_suffix(".json").map(String::from);
        Ok(files::list(&self.folder)?.iter().filter_map(id).collect())
    }

    /// `id` is one of [`ids`](Self::ids).
    pub fn lift(&self, id: &str) -> Result<()> {
        let file = self.file(id);
        std::fs::remove_file(&file)
            .map_err(|error| anyhow!("cannot remove {}: {error}", file.display()))
    }
}
