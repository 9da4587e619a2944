//! `--evaluate`, given a model or an output folder.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fedferry_job::spec::{JobSpec, ScoredStudy};

use super::checkpoint::{RunOutcome, StoredRun, is_output};
use super::tally::Tally;

const LOCAL: &str = "tensors.local";

/// `job`, changed so that it only scores the model at `path`. For an output folder, that is its best model, or its final
/// one if it has none.
pub fn evaluating(job: JobSpec, path: PathBuf) -> Result<JobSpec> {
    ensure!(
        job.analysis.is_none(),
        "an analysis has no model to score; leave out --evaluate"
    );
    if !is_output(&path) {
        return Ok(job.evaluating(path, None));
    }
    let (model, study) = read_study(&job, &path)
        .with_context(|| format!("cannot score the model in {}", path.display()))?;
    Ok(job.evaluating(model, Some(study)))
}

fn read_study(job: &JobSpec, folder: &Path) -> Result<(PathBuf, ScoredStudy)> {
    let mut run = StoredRun::open(folder)?;
    let model = match run.best() {
        Some(_) => run.files.best_model(),
        None => run.files.model(),
    };
    // Otherwise its files may be those of an earlier round.
    let has_ended = run.outcome().is_some();
    let is_finished = !matches!(run.outcome(), Some(RunOutcome::Failed(_)));
    ensure!(
        has_ended && (is_finished || run.best().is_some()) && model.exists(),
        "it has no best or final model yet; let its job finish, by running that with the same --out"
    );

    let recorded = run
        .periods
        .last()
        .and_then(|period| period.settings.get(LOCAL));
    ensure!(
        recorded == job.settings().get(LOCAL),
        "its job had {LOCAL} = {}, and this job has other local tensors; use the same job file",
        recorded.map_or("[]", String::as_str)
    );
    let local_from = match recorded {
        Some(_) => run.local_from_of_result().context(
            "the sites' local tensors of its best round were not kept; add rounds until a later one is better, or name a model's file",
        )?,
        None => Default::default(),
    };

    let mut tally = Tally::default();
    run.new_rounds(|record| tally.add_round(&record))?;
    let weight_of = |site: &String| Some((site.clone(), tally.given_weight(site)?));
    let study = ScoredStudy {
        folder: folder.into(),
        local_from,
        weights: job.sites.iter().filter_map(weight_of).collect(),
    };
    Ok((model, study))
}
