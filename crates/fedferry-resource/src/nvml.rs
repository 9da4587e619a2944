use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use crate::{Card, ConfigError};

impl Card {
    /// The machine's cards that this process's `CUDA_VISIBLE_DEVICES` shows, as NVIDIA's driver describes them.
    pub fn discover() -> Result<Vec<Self>, ConfigError> {
        let cards = Nvml::init().and_then(|driver| inventory(&driver)).map_err(|error| {
            ConfigError(match error {
                NvmlError::LibloadingError(_) => "NVIDIA's driver is not installed (no libnvidia-ml.so.1)".into(),
                other => format!("NVIDIA's driver cannot list the GPUs: {other}"),
            })
        })?;
        let variable = std::env::var_os("CUDA_VISIBLE_DEVICES");
        Self::visible(&cards, variable.as_ref().map(|value| value.to_string_lossy()).as_deref())
    }
}

fn inventory(driver: &Nvml) -> Result<Vec<Card>, NvmlError> {
    let mut cards = Vec::new();
    for index in 0..driver.device_count()? {
        // NVML counts the GPUs that a container or cgroup hides, and CUDA does not.
        let device = match driver.device_by_index(index) {
            Err(NvmlError::NoPermission) => continue,
            other => other?,
        };
        // A GPU in MIG mode may refuse to say, and one that shares the host's memory has no size of its own.
        let bytes = device.memory_info().map_or(u64::MAX, |memory| memory.total);
        let mut card = Card::new(cards.len() as u32, &device.uuid()?, bytes);
        // That is the most it could have. Slots that are not in use give an error.
        for slot in 0..device.mig_device_count().unwrap_or(0) {
            if let Ok(instance) = device.mig_device_by_index(slot) {
                card = card.with_instance(&instance.uuid()?, instance.memory_info()?.total);
            }
        }
        cards.push(card);
    }
    Ok(cards)
}
