//! A workflow's script, as a submission carries it.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use fedferry_job::spec::JobSpec;
use fedferry_job::support::files;
use fedferry_job::support::names::check_is_inside;
use serde::{Deserialize, Serialize};

const MAX_SCRIPT: u64 = 4 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ScriptFile {
    /// Its path within the app's folder.
    name: PathBuf,
    /// In Base64.
    content: String,
}

impl ScriptFile {
    pub(crate) fn of(job: &JobSpec) -> Result<Option<Self>> {
        let script = job.script()?.filter(|_| job.runs_workflow());
        let Some((name, app)) = script.zip(job.app.as_ref()) else {
            return Ok(None);
        };
        let path = app.join(&name);
        let read = || {
            ensure!(
                path.metadata()?.len() <= MAX_SCRIPT,
                "it is past the limit of {} MiB for a workflow's script",
                MAX_SCRIPT >> 20
            );
            Ok(BASE64_STANDARD.encode(std::fs::read(&path)?))
        };
        let content = read().with_context(|| format!("cannot submit {}", path.display()))?;
        Ok(Some(Self { name, content }))
    }

    pub(crate) fn write_in(&self, app: &Path) -> Result<()> {
        check_is_inside(&self.name)?;
        let path = app.join(&self.name);
        files::write(&path, BASE64_STANDARD.decode(&self.content)?)?;
        Ok(std::fs::set_permissions(
            path,
            Permissions::from_mode(0o755),
        )?)
    }
}
