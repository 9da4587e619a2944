//! `demo`: runs the built-in job, and compares its model with what each site reaches alone.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use fedferry_job::spec::{Evaluate, JobSpec};
use fedferry_job::support::{Summary, blocking};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::GlobalOptions;
use crate::demo::digits::{self, SITES};
use crate::demo::{ACCURACY, Softmax, train_alone};

pub(super) async fn run(
    rounds: u64,
    out: Option<PathBuf>,
    options: &GlobalOptions,
    stop: &CancellationToken,
) -> Result<Summary> {
    let scratch = tempfile::tempdir().context("cannot make a temporary folder")?;
    let program = std::env::current_exe()?
        .into_os_string()
        .into_string()
        .ok()
        .context("this program's path is not UTF-8")?;
    let job = JobSpec {
        name: "digits".into(),
        model: scratch.path().join("untrained.safetensors"),
        rounds,
        sites: SITES.iter().map(|(site, _)| site.to_string()).collect(),
        trainer: vec![program, "demo-trainer".into()],
        resources: BTreeMap::from([("cpu".into(), 1.0)]),
        evaluate: Some(Evaluate::maximising(ACCURACY)),
        ..JobSpec::default()
    };
    Softmax::untrained().save(&job.model)?;
    let finished = super::run::run(job, out, Default::default(), options, stop).await?;

    let together = finished
        .final_score(ACCURACY)
        .context("the sites have not scored the final model")?;
    let held_out = digits::held_out();
    let count = held_out.len();
    let stop = stop.clone();
    let alone = blocking(move || {
        Ok(SITES.map(|(site, _)| train_alone(site, rounds, &stop).accuracy(&held_out)))
    })
    .await?;
    let mut text = format!("\nAccuracy on {count} images that no site has trained on:\n");
    for ((site, digits), accuracy) in SITES.iter().zip(alone) {
        writeln!(
            text,
            "  {site} alone, with digits {} to {}   {:5.1}%",
            digits.start(),
            digits.end(),
            100.0 * accuracy
        )?;
    }
    let Summary {
        text: files,
        mut json,
    } = finished.summary()?;
    write!(
        text,
        "  together                           {:5.1}%\n\n{files}",
        100.0 * together
    )?;
    json["accuracy"] = json!(together);
    let sites = SITES.map(|(site, _)| site);
    json["alone"] = sites.into_iter().zip(alone).collect();
    Ok(Summary { text, json })
}
