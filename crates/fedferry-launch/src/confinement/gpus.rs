//! The files that a confined trainer needs for its leased GPUs.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use fedferry_resource::Card;

/// Every process that uses NVIDIA's driver needs these two, beside the file of each GPU.
const CONTROL: &str = "/dev/nvidiactl";
const UNIFIED_MEMORY: &str = "/dev/nvidia-uvm";
/// Only profilers need this one.
const TOOLS: &str = "/dev/nvidia-uvm-tools";
/// How the names of the driver's own libraries begin. No image can have them, since they must match the kernel's module.
const LIBRARIES: [&str; 5] = [
    "libcuda.so",
    "libcudadebugger.so",
    "libnvcuvid.so",
    "libnvidia-",
    "libnvoptix.so",
];

#[derive(Debug, Default)]
pub(crate) struct Devices {
    pub(crate) files: Vec<PathBuf>,
    uuids: Vec<String>,
}

impl Devices {
    /// A machine without the driver has no files to show, whatever its site lists with `ignore_host`.
    pub(crate) fn of_lease(units: &[String]) -> Result<Self> {
        if units.is_empty() || !Path::new(CONTROL).exists() {
            return Ok(Self::default());
        }
        Self::among(&Card::discover()?, units)?.with_control_files()
    }

    /// Those that Slurm has given this process, whose job has asked for `count`.
    pub(crate) fn of_slurm_job(count: usize) -> Result<Self> {
        if count == 0 || !Path::new(CONTROL).exists() {
            return Ok(Self::default());
        }
        let cards = Card::discover()?;
        ensure!(
            cards.len() == count,
            "Slurm shows the job {} GPUs in place of {count}; its gres.conf must name their files",
            cards.len()
        );
        let units = Vec::from_iter(cards.iter().map(|card| card.uuid.clone()));
        Self::among(&cards, &units)?.with_control_files()
    }

    fn among(cards: &[Card], units: &[String]) -> Result<Self> {
        let mut devices = Self::default();
        for unit in units {
            let card = Card::visible(cards, Some(unit))?.pop();
            let card = card.with_context(|| format!("the machine has no GPU {unit}"))?;
            let file = card.device_file.with_context(|| {
                format!("a confined trainer cannot be shown the GPU {unit}, which has no device file of its own; a MIG instance needs the process launcher, or Slurm without images")
            })?;
            devices.files.push(file);
            devices.uuids.push(card.uuid);
        }
        Ok(devices)
    }

    fn with_control_files(mut self) -> Result<Self> {
        make_if_missing(UNIFIED_MEMORY.as_ref(), "nvidia-modprobe".as_ref())?;
        let files = [CONTROL, UNIFIED_MEMORY, TOOLS].map(PathBuf::from);
        self.files
            .extend(files.into_iter().filter(|it| it.exists()));
        Ok(self)
    }

    /// CUDA counts only the GPUs that it can open, so their numbers would be wrong inside.
    pub(crate) fn variable(&self) -> Option<(&'static str, String)> {
        (!self.uuids.is_empty()).then(|| ("CUDA_VISIBLE_DEVICES", self.uuids.join(",")))
    }

    /// The driver's, each under the name that programs look for.
    pub(crate) fn libraries(&self) -> Result<Vec<PathBuf>> {
        if self.files.is_empty() {
            return Ok(Vec::new());
        }
        let listing = Command::new("/sbin/ldconfig").arg("-p").output();
        let listing = listing.context("cannot start /sbin/ldconfig")?.stdout;
        libraries_in(&String::from_utf8_lossy(&listing))
    }
}

/// CUDA has NVIDIA's `helper` make this `file` at its first use after a boot. That needs rights which a confined trainer
/// lacks, and CUDA would then find no GPU.
fn make_if_missing(file: &Path, helper: &Path) -> Result<()> {
    if !file.exists() {
        let mut command = Command::new(helper);
        _ = command.args(["-u", "-c=0"]).stdin(Stdio::null()).output(); // the file shows whether it has worked
    }
    ensure!(
        file.exists(),
        "CUDA needs {}, which the machine lacks; its administrator must install nvidia-modprobe, or make that file at boot",
        file.display()
    );
    Ok(())
}

/// `listing` has lines such as `libcuda.so.1 (libc6,x86-64) => /usr/lib64/libcuda.so.1`.
fn libraries_in(listing: &str) -> Result<Vec<PathBuf>> {
    let mut libraries = Vec::<PathBuf>::new();
    for (about, path) in listing.lines().filter_map(|it| it.split_once(" => ")) {
        let is_of_driver = LIBRARIES.iter().any(|it| about.trim().starts_with(it));
        let has_64_bits = about.contains("x86-64") || about.contains("AArch64");
        let path = Path::new(path);
        let is_new = libraries
            .iter()
            .all(|it| it.file_name() != path.file_name());
        if is_of_driver && has_64_bits && is_new {
            libraries.push(path.into());
        }
    }
    ensure!(
        libraries.iter().any(|it| it.ends_with("libcuda.so.1")),
        "`ldconfig -p` does not list libcuda.so.1, which a container needs of the machine; its administrator must install NVIDIA's driver whole"
    );
    Ok(libraries)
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
        assert_eq!(devices.files, [Path::new("/dev/nvidia0")]);
        assert_eq!(devices.variable().unwrap().1, "GPU-1");
        for (unit, words) in [("MIG-7", "MIG instance"), ("9", "no GPU 9")] {
            let error = Devices::among(&cards, &[unit.into()]).unwrap_err();
            assert!(error.to_string().contains(words), "{error}");
        }
    }

    #[test]
    fn a_missing_device_file_is_made_or_named() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("nvidia-uvm");
        let error = make_if_missing(&file, "true".as_ref()).unwrap_err();
        assert!(error.to_string().contains("install nvidia-modprobe"));

        let helper = folder.path().join("helper");
        let script = r#"printf '#!/bin/sh\necho "$@" > %s' "$1" > "$2" && chmod +x "$2""#;
        let mut shell = Command::new("sh");
        let written = shell.args(["-c", script, "sh"]).args([&file, &helper]);
        assert!(written.status().unwrap().success());
        make_if_missing(&file, &helper).unwrap();
        assert_eq!(std::fs::read_to_string(file).unwrap(), "-u -c=0\n");
    }

    #[test]
    fn only_the_driver_s_own_libraries_are_taken() {
        let listing = "5 libs found in cache `/etc/ld.so.cache'
	libnvidia-ml.so.1 (libc6) => /usr/lib/libnvidia-ml.so.1
	libnvidia-ml.so.1 (libc6,x86-64) => /usr/lib64/libnvidia-ml.so.1
	libcudart.so.12 (libc6,x86-64) => /opt/cuda/libcudart.so.12
	libcuda.so.1 (libc6,x86-64) => /usr/lib64/libcuda.so.1
	libcuda.so.1 (libc6,x86-64) => /opt/compat/libcuda.so.1";
        assert_eq!(
            libraries_in(listing).unwrap(),
            ["/usr/lib64/libnvidia-ml.so.1", "/usr/lib64/libcuda.so.1"].map(Path::new)
        );
        assert!(libraries_in(&listing.replace("libcuda.", "libother.")).is_err());
    }
}
