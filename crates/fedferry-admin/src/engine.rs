//! What a site supplies to the standard commands.

use fedferry_core::Map;
use fedferry_resource::{Allocation, GPU, Manager, Requirement, Share};

/// What the standard commands need of a site. It says no with an `R`: plain text, or a [`Refusal`](crate::Refusal) with a code.
pub trait Engine<R = String> {
    /// The site's leases.
    fn resources(&self) -> &Manager;
    /// Starts a deployed job, and returns without waiting for its end. The engine keeps the allocation for as long as
    /// anything of the job runs. If this fails or panics, nothing may be running, since the lease is freed.
    fn start_job(&self, start: Start<'_>) -> Result<(), R>;
    /// Begins to end a job, and says whether it was running.
    fn abort_job(&self, job_id: &str) -> bool;
}

/// A job that is to be started.
#[derive(Debug)]
#[non_exhaustive]
pub struct Start<'a> {
    /// Its id.
    pub job_id: &'a str,
    /// Its meta.
    pub job_meta: &'a Map,
    /// Its resources. Dropping this frees them.
    pub allocation: Allocation,
    /// What the [`Consumer`] wants set for the job's processes.
    pub environment: Environment,
}

/// A job that asks for resources, as a hook sees it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Check<'a> {
    /// Its id.
    pub job_id: &'a str,
    /// Its meta.
    pub job_meta: &'a Map,
    /// What it asks for.
    pub requirement: &'a Requirement,
    /// What the server says of itself, such as `__identity_name__`.
    pub peer: &'a Map,
}

/// Environment variables, each a name and a value.
pub type Environment = Vec<(String, String)>;

/// Prepares allocated resources for one job.
pub trait Consumer: Send + Sync {
    /// Returns what the job's processes need in their environment. It must leave the site's own alone, or the next
    /// job would inherit it.
    fn consume(&self, job_id: &str, shares: &[Share]) -> Result<Environment, String>;
}

/// Shows a job the GPUs among its shares and no others, through `CUDA_VISIBLE_DEVICES`.
#[derive(Debug, Clone, Copy, Default)]
#[expect(clippy::exhaustive_structs, reason = "it has nothing to set")]
pub struct GpuConsumer;

impl Consumer for GpuConsumer {
    fn consume(&self, _: &str, shares: &[Share]) -> Result<Environment, String> {
        let gpus: Vec<_> = shares
            .iter()
            .filter(|share| share.kind == GPU)
            .map(|share| share.unit.as_str())
            .collect();
        Ok(vec![
            ("CUDA_VISIBLE_DEVICES".into(), gpus.join(",")),
            ("CUDA_DEVICE_ORDER".into(), "PCI_BUS_ID".into()),
        ])
    }
}
