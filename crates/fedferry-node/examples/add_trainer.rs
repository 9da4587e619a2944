//! A trainer with a known answer, for any model.
//!
//! A site whose name ends in the number N adds N to every F32 value that the job trains, and its result has the weight N. With `site-1`
//! and `site-2`, each round therefore adds (1 × 1 + 2 × 2) / 3 = 5/3. Give a number as the argument to use that for N.

use std::error::Error;

use fedferry_pipe::{Outcome, Trainer};
use fedferry_tensor::{Dtype, MappedModel, ModelWriter};

fn main() -> Result<(), Box<dyn Error>> {
    let trainer = Trainer::connect()?;
    let in_name = trainer
        .site()
        .rsplit(|char: char| !char.is_ascii_digit())
        .next()
        .unwrap_or_default();
    let number: f32 = std::env::args()
        .nth(1)
        .as_deref()
        .unwrap_or(in_name)
        .parse()
        .map_err(|_| "no number to add")?;

    while let Some(task) = trainer.next_task()? {
        #[allow(
            unsafe_code,
            reason = "mapping the model is how a trainer reads it without a copy"
        )]
        // SAFETY: a site never changes the file that it hands over in a task.
        let model = unsafe { MappedModel::open(&task.trainable) }?;
        let mut result = ModelWriter::create(&task.result, model.layout().clone())?;
        for tensor in model.layout().tensors() {
            for piece in model
                .data(&tensor.name)
                .ok_or("a tensor is missing")?
                .chunks(1 << 18)
            {
                let mut piece = piece.to_vec();
                if tensor.dtype == Dtype::F32 {
                    piece.as_chunks_mut().0.iter_mut().for_each(|bytes| {
                        *bytes = (f32::from_le_bytes(*bytes) + number).to_le_bytes()
                    });
                }
                result.write(&piece)?;
            }
        }
        result.finish_unsynced()?;
        trainer.add_scalar(
            "loss",
            f64::from(number) / (task.round + 1) as f64,
            task.round,
        )?;
        trainer.submit(&task, Outcome::weights(number.into()))?;
    }
    Ok(())
}
