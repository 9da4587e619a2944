//! The settings that a trainer gets.

use std::path::Path;

use anyhow::{Result, anyhow};
use fedferry_core::{Map, msgpack};

use crate::job::config;
use crate::kit::{OWN_CONFIG, read_own_config};
use crate::support::files;

/// Writes the job's settings, with the site's own laid over them, as `fedferry_pipe::Trainer::job_config` reads them.
pub(super) fn write(path: &Path, mut settings: Map, kit: &Path) -> Result<()> {
    let own = read_own_config(kit).map_err(|error| {
        tracing::warn!("{error:#}");
        anyhow!("the site cannot use its {OWN_CONFIG}; its log says why")
    })?;
    config::lay_over(&mut settings, config::to_map(&own));
    files::write(path, msgpack::encode(&settings.into())?)
}
