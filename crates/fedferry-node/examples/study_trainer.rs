//! A trainer with a known answer that uses all that a study offers: settings, evaluation and frozen tensors.
//!
//! It adds the settings `add` and `seed` to every F32 value that it is given to train, and its answers have the weight `weight`.
//! With `trains_frozen` it changes the frozen tensors too, as a trainer does that was not told of them.
//! With `counts_rounds` it adds that once for each round that it has trained in, which it counts in its state.
//! If its job lists the dataset `heart`, each round is charged to that dataset's privacy budget.
//! It scores a model by `distance`, which is how far the mean of all its F32 values is from the setting `target`.
//!
//! `study_trainer workflow` is a workflow that does what the built-in rounds do.

use std::error::Error;
use std::fs;
use std::path::Path;

use fedferry_core::Map;
use fedferry_pipe::workflow::{Ask, Workflow};
use fedferry_pipe::{Outcome, Task, Trainer};
use fedferry_tensor::{Dtype, Model, ModelWriter};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    match std::env::args().nth(1).as_deref() {
        Some("workflow") => workflow(),
        _ => trainer(),
    }
}

fn workflow() -> Result<()> {
    let job = Workflow::connect()?;
    let mut model = job.model().ok_or("the job file names no model")?;
    for _ in 0..job.rounds().ok_or("the job file has no rounds")? {
        model = job.ask(Ask::new("train", Some(&model)))?.mean(None, true)?;
        job.evaluate(&model, None)?;
    }
    Ok(job.save(&model, "model")?)
}

fn trainer() -> Result<()> {
    let trainer = Trainer::connect()?;
    let config = Trainer::job_config()?;
    let add = config.f64("add").ok_or("[config] has no number `add`")?;
    let add = add + config.f64("seed").unwrap_or(0.0);
    let target = config.f64("target").unwrap_or(0.0);
    let weight = config.f64("weight").unwrap_or(1.0);

    while let Some(task) = trainer.next_task()? {
        let outcome = if task.is_evaluate() {
            let mut outcome =
                Outcome::scores(Map::new().with("distance", (mean(&task)? - target).abs()));
            outcome.meta.insert(Outcome::WEIGHT, weight);
            outcome
        } else {
            let model = if config.is_set("trains_frozen") {
                task.open_model()?
            } else {
                Model::open(&task.trainable)?
            };
            if Trainer::dataset("heart").is_ok() {
                trainer.spend_privacy("heart", 2.0, 0.01, 100)?;
            }
            let times = if config.is_set("counts_rounds") {
                count_round(&task)?
            } else {
                1.0
            };
            train(&model, &task.result, (times * add) as f32)?;
            Outcome::weights(weight)
        };
        trainer.add_scalar(&task.name, 1.0, task.round)?;
        trainer.submit(&task, outcome)?;
    }
    Ok(())
}

fn count_round(task: &Task) -> Result<f64> {
    let earlier = match &task.previous_state_dir {
        Some(folder) => fs::read_to_string(folder.join("rounds"))?.parse()?,
        None => 0.0,
    };
    let rounds: f64 = earlier + 1.0;
    fs::write(task.state_dir.join("rounds"), rounds.to_string())?;
    Ok(rounds)
}

fn train(model: &Model, result: &Path, add: f32) -> Result<()> {
    let mut writer = ModelWriter::create(result, model.layout().clone())?;
    for tensor in model.layout().tensors() {
        let mut data = model.read(&tensor.name)?;
        if tensor.dtype == Dtype::F32 {
            for bytes in data.as_chunks_mut().0 {
                *bytes = (f32::from_le_bytes(*bytes) + add).to_le_bytes();
            }
        }
        writer.write(&data)?;
    }
    writer.finish_unsynced()?;
    Ok(())
}

fn mean(task: &Task) -> Result<f64> {
    let model = task.open_model()?;
    let floats = model.select(|tensor| tensor.dtype == Dtype::F32)?;
    let len = floats.layout().data_len();
    let mut sum = 0.0;
    floats.scan(0, len, |piece| {
        for bytes in piece.as_chunks().0 {
            sum += f64::from(f32::from_le_bytes(*bytes));
        }
        Result::Ok(())
    })?;
    Ok(sum / (len / 4) as f64)
}
