//! Private sockets, and the status that a running process gives on one.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use fedferry_pipe::{Error, Message, Pipe, UnixListener, UnixPipe};
use serde_json::Value as Json;

/// A pipe's listener that async code can wait on.
pub struct Listener(tokio::net::UnixListener);

impl Listener {
    pub fn bind(path: &Path) -> Result<Self> {
        let socket = std::os::unix::net::UnixListener::from(UnixListener::bind(path)?);
        socket.set_nonblocking(true)?;
        Ok(Self(socket.try_into()?))
    }

    /// Cancel-safe.
    pub async fn accept(&self) -> io::Result<UnixPipe> {
        UnixPipe::over(self.0.accept().await?.0.into_std()?)
    }

    /// Tells each caller what `describe` gives, for as long as it is polled.
    pub async fn serve_status<F: Future<Output = Json>>(
        self,
        describe: impl Fn() -> F,
    ) -> Infallible {
        loop {
            match self.accept().await {
                Ok(pipe) => {
                    let status = Message::new("status", describe().await.to_string());
                    tokio::task::spawn_blocking(move || pipe.send(status));
                }
                Err(error) => {
                    tracing::warn!("cannot answer a status request: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }
}

/// `None` if nothing is running behind the socket.
pub fn ask_status(socket: &Path) -> Result<Option<Json>> {
    let pipe = match UnixPipe::connect(socket) {
        Err(Error::Open { cause, .. }) if cause.kind() != ErrorKind::PermissionDenied => {
            return Ok(None);
        }
        other => other.context("only the user who runs it can ask for its status")?,
    };
    let status = pipe
        .receive(Duration::from_secs(10))
        .context("it does not answer")?;
    Ok(Some(serde_json::from_str(
        status.data.as_str().unwrap_or_default(),
    )?))
}
