//! The GPUs of a site whose trainers are Slurm jobs. Slurm owns them, and a job waits for them in its queue. So a lease
//! only notes how many to ask for, and of which type.

use std::collections::BTreeMap;

use fedferry_resource::{GPU, GpuPool, Misfit, Pool, Requirement, Share};

use super::launcher::SlurmSettings;

/// More than any node has.
const MAX_GPUS: usize = 64;
/// Among `gpu_types`, this stands for whichever GPU Slurm gives.
pub const ANY_GPU: &str = "any";

pub(super) struct SlurmPool {
    /// By name: its memory in GiB.
    types: BTreeMap<String, f64>,
}

impl SlurmPool {
    pub(super) fn new(settings: &SlurmSettings) -> Self {
        Self {
            types: settings.gpu_types.clone(),
        }
    }

    /// The smallest that has so much memory.
    fn type_with(&self, gib: f64) -> Result<&str, Misfit> {
        if self.types.is_empty() && gib <= 0.0 {
            return Ok(ANY_GPU);
        }
        if self.types.is_empty() {
            return Err(Misfit::Malformed(format!(
                "Slurm cannot be asked for {}; remove that, or have the site's operator give its GPUs' memory, as in gpu_types = {{ {ANY_GPU} = 16 }} under [launcher]",
                GpuPool::MEMORY
            )));
        }
        let large_enough = self.types.iter().filter(|(_, has)| **has >= gib);
        let smallest = large_enough.min_by(|a, b| a.1.total_cmp(b.1));
        Ok(smallest.ok_or(Misfit::TooBig)?.0)
    }
}

impl Pool for SlurmPool {
    fn fits(&self, wanted: &Requirement) -> Result<Vec<Share>, Misfit> {
        let known = [GpuPool::COUNT, GpuPool::MEMORY, GPU];
        if let Some((key, _)) = wanted.iter().find(|(key, _)| !known.contains(key)) {
            return Err(Misfit::Malformed(format!(
                "unknown key {key}; this site asks Slurm for {}",
                GpuPool::COUNT
            )));
        }
        let count = wanted.count(GpuPool::COUNT)?.max(wanted.count(GPU)?);
        if count > MAX_GPUS {
            return Err(Misfit::TooBig);
        }
        let gib = wanted.get(GpuPool::MEMORY).unwrap_or(0.0);
        let share = |index| {
            let unit = format!("slurm-{index}:{}", self.type_with(gib)?);
            Ok(Share::new(GPU, &unit, None))
        };
        (0..count).map(share).collect()
    }

    fn reserve(&mut self, _: &[Share]) {}

    fn release(&mut self, _: &[Share]) {}

    fn describe(&self) -> Vec<Share> {
        Vec::new()
    }
}

/// The option of `sbatch` that asks for the `units` of a lease, if that has any.
pub fn slurm_gres(units: &[String]) -> Option<String> {
    let count = units.len();
    Some(match units.first()?.rsplit(':').next()? {
        ANY_GPU => format!("--gres=gpu:{count}"),
        name => format!("--gres=gpu:{name}:{count}"),
    })
}
