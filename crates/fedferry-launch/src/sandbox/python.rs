//! Where the files of the site's Python are. A Python that a job names is never asked, or a job could widen its sandbox.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fedferry_job::kit::ConfinementSettings;
use serde::Deserialize;
use tokio::process::Command;

/// The first entry of `sys.path` is the present folder.
const QUESTION: &str = "
import json, os, site, sys
base = getattr(sys, '_base_executable', sys.executable)
folders = [sys.prefix, sys.base_prefix, sys.executable, base, *sys.path[1:]]
folders = [os.path.abspath(it) for it in folders if os.path.exists(it)]
user_base = site.USER_BASE if site.USER_SITE in sys.path else None
print(json.dumps({'program': sys.executable, 'folders': folders, 'user_base': user_base}))";

#[derive(Deserialize)]
pub(super) struct Python {
    pub(super) program: PathBuf,
    pub(super) folders: Vec<PathBuf>,
    /// Where `pip install --user` has put packages, which it would look for in another home.
    user_base: Option<PathBuf>,
}

impl Python {
    /// `None` if the site has no Python, as one with trainers in Rust need not.
    pub(super) async fn ask(
        program: &Path,
        path: &OsStr,
        settings: &ConfinementSettings,
    ) -> Result<Option<Self>> {
        let mut command = Command::new(program);
        command
            .args(["-c", QUESTION])
            .current_dir("/")
            .env("PATH", path)
            .env_remove("PYTHONPATH")
            .envs(settings.environment());
        let unanswered = || {
            format!(
                "{} does not say where its files are; start the site with --python PATH",
                program.display()
            )
        };
        let output = match crate::confinement::output_of(&mut command).await {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            other => other.with_context(unanswered)?,
        };
        let printed = String::from_utf8_lossy(&output.stdout);
        let mut python: Self = serde_json::from_str(printed.lines().last().unwrap_or_default())
            .with_context(unanswered)?;
        python.folders.retain(|folder| folder.parent().is_some());
        Ok(Some(python))
    }

    pub(super) fn environment(&self) -> Option<(String, OsString)> {
        Some(("PYTHONUSERBASE".into(), self.user_base.clone()?.into()))
    }
}
