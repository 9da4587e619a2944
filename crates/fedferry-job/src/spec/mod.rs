//! The job file. Each of its keys is declared once, in [`JobSpec`] or in the type of its table.

mod analysis;
mod check;
pub mod config;
mod diagnostics;
mod evaluate;
mod keys;
mod patterns;
mod secure;
mod source;
mod strategy;
mod sweep;
mod tensors;
mod workflow;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fedferry_core::Map;
use fedferry_resource::Requirement;
use fedferry_stats::Analysis;
use serde::{Deserialize, Serialize};
use toml::Table;
use toml::de::Deserializer;

use crate::datasets::Datasets;
use crate::software::Package;
use crate::support::files;
use keys::OnChange::{Code, Fixed, Free, Shapes};
use keys::UnderConfig::{Refused, Suspect};
use keys::{Key, Setting, keys};
use source::Source;
use strategy::Strategy;

pub(crate) use diagnostics::nearest;
pub use evaluate::Evaluate;
pub use keys::{FlatSettings, OnChange, check_size, of_config};
pub(crate) use patterns::IncludePattern;
pub use patterns::Patterns;
pub use secure::SecureAggregation;
pub use source::{JobText, Override};
pub use strategy::{DEFAULT_TRIM, LEAST_TO_TRIM};
pub use sweep::{Combination, MAX_RUNS, Sweep};
pub use tensors::{Role, TensorRules, Transfer};
pub use workflow::{MAX_MODELS, Outputs, Size, check_model_name};

const FORMAT_VERSION: u32 = 1;

keys! {
    #[derive(Debug, Clone, Default, Deserialize)]
    #[serde(deny_unknown_fields)]
    pub struct JobSpec {
        pub name: String = Key::new(Free) => |_| (),
        /// A job with a workflow may have none, and an analysis has none. Then it is empty, as `rounds` is 0.
        #[serde(default)]
        pub model: PathBuf = Key::new(Fixed),
        #[serde(default)]
        pub rounds: u64 = Key::new(Free),
        pub sites: Vec<String> = Key::new(Free),
        pub min_sites: Option<usize> = Key::new(Free).under_config(Suspect),
        pub sites_per_round: Option<usize> = Key::new(Shapes).under_config(Suspect),
        #[serde(default)]
        pub seed: i64 = Key::new(Shapes) => |job| job.uses_seed().then_some(job.seed),
        /// In seconds, as is `deadline`.
        pub grace: Option<f64> = Key::new(Free).under_config(Suspect),
        pub deadline: Option<f64> = Key::new(Free).under_config(Suspect),
        #[serde(default)]
        pub restarts: u32 = Key::new(Free).under_config(Suspect)
            => |job| (job.restarts > 0).then_some(job.restarts),
        pub app: Option<PathBuf> = Key::new(Code),
        #[serde(default)]
        pub app_include: Vec<IncludePattern> = Key::new(Code),
        #[serde(default)]
        pub trainer: Vec<String> = Key::new(Code),
        #[serde(default)]
        pub requires: Vec<Package> = Key::new(Code).under_config(Suspect),
        pub image: Option<String> = Key::new(Code),
        #[serde(default)]
        pub datasets: Vec<String> = Key::new(Shapes).under_config(Suspect)
            => |job| Some(job.datasets.clone()).filter(|it| !it.is_empty()),
        /// Only `run` uses them, and their paths are as they were written.
        #[serde(default)]
        pub site_datasets: BTreeMap<String, Datasets> = Key::new(Shapes),
        pub analysis: Option<Analysis> = Key::new(Fixed),
        pub workflow: Option<Vec<String>> = Key::new(Free).under_config(Suspect),
        #[serde(default)]
        pub outputs: Vec<String> = Key::new(Code) => |job| Some(job.outputs.clone()).filter(|it| !it.is_empty()),
        #[serde(default)]
        pub free_outputs: BTreeMap<String, Size> = Key::new(Code).under_config(Suspect),
        #[serde(default)]
        pub format: Format = Key::new(Code),
        pub format_version: Option<u32> = Key::new(Free) => |_| (),
        #[serde(default)]
        pub resources: BTreeMap<String, f64> = Key::new(Free),
        #[serde(default)]
        pub config: Table = Key::new(Shapes),
        #[serde(default)]
        pub site_config: BTreeMap<String, Table> = Key::new(Shapes),
        pub evaluate: Option<Evaluate> = Key::new(Free),
        #[serde(default)]
        pub strategy: Strategy = Key::new(Fixed),
        #[serde(default)]
        pub tensors: TensorRules = Key::new(Fixed),
        pub secure_aggregation: Option<SecureAggregation> = Key::new(Shapes).under_config(Refused),
        #[serde(default)]
        pub transfer: Transfer = Key::new(Fixed),
    }
    and {
        #[serde(skip)]
        pub file: PathBuf,
        #[serde(skip)]
        pub written: JobText,
        /// If a standing server runs it.
        #[serde(skip)]
        pub submitted: Option<Submitted>,
        /// Where each list of patterns was written, for errors that show only once the model is open.
        #[serde(skip)]
        pub places: BTreeMap<&'static str, String>,
        /// Whether it trains nothing, and has every site score its model.
        #[serde(skip)]
        pub is_evaluation: bool,
        /// Whether it is part of a run with `--baselines`, which its sites approve as a whole.
        #[serde(skip)]
        pub has_baselines: bool,
        /// Whether someone steps through its code, so that nothing may time out.
        #[serde(skip)]
        pub is_debugged: bool,
        /// If it only scores another job's model: what it takes over from that job.
        #[serde(skip)]
        pub scored_study: Option<ScoredStudy>,
    }
}

