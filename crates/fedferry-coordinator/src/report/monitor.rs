//! `--monitor` on a coordinator. No route changes anything.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;

use fedferry_job::support::http::{Access, Monitor, Request, Response};
use hyper::{Method, StatusCode};
use serde_json::json;

use super::live::{self, History};
use super::prometheus;
use crate::job::inbox::Inbox;
use crate::job::snapshot::Snapshot;

/// Answers for as long as it is polled. The job's output is in `folder`.
pub(super) async fn serve(monitor: Option<Monitor>, inbox: &Inbox, folder: PathBuf) -> Infallible {
    let Some(monitor) = monitor else {
        return std::future::pending().await;
    };
    let history = History::start(folder);
    monitor
        .serve(|request| answer(request, inbox, &history))
        .await
}

pub(super) fn as_json(snapshot: &Snapshot) -> serde_json::Value {
    let mut json = json!(snapshot);
    json["ok"] = true.into();
    json
}

async fn answer(request: Request, inbox: &Inbox, history: &History) -> Response {
    // A browser asks for it without the page's token, and it says nothing of the job.
    if request.path == live::SCRIPT_PATH {
        return Response::ok("text/javascript; charset=utf-8", live::SCRIPT.into());
    }
    match request.access {
        Access::Denied => return Response::denied(),
        Access::Loopback(bound) if !request.host.is_some_and(|host| is_served(&host, bound)) => {
            let remedy = format!(
                "open this page by its address, http://{bound}/, and give a tunnel to it the same port"
            );
            return Response::plain(StatusCode::FORBIDDEN, &remedy);
        }
        Access::Loopback(_) | Access::Token => {}
    }
    if ![Method::GET, Method::HEAD].contains(&request.method) {
        return Response::plain(StatusCode::METHOD_NOT_ALLOWED, "this page can only be read");
    }
    let Some(snapshot) = inbox.snapshot().await else {
        return Response::plain(StatusCode::SERVICE_UNAVAILABLE, "the job has ended");
    };
    match request.path.as_str() {
        "/" => Response::ok(
            "text/html; charset=utf-8",
            live::page(&snapshot, history.latest().await),
        ),
        "/status.json" => Response::ok("application/json", as_json(&snapshot).to_string()),
        "/metrics" => Response::metrics(&prometheus::registry(&snapshot)),
        _ => Response::plain(
            StatusCode::NOT_FOUND,
            "there are only /, /status.json and /metrics",
        ),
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
        assert!(
            ["127.0.0.1:81", "LocalHost:81"]
                .into_iter()
                .all(on_loopback)
        );
        assert!(
            ![
                "127.0.0.1",
                "localhost:82",
                "localhost.example.org:81",
                "example.org:81",
                ""
            ]
            .into_iter()
            .any(on_loopback)
        );
        assert!(is_served("localhost", "127.0.0.1:80".parse().unwrap()));
    }
}
