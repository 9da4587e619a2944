//! The parts of `cargo xtask bench` that are in Rust. Each prints its figures as JSON.

mod bare;
mod relay;
mod requests;
mod round;
mod sites;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use fedferry_resource::{ListPool, Manager, Requirement, Settings};
use fedferry_tensor::{Average, Error, Model, ModelWriter};
use serde_json::{Value as Json, json};

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let figures = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["bare", model, to] => {
            json!({"seconds": bare::timed_copy(&std::fs::read(model)?, to.as_ref())?})
        }
        ["round", model, folder, rounds, ref trainer @ ..] => {
            json!({"model": round::run(model.as_ref(), folder.as_ref(), rounds.parse()?, trainer)?})
        }
        ["sites", kits, count, url] => {
            json!(sites::run(kits.as_ref(), count.parse()?, url.parse()?)?)
        }
        ["leases", held] => leases(held.parse()?)?,
        ["average", first, second, to] => average([first, second].map(Path::new), to.as_ref())?,
        ["answer", folder] => requests::answer(folder.as_ref())?,
        ["ask", url] => requests::ask(url.parse()?, None)?,
        ["ask", url, model] => requests::ask(url.parse()?, Some(Model::open(model.as_ref())?))?,
        ["relay", port, mbit, delay] => relay::run(
            port.parse()?,
            mbit.parse()?,
            Duration::from_millis(delay.parse()?),
        )?,
        _ => bail!("run this through `cargo xtask bench`"),
    };
    println!("{figures}");
    Ok(())
}

/// Writes an `f32` model with 1 added to each value.
fn add_one(model: &Model, to: &Path) -> Result<Model> {
    let mut result = ModelWriter::create(to, model.layout().clone())?;
    model.scan(0, model.layout().data_len(), |piece| {
        let added = piece
            .as_chunks()
            .0
            .iter()
            .map(|value| (f32::from_le_bytes(*value) + 1.0).to_le_bytes());
        result.write(added.collect::<Vec<_>>().as_flattened())
    })?;
    Ok(result.finish_unsynced()?)
}

fn leases(held: usize) -> Result<Json> {
    const CYCLES: u32 = 500_000;
    let pool = ListPool::new([("gpu", (0..held + 8).map(|unit| unit.to_string()))])?;
    let manager = Manager::with_settings(
        pool,
        Settings::default().hold_for(Duration::from_secs(3600))?,
    );
    let one = Requirement::from_iter([("gpu", 1.0)]);
    (0..held).try_for_each(|job| manager.check(&job.to_string(), &one).map(drop))?;
    let began = Instant::now();
    for number in 0..CYCLES {
        let job = format!("job-{number}");
        drop(manager.allocate(&manager.check(&job, &one)?, &job, &one)?);
    }
    let per_s = f64::from(CYCLES) / began.elapsed().as_secs_f64();
    ensure!(manager.report().free.len() == 8, "a lease has leaked");
    Ok(json!({"per_s": per_s}))
}

/// Reads two models and writes one, and then averages them.
fn average(paths: [&Path; 2], to: &Path) -> Result<Json> {
    let ([first, second], began) = (
        [Model::open(paths[0])?, Model::open(paths[1])?],
        Instant::now(),
    );
    second.scan(0, second.layout().data_len(), |_| Ok::<_, Error>(()))?;
    let (copy, plain_s) = (first.save(to)?, began.elapsed().as_secs_f64());
    std::fs::remove_file(to)?;
    drop(copy);
    let (mut average, began) = (Average::new(), Instant::now());
    average.add("a", first, 1.0);
    average.add("b", second, 3.0);
    average.write(to, |_| true)?;
    Ok(json!({"plain_s": plain_s, "average_s": began.elapsed().as_secs_f64()}))
}
