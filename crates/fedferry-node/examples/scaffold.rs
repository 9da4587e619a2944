//! Both sides of SCAFFOLD in Rust: `scaffold workflow` is the job's workflow, and `scaffold` alone is its trainer.
//!
//! The model has one F32 tensor, `w`. Each site pulls its values towards the setting `target`, in one step a round. The
//! job file needs `outputs = ["dc"]`.

use std::error::Error;
use std::path::Path;

use fedferry_core::Map;
use fedferry_pipe::workflow::{Ask, Operator, Workflow};
use fedferry_pipe::{Outcome, Task, Trainer};
use fedferry_tensor::{Dtype, Layout, Model, ModelWriter};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const TENSOR: &str = "w";
const RATE: f32 = 0.25;
/// The site's own variate, in its trainer's state.
const OWN: &str = "own.safetensors";

fn main() -> Result<()> {
    match std::env::args().nth(1).as_deref() {
        Some("workflow") => workflow(),
        _ => trainer(),
    }
}

fn workflow() -> Result<()> {
    let job = Workflow::connect()?;
    let mut x = job.model().ok_or("the job file names no model")?;
    let mut c = x.zeros_like()?;
    for round in 0..job.rounds().ok_or("the job file has no rounds")? {
        let mut ask = Ask::new("train", Some(&x));
        ask.inputs.models.insert("c".into(), c.clone());
        let results = job.ask(ask)?;
        x = results.mean(None, true)?;
        let share = results.sites.len() as f64 / job.sites().len() as f64;
        let change = results.mean(Some("dc"), false)?;
        c = c.calculate(Operator::Add, &change.calculate(Operator::Multiply, share)?)?;
        job.log("size", c.norm()?, Some(round))?;
        job.evaluate(&x, Some(round))?;
    }
    Ok(job.save(&x, "model")?)
}

fn trainer() -> Result<()> {
    let trainer = Trainer::connect()?;
    let target = Trainer::job_config()?.f64("target");
    let target = target.ok_or("[config] has no number `target`")? as f32;
    while let Some(task) = trainer.next_task()? {
        let x = read(&task.trainable)?;
        let gradient: Vec<_> = x.iter().map(|value| value - target).collect();
        let outcome = if task.is_evaluate() {
            let distance = f64::from(gradient.iter().map(|it| it.abs()).sum::<f32>());
            Outcome::scores(Map::new().with("distance", distance / x.len() as f64))
        } else {
            step(&task, &x, &gradient)?
        };
        trainer.add_scalar(&task.name, 1.0, task.round)?;
        trainer.submit(&task, outcome)?;
    }
    Ok(())
}

fn step(task: &Task, x: &[f32], gradient: &[f32]) -> Result<Outcome> {
    let c = read(task.models.get("c").ok_or("the task has no model c")?)?;
    let own = match &task.previous_state_dir {
        Some(folder) => read(&folder.join(OWN))?,
        None => vec![0.0; x.len()],
    };
    let dc: Vec<_> = (0..x.len()).map(|i| gradient[i] - own[i]).collect();
    let y: Vec<_> = (0..x.len()).map(|i| x[i] - RATE * (dc[i] + c[i])).collect();
    write(&task.result, &y)?;
    write(&task.result_of("dc"), &dc)?;
    write(&task.state_dir.join(OWN), gradient)?;
    let mut outcome = Outcome::weights(1.0);
    outcome.models.insert("dc".into());
    Ok(outcome)
}

fn read(file: &Path) -> Result<Vec<f32>> {
    let bytes = Model::open(file)?.read(TENSOR)?;
    let values = bytes.as_chunks().0.iter();
    Ok(values.map(|it| f32::from_le_bytes(*it)).collect())
}

fn write(file: &Path, values: &[f32]) -> Result<()> {
    let layout = Layout::new(
        [(TENSOR.into(), Dtype::F32, vec![values.len() as u64])],
        None,
    )?;
    let bytes: Vec<_> = values.iter().flat_map(|it| it.to_le_bytes()).collect();
    let mut writer = ModelWriter::create(file, layout)?;
    writer.write(&bytes)?;
    writer.finish_unsynced()?;
    Ok(())
}