/// How a job has come to a standing server.
#[derive(Debug, Clone)]
pub struct Submitted {
    /// By which the server's users know it.
    pub id: String,
    /// Who has signed its app and settings.
    pub by: String,
}

/// A study whose model is scored as that study would have scored it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ScoredStudy {
    /// Its output folder, if that is on this machine.
    #[serde(skip)]
    pub folder: PathBuf,
    /// By site: the task that has made the local tensors which go with the model.
    pub local_from: BTreeMap<String, String>,
    /// By site: the weight of its latest result.
    pub weights: BTreeMap<String, f64>,
}

/// What a Python trainer is handed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Numpy,
    Pytorch,
}

impl Format {
    pub fn name(self) -> &'static str {
        match self {
            Self::Numpy => "numpy",
            Self::Pytorch => "pytorch",
        }
    }
}

impl Setting for Format {
    fn store(&self, key: &str, into: &mut FlatSettings) {
        self.name().store(key, into);
    }
}

/// The files that they let through are compared.
impl Setting for Vec<IncludePattern> {
    fn store(&self, _: &str, _: &mut FlatSettings) {}
}

impl Setting for Vec<Package> {
    fn store(&self, key: &str, into: &mut FlatSettings) {
        if !self.is_empty() {
            Vec::from_iter(self.iter().map(Package::to_string)).store(key, into);
        }
    }
}

impl JobSpec {
    pub fn settings(&self) -> FlatSettings {
        let mut settings = FlatSettings::new();
        self.store("", &mut settings);
        settings.retain(|key, _| self.analysis.is_none() || analysis::has_use_for(key));
        settings
    }

    /// The rule for the setting with this dotted key. One that no job file can have any more must not have been set.
    pub fn on_change(setting: &str) -> OnChange {
        let key = Self::KEYS
            .iter()
            .find(|key| setting.split('.').next() == Some(key.name));
        key.map_or(Fixed, |key| key.on_change)
    }

    /// Reads a job file, applies `overrides`, checks the result, and resolves its paths.
    pub fn read(path: &Path, overrides: &[Override]) -> Result<Self> {
        let text = files::read_toml_text(path)?;
        let read = || {
            let mut job = Self::parse(&text, overrides)?;
            job.resolve_paths(path.parent().unwrap_or(Path::new("")), overrides)?;
            job.file = path.into();
            job.script()?;
            anyhow::Ok(job)
        };
        let job = read().with_context(|| format!("cannot use the job file {}", path.display()))?;
        diagnostics::warn_of_new_settings(&text, overrides);
        job.warn_of_idle_keys();
        Ok(job)
    }

    /// Checks a job that was written on another machine. Its paths stay as they were written, and mean nothing here.
    pub fn of_text(written: &JobText) -> Result<Self> {
        Self::parse(&written.text, &written.overrides()?)
    }

    /// This job with further `overrides`, which cannot name any files.
    pub fn changed_text(&self, overrides: &[Override]) -> Result<JobText> {
        for set in overrides {
            ensure!(
                set.path[0] != analysis::SITE_DATASETS,
                "{set} is only for `run`; each site names its data in its own local/datasets.toml"
            );
            ensure!(
                !["model", "app", "app_include", "workflow"].contains(&set.path[0].as_str()),
                "{set} needs the job's files; give its job file too"
            );
        }
        let mut all = self.written.overrides()?;
        all.retain(|earlier| overrides.iter().all(|set| set.path != earlier.path));
        all.extend_from_slice(overrides);
        diagnostics::warn_of_new_settings(&self.written.text, overrides);
        Ok(JobText::new(&self.written.text, &all))
    }

