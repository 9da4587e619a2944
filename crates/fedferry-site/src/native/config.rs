//! The settings that a trainer gets.

use std::path::Path;

use anyhow::{Result, ensure};
use fedferry_core::{Map, msgpack};
use fedferry_job::kit::{OWN_CONFIG, read_own_config};
use fedferry_job::proto::seal::Sealed;
use fedferry_job::spec::{FlatSettings, config, of_config};
use fedferry_job::support::{a_few, files, hashes};

pub(super) struct TrainerConfig {
    /// The keys of the job's settings to which the site has given other values.
    pub(super) overridden: Vec<String>,
    /// That of its file.
    pub(super) hash: String,
}

/// Writes the job's settings, with the site's own laid over them, as `fedferry_pipe::Trainer::job_config` reads them.
pub(super) fn write(path: &Path, job: &Sealed, kit: &Path) -> Result<TrainerConfig> {
    let own = read_own_config(kit).map_err(|error| files::unusable_at_site(OWN_CONFIG, &error))?;
    let mut settings = job.config.clone();
    config::lay_over(&mut settings, config::to_map(&own));
    let overridden = overridden_keys(&job.config, &settings);
    let is_overridden = |key: &&String| overridden.binary_search(key).is_ok();
    let disputed: Vec<_> = job.site_keys.iter().filter(is_overridden).collect();
    ensure!(
        disputed.is_empty(),
        "the job's [site_config] and the site's {OWN_CONFIG} give different values to {}; remove that from one of them",
        a_few(
            disputed
                .iter()
                .filter_map(|key| key.strip_prefix("config."))
        )
    );
    files::write(path, msgpack::encode(&settings.into())?)?;
    Ok(TrainerConfig {
        overridden,
        hash: hashes::of_file(path)?,
    })
}

/// In their order.
fn overridden_keys(of_job: &Map, merged: &Map) -> Vec<String> {
    let merged = flat(merged);
    let mut settings = flat(of_job);
    // An empty table sets nothing.
    settings.retain(|key, value| value != "{}" && merged.get(key) != Some(value));
    settings.into_keys().collect()
}

fn flat(settings: &Map) -> FlatSettings {
    of_config(&config::to_table(settings).unwrap_or_default())
}
