//! What an operator sees of a site: status, doctor and monitor. None of it changes anything. The site says its status on a
//! private socket under the kit.

mod doctor;
pub(crate) mod handover;
mod monitor;

use std::convert::Infallible;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fedferry_job::support::socket::{self, Listener};
use fedferry_resource::Lease;
use serde_json::{Value as Json, json};

use crate::admin::gate::Gate;
use crate::jobs::{JobTable, RunningJob};
use crate::site::{Site, describe_shares};
use crate::store::studies::Studies;
use crate::store::workspace::Workspace;

pub use doctor::examine;
pub(crate) use monitor::{listen as listen_for_monitor, serve as serve_monitor};

/// What status and monitor read.
pub(crate) struct Observer<'a> {
    pub(crate) site: &'a Site,
    pub(crate) jobs: &'a JobTable,
    pub(crate) gate: &'a Gate,
}

fn socket(workspace: &Workspace) -> PathBuf {
    workspace.scratch().join("status.sock")
}

pub(crate) fn listen_for_status(workspace: &Workspace) -> Result<Listener> {
    Listener::bind(&socket(workspace))
}

pub(crate) async fn serve_status(observer: &Observer<'_>, listener: Listener) -> Infallible {
    listener
        .serve_status(|| std::future::ready(describe(observer)))
        .await
}

/// What the site is waiting for, as the end of a sentence.
fn waiting(observer: &Observer<'_>, leases: &[Lease]) -> Option<String> {
    let site = observer.site;
    if !site.server.is_connected() {
        let cause = site.cell.dial_failure().map(|it| it.to_string());
        let cause = cause.or(site.server.refusal());
        return Some(cause.map_or("its server".into(), |cause| format!("its server: {cause}")));
    }
    let jobs = observer.jobs.list();
    if !jobs.is_empty() {
        let waits: Vec<_> = jobs.iter().filter_map(|job| job.waiting()).collect();
        return (!waits.is_empty()).then(|| waits.join("; and for "));
    }
    Some(match leases.first() {
        Some(lease) => format!(
            "the server to start the job {}, for which it holds resources",
            lease.job
        ),
        None if observer.gate.is_waiting() => {
            "its operator's approval of an app; see `fedferry review`".into()
        }
        None => "the server to send a job".into(),
    })
}

fn describe(observer: &Observer<'_>) -> Json {
    let site = observer.site;
    let lease = |lease: &Lease| {
        let state = if lease.expires_in.is_some() {
            "reserved"
        } else {
            "allocated"
        };
        let seconds = lease.expires_in.map(|left| left.as_secs());
        json!({"job": lease.job, "state": state, "resources": describe_shares(&lease.shares), "expires_in_seconds": seconds})
    };
    let job = |job: &RunningJob| {
        let progress = *job.progress.lock();
        json!({"id": job.id, "name": job.name, "state": progress.stage, "round": progress.round, "transfer": progress.transfer, "waiting": job.waiting(), "queued": *job.queued.borrow(), "way": job.way(), "why": job.why})
    };
    let report = site.resources.report();
    json!({
        "ok": true,
        "version": env!("CARGO_PKG_VERSION"),
        "site": site.kit.name,
        "server": site.kit.server_url.to_string(),
        "connected": site.server.is_connected(),
        "waiting": waiting(observer, &report.leases),
        "jobs": observer.jobs.list().iter().map(|each| job(each)).collect::<Json>(),
        "ended": observer.jobs.ended(),
        "leases": report.leases.iter().map(lease).collect::<Json>(),
        "free": describe_shares(&report.free),
        "kept": Studies::of_kit(&site.kit.folder).list(),
    })
}

/// Asks the site that runs on the kit in `folder`, if there is one.
pub fn ask_status(folder: &Path) -> Result<Option<Json>> {
    socket::ask_status(&socket(&Workspace::new(folder)))
        .with_context(|| format!("cannot ask the site on {}", folder.display()))
}
