//! The GPUs of a site whose trainers are Slurm jobs.

use fedferry_resource::{GPU, GpuPool, Misfit, Pool, Requirement, Share};

/// More than any node has.
const MAX_GPUS: usize = 64;

/// Slurm owns the GPUs, and a job waits for them in its queue. So a lease only notes how many to ask for.
pub(super) struct SlurmPool;

impl Pool for SlurmPool {
    fn fits(&self, wanted: &Requirement) -> Result<Vec<Share>, Misfit> {
        let known = [GpuPool::COUNT, GpuPool::MEMORY, GPU];
        if let Some((key, _)) = wanted.iter().find(|(key, _)| !known.contains(key)) {
            return Err(Misfit::Malformed(format!(
                "unknown key {key}; this site asks Slurm for {}",
                GpuPool::COUNT
            )));
        }
        if wanted.get(GpuPool::MEMORY).is_some_and(|gib| gib > 0.0) {
            tracing::warn!(
                "Slurm cannot be asked for a job's {}, so it gets whole GPUs of whatever size",
                GpuPool::MEMORY
            );
        }
        let count = wanted.count(GpuPool::COUNT)?.max(wanted.count(GPU)?);
        if count > MAX_GPUS {
            return Err(Misfit::TooBig);
        }
        Ok((0..count)
            .map(|index| Share::new(GPU, &format!("slurm-{index}"), None))
            .collect())
    }

    fn reserve(&mut self, _: &[Share]) {}

    fn release(&mut self, _: &[Share]) {}

    fn describe(&self) -> Vec<Share> {
        Vec::new()
    }
}
