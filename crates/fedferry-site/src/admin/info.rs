//! What a site tells the server of itself, in the fields that NVFlare's admin console shows.

use anyhow::Result;
use fedferry_job::kit::{Kit, Local};
use fedferry_job::proto::NVFLARE_RELEASE;
use fedferry_job::support::linux::{self, Memory};
use serde_json::{Value as Json, json};

use crate::jobs::JobTable;

pub(super) fn status(site: &str, jobs: &JobTable) -> Json {
    let jobs = jobs.list();
    let running = jobs
        .iter()
        .map(|job| json!({"job_id": job.id, "app_name": job.app_name, "status": job.stage()}));
    json!({"client_name": site, "running_jobs": running.collect::<Json>()})
}

pub(super) fn scopes(local: &Local) -> Json {
    let privacy = local.privacy.as_ref();
    let names = privacy.map(|privacy| privacy.names());
    let default = privacy.and_then(|privacy| privacy.default_scope.as_deref());
    json!({"scope_names": names.unwrap_or_default(), "default_scope": default.unwrap_or_default()})
}

pub(super) fn system() -> Result<Json> {
    let Memory {
        total,
        available,
        free,
    } = linux::memory()?;
    let used = total.saturating_sub(available);
    Ok(json!({
        "total": total,
        "available": available,
        "used": used,
        "free": free,
        "percent": (1000.0 * used as f64 / total as f64).round() / 10.0,
        "cpu_count": std::thread::available_parallelism()?.get(),
    }))
}

pub(super) fn environment(kit: &Kit) -> Json {
    json!({
        "site_name": kit.name,
        "workspace": kit.folder.to_string_lossy(),
        "secure_mode": true,
        "root_url": kit.server_url.to_string(),
    })
}

pub(super) fn version() -> Json {
    json!({
        "version": concat!("fedferry ", env!("CARGO_PKG_VERSION")),
        "speaks": format!("NVFlare {NVFLARE_RELEASE}"),
    })
}
