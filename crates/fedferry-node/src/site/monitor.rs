//! `--monitor`: Prometheus metrics and a health route. No label holds anyone's text, and no route changes anything.

use std::convert::Infallible;
use std::sync::LazyLock;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use fedferry_resource::{GPU, Share};
use futures_util::{StreamExt, stream};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};

use super::Site;

const MAX_CONNECTIONS: usize = 16;
const ANSWER_WITHIN: Duration = Duration::from_secs(5);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(super) static COUNTS: LazyLock<Counts> = LazyLock::new(Counts::default);

/// Since the process started.
#[derive(Default)]
pub(super) struct Counts {
    jobs_done: Counter,
    jobs_failed: Counter,
    pub(super) tasks: Counter,
    pub(super) metrics_lost: Counter,
}

impl Counts {
    pub(super) fn count_job(&self, is_done: bool) {
        let counter = if is_done { &self.jobs_done } else { &self.jobs_failed };
        counter.inc();
    }
}

pub(super) async fn listen(site: &Site) -> Result<Option<TcpListener>> {
    let Some(address) = site.options.monitor else { return Ok(None) };
    let listener = TcpListener::bind(address).await;
    let listener = listener.with_context(|| format!("cannot serve metrics on {address}; choose another --monitor"))?;
    tracing::info!("serving /metrics and /health on http://{}", listener.local_addr()?);
    Ok(Some(listener))
}

/// Answers for as long as it is polled.
pub(super) async fn serve(site: &Site, listener: Option<TcpListener>) {
    let Some(listener) = listener else { return std::future::pending().await };
    let connections = stream::poll_fn(|context| listener.poll_accept(context).map(Some));
    let converse = |accepted| async move {
        let Ok((socket, _)) = accepted else { return sleep(Duration::from_secs(1)).await }; // out of descriptors
        let service = service_fn(|request| std::future::ready(Ok::<_, Infallible>(answer(site, &request))));
        let conversation = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service);
        _ = timeout(ANSWER_WITHIN, conversation).await;
    };
    connections.for_each_concurrent(MAX_CONNECTIONS, converse).await;
}

fn answer<T>(site: &Site, request: &Request<T>) -> Response<String> {
    let plain = |status, text: &str| (status, "text/plain", format!("{text}\n"));
    let (status, kind, body) = match request.uri().path() {
        "/metrics" => (StatusCode::OK, OPEN_METRICS, metrics(site)),
        "/health" if site.is_connected() => plain(StatusCode::OK, "connected"),
        "/health" => plain(StatusCode::SERVICE_UNAVAILABLE, "waiting for the server"),
        _ => plain(StatusCode::NOT_FOUND, "there are only /metrics and /health"),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

fn metrics(site: &Site) -> String {
    let (mut registry, report, streams) =
        (Registry::with_prefix("fedferry"), site.resources.report(), site.cell.stream_stats());
    let reserved = report.leases.iter().filter(|lease| lease.expires_in.is_some()).count();
    let has_room = |share: &&Share| share.kind == GPU && share.bytes != Some(0);
    let expiry = site.kit.identity.certificate().expires.duration_since(UNIX_EPOCH).unwrap_or_default();
    for (name, help, value) in [
        ("connected", "Whether the site is linked to its server and registered", site.is_connected().into()),
        ("jobs", "Jobs that run, or whose end the server has yet to hear of", site.jobs.list().len() as u64),
        ("leases_reserved", "Leases that wait for their job to start", reserved as u64),
        ("leases_allocated", "Leases of running jobs", (report.leases.len() - reserved) as u64),
        ("gpus_free", "GPUs that are free, wholly or in part", report.free.iter().filter(has_room).count() as u64),
        ("certificate_expiry_timestamp_seconds", "When the site's certificate expires", expiry.as_secs()),
    ] {
        registry.register(name, help, ConstGauge::new(value));
    }
    let bytes = |kind| streams.iter().filter(|(name, _)| name.starts_with(kind)).map(|(_, it)| it.bytes).sum();
    for (name, help, value) in [
        ("jobs_done", "Jobs that have ended well", COUNTS.jobs_done.get()),
        ("jobs_failed", "Jobs that have failed or were aborted", COUNTS.jobs_failed.get()),
        ("tasks", "Tasks that native jobs have answered", COUNTS.tasks.get()),
        ("metrics_lost", "Metrics of native jobs that did not reach the server", COUNTS.metrics_lost.get()),
        ("sent_bytes", "Bytes of the ended streams that native jobs sent", bytes("sent:")),
        ("received_bytes", "Bytes of the ended streams that native jobs received", bytes("received:")),
    ] {
        registry.register(name, help, ConstCounter::new(value));
    }
    let mut text = String::new();
    _ = encode(&mut text, &registry); // writing to a string cannot fail
    text
}
