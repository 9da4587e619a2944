//! The device files of a trainer's leased GPUs.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fedferry_resource::Card;

/// Every process that uses NVIDIA's driver needs these, beside the file of each GPU.
const CONTROL: [&str; 3] = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"];

#[derive(Debug, Default)]
pub(super) struct Devices {
    pub(super) files: Vec<PathBuf>,
    uuids: Vec<String>,
}

impl Devices {
    /// A machine without the driver has no files to show, whatever its site lists with `ignore_host`.
    pub(super) fn of(units: &[String]) -> Result<Self> {
        if units.is_empty() || !Path::new(CONTROL[0]).exists() {
            return Ok(Self::default());
        }
        Self::among(&Card::discover()?, units)
    }

    fn among(cards: &[Card], units: &[String]) -> Result<Self> {
        let mut devices = Self {
            files: CONTROL.map(PathBuf::from).into(),
            uuids: Vec::new(),
        };
        for unit in units {
            let card = Card::visible(cards, Some(unit))?.pop();
            let card =
                card.with_context(|| format!("the machine has no GPU {unit} for the sandbox"))?;
            let file = card.device_file.with_context(|| {
                format!("the sandbox cannot show the GPU {unit}, which has no device file of its own; a MIG instance needs the process or slurm launcher")
            })?;
            devices.files.push(file);
            devices.uuids.push(card.uuid);
        }
        Ok(devices)
    }

    /// CUDA counts only the GPUs that it can open, so their numbers would be wrong inside.
    pub(super) fn variable(&self) -> Option<(&'static str, String)> {
        (!self.uuids.is_empty()).then(|| ("CUDA_VISIBLE_DEVICES", self.uuids.join(",")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_leased_gpus_are_shown_and_by_their_own_files() {
        let card = |index, minor| {
            let mut card = Card::new(index, &format!("GPU-{index}"), 1);
            card.device_file = Some(format!("/dev/nvidia{minor}").into());
            card
        };
        let cards = [card(0, 3), card(1, 0), card(2, 1).with_instance("MIG-7", 1)];
        let devices = Devices::among(&cards, &["1".into()]).unwrap();
        assert_eq!(devices.files[CONTROL.len()..], [Path::new("/dev/nvidia0")]);
        assert_eq!(devices.variable().unwrap().1, "GPU-1");
        for (unit, words) in [("MIG-7", "MIG instance"), ("9", "no GPU 9")] {
            let error = Devices::among(&cards, &[unit.into()]).unwrap_err();
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}
