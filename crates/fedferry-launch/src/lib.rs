//! A job's processes: starting them, watching them, ending them, and finding them again after the site was killed.
//!
//! It is a part of the program, and promises no interface to other programs.
#![allow(
    missing_docs,
    clippy::exhaustive_enums,
    clippy::exhaustive_structs,
    reason = "only the program uses it"
)]

mod apptainer;
mod confinement;
mod console;
mod group;
mod images;
mod launcher;
mod orphans;
mod packages;
mod plain;
mod printed;
mod processes;
mod program;
mod sandbox;
mod script;
mod slurm;
mod traceback;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use fedferry_job::kit::{LauncherSettings, POLICY};

pub use console::Console;
pub use group::spawn_group;
pub use images::{Image, Images};
pub use launcher::{Connections, Launched, Launcher, Queued};
pub use orphans::{Mark, end_orphans_of};
pub use packages::installed_versions;
pub use printed::Log;
pub use processes::{Exit, GRACE, Processes};
pub use program::{Modules, Program, gpus_as_in_nvflare, job_path, search_path};
pub use script::{Confinement, Script, StartedScript};
pub use slurm::relay;
pub use traceback::Exception;

/// The launcher that the site has chosen, once that has been seen to work. It writes nothing.
pub async fn try_launcher(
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
        LauncherSettings::Process {} => Arc::new(plain::Plain {
            python: python.into(),
        }),
        LauncherSettings::Sandbox(settings) => {
            let sandbox = sandbox::Sandbox::try_out(settings, kit, python).await;
            Arc::new(sandbox.with_context(|| unusable("sandbox"))?)
        }
        LauncherSettings::Apptainer(settings) => {
            let container = apptainer::Container::try_out(settings, kit).await;
            Arc::new(apptainer::Apptainer(
                container.with_context(|| unusable("apptainer"))?,
            ))
        }
        LauncherSettings::Slurm(settings) => {
            let slurm = slurm::Slurm::try_out(settings, kit, python).await;
            Arc::new(slurm.with_context(|| unusable("slurm"))?)
        }
    })
}
