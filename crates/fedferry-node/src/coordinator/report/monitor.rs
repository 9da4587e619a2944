//! `--monitor` on a coordinator. No route changes anything.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;

use hyper::{Method, StatusCode};
use serde_json::json;
use tokio::net::TcpListener;

use super::live::{self, History};
use super::prometheus;
use crate::coordinator::inbox::Inbox;
use crate::coordinator::snapshot::Snapshot;
use crate::support::http::{self, Reply, Request};

/// Answers for as long as it is polled. The job's output is in `folder`.
pub(super) async fn serve(
    listener: Option<TcpListener>,
    inbox: &Inbox,
    folder: PathBuf,
) -> Infallible {
    let Some(bound) = listener
        .as_ref()
        .and_then(|listener| listener.local_addr().ok())
    else {
        return std::future::pending().await;
    };
    let history = History::start(folder);
    http::serve(listener, |request| answer(request, bound, inbox, &history)).await
}

pub(super) fn as_json(snapshot: &Snapshot) -> serde_json::Value {
    let mut json = json!(snapshot);
    json["ok"] = true.into();
    json
}

async fn answer(request: Request, bound: SocketAddr, inbox: &Inbox, history: &History) -> Reply {
    let reached = request.served_at.unwrap_or(bound);
    if !request
        .host
        .is_some_and(|host| is_served(&host, bound, reached))
    {
        let remedy = format!(
            "open this page by its address, http://{reached}/, and give a tunnel to it the same port"
        );
        return Reply::plain(StatusCode::FORBIDDEN, &remedy);
    }
    if ![Method::GET, Method::HEAD].contains(&request.method) {
        return Reply::plain(StatusCode::METHOD_NOT_ALLOWED, "this page can only be read");
    }
    let Some(snapshot) = inbox.snapshot().await else {
        return Reply::plain(StatusCode::SERVICE_UNAVAILABLE, "the job has ended");
    };
    match request.path.as_str() {
        "/" => Reply::ok(
            "text/html; charset=utf-8",
            live::page(&snapshot, history.latest().await),
        ),
        live::SCRIPT_PATH => Reply::ok("text/javascript; charset=utf-8", live::SCRIPT.into()),
        "/status.json" => Reply::ok("application/json", as_json(&snapshot).to_string()),
        "/metrics" => Reply::metrics(&prometheus::registry(&snapshot)),
        _ => Reply::plain(
            StatusCode::NOT_FOUND,
            "there are only /, /status.json and /metrics",
        ),
    }
}

/// Any web page can point a name of its own at our address, and would then be let read our answers. So no name counts
/// but `localhost`.
fn is_served(host: &str, bound: SocketAddr, reached: SocketAddr) -> bool {
    let reached = SocketAddr::new(reached.ip().to_canonical(), reached.port());
    let mut names = vec![bound.to_string(), reached.to_string()];
    if reached.ip().is_loopback() {
        names.push(format!("localhost:{}", reached.port()));
    }
    let host = host.to_lowercase();
    names.contains(&host) || names.contains(&format!("{host}:80"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_address_that_is_served_counts_as_the_host() {
        let served = |host, bound: &str, reached: &str| {
            is_served(host, bound.parse().unwrap(), reached.parse().unwrap())
        };
        let on_loopback = |host| served(host, "127.0.0.1:81", "127.0.0.1:81");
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
        assert!(served("192.0.2.1", "[::]:80", "[::ffff:192.0.2.1]:80"));
        assert!(!served("localhost:81", "0.0.0.0:81", "192.0.2.1:81"));
    }
}
