//! Connections that carry whole frames.

mod grpc;
mod limited;
mod tcp;
mod watched;
mod websocket;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use bytes::Bytes;
use fedferry_core::Frame;
use rustls::{ClientConfig, CommonState, ServerConfig};
use rustls_pki_types::{CertificateDer, ServerName};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, ReadHalf, WriteHalf};
use tokio::net::{TcpStream, lookup_host};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{Proxy, Scheme, Settings, Stage, Url};
use watched::Watched;

/// TLS asks the socket for one record at a time; this buffer saves most of those system calls.
const READ_BUFFER: usize = 128 << 10;

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub(crate) type Socket = BufReader<Watched<Box<dyn Io>>>;

/// The stage at which making a link failed, and the cause.
pub(crate) type Failed = (Stage, String);

pub(crate) fn during(stage: Stage) -> impl Fn(io::Error) -> Failed {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    move |error| match error.kind() {
        // A peer that cannot make sense of us, and an NVFlare that does not like our certificate, say nothing.
        BrokenPipe | ConnectionReset | UnexpectedEof => (
            stage,
            "it hung up; both ends need the same scheme and security, and kits of one federation"
                .into(),
        ),
        _ => (stage, crate::tls::explain(&error)),
    }
}

pub(crate) struct Connection {
    pub(crate) reader: Reader,
    pub(crate) writer: Writer,
    /// Counts the bytes that arrive, before TLS or framing has made anything of them.
    pub(crate) arrived: Arc<AtomicU64>,
    /// The peer's, if it showed one.
    pub(crate) certificate: Option<CertificateDer<'static>>,
}

impl Connection {
    pub(crate) async fn dial(
        socket: Socket,
        url: &Url,
        tls: Option<Arc<ClientConfig>>,
        settings: &Settings,
    ) -> Result<Self, Failed> {
        let (is_tls, arrived) = (tls.is_some(), socket.get_ref().arrived());
        let (io, certificate): (Box<dyn Io>, _) = match tls {
            None => (Box::new(socket), None),
            Some(tls) => {
                let host = ServerName::try_from(url.host.clone())
                    .map_err(|error| (Stage::Tls, error.to_string()))?;
                let stream = TlsConnector::from(tls)
                    .connect(host, socket)
                    .await
                    .map_err(during(Stage::Tls))?;
                let certificate = certificate_of(stream.get_ref().1);
                (Box::new(stream), certificate)
            }
        };
        let halves = match url.scheme {
            Scheme::Tcp => Ok(back_to_back(io)),
            Scheme::Http => websocket::dial(io, url, settings.max_frame).await,
            Scheme::Grpc => grpc::dial(io, url, is_tls).await,
        };
        let (reader, writer) = halves.map_err(during(Stage::Greeting))?;
        Ok(Self {
            reader,
            writer,
            arrived,
            certificate,
        })
    }

    pub(crate) async fn accept(
        socket: Socket,
        scheme: Scheme,
        tls: Option<Arc<ServerConfig>>,
        settings: &Settings,
    ) -> Result<Self, Failed> {
        let arrived = socket.get_ref().arrived();
        let (io, certificate): (Box<dyn Io>, _) = match tls {
            None => (Box::new(socket), None),
            Some(tls) => {
                let stream = TlsAcceptor::from(tls)
                    .accept(socket)
                    .await
                    .map_err(during(Stage::Tls))?;
                let certificate = certificate_of(stream.get_ref().1);
                (Box::new(stream), certificate)
            }
        };
        let halves = match scheme {
            Scheme::Tcp => Ok(back_to_back(io)),
            Scheme::Http => websocket::accept(io, settings.max_frame).await,
            Scheme::Grpc => grpc::accept(io).await,
        };
        let (reader, writer) = halves.map_err(during(Stage::Greeting))?;
        Ok(Self {
            reader,
            writer,
            arrived,
            certificate,
        })
    }
}

/// Opens the TCP connection by which `url` is reached: to that itself, or to the `proxy`.
pub(crate) async fn first_hop(
    url: &Url,
    proxy: Option<&Proxy>,
    settings: &Settings,
) -> Result<Socket, Failed> {
    let Some(proxy) = proxy else {
        return open(url, settings).await;
    };
    let socket = open(proxy.address(), settings).await;
    socket.map_err(|(_, cause)| blame(proxy, &cause))
}

