//! The small read-only web server behind `--monitor`.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hyper::header::{
    AUTHORIZATION, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HOST, HeaderValue,
    X_CONTENT_TYPE_OPTIONS,
};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus_client::encoding::text::encode;
use prometheus_client::registry::Registry;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

use super::files;

const TOKEN_FILE: &str = "monitor-token";
const LEAST_TOKEN: usize = 32;
const MAX_CONNECTIONS: usize = 16;
const ANSWER_WITHIN: Duration = Duration::from_secs(5);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const ONLY_OURS: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'";

pub struct Request {
    pub method: Method,
    pub path: String,
    pub query: String,
    pub host: Option<String>,
    pub access: Access,
}

impl Request {
    /// The value of one name in its query, as it was sent.
    pub fn parameter(&self, name: &str) -> Option<&str> {
        let mut pairs = self
            .query
            .split('&')
            .filter_map(|pair| pair.split_once('='));
        pairs.find(|pair| pair.0 == name).map(|pair| pair.1)
    }
}

/// What lets a request in.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// The server listens only on loopback, at this address.
    Loopback(SocketAddr),
    Token,
    Denied,
}

pub struct Response(hyper::Response<String>);

impl Response {
    pub fn ok(kind: &'static str, body: String) -> Self {
        let mut response = hyper::Response::new(body);
        for (name, value) in [
            (CONTENT_TYPE, kind),
            (CACHE_CONTROL, "no-store"),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (CONTENT_SECURITY_POLICY, ONLY_OURS),
        ] {
            response
                .headers_mut()
                .insert(name, HeaderValue::from_static(value));
        }
        Self(response)
    }

    pub fn plain(status: StatusCode, line: &str) -> Self {
        let mut response = Self::ok("text/plain", format!("{line}\n"));
        *response.0.status_mut() = status;
        response
    }

    pub fn denied() -> Self {
        Self::plain(
            StatusCode::UNAUTHORIZED,
            "this needs the token from the URL that fedferry has printed, as ?token=TOKEN or as a bearer token",
        )
    }

    pub fn metrics(registry: &Registry) -> Self {
        let mut text = String::new();
        _ = encode(&mut text, registry); // writing to a string cannot fail
        Self::ok(OPEN_METRICS, text)
    }
}

pub struct Monitor {
    listener: TcpListener,
    bound: SocketAddr,
    /// What it serves, for the log.
    what: &'static str,
    /// Its hash, which compares in constant time. Beyond loopback, nobody is let in without one.
    token: Option<blake3::Hash>,
}

impl Monitor {
    /// Listens if there is an address.
    pub async fn listen(address: Option<SocketAddr>, what: &'static str) -> Result<Option<Self>> {
        let Some(address) = address else {
            return Ok(None);
        };
        let listener = TcpListener::bind(address).await;
        let listener = listener.with_context(|| {
            format!("cannot serve metrics on {address}; choose another --monitor")
        })?;
        let monitor = Self {
            bound: listener.local_addr()?,
            listener,
            what,
            token: None,
        };
        if monitor.is_on_loopback() {
            tracing::info!("serving {what} on http://{}", monitor.bound);
        }
        Ok(Some(monitor))
    }

    fn is_on_loopback(&self) -> bool {
        self.bound.ip().to_canonical().is_loopback()
    }

    /// Beyond loopback, takes the token that is in `folder` or makes one there, and logs the URL of `path` with it.
    pub fn keep_token_in(&mut self, folder: &Path, path: &str) -> Result<()> {
        if self.is_on_loopback() {
            return Ok(());
        }
        let file = folder.join(TOKEN_FILE);
        if !files::is_there(&file)? {
            files::create_durable_folder(folder)?;
            let token = uuid::Uuid::new_v4().simple();
            files::write_durably(&file, format!("{token}\n").as_bytes())?;
        }
        let text = files::read_text(&file)?;
        let token = text.trim();
        ensure!(
            token.len() >= LEAST_TOKEN && token.chars().all(|char| char.is_ascii_alphanumeric()),
            "{} must hold {LEAST_TOKEN} or more letters and digits; remove it to get a new token",
            file.display()
        );
        tracing::info!(
            "serving {} on http://{}{path}?token={token}",
            self.what,
            self.bound
        );
        self.token = Some(blake3::hash(token.as_bytes()));
        Ok(())
    }

    /// Answers for as long as it is polled.
    pub async fn serve<F: Future<Output = Response>>(
        &self,
        answer: impl Fn(Request) -> F,
    ) -> Infallible {
        let mut conversations = FuturesUnordered::new();
        loop {
            tokio::select! {
                Some(()) = conversations.next() => {}
                accepted = self.listener.accept(), if conversations.len() < MAX_CONNECTIONS => match accepted {
                    Ok((socket, _)) => conversations.push(self.converse(socket, &answer)),
                    Err(_) => sleep(Duration::from_secs(1)).await, // out of descriptors, most likely
                },
            }
        }
    }

    async fn converse<F: Future<Output = Response>>(
        &self,
        socket: TcpStream,
        answer: &impl Fn(Request) -> F,
    ) {
        let service = service_fn(|request: hyper::Request<_>| {
            let header = |name| request.headers().get(name)?.to_str().ok();
            let reply = answer(Request {
                method: request.method().clone(),
                path: request.uri().path().into(),
                query: request.uri().query().unwrap_or_default().into(),
                host: header(HOST).map(String::from),
                access: self.access(header(AUTHORIZATION), request.uri().query()),
            });
            async move { Ok::<_, Infallible>(reply.await.0) }
        });
        let conversation = http1::Builder::new()
            .keep_alive(false)
            .serve_connection(TokioIo::new(socket), service);
        _ = timeout(ANSWER_WITHIN, conversation).await; // a client that stalls or hangs up harms only itself
    }

    fn access(&self, authorization: Option<&str>, query: Option<&str>) -> Access {
        if self.is_on_loopback() {
            return Access::Loopback(self.bound);
        }
        let borne = authorization
            .and_then(|header| header.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map(|(_, token)| token.trim());
        let pairs = query.unwrap_or_default().split('&');
        let mut shown = pairs
            .filter_map(|pair| pair.strip_prefix("token="))
            .chain(borne);
        if shown.any(|token| self.token == Some(blake3::hash(token.as_bytes()))) {
            Access::Token
        } else {
            Access::Denied
        }
    }
}
