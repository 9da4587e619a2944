//! Dialing out through an HTTP proxy.

use std::{env, fmt, io};

use http::Uri;
use hyper_util::client::proxy::matcher::Matcher;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{Error, Scheme, Url};

const MAX_ANSWER: u64 = 64 << 10;
/// Environment variables, in the order in which they count.
const ADDRESS: [&str; 2] = ["https_proxy", "HTTPS_PROXY"];
const EXCEPTIONS: [&str; 2] = ["no_proxy", "NO_PROXY"];
const GRPC_ADDRESS: [&str; 3] = ["grpc_proxy", "https_proxy", "http_proxy"];
const GRPC_EXCEPTIONS: [&str; 2] = ["no_grpc_proxy", "no_proxy"];

/// An HTTP proxy that tunnels links with `CONNECT`, whatever their scheme.
pub struct Proxy {
    address: Url,
    authorization: Option<String>,
    matcher: Box<Matcher>,
    /// As they were listed. The matcher knows neither ports nor that `*` covers addresses too.
    exceptions: Vec<String>,
    /// Tried if the way that [`serves`](Self::serves) gives has failed.
    nvflare_way: Option<DialRoute>,
}

/// How a link reaches its listener.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum DialRoute {
    Direct,
    Proxied,
}

/// The first of these environment variables that is not empty, and its value.
fn first_set<'a>(names: &[&'a str]) -> Option<(&'a str, String)> {
    names.iter().find_map(|name| {
        let value = env::var(name)
            .ok()
            .filter(|value| !value.trim().is_empty())?;
        Some((*name, value))
    })
}

/// Those that name the proxy for `url`, and those that list its exceptions.
fn variables_for(url: &Url) -> (Vec<&'static str>, Vec<&'static str>) {
    if url.scheme != Scheme::Grpc {
        return (ADDRESS.into(), EXCEPTIONS.into());
    }
    (
        [&GRPC_ADDRESS[..], &ADDRESS].concat(),
        [GRPC_EXCEPTIONS, EXCEPTIONS].concat(),
    )
}

impl Proxy {
    /// The proxy at `http://[USER:PASSWORD@]HOST:PORT`, for all hosts but the `exceptions`, which are listed as in
    /// `NO_PROXY`. A proxy on another machine is never used for loopback addresses.
    pub fn new(address: &str, exceptions: &str) -> Result<Self, Error> {
        // The address is not quoted, since it may hold a password.
        let invalid = || {
            Error::Invalid(
                "a proxy's address must be http://HOST:PORT or http://USER:PASSWORD@HOST:PORT"
                    .into(),
            )
        };
        let matcher = |exceptions: &str| {
            Matcher::builder()
                .https(address.trim())
                .no(exceptions)
                .build()
        };
        let found = matcher("")
            .intercept(&Uri::from_static("https://any"))
            .ok_or_else(invalid)?;
        let host = found
            .uri()
            .host()
            .filter(|_| found.uri().scheme_str() == Some("http"))
            .ok_or_else(invalid)?;
        let port = match found
            .uri()
            .authority()
            .map(|authority| &authority.as_str()[host.len()..])
        {
            Some("") | None => ":80",
            Some(port) => port,
        };
        Ok(Self {
            address: Url::new(Scheme::Http, &format!("{host}{port}")).map_err(|_| invalid())?,
            authorization: found
                .basic_auth()
                .and_then(|value| value.to_str().ok())
                .map(String::from),
            matcher: Box::new(matcher(exceptions)),
            exceptions: exceptions
                .split(',')
                .map(|host| host.trim().to_lowercase())
                .collect(),
            nvflare_way: None,
        })
    }

    /// The proxy that `HTTPS_PROXY` and `NO_PROXY` describe, if there is one. Lower case wins over upper.
    pub fn from_env() -> Result<Option<Self>, Error> {
        Self::from_variables(&ADDRESS, &EXCEPTIONS)
    }

    /// As [`from_env`](Self::from_env), for links to `url` that must work wherever NVFlare's do.
    ///
    /// For `grpc`, gRPC's own variables come first. NVFlare dials its other schemes directly. Where NVFlare would go
    /// another way than the variables say, that way is tried second. But a proxy that can be reached is never passed by.
    pub fn from_env_for(url: &Url) -> Result<Option<Self>, Error> {
        let is_proxied = url.scheme == Scheme::Grpc
            && Self::from_variables(&GRPC_ADDRESS, &GRPC_EXCEPTIONS)?
                .is_some_and(|proxy| proxy.serves(url));
        let nvflare_way = if is_proxied {
            DialRoute::Proxied
        } else {
            DialRoute::Direct
        };
        let (address, exceptions) = variables_for(url);
        Ok(
            Self::from_variables(&address, &exceptions)?.map(|proxy| Self {
                nvflare_way: Some(nvflare_way),
                ..proxy
            }),
        )
    }

