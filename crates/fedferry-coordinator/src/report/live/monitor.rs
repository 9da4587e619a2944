//! `--monitor` on a coordinator: the page of a job, and its snapshot as JSON and for Prometheus. No route changes anything.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fedferry_job::support::http::{Access, Monitor, Request, Response};
use hyper::{Method, StatusCode};
use tokio::time::sleep;

use super::job::Shown;
use super::page::{self, SCRIPT, SCRIPT_PATH};
use super::{metrics, update};

const HTML: &str = "text/html; charset=utf-8";
/// A browser slows the timers of a hidden page, which would then miss the job's end. So that asks us to wait.
const PAUSE: Duration = Duration::from_secs(1);

/// Answers for as long as it is polled.
pub(super) async fn serve(
    monitor: Option<Monitor>,
    job: &impl Shown,
    was_asked: &AtomicBool,
) -> Infallible {
    let Some(monitor) = monitor else {
        return std::future::pending().await;
    };
    monitor
        .serve(|request| answer(request, job, was_asked))
        .await
}

async fn answer(request: Request, job: &impl Shown, was_asked: &AtomicBool) -> Response {
    // A browser asks for it without the page's token, and it says nothing of the job.
    if request.path == SCRIPT_PATH {
        return Response::ok("text/javascript; charset=utf-8", SCRIPT.into());
    }
    if let Some(refusal) = refusal(&request) {
        return refusal;
    }
    was_asked.store(true, Ordering::Relaxed);
    if request.parameter("wait").is_some() {
        sleep(PAUSE).await;
    }
    let Some(snapshot) = job.snapshot().await else {
        return Response::plain(
            StatusCode::SERVICE_UNAVAILABLE,
            "the job's server does not answer",
        );
    };
    match request.path.as_str() {
        "/" => Response::ok(HTML, page::whole(&snapshot, job.history().await)),
        "/update" => {
            let sections = page::sections(&snapshot, job.history().await);
            let reader = update::Reader {
                has: request.parameter("has").unwrap_or_default(),
                turn: request
                    .parameter("turn")
                    .and_then(|it| it.parse().ok())
                    .unwrap_or(0),
                takes_all: snapshot.phase.is_end(),
            };
            Response::ok(HTML, update::for_reader(&sections.into_string(), &reader))
        }
        "/status.json" => {
            let mut json = snapshot.to_json();
            json["ok"] = true.into();
            Response::ok("application/json", json.to_string())
        }
        "/metrics" => Response::metrics(&metrics::registry(&snapshot)),
        _ => Response::plain(
            StatusCode::NOT_FOUND,
            "there are only /, /status.json and /metrics",
        ),
    }
}

fn refusal(request: &Request) -> Option<Response> {
    match request.access {
        Access::Denied => Some(Response::denied()),
        Access::Loopback(bound)
            if !request
                .host
                .as_ref()
                .is_some_and(|host| is_served(host, bound)) =>
        {
            let remedy = format!(
                "open this page by its address, http://{bound}/, and give a tunnel to it the same port"
            );
            Some(Response::plain(StatusCode::FORBIDDEN, &remedy))
        }
        _ if [Method::GET, Method::HEAD].contains(&request.method) => None,
        _ => Some(Response::plain(
            StatusCode::METHOD_NOT_ALLOWED,
            "this page can only be read",
        )),
    }
}

/// Any web page can point a name of its own at our address, and would then be let read our answers. So without a token
/// no name counts but `localhost`.
fn is_served(host: &str, bound: SocketAddr) -> bool {
    let names = [bound.to_string(), format!("localhost:{}", bound.port())];
    let host = host.to_lowercase();
    names.contains(&host) || names.contains(&format!("{host}:80"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_address_that_is_served_counts_as_the_host() {
        let on_loopback = |host| is_served(host, "127.0.0.1:81".parse().unwrap());
        for host in ["127.0.0.1:81", "LocalHost:81"] {
            assert!(on_loopback(host), "{host}");
        }
        for host in [
            "127.0.0.1",
            "localhost:82",
            "localhost.example.org:81",
            "example.org:81",
            "",
        ] {
            assert!(!on_loopback(host), "{host}");
        }
        assert!(is_served("localhost", "127.0.0.1:80".parse().unwrap()));
    }
}
