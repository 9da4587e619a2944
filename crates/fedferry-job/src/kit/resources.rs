//! The `components` of a site's `resources.json`.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use fedferry_resource::{Card, GpuPool, ListPool, Pool, Requirement, Settings};
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::launcher::SlurmSettings;
use super::slurm_pool::SlurmPool;

const GPU_MANAGER: &str =
    "nvflare.app_common.resource_managers.gpu_resource_manager.GPUResourceManager";
const LIST_MANAGER: &str =
    "nvflare.app_common.resource_managers.list_resource_manager.ListResourceManager";
const LOG_STREAMER: &str = "nvflare.app_common.logging.site_log_streamer.SiteLogStreamer";
/// Components whose work a fedferry site does itself, or that only a stock worker uses.
const BUILT_IN: [&str; 4] = [
    "nvflare.app_common.resource_consumers.gpu_resource_consumer.GPUResourceConsumer",
    "nvflare.app_common.resource_consumers.list_resource_consumer.ListResourceConsumer",
    "nvflare.app_common.job_launcher.client_process_launcher.ClientProcessJobLauncher",
    LOG_STREAMER,
];
const MAX_UNITS: usize = 4096;

#[derive(Deserialize)]
pub(super) struct Component {
    #[serde(alias = "class_path", alias = "name")]
    pub(super) path: String,
    #[serde(default)]
    args: serde_json::Map<String, Json>,
}