    /// The proxy that [`from_env_for`](Self::from_env_for) finds, as the only way to `url`. It is `None` if the variables
    /// name none or make an exception of `url`, and an error if they name one that cannot be used.
    pub fn required_by_env(url: &Url) -> Result<Option<Self>, Error> {
        let (address, exceptions) = variables_for(url);
        match Self::from_variables(&address, &exceptions) {
            Ok(proxy) => Ok(proxy.filter(|proxy| proxy.serves(url))),
            Err(unusable) => {
                let (_, exceptions) = first_set(&exceptions).unwrap_or_default();
                // Any other proxy would have the same exceptions.
                let is_needed = Self::new("proxy.invalid", &exceptions)?.serves(url);
                if is_needed { Err(unusable) } else { Ok(None) }
            }
        }
    }

    fn from_variables(address: &[&str], exceptions: &[&str]) -> Result<Option<Self>, Error> {
        let Some((name, address)) = first_set(address) else {
            return Ok(None);
        };
        let (_, exceptions) = first_set(exceptions).unwrap_or_default();
        let proxy = Self::new(&address, &exceptions);
        proxy.map(Some).map_err(|error| {
            Error::Invalid(format!(
                "cannot use {name}: {error}; mend that, or list the server in NO_PROXY"
            ))
        })
    }

    /// The way to `url`, and any that is to be tried if that fails.
    pub(crate) fn ways(&self, url: &Url) -> (DialRoute, Option<DialRoute>) {
        let first = if self.serves(url) {
            DialRoute::Proxied
        } else {
            DialRoute::Direct
        };
        (first, self.nvflare_way.filter(|way| *way != first))
    }

    pub(crate) fn address(&self) -> &Url {
        &self.address
    }

    /// Whether links to `url` go through it.
    pub fn serves(&self, url: &Url) -> bool {
        let is_matched = |uri: Uri| self.matcher.intercept(&uri).is_some();
        let is_exception = |host: &String| host == "*" || host.eq_ignore_ascii_case(&url.target());
        (self.address.is_loopback() || !url.is_loopback())
            && !self.exceptions.iter().any(is_exception)
            && format!("https://{}", url.target())
                .parse()
                .is_ok_and(is_matched)
    }

    /// Has the proxy at the other end of `socket` connect it to `url`.
    pub(crate) async fn tunnel(
        &self,
        socket: &mut (impl AsyncBufRead + AsyncWrite + Unpin),
        url: &Url,
    ) -> io::Result<()> {
        let target = url.target();
        let login = self.authorization.as_ref().map_or(String::new(), |login| {
            format!("Proxy-Authorization: {login}\r\n")
        });
        socket
            .write_all(
                format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n").as_bytes(),
            )
            .await?;
        let (mut limited, mut answer) = (socket.take(MAX_ANSWER), Vec::new());
        while !answer.ends_with(b"\n\r\n") && !answer.ends_with(b"\n\n") {
            if limited.read_until(b'\n', &mut answer).await? == 0 {
                return Err(io::Error::other("it does not answer as an HTTP proxy"));
            }
        }
        let answer = String::from_utf8_lossy(&answer);
        let status = answer
            .lines()
            .next()
            .and_then(|line| line.split_once(' '))
            .map_or("", |(_, status)| status);
        match status {
            _ if status.starts_with('2') => Ok(()),
            _ if status.starts_with("407") => Err(io::Error::other(
                "it wants a valid USER:PASSWORD@ in its address",
            )),
            _ => Err(io::Error::other(format!(
                "it answered {status:?}; have {target} allowed, or list it in NO_PROXY"
            ))),
        }
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Proxy")
            .field(&self.address.target())
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exceptions_and_loopback_go_direct() {
        let serves = |proxy: &Proxy, host: &str| {
            proxy.serves(&format!("tcp://{host}:8002").parse().unwrap())
        };
        let proxy = Proxy::new("proxy.example:3128", "lab.example, 10.0.0.0/8").unwrap();
        assert!(
            ["fl.example", "mylab.example", "11.0.0.1", "[2001:db8::1]"]
                .iter()
                .all(|host| serves(&proxy, host))
        );
        assert!(
            ![
                "lab.example",
                "fl.lab.example",
                "10.1.2.3",
                "localhost",
                "[::1]"
            ]
            .iter()
            .any(|host| serves(&proxy, host))
        );
        assert!(serves(
            &Proxy::new("http://127.0.0.1:3128/", "").unwrap(),
            "localhost"
        ));
        for (exceptions, host) in [
            ("*", "fl.example"),
            ("*", "11.0.0.1"),
            ("a, fl.example:8002", "fl.example"),
        ] {
            assert!(!serves(
                &Proxy::new("proxy.example", exceptions).unwrap(),
                host
            ));
        }
    }

    #[test]
    fn a_wrong_address_is_refused_without_its_password() {
        for address in [
            "socks5://ann:secret@proxy:1080",
            "https://ann:secret@proxy",
            "http://ann:secret@proxy:99999",
            "a b",
        ] {
            let message = Proxy::new(address, "").unwrap_err().to_string();
            assert!(
                message.contains("http://HOST:PORT") && !message.contains("secret"),
                "{message}"
            );
        }
    }
}
