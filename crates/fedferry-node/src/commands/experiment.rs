//! `--sweep` and `--baselines`: several jobs from one command, on this machine or on a standing server.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use fedferry_coordinator::{Baselines, Finished, SweepFolder};
use fedferry_job::spec::{Combination, JobSpec};
use fedferry_job::support::{Summary, Unfinished, blocking, first_line};
use serde_json::{Value as Json, json};
use tokio_util::sync::CancellationToken;

use crate::cli::{Experiment, JobArguments};

pub(super) trait Runner {
    /// Lets a job begin before it is waited for, if jobs can run side by side.
    async fn queue(&self, job: JobSpec, out: &Path) -> Result<()>;

    /// Does what the folder `out` lacks of the job.
    async fn run(&self, job: JobSpec, out: &Path) -> Result<Summary>;
}

/// One job, with its baselines if those are wanted.
enum Trial {
    Plain(JobSpec),
    WithBaselines(Baselines),
}

impl Trial {
    fn read(arguments: JobArguments, has_baselines: bool) -> Result<Self> {
        let overrides = arguments.set.clone();
        let job = super::read_job(arguments)?;
        Ok(match has_baselines {
            true => Self::WithBaselines(Baselines::of(job, &overrides)?),
            false => Self::Plain(job),
        })
    }

    fn job(&self) -> &JobSpec {
        match self {
            Self::Plain(job) => job,
            Self::WithBaselines(baselines) => baselines.study(),
        }
    }

    async fn run(&self, runner: &impl Runner, out: &Path) -> Result<Summary> {
        let summary = runner.run(self.job().clone(), out).await?;
        let Self::WithBaselines(baselines) = self else {
            return Ok(summary);
        };
        for site in &self.job().sites {
            tracing::info!("baselines: {site} trains alone, and every site scores its model");
            for job_of in [Baselines::alone, Baselines::scoring] {
                let (job, folder) = job_of(baselines, site, out)?;
                let outcome = runner.run(job, &folder).await;
                outcome.with_context(|| format!("the baseline of {site} has failed"))?;
            }
        }
        let out = out.to_owned();
        let mut concluded = blocking(move || Finished::of_folder(&out)?.summary()).await?;
        for key in ["id", "state"] {
            if let Some(value) = summary.json.get(key) {
                concluded.json[key] = value.clone();
            }
        }
        Ok(concluded)
    }
}

pub(super) async fn run(
    runner: &impl Runner,
    job: JobArguments,
    experiment: Experiment,
    out: Option<PathBuf>,
    stop: &CancellationToken,
) -> Result<Summary> {
    let usual_folder = |trial: &Trial| super::unused(&trial.job().default_folder());
    if experiment.sweep.is_empty() {
        let trial = Trial::read(job, experiment.baselines)?;
        let out = out.unwrap_or_else(|| usual_folder(&trial));
        let outcome = trial.run(runner, &out).await;
        return if stop.is_cancelled() {
            Err(interrupted(&out))
        } else {
            outcome
        };
    }
    let mut runs = Vec::new();
    for combination in Combination::all_of(&experiment.sweep, &job.set)? {
        let mut job = job.clone();
        job.set.extend(combination.0.iter().cloned());
        runs.push((combination, Trial::read(job, experiment.baselines)));
    }
    let Some(valid) = runs.iter().find_map(|(_, trial)| trial.as_ref().ok()) else {
        // Then the mistake is not in one value.
        let first = runs.into_iter().find_map(|(_, trial)| trial.err());
        return Err(first.unwrap_or(anyhow!("the sweep has no run")));
    };
    let folder = SweepFolder::open(&out.unwrap_or_else(|| usual_folder(valid)))?;
    sweep(runner, runs, folder, stop).await
}

fn interrupted(out: &Path) -> anyhow::Error {
    let advice = format!(
        "to go on, run the same command with --out {}",
        out.display()
    );
    Unfinished {
        cause: anyhow!("interrupted"),
        advice,
    }
    .into()
}

async fn sweep(
    runner: &impl Runner,
    mut runs: Vec<(Combination, Result<Trial>)>,
    folder: SweepFolder,
    stop: &CancellationToken,
) -> Result<Summary> {
    let out_of = |combination: &Combination| folder.path().join(combination.folder_name());
    for (combination, trial) in &mut runs {
        if let Ok(valid) = trial
            && let Err(error) = runner
                .queue(valid.job().clone(), &out_of(combination))
                .await
        {
            *trial = Err(error);
        }
    }
    let count = runs.len();
    let mut ended = Vec::new();
    for (combination, trial) in runs {
        let out = out_of(&combination);
        tracing::info!(
            "run {} of {count}: {}",
            ended.len() + 1,
            combination.folder_name()
        );
        let outcome = match trial {
            Ok(trial) => trial.run(runner, &out).await,
            Err(error) => Err(error),
        };
        if stop.is_cancelled() {
            return Err(interrupted(folder.path()));
        }
        if let Err(error) = &outcome {
            tracing::warn!("that run has failed: {error:#}");
        }
        ended.push(EndedRun {
            combination,
            out,
            outcome,
        });
    }
    blocking(move || conclude(&folder, &ended)).await
}

struct EndedRun {
    combination: Combination,
    out: PathBuf,
    outcome: Result<Summary>,
}

impl EndedRun {
    fn to_json(&self) -> Json {
        let field = |name: &str| self.outcome.as_ref().ok()?.json.get(name);
        let mut json = json!({
            "out": self.out.to_string_lossy(),
            "settings": self.combination.settings(),
            "best": field("best"),
            "error": self.outcome.as_ref().err().map(|error| format!("{error:#}")),
        });
        for name in ["id", "cross_site", "result"] {
            if let Some(value) = field(name) {
                json[name] = value.clone();
            }
        }
        json
    }
}

fn conclude(folder: &SweepFolder, runs: &[EndedRun]) -> Result<Summary> {
    let mut summary = folder.compare(runs.iter().map(|run| run.out.clone()).collect())?;
    summary.json["runs"] = runs.iter().map(EndedRun::to_json).collect();
    let failed: Vec<_> = runs
        .iter()
        .filter_map(|run| Some((run, run.outcome.as_ref().err()?)))
        .collect();
    if !failed.is_empty() {
        let error = format!(
            "{} of {} runs failed; the same command with --out {} does what is missing",
            failed.len(),
            runs.len(),
            folder.path().display()
        );
        summary.text += &format!("\n\n{error}");
        for (run, cause) in failed {
            summary.text += &format!(
                "\n  {}: {}",
                run.combination.folder_name(),
                first_line(&format!("{cause:#}"))
            );
        }
        summary.json["ok"] = false.into();
        summary.json["error"] = error.into();
    }
    Ok(summary)
}
