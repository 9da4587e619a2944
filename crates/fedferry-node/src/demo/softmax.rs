//! Softmax regression, by gradient descent.

use std::path::Path;

use anyhow::{Context, Result};
use fedferry_tensor::{Dtype, Layout, ModelWriter};

use super::digits::{DIGITS, Image, PIXELS};

const STEPS_A_ROUND: usize = 5;
const LEARNING_RATE: f32 = 0.5;

pub(crate) struct Softmax {
    bias: [f32; DIGITS],
    weight: [[f32; PIXELS]; DIGITS],
}

impl Softmax {
    pub(crate) fn untrained() -> Self {
        Self {
            bias: [0.0; DIGITS],
            weight: [[0.0; PIXELS]; DIGITS],
        }
    }

    pub(crate) fn load<B: AsRef<[u8]>>(tensor: impl Fn(&str) -> Option<B>) -> Result<Self> {
        let mut model = Self::untrained();
        for (name, values) in [
            ("bias", &mut model.bias[..]),
            ("weight", model.weight.as_flattened_mut()),
        ] {
            let bytes = tensor(name).filter(|bytes| bytes.as_ref().len() == size_of_val(values));
            let bytes = bytes.with_context(|| format!("the model's {name} is not the demo's"))?;
            values
                .iter_mut()
                .zip(bytes.as_ref().as_chunks().0)
                .for_each(|(value, bytes)| *value = f32::from_le_bytes(*bytes));
        }
        Ok(model)
    }

    pub(crate) fn save(&self, path: &Path) -> Result<()> {
        let shapes = [
            ("bias", vec![DIGITS as u64]),
            ("weight", vec![DIGITS as u64, PIXELS as u64]),
        ];
        let tensors = shapes.map(|(name, shape)| (name.into(), Dtype::F32, shape));
        let mut writer = ModelWriter::create(path, Layout::new(tensors, None)?)?;
        let values = self.bias.iter().chain(self.weight.as_flattened());
        let bytes: Vec<_> = values.flat_map(|value| value.to_le_bytes()).collect();
        writer.write(&bytes)?;
        Ok(writer.finish_unsynced().map(drop)?)
    }

    fn probabilities(&self, image: &Image) -> [f32; DIGITS] {
        let score = |digit: usize| self.bias[digit] + dot(&self.weight[digit], &image.pixels);
        let scores: [f32; DIGITS] = std::array::from_fn(score);
        let top = scores.into_iter().fold(f32::MIN, f32::max);
        let powers = scores.map(|score| (score - top).exp());
        let total: f32 = powers.iter().sum();
        powers.map(|power| power / total)
    }

    /// One round of training. Returns the mean loss before it.
    pub(crate) fn train(&mut self, images: &[Image]) -> f64 {
        let mut loss = 0.0;
        let rate = LEARNING_RATE / images.len() as f32;
        for step in 0..STEPS_A_ROUND {
            let guesses: Vec<_> = images
                .iter()
                .map(|image| self.probabilities(image))
                .collect();
            for (image, guess) in images.iter().zip(guesses) {
                if step == 0 {
                    loss -= f64::from(guess[image.digit]).ln() / images.len() as f64;
                }
                for (digit, probability) in guess.into_iter().enumerate() {
                    let change = rate * (f32::from(digit == image.digit) - probability);
                    self.bias[digit] += change;
                    add_scaled(&mut self.weight[digit], change, &image.pixels);
                }
            }
        }
        loss
    }

    pub(crate) fn accuracy(&self, images: &[Image]) -> f64 {
        let is_right = |image: &&Image| {
            let guess = self.probabilities(image);
            (0..DIGITS).max_by(|a, b| guess[*a].total_cmp(&guess[*b])) == Some(image.digit)
        };
        images.iter().filter(is_right).count() as f64 / images.len() as f64
    }
}

// The demo's build does not optimise this crate, and there an iterator takes several times as long as these loops.

fn dot(weights: &[f32; PIXELS], pixels: &[f32; PIXELS]) -> f32 {
    let mut sum = 0.0;
    let mut at = 0;
    while at < PIXELS {
        sum += weights[at] * pixels[at];
        at += 1;
    }
    sum
}

fn add_scaled(weights: &mut [f32; PIXELS], scale: f32, pixels: &[f32; PIXELS]) {
    let mut at = 0;
    while at < PIXELS {
        weights[at] += scale * pixels[at];
        at += 1;
    }
}