    fn parse(text: &str, overrides: &[Override]) -> Result<Self> {
        let source = &Source::new(text, overrides);
        let explain = |error| diagnostics::explain(source, &error);
        let table = source.parse().map_err(explain)?;
        let top = table.get_ref();
        diagnostics::check_keys(source, top)?;
        let mut job = Self::deserialize(Deserializer::from(table.clone())).map_err(explain)?;
        let written = |key: &str| top.contains_key(key);
        let needed: &[_] = match (&job.analysis, &job.workflow) {
            (Some(_), _) => &[],
            (None, Some(_)) => &["trainer"],
            (None, None) => &["trainer", "model", "rounds"],
        };
        if let Some(key) = needed.iter().find(|key| !written(key)) {
            return Err(explain(serde::de::Error::missing_field(key)));
        }
        job.check(&diagnostics::sites_in_file(text), &written)
            .map_err(|mistake| source.explain(top, mistake))?;
        let places = job
            .patterns()
            .filter_map(|(key, _)| Some((key, source.place_of(top, key)?)));
        job.places = places.collect();
        job.written = JobText::new(text, overrides).without(analysis::SITE_DATASETS)?;
        Ok(job)
    }

    fn resolve_paths(&mut self, folder: &Path, overrides: &[Override]) -> Result<()> {
        let resolve_key = |key: &str, written: &Path| {
            let path = files::resolve(folder, written);
            // A path on the command line may as well be meant from the working folder.
            if !overrides.iter().any(|set| set.path == [key]) || !written.exists() {
                return Ok(path);
            }
            ensure!(
                !path.exists() || path.canonicalize().ok() == written.canonicalize().ok(),
                "--set {key} could mean {} or {}; give the whole path",
                written.display(),
                path.display()
            );
            Ok(written.to_owned())
        };
        if self.has_model() {
            self.model = resolve_key("model", &self.model)?;
        }
        if let Some(app) = &mut self.app {
            *app = resolve_key("app", app)?;
            ensure!(
                app.is_dir(),
                "app must name a folder, and {} is none; paths are relative to the job file",
                app.display()
            );
        }
        Ok(())
    }

    /// Each list of patterns that says anything, by its key.
    fn patterns(&self) -> impl Iterator<Item = (&'static str, &Patterns)> {
        let lists = [
            ("tensors.train", self.tensors.train.as_ref()),
            ("tensors.frozen", self.tensors.frozen.unless_empty()),
            ("tensors.local", self.tensors.local.unless_empty()),
            ("strategy.plain", self.strategy.plain.as_ref()),
        ];
        lists
            .into_iter()
            .filter_map(|(key, list)| Some((key, list?)))
    }

    /// This job changed so that it trains nothing, and has every site score `model`. That has each site's local
    /// tensors if it is the model of a `study`.
    pub fn evaluating(self, model: PathBuf, study: Option<ScoredStudy>) -> Self {
        if self.tensors.has_local() && study.is_none() {
            tracing::warn!(
                "every site scores {} as it is; to score it with each site's local tensors, give --evaluate its output folder",
                model.display()
            );
        }
        let has_local = self.tensors.has_local() && study.is_some();
        Self {
            model,
            rounds: 0,
            is_evaluation: true,
            evaluate: Some(self.evaluate.unwrap_or_default()),
            strategy: Strategy::default(),
            tensors: if has_local {
                self.tensors
            } else {
                TensorRules::default()
            },
            transfer: Transfer::default(),
            scored_study: study,
            ..self
        }
    }

    pub fn only_evaluates(&self) -> bool {
        self.is_evaluation
    }

    pub fn has_model(&self) -> bool {
        !self.model.as_os_str().is_empty()
    }

    fn uses_seed(&self) -> bool {
        self.sites_per_round.is_some() || self.workflow.is_some()
    }

    pub fn sites_per_round(&self) -> usize {
        self.sites_per_round.unwrap_or(self.sites.len())
    }

    pub fn min_sites(&self) -> usize {
        self.min_sites.unwrap_or(self.sites_per_round())
    }

    /// What one site's trainer gets from the job file.
    pub fn config_for(&self, site: &str) -> Map {
        let mut merged = config::to_map(&self.config);
        if let Some(own) = self.site_config.get(site) {
            config::lay_over(&mut merged, config::to_map(own));
        }
        merged
    }

    /// The keys of those settings that are for this site alone.
    pub fn keys_only_for(&self, site: &str) -> Vec<String> {
        let own = self.site_config.get(site).map(of_config);
        own.unwrap_or_default().into_keys().collect()
    }

    pub fn requirement(&self) -> Requirement {
        self.resources.clone().into_iter().collect()
    }

    /// Where the job's output goes unless the user says.
    pub fn default_folder(&self) -> PathBuf {
        let is_unsafe = |char: char| !char.is_alphanumeric() && char != '_';
        let safe = self.name.trim().replace(is_unsafe, "-");
        let ending = if self.only_evaluates() {
            "-evaluation"
        } else {
            ""
        };
        Path::new("runs").join(format!("{safe:.48}{ending}"))
    }
}
