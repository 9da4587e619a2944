//! The sums that a site has added to. Two sums that differ by one site reveal that site, so for one model and app it is
//! bound to the sites of its first.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use fedferry_job::proto::task::MODEL;
use fedferry_job::support::files;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::statement::{Terms, Verified};
use crate::store::workspace::Workspace;

const FORMAT_VERSION: u32 = 1;
const ID_DIGITS: usize = 32;

#[derive(Serialize, Deserialize)]
pub struct SumRecord {
    format_version: u32,
    model: String,
    app: String,
    /// Of the latest sum.
    pub job: String,
    pub round: u64,
    /// The fingerprint of each site's key. A name alone would not do, since the root can certify any name.
    keys: BTreeMap<String, String>,
    /// The sites with a weight above 0. To lose its weight is to leave the sum.
    weighted: BTreeSet<String>,
    /// Each study and round for which the site has masked an update of this model.
    masked_in: BTreeSet<(String, u64)>,
    /// For each output that it has added: whether that was weighted. Two weightings of one output tell more than either.
    #[serde(default = "weighted_model")]
    weighting: BTreeMap<String, bool>,
}

fn weighted_model() -> BTreeMap<String, bool> {
    [(MODEL.into(), true)].into()
}

impl SumRecord {
    pub(super) fn new(terms: &Terms, roster: &[Verified]) -> Self {
        let key_of = |it: &Verified| (it.statement.site.clone(), it.signer.to_string());
        let weighted = roster.iter().filter(|it| it.statement.weight > 0.0);
        Self {
            format_version: FORMAT_VERSION,
            model: terms.round.model.clone(),
            app: terms.job.app.clone(),
            job: terms.job.job.clone(),
            round: terms.round.round,
            keys: roster.iter().map(key_of).collect(),
            weighted: weighted.map(|it| it.statement.site.clone()).collect(),
            masked_in: [(terms.job.study.clone(), terms.round.round)].into(),
            weighting: terms.round.weighting.clone(),
        }
    }

    /// In the order of their names.
    pub fn sites(&self) -> Vec<String> {
        self.keys.keys().cloned().collect()
    }

    pub(super) fn has_masked_in(&self, study: &str, round: u64) -> bool {
        self.masked_in.contains(&(study.into(), round))
    }

    pub fn id(&self) -> String {
        id_of(&self.model, &self.app)
    }
}

fn id_of(model: &str, app: &str) -> String {
    blake3::hash(format!("{model} {app}").as_bytes()).to_hex()[..ID_DIGITS].into()
}

#[derive(Clone)]
pub struct SumRecords {
    folder: PathBuf,
    /// Jobs run side by side, and only one process runs on a kit.
    entering: Arc<Mutex<()>>,
}

impl SumRecords {
    pub fn of_kit(kit: &Path) -> Self {
        Self {
            folder: Workspace::new(kit).sums(),
            entering: Arc::default(),
        }
    }

    fn file(&self, id: &str) -> PathBuf {
        self.folder.join(format!("{id}.json"))
    }

    /// Those for the model with any of these apps. A file that cannot be read is an error, never a missing record.
    pub(super) fn find(&self, model: &str, apps: &[String]) -> Result<Vec<SumRecord>> {
        let mut sums = Vec::new();
        for id in apps.iter().map(|app| id_of(model, app)) {
            if files::is_there(&self.file(&id))? {
                sums.push(self.read(&id)?);
            }
        }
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
            anyhow::Ok(serde_json::from_value(json)?)
        };
        read().with_context(|| format!("the site cannot read its record of the sum {id}; restore that, or give it up with `fedferry forget KIT {id}`"))
    }

    /// Returns once it is on disk, unless the site is bound to other sites with any of `apps`.
    pub(super) fn enter(&self, mut sum: SumRecord, apps: &[String]) -> Result<()> {
        let _alone = self.entering.lock();
        for earlier in self.find(&sum.model, apps)? {
            let id = earlier.id();
            ensure!(
                (&earlier.keys, &earlier.weighted) == (&sum.keys, &sum.weighted),
                "for this model and app, or this dataset, the site has added to a sum of {} with the keys that they had then, and two sums that differ by one site reveal that site; only its operator can lift that, with `fedferry forget KIT {id}`",
                Vec::from_iter(earlier.weighted).join(", ")
            );
            for (output, was_weighted) in earlier.weighting {
                ensure!(
                    *sum.weighting.entry(output.clone()).or_insert(was_weighted) == was_weighted,
                    "for this model and app the site has added its output {output} to a sum with another weighting, and two such sums may reveal a site; only its operator can lift that, with `fedferry forget KIT {id}`"
                );
            }
            sum.masked_in.extend(earlier.masked_in);
        }
        files::create_durable_folder(&self.folder)?;
        files::write_durably(&self.file(&sum.id()), &serde_json::to_vec(&sum)?)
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
