//! Whether a job's values make sense, by themselves and for its model.

use anyhow::{Result, bail, ensure};
use fedferry_tensor::Layout;
use itertools::Itertools;

use super::diagnostics::nearest;
use super::keys::check_size;
use super::source::{Mistake, require};
use super::{Evaluate, FORMAT_VERSION, JobSpec, Patterns, Role, tensors};
use crate::software::MAX_PACKAGES;
use crate::support::{files, names};

/// Over thirty years. Longer spans than this are written as `inf`.
const MAX_SECONDS: f64 = 1e9;
const MAX_INCLUDED: usize = 1000;
const NAMES_SHOWN: usize = 6;

impl JobSpec {
    /// `written` says whether the job file has a key.
    pub(super) fn check(
        &self,
        sites_in_file: &[String],
        written: &dyn Fn(&str) -> bool,
    ) -> Result<(), Mistake> {
        let version = self.format_version.unwrap_or(FORMAT_VERSION);
        files::check_version(version.into(), FORMAT_VERSION)
            .map_err(|error| Mistake::new("format_version", error))?;
        require(
            !self.name.trim().is_empty(),
            "name",
            "name is empty; give the job one",
        )?;
        self.check_analysis(written)?;
        require(
            self.has_model() || !written("model"),
            "model",
            "model is empty; name the starting model's file or folder",
        )?;
        require(
            self.rounds > 0 || !written("rounds"),
            "rounds",
            "rounds must be 1 or more",
        )?;
        let has_program = self
            .trainer
            .first()
            .is_some_and(|program| !program.is_empty());
        require(
            has_program || self.analysis.is_some(),
            "trainer",
            r#"trainer must be a command, such as ["python", "train.py"]"#,
        )?;
        require(
            self.app.is_some() || self.app_include.is_empty(),
            "app_include",
            "app_include needs app, the folder that its patterns are in",
        )?;
        require(
            self.app_include.len() <= MAX_INCLUDED,
            "app_include",
            format!(
                "app_include is past the limit of {MAX_INCLUDED} patterns; use * for many names"
            ),
        )?;
        for (key, amount) in &self.resources {
            require(
                amount.is_finite() && *amount >= 0.0,
                &format!("resources.{key}"),
                format!("{key} under [resources] must be 0 or more, not {amount}"),
            )?;
        }
        self.check_software()?;
        self.check_sites(sites_in_file)?;
        self.check_datasets(sites_in_file)?;
        self.check_times()?;
        self.evaluate.iter().try_for_each(Evaluate::check)?;
        self.strategy.check()?;
        self.check_secure_aggregation()?;
        self.check_transfer()?;
        self.check_workflow(written)?;
        require(
            !self.tensors.train.as_ref().is_some_and(Patterns::is_empty),
            "tensors.train",
            "train is empty; name some tensors, or leave it out to train all",
        )?;
        let tables = self.site_config.values().chain([&self.config]);
        check_size(tables).map_err(|error| Mistake::new("config", error))
    }

    fn check_software(&self) -> Result<(), Mistake> {
        require(
            self.requires.len() <= MAX_PACKAGES,
            "requires",
            format!("requires is past the limit of {MAX_PACKAGES} packages"),
        )?;
        let Some(image) = &self.image else {
            return Ok(());
        };
        names::check_segment("an image's name", image).map_err(|error| {
            let advice = "image takes a name from the sites' policies, and no file or address";
            Mistake::new("image", error.context(advice))
        })
    }

    fn check_sites(&self, sites_in_file: &[String]) -> Result<(), Mistake> {
        names::check_sites(&self.sites)
            .map_err(|error| Mistake::new("sites", error.context("in sites")))?;
        let count = self.sites.len();
        let per_round = self.sites_per_round();
        require(
            (1..=count).contains(&per_round),
            "sites_per_round",
            format!("sites_per_round must be from 1 to {count}, the number of sites"),
        )?;
        let bound = if per_round < count {
            "which is sites_per_round"
        } else {
            "the number of sites"
        };
        require(
            (1..=per_round).contains(&self.min_sites()),
            "min_sites",
            format!("min_sites must be from 1 to {per_round}, {bound}"),
        )?;
        if let Some(site) = self
            .site_config
            .keys()
            .find(|site| !self.sites.contains(site) && !sites_in_file.contains(site))
        {
            let near = nearest(site, self.sites.iter().map(String::as_str)).0;
            let message =
                format!("[site_config.{site}] is for no site of the job; the nearest is {near}");
            return Err(Mistake::new(&format!("site_config.{site}"), message));
        }
        Ok(())
    }

    fn check_times(&self) -> Result<(), Mistake> {
        let is_span =
            |seconds: f64| (0.0..=MAX_SECONDS).contains(&seconds) || seconds == f64::INFINITY;
        require(
            self.grace.is_none_or(is_span),
            "grace",
            format!("grace must be from 0 to {MAX_SECONDS:e} seconds, or inf"),
        )?;
        require(
            self.deadline
                .is_none_or(|seconds| is_span(seconds) && seconds > 0.0),
            "deadline",
            format!("deadline must be above 0 and at most {MAX_SECONDS:e} seconds, or inf"),
        )
    }

    /// Warns of keys that do nothing in this job.
    pub(super) fn warn_of_idle_keys(&self) {
        if self.seed != 0 && !self.uses_seed() {
            tracing::warn!(
                "seed only draws the sites of sites_per_round, which is not set; give the trainer its seed under [config]"
            );
        }
        if self.grace.is_some() && self.min_sites.is_none() && self.workflow.is_none() {
            tracing::warn!(
                "grace does nothing without min_sites, since each step then waits for every site"
            );
        }
    }

    /// Checks that each pattern matches a tensor of the starting model, and that some tensor is left to be trained.
    pub fn check_patterns(&self, model: &Layout) -> Result<()> {
        let names: Vec<_> = tensors::names_in(model).collect();
        for (key, patterns) in self.patterns() {
            if let Some(pattern) = patterns.first_without_match(&names) {
                bail!(
                    "{}: {pattern:?} in {key} matches no tensor of the model. A pattern must match a whole name, and * stands for any text. Some of the names are {}",
                    self.places.get(key).map_or("the job file", String::as_str),
                    some_of(&names, pattern)
                );
            }
        }
        let is_shared = |name: &&str| self.tensors.role(name) == Role::Shared;
        ensure!(
            self.tensors.is_whole_model() || names.iter().any(is_shared),
            "[tensors] leaves no tensor for the sites to train together; narrow frozen or local, or widen train"
        );
        Ok(())
    }
}

/// Those that hold the longest word of `pattern`, or else some from all over the model.
fn some_of(names: &[&str], pattern: &str) -> String {
    let word = pattern
        .split(['*', '?', '.'])
        .max_by_key(|word| word.len())
        .unwrap_or_default()
        .to_lowercase();
    let mut chosen: Vec<_> = names
        .iter()
        .filter(|name| name.to_lowercase().contains(&word))
        .collect();
    if chosen.is_empty() {
        chosen.extend(names);
    }
    let spread = chosen
        .iter()
        .step_by(chosen.len().div_ceil(NAMES_SHOWN).max(1));
    spread.map(|name| format!("{name:?}")).join(", ")
}
