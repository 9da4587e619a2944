//! `--monitor` on a standing server. No label holds anyone's text, and no route changes anything.

use std::convert::Infallible;
use std::sync::atomic::AtomicU64;
use std::time::UNIX_EPOCH;

use fedferry_job::support::http::{Access, Monitor, Request, Response};
use hyper::StatusCode;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use super::disk::Disk;
use super::queue::Queue;
use crate::wire::JobState;

/// Answers for as long as it is polled.
pub(super) async fn serve(monitor: Option<Monitor>, queue: &Queue) -> Infallible {
    let Some(monitor) = monitor else {
        return std::future::pending().await;
    };
    monitor
        .serve(|request| std::future::ready(answer(queue, &request)))
        .await
}

fn answer(queue: &Queue, request: &Request) -> Response {
    match request.path.as_str() {
        "/metrics" if request.access == Access::Denied => Response::denied(),
        "/metrics" => Response::metrics(&metrics(queue)),
        "/health" if Disk::of(&queue.folder).is_some_and(|disk| !disk.has_room_for(0)) => {
            Response::plain(StatusCode::SERVICE_UNAVAILABLE, "the disk is nearly full")
        }
        "/health" => Response::plain(StatusCode::OK, "listening"),
        _ => Response::plain(StatusCode::NOT_FOUND, "there are only /metrics and /health"),
    }
}

fn metrics(queue: &Queue) -> Registry {
    let mut registry = Registry::with_prefix("fedferry");
    let states: Vec<_> = queue.all().iter().map(|job| job.record().state).collect();
    let jobs = Family::<[(&str, String); 1], Gauge<u64, AtomicU64>>::default();
    for state in JobState::ALL {
        let count = states.iter().filter(|it| **it == state).count();
        jobs.get_or_create(&[("state", state.to_string())])
            .set(count as u64);
    }
    registry.register("jobs", "The server's jobs in each state", jobs);

    let expiry = queue
        .server
        .kit
        .identity
        .certificate()
        .expires
        .duration_since(UNIX_EPOCH);
    for (name, help, value) in [
        (
            "sites",
            "Sites that the server knows of",
            Some(queue.sites_now().sites.len() as u64),
        ),
        (
            "sites_connected",
            "Those that are connected",
            Some(queue.server.sites.present().len() as u64),
        ),
        (
            "disk_free_bytes",
            "Room on the disk of the jobs' folder",
            Disk::of(&queue.folder).map(|disk| disk.free),
        ),
        (
            "certificate_expiry_timestamp_seconds",
            "When the server's certificate ends",
            expiry.ok().map(|it| it.as_secs()),
        ),
    ] {
        if let Some(value) = value {
            registry.register(name, help, ConstGauge::new(value));
        }
    }
    registry
}
