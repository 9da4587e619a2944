//! The small read-only web server behind `--monitor`.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hyper::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HOST, HeaderValue, X_CONTENT_TYPE_OPTIONS,
};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus_client::encoding::text::encode;
use prometheus_client::registry::Registry;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

const MAX_CONNECTIONS: usize = 16;
const ANSWER_WITHIN: Duration = Duration::from_secs(5);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const ONLY_OURS: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'";

pub(crate) struct Request {
    pub(crate) method: Method,
    pub(crate) path: String,
    pub(crate) host: Option<String>,
    /// The address that the client has reached.
    pub(crate) served_at: Option<SocketAddr>,
}

pub(crate) struct Reply {
    status: StatusCode,
    kind: &'static str,
    body: String,
}

impl Reply {
    pub(crate) fn ok(kind: &'static str, body: String) -> Self {
        Self {
            status: StatusCode::OK,
            kind,
            body,
        }
    }

    pub(crate) fn plain(status: StatusCode, line: &str) -> Self {
        Self {
            status,
            kind: "text/plain",
            body: format!("{line}\n"),
        }
    }

    pub(crate) fn metrics(registry: &Registry) -> Self {
        let mut text = String::new();
        _ = encode(&mut text, registry); // writing to a string cannot fail
        Self::ok(OPEN_METRICS, text)
    }

    fn into_response(self) -> Response<String> {
        let mut response = Response::new(self.body);
        *response.status_mut() = self.status;
        for (name, value) in [
            (CONTENT_TYPE, self.kind),
            (CACHE_CONTROL, "no-store"),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (CONTENT_SECURITY_POLICY, ONLY_OURS),
        ] {
            response
                .headers_mut()
                .insert(name, HeaderValue::from_static(value));
        }
        response
    }
}

/// Listens if there is an address, and logs that `what` is served there.
pub(crate) async fn listen(address: Option<SocketAddr>, what: &str) -> Result<Option<TcpListener>> {
    let Some(address) = address else {
        return Ok(None);
    };
    let listener = TcpListener::bind(address).await;
    let listener = listener
        .with_context(|| format!("cannot serve metrics on {address}; choose another --monitor"))?;
    let bound = listener.local_addr()?;
    tracing::info!("serving {what} on http://{bound}");
    Ok(Some(listener))
}

/// Answers for as long as it is polled.
pub(crate) async fn serve<F: Future<Output = Reply>>(
    listener: Option<TcpListener>,
    answer: impl Fn(Request) -> F,
) -> Infallible {
    let Some(listener) = listener else {
        return std::future::pending().await;
    };
    let mut conversations = FuturesUnordered::new();
    loop {
        tokio::select! {
            Some(()) = conversations.next() => {}
            accepted = listener.accept(), if conversations.len() < MAX_CONNECTIONS => match accepted {
                Ok((socket, _)) => conversations.push(converse(socket, &answer)),
                Err(_) => sleep(Duration::from_secs(1)).await, // out of descriptors, most likely
            },
        }
    }
}

async fn converse<F: Future<Output = Reply>>(socket: TcpStream, answer: &impl Fn(Request) -> F) {
    let served_at = socket.local_addr().ok();
    let service = service_fn(|request: hyper::Request<_>| {
        let host = request
            .headers()
            .get(HOST)
            .and_then(|host| host.to_str().ok());
        let reply = answer(Request {
            method: request.method().clone(),
            path: request.uri().path().into(),
            host: host.map(String::from),
            served_at,
        });
        async move { Ok::<_, Infallible>(reply.await.into_response()) }
    });
    let conversation = http1::Builder::new()
        .keep_alive(false)
        .serve_connection(TokioIo::new(socket), service);
    _ = timeout(ANSWER_WITHIN, conversation).await; // a client that stalls or hangs up harms only itself
}
