//! `--monitor`: Prometheus metrics and a health route. No label holds anyone's text, and no route changes anything.

use std::convert::Infallible;
use std::time::UNIX_EPOCH;

use anyhow::Result;
use fedferry_job::support::http::{Access, Monitor, Request, Response};
use fedferry_resource::{GPU, Share};
use hyper::StatusCode;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use super::Observer;
use crate::site::Site;

pub(crate) async fn listen(site: &Site) -> Result<Option<Monitor>> {
    let mut monitor = Monitor::listen(site.options.monitor, "/metrics and /health").await?;
    if let Some(monitor) = &mut monitor {
        monitor.keep_token_in(&site.workspace.state(), "/metrics")?;
    }
    Ok(monitor)
}

/// Answers for as long as it is polled.
pub(crate) async fn serve(observer: &Observer<'_>, monitor: Option<Monitor>) -> Infallible {
    let Some(monitor) = monitor else {
        return std::future::pending().await;
    };
    monitor
        .serve(|request| std::future::ready(answer(observer, &request)))
        .await
}

fn answer(observer: &Observer<'_>, request: &Request) -> Response {
    match request.path.as_str() {
        "/metrics" if request.access == Access::Denied => Response::denied(),
        "/metrics" => Response::metrics(&metrics(observer)),
        "/health" if observer.site.server.is_connected() => {
            Response::plain(StatusCode::OK, "connected")
        }
        "/health" => Response::plain(StatusCode::SERVICE_UNAVAILABLE, "waiting for the server"),
        _ => Response::plain(StatusCode::NOT_FOUND, "there are only /metrics and /health"),
    }
}

fn metrics(observer: &Observer<'_>) -> Registry {
    let site = observer.site;
    let mut registry = Registry::with_prefix("fedferry");
    let report = site.resources.report();
    let streams = site.cell.stream_stats();
    let reserved = report
        .leases
        .iter()
        .filter(|lease| lease.expires_in.is_some())
        .count();
    let has_room = |share: &&Share| share.kind == GPU && share.bytes != Some(0);
    let expires = site.kit.identity.certificate().expires;
    let expiry = expires.duration_since(UNIX_EPOCH).unwrap_or_default();
    for (name, help, value) in [
        (
            "connected",
            "Whether the site is linked to its server and registered",
            site.server.is_connected().into(),
        ),
        (
            "jobs",
            "Jobs that run, or whose end the server has yet to hear of",
            observer.jobs.list().len() as u64,
        ),
        (
            "leases_reserved",
            "Leases that wait for their job to start",
            reserved as u64,
        ),
        (
            "leases_allocated",
            "Leases of running jobs",
            (report.leases.len() - reserved) as u64,
        ),
        (
            "gpus_free",
            "GPUs that are free, wholly or in part",
            report.free.iter().filter(has_room).count() as u64,
        ),
        (
            "certificate_expiry_timestamp_seconds",
            "When the site's certificate expires",
            expiry.as_secs(),
        ),
    ] {
        registry.register(name, help, ConstGauge::new(value));
    }
    let bytes = |kind| {
        streams
            .iter()
            .filter(|(name, _)| name.starts_with(kind))
            .map(|(_, it)| it.bytes)
            .sum()
    };
    for (name, help, value) in [
        (
            "jobs_done",
            "Jobs that have ended well",
            site.counters.jobs_done.get(),
        ),
        (
            "jobs_failed",
            "Jobs that have failed or were aborted",
            site.counters.jobs_failed.get(),
        ),
        (
            "tasks",
            "Tasks that native jobs have answered",
            site.counters.tasks.get(),
        ),
        (
            "metrics_lost",
            "Metrics of native jobs that did not reach the server",
            site.counters.metrics_lost.get(),
        ),
        (
            "sent_bytes",
            "Bytes of the ended streams that native jobs sent",
            bytes("sent:"),
        ),
        (
            "received_bytes",
            "Bytes of the ended streams that native jobs received",
            bytes("received:"),
        ),
    ] {
        registry.register(name, help, ConstCounter::new(value));
    }
    registry
}
