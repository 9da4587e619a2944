//! The built-in job: three sites that each know only some of the ten digits learn all of them together.

mod digits;
mod softmax;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use fedferry_pipe::{Outcome, Trainer};
use fedferry_tensor::{MappedModel, Model};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::job::{Format, Job};
use crate::ui::Summary;
use crate::{blocking, commands};
use digits::{Image, SITES};
use softmax::Softmax;

pub(crate) async fn run(rounds: u64, out: Option<PathBuf>, stop: &CancellationToken) -> Result<Summary> {
    let scratch = tempfile::tempdir().context("cannot make a temporary folder")?;
    let program =
        std::env::current_exe()?.into_os_string().into_string().ok().context("this program's path is not UTF-8")?;
    let job = Job {
        format_version: None,
        name: "digits".into(),
        model: scratch.path().join("untrained.safetensors"),
        rounds,
        sites: SITES.iter().map(|(site, _)| site.to_string()).collect(),
        min_sites: None,
        app: None,
        trainer: vec![program, "demo-trainer".into()],
        format: Format::Numpy,
        resources: BTreeMap::from([("cpu".into(), 1.0)]),
    };
    Softmax::untrained().save(&job.model)?;
    let held_out: Arc<[Image]> = digits::held_out().into();
    let tested = held_out.clone();
    let accuracy = move |model: &Model| anyhow::Ok(Softmax::load(|name| model.read(name).ok())?.accuracy(&tested));
    let live = accuracy.clone();
    let remark = Arc::new(move |model: &Model| Ok(format!("accuracy {:.1}%", 100.0 * live(model)?)));
    let finished = commands::run::run(job, out, Some(remark), stop).await?;

    let together = accuracy(&Model::open(&finished.model)?)?;
    let (count, stop) = (held_out.len(), stop.clone());
    let alone =
        blocking(move || Ok(SITES.map(|(site, _)| train_alone(site, rounds, &stop).accuracy(&held_out)))).await?;
    let mut text = format!("\nAccuracy on {count} images that no site has seen:\n");
    for ((site, digits), accuracy) in SITES.iter().zip(alone) {
        writeln!(
            text,
            "  {site} alone, with digits {} to {}   {:5.1}%",
            digits.start(),
            digits.end(),
            100.0 * accuracy
        )?;
    }
    let Summary { text: files, mut json } = finished.summary();
    write!(text, "  together                           {:5.1}%\n\n{files}", 100.0 * together)?;
    json["accuracy"] = json!(together);
    json["alone"] = SITES.iter().zip(alone).map(|((site, _), accuracy)| (*site, accuracy)).collect();
    Ok(Summary { text, json })
}

/// The same training, with no averaging in between.
fn train_alone(site: &str, rounds: u64, stop: &CancellationToken) -> Softmax {
    let (mut model, images) = (Softmax::untrained(), digits::of_site(site));
    (0..rounds).take_while(|_| !stop.is_cancelled()).for_each(|_| _ = model.train(&images));
    model
}

/// The trainer that each site starts. It uses only what the pipe and tensor crates offer anyone.
pub(crate) fn train() -> Result<()> {
    let trainer = Trainer::connect()?;
    let images = digits::of_site(trainer.site());
    while let Some(task) = trainer.next_task()? {
        #[allow(unsafe_code, reason = "mapping the model is how a trainer reads it without a copy")]
        // SAFETY: a site never changes the file that it hands over in a task.
        let file = unsafe { MappedModel::open(&task.model) }?;
        let mut model = Softmax::load(|name| file.data(name))?;
        trainer.add_scalar("loss", model.train(&images), task.round)?;
        model.save(&task.result)?;
        trainer.submit(&task, Outcome::weights(images.len() as f64))?;
    }
    Ok(())
}
