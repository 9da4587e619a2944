//! Taking a kit over from NVFlare. Two clients on one kit would keep taking each other's place at the server.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use fedferry_job::support::{files, linux};

use crate::store::workspace::{EndRequest, Workspace};

/// NVFlare's start script or client, if one runs on the kit. Its files may name an id that has been used again.
pub(crate) fn nvflare_on(kit: &Path) -> Option<u32> {
    [
        ("daemon_pid.fl", "sub_start.sh"),
        ("pid.fl", "nvflare.private"),
    ]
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
