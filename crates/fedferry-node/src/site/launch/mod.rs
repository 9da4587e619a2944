//! A job's processes: starting them, watching them, ending them, and finding them again after the site was killed.

mod exit;
mod gpus;
mod group;
mod launcher;
mod orphans;
mod plain;
mod printed;
mod processes;
mod program;
mod sandbox;
mod search_path;
mod slurm;
mod traceback;
mod watchdog;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};

pub(super) use exit::Exit;
pub(super) use gpus::gpus_as_in_nvflare;
pub(super) use group::{GRACE, end_orphans_of, spawn_group};
pub(super) use launcher::{Connections, Launched, Launcher, Queued};
pub(super) use orphans::Mark;
pub(super) use processes::Processes;
pub(super) use program::{Modules, Program};
pub(super) use search_path::{job_path, search_path};
pub(crate) use slurm::relay;
pub(super) use traceback::Exception;

use crate::kit::{LauncherSettings, POLICY};

/// The launcher that the site has chosen, once that has been seen to work. It writes nothing.
pub(super) async fn try_launcher(
    settings: &LauncherSettings,
    kit: &Path,
    python: &Path,
) -> Result<Arc<dyn Launcher>> {
    let unusable = |kind: &str| {
        format!(
            "the {kind} launcher of {} cannot work",
            kit.join(POLICY).display()
        )
    };
    Ok(match settings {
        LauncherSettings::Process {} => Arc::new(plain::Plain),
        LauncherSettings::Sandbox(settings) => {
            let sandbox = sandbox::Sandbox::try_out(settings, kit, python).await;
            Arc::new(sandbox.with_context(|| unusable("sandbox"))?)
        }
        LauncherSettings::Slurm(settings) => {
            let slurm = slurm::Slurm::try_out(settings, kit).await;
            Arc::new(slurm.with_context(|| unusable("slurm"))?)
        }
    })
}
