//! A peft adapter in a model's folder, which transformers loads on top of the full weights.

use std::path::{Path, PathBuf};

use super::{CONFIG, Part};
use crate::Error;

const ADAPTER_CONFIG: &str = "adapter_config.json";
const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
const ADAPTER_PICKLE: &str = "adapter_model.bin";

/// The weights of the adapter in `place`. Without its config, no library loads them.
pub(super) fn adapter_in(place: &Path) -> Result<Option<PathBuf>, Error> {
    if !place.join(ADAPTER_CONFIG).exists() {
        return Ok(None);
    }
    let weights = place.join(ADAPTER_WEIGHTS);
    if weights.exists() {
        return Ok(Some(weights));
    }
    if place.join(ADAPTER_PICKLE).exists() {
        let cause = format!(
            "its adapter is {ADAPTER_PICKLE}, a format that is never loaded; save the adapter again with peft's save_pretrained"
        );
        return Err(Error::read(place, cause));
    }
    Ok(None)
}

/// Whether transformers puts an adapter on the full weights beside it, and not on the model that its config names.
///
/// It decides by the whole model's `folder`, even for an adapter in a module's folder.
pub(super) fn uses_own_base(folder: &Path) -> bool {
    folder.join(CONFIG).exists()
}

/// A sentence for the user, if the model has full weights and an adapter: peft alone would pass over the former.
pub(super) fn note_on_base(folder: &Path, parts: &[Part]) -> Option<String> {
    let has_both = parts
        .chunk_by(|a, b| a.module == b.module)
        .any(|of_one_module| of_one_module.len() > 1);
    has_both.then(|| {
        format!(
            "{} holds full weights and an adapter; load a folder of this form with transformers or sentence-transformers, \
             because peft's AutoPeftModel leaves out the full weights and takes the model that {ADAPTER_CONFIG} names",
            folder.display()
        )
    })
}
