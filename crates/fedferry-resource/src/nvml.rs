use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use crate::{Card, ConfigError};

impl Card {
    /// The machine's cards that this process's `CUDA_VISIBLE_DEVICES` shows, as NVIDIA's driver describes them.
    pub fn discover() -> Result<Vec<Self>, ConfigError> {
        let variable = std::env::var_os("CUDA_VISIBLE_DEVICES")
            .map(|value| value.to_string_lossy().into_owned());
        let by_uuid = variable.as_ref().is_some_and(|list| {
            list.split(',')
                .all(|entry| entry.trim().starts_with(['G', 'M']))
        });
        let cards = Nvml::init().and_then(|driver| inventory(&driver, by_uuid)).map_err(|error| {
            ConfigError(match error {
                NvmlError::LibloadingError(_) => "NVIDIA's driver is not installed (no libnvidia-ml.so.1)".into(),
                error if is_fault(&error) => {
                    format!("a GPU has failed: {error}; reset it, or name the others by UUID in CUDA_VISIBLE_DEVICES")
                }
                other => format!("NVIDIA's driver cannot list the GPUs: {other}"),
            })
        })?;
        Self::visible(&cards, variable.as_deref())
    }
}

fn is_fault(error: &NvmlError) -> bool {
    matches!(
        error,
        NvmlError::GpuLost | NvmlError::IrqIssue | NvmlError::InsufficientPower
    )
}

/// Nothing says how CUDA counts beside a failed GPU, so the others can then be used only `by_uuid`.
fn inventory(driver: &Nvml, by_uuid: bool) -> Result<Vec<Card>, NvmlError> {
    let (mut devices, mut one_has_failed) = (Vec::new(), false);
    for index in 0..driver.device_count()? {
        match driver.device_by_index(index) {
            // NVML counts the GPUs that a container or cgroup hides, and CUDA does not.
            Err(NvmlError::NoPermission) => {}
            Err(error) if by_uuid && is_fault(&error) => one_has_failed = true,
            other => devices.push(other?),
        }
    }
    // Jobs count in PCI order, which NVML does not promise.
    devices.sort_by_cached_key(|device| {
        device
            .pci_info()
            .ok()
            .map(|pci| (pci.domain, pci.bus, pci.device))
    });
    let describe = |(index, device): (u32, &Device<'_>)| {
        // A GPU in MIG mode may refuse to say, and one that shares the host's memory has no size of its own.
        let bytes = device.memory_info().map_or(u64::MAX, |memory| memory.total);
        let mut card = Card::new(index, &device.uuid()?, bytes);
        card.is_split = device.mig_mode().is_ok_and(|mode| mode.current != 0);
        card.device_file = device
            .minor_number()
            .ok()
            .map(|minor| format!("/dev/nvidia{minor}").into());
        if one_has_failed {
            card.id.clone_from(&card.uuid);
        }
        // That is the most it could have. Slots that are not in use give an error.
        for slot in 0..device.mig_device_count().unwrap_or(0) {
            if let Ok(instance) = device.mig_device_by_index(slot) {
                card = card.with_instance(&instance.uuid()?, instance.memory_info()?.total);
            }
        }
        Ok(card)
    };
    (0..).zip(&devices).map(describe).collect()
}
