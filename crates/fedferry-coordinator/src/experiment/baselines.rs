//! `--baselines`: the study, then each site alone for as many rounds, and each such model scored by every site.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use fedferry_job::spec::{JobSpec, Override};
use serde_json::json;

use crate::workflow::study::checkpoint::{FEDERATED, StoredRun};
use crate::workflow::study::scored::evaluating;

pub struct Baselines {
    study: JobSpec,
    overrides: Vec<Override>,
}

impl Baselines {
    /// `job` was read with `overrides`.
    pub fn of(job: JobSpec, overrides: &[Override]) -> Result<Self> {
        if let Some(cause) = obstacle_in(&job) {
            bail!("--baselines cannot be used here, since {cause}; leave it out");
        }
        let mut baselines = Self {
            study: JobSpec {
                has_baselines: true,
                ..job
            },
            overrides: overrides.into(),
        };
        if baselines.study.evaluate.is_none() {
            baselines.overrides.push("evaluate={}".parse()?);
            baselines.study = baselines.changed(&[])?;
        }
        Ok(baselines)
    }

    pub fn study(&self) -> &JobSpec {
        &self.study
    }

    fn changed(&self, changes: &[String]) -> Result<JobSpec> {
        let mut overrides = self.overrides.clone();
        for change in changes {
            overrides.push(change.parse()?);
        }
        let job = JobSpec::read(&self.study.file, &overrides)?;
        ensure!(
            job.written.has_text_of(&self.study.written),
            "{} has changed since the study began, so its baselines would not be those of that study; run the command again",
            job.file.display()
        );
        Ok(JobSpec {
            has_baselines: true,
            ..job
        })
    }

    /// The job in which `site` trains alone, and its folder. The study has finished in `out`.
    pub fn alone(&self, site: &str, out: &Path) -> Result<(JobSpec, PathBuf)> {
        let (run, study) = (StoredRun::open(out)?, &self.study);
        let every = study.evaluate.as_ref().map_or(1, |it| it.every());
        // With no strategy, each round goes on from the site's own result. With no patience, it runs all rounds.
        let mut changes = vec![
            format!("sites={}", json!([site])),
            format!("rounds={}", run.rounds_done()),
            "strategy={}".into(),
            format!("evaluate={{every={every}}}"),
        ];
        changes.extend(study.min_sites.map(|_| "min_sites=1".into()));
        changes.extend(study.sites_per_round.map(|_| "sites_per_round=1".into()));
        Ok((self.changed(&changes)?, run.files.baseline(site)))
    }

    /// The job in which every site scores that site's model, at the weights of the study, and its folder.
    pub fn scoring(&self, site: &str, out: &Path) -> Result<(JobSpec, PathBuf)> {
        let run = StoredRun::open(out)?;
        let job = JobSpec {
            model: StoredRun::open(&run.files.baseline(site))?.files.model(),
            ..evaluating(self.study.clone(), out.into())?
        };
        Ok((job, run.files.baseline_scores(site, run.rounds_done())))
    }
}

fn obstacle_in(job: &JobSpec) -> Option<&'static str> {
    let obstacles = [
        (
            job.secure_aggregation.is_some(),
            "each site's own model would go to the server, which secure aggregation is there to prevent",
        ),
        (job.analysis.is_some(), "an analysis trains no model"),
        (
            job.workflow.is_some(),
            "only a workflow itself knows what it means for a site to train alone",
        ),
        (
            job.tensors.has_local(),
            "a site's own model has its local tensors, which never leave it",
        ),
        (
            job.sites.iter().any(|site| site == FEDERATED),
            "a site is called federated, as the sites' common model is",
        ),
    ];
    obstacles.into_iter().find(|it| it.0).map(|it| it.1)
}
