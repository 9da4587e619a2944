//! What a site's Python has: NVFlare for its worker, and our package for a native trainer.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Result, anyhow};
use fedferry_job::kit::Kit;
use fedferry_job::proto::NVFLARE_RELEASE;
use fedferry_launch::job_path;
use tokio::process::Command;
use tokio::time::timeout;

/// Prints NVFlare's version, and then whether our package can stand in for its client. It imports neither.
const PROBE: &str = "
import importlib.metadata as m, importlib.util as u, os
print(next((d.version for d in m.distributions(name='nvflare')), 'unknown') if u.find_spec('nvflare') else 'missing')
ours = getattr(u.find_spec('fedferry'), 'origin', None)
print(bool(ours) and os.path.isdir(os.path.dirname(ours) + '/_nvflare'))";
/// The server waits 10 s for a deploy. A Python that is merely slow shows what it has when the job starts.
const PROBE_WITHIN: Duration = Duration::from_secs(5);

/// What one Python lacks, each as a cause with its remedy.
#[derive(Default, Clone)]
pub(crate) struct Lacks {
    /// Whether it has answered in time. If not, it counts as lacking nothing.
    pub(crate) is_known: bool,
    pub(crate) for_worker: Option<String>,
    pub(crate) for_client_api: Option<String>,
}

pub(crate) async fn probe_python(kit: &Kit, program: &Path) -> Result<Lacks> {
    let python = program.display();
    let probe = Command::new(program)
        .env("PATH", job_path(program)?)
        .args(["-c", PROBE])
        .current_dir(&kit.folder)
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output();
    let Ok(output) = timeout(PROBE_WITHIN, probe).await else {
        return Ok(Lacks::default());
    };
    let said = output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned());
    let has_package = said
        .as_ref()
        .is_ok_and(|said| said.lines().last() == Some("True"));
    let cause = match said
        .as_ref()
        .map(|said| said.lines().next().unwrap_or_default())
    {
        Err(_) if program.is_dir() => Some(format!(
            "{python} is a folder, and --python needs the program in it, such as bin/python"
        )),
        Err(error) => Some(format!(
            "NVFlare is not installed, since {python} cannot be started: {error}"
        )),
        Ok("") => Some(format!(
            "NVFlare is not installed, since {python} is no working Python"
        )),
        Ok("missing") => Some(format!("NVFlare is not installed for {python}")),
        Ok(version)
            if version.starts_with("2.")
                && !version.starts_with(&format!("{NVFLARE_RELEASE}.")) =>
        {
            Some(format!(
                "{python} has NVFlare {version}, whose worker fedferry cannot start"
            ))
        }
        Ok(_) => None,
    };
    let remedy =
        format!("install nvflare {NVFLARE_RELEASE} there, or start the site with --python PATH");
    let no_package =
        format!("{python} lacks this release of the fedferry package; install it there");
    Ok(Lacks {
        is_known: true,
        for_worker: cause.map(|cause| format!("{cause}; {remedy}")),
        for_client_api: (!has_package).then_some(no_package),
    })
}

impl Lacks {
    /// What a site can still run that has no worker.
    pub(crate) fn into_error(self, kit: &Kit) -> anyhow::Error {
        let executors = match self.for_client_api {
            Some(_) => "fedferry.Trainer",
            None => "ClientAPIExecutor or fedferry.Trainer",
        };
        anyhow!(
            "{} can run only apps whose executor is {executors}: {}",
            kit.name,
            self.for_worker.unwrap_or_default()
        )
    }
}

/// Checks that the site's Python has an NVFlare whose worker we can start.
pub(crate) async fn check_python(kit: &Kit, program: &Path) -> Result<()> {
    let lacks = probe_python(kit, program).await?;
    match lacks.for_worker {
        Some(_) => Err(lacks.into_error(kit)),
        None => Ok(()),
    }
}
