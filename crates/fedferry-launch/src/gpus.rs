//! The GPUs of a job that was written for NVFlare.

use std::fmt::Display;

use fedferry_admin::Start;
use fedferry_resource::GPU;

/// Its environment variables. Under NVFlare a job that asks for no GPUs sees all that its site does, and jobs count on that.
pub fn gpus_as_in_nvflare(
    job: &impl Display,
    site: &str,
    has_gpus: bool,
    order: &Start<'_>,
) -> Vec<(String, String)> {
    // NVFlare's resource consumers set this for every job.
    let mut variables = vec![("CUDA_DEVICE_ORDER".into(), "PCI_BUS_ID".into())];
    if has_gpus && asks_for_gpus(site, order) {
        variables.extend(order.environment.clone());
    } else if has_gpus {
        tracing::warn!(
            "{job} asks for no GPUs in its resource_spec, so it can use any of them with no lease"
        );
    }
    variables
}

/// A list of units may be asked for none of its GPUs, which hides them all.
fn asks_for_gpus(site: &str, order: &Start<'_>) -> bool {
    let wanted = order
        .job_meta
        .map("resource_spec")
        .and_then(|sites| sites.map(site));
    let is_given = order
        .allocation
        .shares()
        .iter()
        .any(|share| share.kind == GPU);
    is_given || wanted.is_some_and(|wanted| wanted.get(GPU).is_some())
}
