use std::io;
use std::path::Path;

use anyhow::Result;
use fedferry_pipe::{UnixListener, UnixPipe};

/// A pipe's listener that async code can wait on.
pub(super) struct Listener(tokio::net::UnixListener);

impl Listener {
    pub(super) fn bind(path: &Path) -> Result<Self> {
        let socket = std::os::unix::net::UnixListener::from(UnixListener::bind(path)?);
        socket.set_nonblocking(true)?;
        Ok(Self(socket.try_into()?))
    }

    /// Cancel-safe.
    pub(super) async fn accept(&self) -> io::Result<UnixPipe> {
        UnixPipe::over(self.0.accept().await?.0.into_std()?)
    }
}