/// Makes the `socket` of [`first_hop`] lead to `url`.
pub(crate) async fn lead_on(
    mut socket: Socket,
    url: &Url,
    proxy: Option<&Proxy>,
) -> Result<Socket, Failed> {
    if let Some(proxy) = proxy {
        let tunnel = proxy.tunnel(&mut socket, url).await;
        tunnel.map_err(|error| blame(proxy, &crate::tls::explain(&error)))?;
    }
    Ok(socket)
}

fn blame(proxy: &Proxy, cause: &str) -> Failed {
    (
        Stage::Proxy,
        format!("{}: {cause}", proxy.address().target()),
    )
}

async fn open(url: &Url, settings: &Settings) -> Result<Socket, Failed> {
    let addresses: Vec<SocketAddr> = lookup_host(url.target())
        .await
        .map_err(during(Stage::Lookup))?
        .collect();
    let connecting = tokio::time::timeout(settings.idle, TcpStream::connect(&addresses[..]));
    let socket = connecting
        .await
        .unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
    Ok(watch(tune(socket.map_err(during(Stage::Tcp))?), settings))
}

pub(crate) fn tune(socket: TcpStream) -> TcpStream {
    _ = socket.set_nodelay(true); // fails only on a socket that is closed, which the next read reports
    crate::linux::limit_unsent(&socket);
    socket
}

pub(crate) fn watch(io: impl Io + 'static, settings: &Settings) -> Socket {
    BufReader::with_capacity(READ_BUFFER, Watched::new(Box::new(io), settings.idle))
}

fn certificate_of(tls: &CommonState) -> Option<CertificateDer<'static>> {
    tls.peer_certificates()?.first().cloned()
}

fn back_to_back(io: Box<dyn Io>) -> (Reader, Writer) {
    let (reader, writer) = tokio::io::split(io);
    (Reader(Reading::Tcp(reader)), Writer(Writing::Tcp(writer)))
}

/// What to say when the peer's first bytes make no sense in our scheme.
fn other_scheme(ours: Scheme, error: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!(
        "it does not speak {ours} ({error}); both ends need the same scheme and security"
    ))
}

pub(crate) struct Reader(Reading);

enum Reading {
    Tcp(ReadHalf<Box<dyn Io>>),
    WebSocket(websocket::Incoming),
    Grpc(grpc::Incoming),
}

impl Reader {
    /// Not cancel-safe.
    pub(crate) async fn next(&mut self, max_frame: usize) -> io::Result<Frame> {
        let bytes = match &mut self.0 {
            Reading::Tcp(io) => tcp::read(io, max_frame).await,
            Reading::WebSocket(messages) => messages.read(max_frame).await,
            Reading::Grpc(call) => call.read(max_frame).await,
        };
        Frame::decode(bytes?).map_err(io::Error::other)
    }
}

pub(crate) struct Writer(Writing);

enum Writing {
    Tcp(WriteHalf<Box<dyn Io>>),
    WebSocket(websocket::Outgoing),
    Grpc(grpc::Outgoing),
}

impl Writer {
    /// Not cancel-safe.
    pub(crate) async fn send(&mut self, head: Bytes, payload: Bytes) -> io::Result<()> {
        match &mut self.0 {
            Writing::Tcp(io) => tcp::write(io, head, payload).await,
            Writing::WebSocket(messages) => messages.write(head, payload).await,
            Writing::Grpc(call) => call.write(head, payload).await,
        }
    }

    pub(crate) async fn close(&mut self) -> io::Result<()> {
        match &mut self.0 {
            Writing::Tcp(io) => io.shutdown().await,
            Writing::WebSocket(messages) => messages.close().await,
            Writing::Grpc(call) => call.close(),
        }
    }
}

fn past_limit(max_frame: usize) -> io::Error {
    io::Error::other(fedferry_core::Error::TooLarge {
        what: "the frame's size in bytes",
        limit: max_frame as u64,
    })
}
