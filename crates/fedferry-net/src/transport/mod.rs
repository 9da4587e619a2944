//! Connections that carry whole frames.

mod tcp;
mod watched;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use fedferry_core::Frame;
use rustls::{ClientConfig, CommonState, ServerConfig};
use rustls_pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, ReadHalf, WriteHalf};
use tokio::net::{TcpStream, lookup_host};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{Certificate, Scheme, Settings, Stage, Url};
use watched::Watched;

/// TLS asks the socket for one record at a time; this buffer saves most of those system calls.
const READ_BUFFER: usize = 128 << 10;

trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// The stage at which making a link failed, and the cause.
pub(crate) type Failed = (Stage, String);

pub(crate) fn during(stage: Stage) -> impl Fn(io::Error) -> Failed {
    move |error| (stage, crate::tls::explain(&error))
}

pub(crate) struct Connection {
    pub(crate) reader: Reader,
    pub(crate) writer: Writer,
    /// From the peer's certificate, if it showed one.
    pub(crate) common_name: Option<String>,
}

impl Connection {
    pub(crate) async fn dial(url: &Url, tls: Option<Arc<ClientConfig>>, settings: &Settings) -> Result<Self, Failed> {
        let addresses: Vec<SocketAddr> = lookup_host(url.target()).await.map_err(during(Stage::Lookup))?.collect();
        let connecting = tokio::time::timeout(settings.idle, TcpStream::connect(&addresses[..]));
        let socket = connecting.await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
        let socket = prepare(socket.map_err(during(Stage::Tcp))?, settings);
        let Some(tls) = tls else { return Ok(Self::over(url.scheme, Box::new(socket), None)) };
        let host = ServerName::try_from(url.host.clone()).map_err(|error| (Stage::Tls, error.to_string()))?;
        let stream = TlsConnector::from(tls).connect(host, socket).await.map_err(during(Stage::Tls))?;
        let name = common_name(stream.get_ref().1);
        Ok(Self::over(url.scheme, Box::new(stream), name))
    }

    pub(crate) async fn accept(
        socket: TcpStream,
        scheme: Scheme,
        tls: Option<Arc<ServerConfig>>,
        settings: &Settings,
    ) -> Result<Self, Failed> {
        let socket = prepare(socket, settings);
        let Some(tls) = tls else { return Ok(Self::over(scheme, Box::new(socket), None)) };
        let stream = TlsAcceptor::from(tls).accept(socket).await.map_err(during(Stage::Tls))?;
        let name = common_name(stream.get_ref().1);
        Ok(Self::over(scheme, Box::new(stream), name))
    }

    fn over(scheme: Scheme, io: Box<dyn Io>, common_name: Option<String>) -> Self {
        let Scheme::Tcp = scheme;
        let (reader, writer) = tokio::io::split(io);
        Self { reader: Reader(reader), writer: Writer(writer), common_name }
    }
}

fn prepare(socket: TcpStream, settings: &Settings) -> impl Io + use<> {
    _ = socket.set_nodelay(true); // fails only on a socket that is closed, which the next read reports
    BufReader::with_capacity(READ_BUFFER, Watched::new(socket, settings.idle))
}

fn common_name(tls: &CommonState) -> Option<String> {
    Certificate::parse(tls.peer_certificates()?.first()?).ok().map(|certificate| certificate.name)
}

pub(crate) struct Reader(ReadHalf<Box<dyn Io>>);

impl Reader {
    /// Not cancel-safe.
    pub(crate) async fn next(&mut self, max_frame: usize) -> io::Result<Frame> {
        Frame::decode(tcp::read(&mut self.0, max_frame).await?).map_err(io::Error::other)
    }
}

pub(crate) struct Writer(WriteHalf<Box<dyn Io>>);

impl Writer {
    /// Not cancel-safe.
    pub(crate) async fn send(&mut self, head: Bytes, payload: Bytes) -> io::Result<()> {
        tcp::write(&mut self.0, head, payload).await
    }

    pub(crate) async fn close(&mut self) -> io::Result<()> {
        self.0.shutdown().await
    }
}
