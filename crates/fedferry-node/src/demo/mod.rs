//! The built-in job: three sites that each know only some of the ten digits learn all of them together.

pub(crate) mod digits;
mod softmax;

use anyhow::Result;
use fedferry_core::Map;
use fedferry_pipe::{Outcome, Trainer};
use fedferry_tensor::MappedModel;
use tokio_util::sync::CancellationToken;

pub(crate) use softmax::Softmax;

pub(crate) const ACCURACY: &str = "accuracy";

/// The same training, with no averaging in between.
pub(crate) fn train_alone(site: &str, rounds: u64, stop: &CancellationToken) -> Softmax {
    let mut model = Softmax::untrained();
    let (images, _) = digits::of_site(site);
    for _ in (0..rounds).take_while(|_| !stop.is_cancelled()) {
        model.train(&images);
    }
    model
}

/// The trainer that each site starts. It uses only what the pipe and tensor crates offer anyone.
pub(crate) fn train() -> Result<()> {
    let trainer = Trainer::connect()?;
    let (images, held_out) = digits::of_site(trainer.site());
    while let Some(task) = trainer.next_task()? {
        #[allow(
            unsafe_code,
            reason = "mapping the model is how a trainer reads it without a copy"
        )]
        // SAFETY: a site never changes the file that it hands over in a task.
        let file = unsafe { MappedModel::open(&task.trainable) }?;
        let mut model = Softmax::load(|name| file.data(name))?;
        if task.is_evaluate() {
            let mut outcome = Outcome::scores(Map::new().with(ACCURACY, model.accuracy(&held_out)));
            outcome.meta.insert(Outcome::WEIGHT, held_out.len() as f64);
            trainer.submit(&task, outcome)?;
            continue;
        }
        trainer.add_scalar("loss", model.train(&images), task.round)?;
        model.save(&task.result)?;
        trainer.submit(&task, Outcome::weights(images.len() as f64))?;
    }
    Ok(())
}
