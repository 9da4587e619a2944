//! Taking a kit over from NVFlare. Two clients on one kit would keep taking each other's place at the server.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use fedferry_job::support::{files, linux};

use crate::store::workspace::{EndRequest, Workspace};

const DAEMON_PID: &str = "daemon_pid.fl";

/// While it lives, NVFlare's `start.sh` refuses the kit, since that takes this process for one of its own.
pub(crate) struct Claim(PathBuf);

impl Claim {
    pub(crate) fn on(kit: &Path) -> Result<Self> {
        let file = kit.join(DAEMON_PID);
        files::write_public(&file, format!("{}\n", std::process::id()).as_bytes())?;
        Ok(Self(file))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        files::discard(&self.0);
    }
}

/// NVFlare's start script or client, if one runs on the kit. Its files may name an id that has been used again.
pub(crate) fn nvflare_on(kit: &Path) -> Option<u32> {
    [(DAEMON_PID, "sub_start.sh"), ("pid.fl", "nvflare.private")]
        .into_iter()
        .find_map(|(file, sign)| {
            let text = files::read_text(&kit.join(file)).ok()?;
            let pid = text.trim().parse().ok()?;
            linux::command_line(pid).contains(sign).then_some(pid)
        })
}

/// Returns once NVFlare has stopped, if it has been asked to. Its stop script returns long before that.
pub(crate) async fn wait_for_nvflare(workspace: &Workspace) -> Result<()> {
    let kit = workspace.kit();
    let Some(pid) = nvflare_on(kit) else {
        return Ok(());
    };
    ensure!(
        workspace.has(EndRequest::Shutdown),
        "NVFlare is running on the kit {} (process {pid}); stop it first with startup/stop_fl.sh",
        kit.display()
    );
    tracing::info!("waiting for NVFlare (process {pid}) to stop");
    while nvflare_on(kit).is_some() {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    Ok(())
}