/// The file in a stock job's folder that the kit's `SiteLogStreamer` sends to the server, if it has one.
pub(super) fn streamed_log(components: &[Component]) -> Result<Option<String>> {
    let Some(streamer) = components.iter().find(|it| it.path == LOG_STREAMER) else {
        return Ok(None);
    };
    let name = streamer.args.get("log_file_name");
    let name = name
        .map_or(Some("log.txt"), Json::as_str)
        .filter(|name| Path::new(name).file_name() == Some(name.as_ref()))
        .context("the log_file_name of SiteLogStreamer must be a file's name, with no folder")?;
    Ok(Some(name.into()))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct GpuArguments {
    num_of_gpus: usize,
    #[serde(rename = "mem_per_gpu_in_GiB", default)]
    gib: f64,
    #[serde(default)]
    ignore_host: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ListArguments {
    resources: BTreeMap<String, Vec<Json>>,
}

/// What a site has to lease out, and for how long it holds it.
pub struct Inventory {
    pub pool: Box<dyn Pool>,
    pub settings: Settings,
}

pub(super) fn refuse_slurm_launcher(components: &[Component]) -> Result<()> {
    let is_slurm = |it: &&Component| {
        it.path.starts_with("nvflare.") && it.path.to_lowercase().contains("slurm")
    };
    match components.iter().find(is_slurm) {
        Some(Component { path, .. }) => bail!(
            "fedferry cannot run {path}, and has a Slurm launcher of its own; remove the component, and write kind = \"slurm\" under [launcher] in local/policy.toml"
        ),
        None => Ok(()),
    }
}

pub(super) fn inventory(
    components: Vec<Component>,
    slurm: Option<&SlurmSettings>,
) -> Result<Inventory> {
    let slurm_pool = slurm.map(|it| Box::new(SlurmPool::new(it)) as Box<dyn Pool>);
    let mut managers = components
        .into_iter()
        .filter(|component| !BUILT_IN.contains(&component.path.as_str()));
    let Some(Component { path, mut args }) = managers.next() else {
        return Ok(Inventory {
            pool: match slurm_pool {
                Some(pool) => pool,
                None => Box::new(GpuPool::on_cards(&[], 0, 0)?),
            },
            settings: Settings::default(),
        });
    };
    let mut settings = Settings::default();
    if let Some(seconds) = args.remove("expiration_period") {
        let hold = seconds
            .as_f64()
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        settings =
            settings.hold_for(hold.context("expiration_period must be a number of seconds")?)?;
    }
    let pool: Box<dyn Pool> = match (path.as_str(), slurm_pool) {
        (GPU_MANAGER | LIST_MANAGER, Some(pool)) => {
            if args.get(GpuPool::COUNT).and_then(Json::as_u64) != Some(0) {
                tracing::warn!(
                    "Slurm owns this site's GPUs, so what resources.json lists is not used"
                );
            }
            pool
        }
        (GPU_MANAGER, _) => Box::new(gpu_pool(
            serde_json::from_value(args.into()).context("in the GPUResourceManager's args")?,
        )?),
        (LIST_MANAGER, _) => {
            let ListArguments { resources } =
                serde_json::from_value(args.into()).context("in the ListResourceManager's args")?;
            let name = |unit: Json| unit.as_str().map_or_else(|| unit.to_string(), String::from);
            let kinds = resources
                .into_iter()
                .map(|(kind, units)| (kind, units.into_iter().map(name)));
            Box::new(ListPool::new(kinds)?)
        }
        _ => bail!(
            "fedferry cannot run the component {path}; remove it, or run this site with NVFlare"
        ),
    };
    if let Some(Component { path, .. }) = managers.next() {
        bail!(
            "fedferry cannot run the component {path} beside the resource manager; remove it, or run this site with NVFlare"
        );
    }
    Ok(Inventory { pool, settings })
}

/// The first GPUs among those that this process may use.
fn gpu_pool(args: GpuArguments) -> Result<GpuPool> {
    let count = args.num_of_gpus;
    ensure!(
        count <= MAX_UNITS,
        "num_of_gpus is past the limit of {MAX_UNITS}"
    );
    let bytes = GpuPool::bytes_of_gib(args.gib).context("mem_per_gpu_in_GiB must be 0 or more")?;
    if count > 0 && !args.ignore_host {
        let checked = Card::discover().and_then(|cards| GpuPool::on_cards(&cards, count, bytes));
        return checked.map_err(|error| {
            anyhow!(r#"{error}; list less, or set "ignore_host": true to skip this check"#)
        });
    }
    let ids: Vec<String> = match std::env::var("CUDA_VISIBLE_DEVICES") {
        // CUDA stops reading the list at the first entry that names no GPU.
        Ok(visible) => visible
            .split(',')
            .map(str::trim)
            .take_while(|id| !id.is_empty() && !id.starts_with('-'))
            .map(String::from)
            .collect(),
        Err(_) => (0..count).map(|index| index.to_string()).collect(),
    };
    ensure!(
        ids.len() >= count,
        "num_of_gpus is {count}, but CUDA_VISIBLE_DEVICES shows only {}",
        ids.len()
    );
    Ok(GpuPool::new(
        ids.into_iter().take(count).map(|id| (id, bytes)),
    )?)
}

/// A `resources.json` for a site that has just what is `wanted`, whatever its machine has.
pub(super) fn resources_for(wanted: &Requirement) -> Result<Json> {
    let count = |key: &str| -> Result<usize> {
        let count = wanted.count(key)?;
        ensure!(count <= MAX_UNITS, "{key} is past the limit of {MAX_UNITS}");
        Ok(count)
    };
    let is_gpu_key = |(key, _)| [GpuPool::COUNT, GpuPool::MEMORY].contains(&key);
    let (path, mut args) = if wanted.iter().next().is_none() || wanted.iter().any(is_gpu_key) {
        let gpus = count(GpuPool::COUNT)?;
        let gib = wanted.get(GpuPool::MEMORY).unwrap_or(0.0);
        let args = json!({GpuPool::COUNT: gpus, GpuPool::MEMORY: gib, "ignore_host": gpus > 0});
        (GPU_MANAGER, args)
    } else {
        let units = |(kind, _)| Ok((kind, (0..count(kind)?).collect::<Json>()));
        let resources = wanted.iter().map(units).collect::<Result<Json>>()?;
        (LIST_MANAGER, json!({"resources": resources}))
    };
    args["expiration_period"] = json!(300);
    let manager = json!({"id": "resource_manager", "path": path, "args": args});
    Ok(json!({"format_version": 2, "components": [manager]}))
}
