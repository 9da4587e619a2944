//! Accepting links.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use fedferry_core::FrameKind;
use parking_lot::Mutex;
use rustls::ServerConfig;
use rustls::pki_types::CertificateDer;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

use crate::greeting::{Refusal, hear, introduce};
use crate::link::Link;
use crate::router::Router;
use crate::transport::{self, Connection, Failed, Socket};
use crate::{Certificate, Error, Scheme, Security, Stage, Url};

const ACCEPT_AGAIN_AFTER: Duration = Duration::from_millis(250);
const BACKLOG: u32 = 1024;
/// Connections past the limit that may be open at once, only to be told so.
const MAX_SURPLUS: usize = 64;
/// How long the holder of a name has to show that it is alive.
const PROBE_WITHIN: Duration = Duration::from_secs(3);
/// A refusal that is repeated is logged this often.
const WARN_EVERY: Duration = Duration::from_secs(3600);
const MAX_REFUSALS_KEPT: usize = 1024;

pub(crate) struct Listener {
    router: Arc<Router>,
    scheme: Scheme,
    security: Security,
    tls: Option<Arc<ServerConfig>>,
    /// How many connections from each address have yet to say who they are.
    greeting: Mutex<HashMap<IpAddr, usize>>,
    /// When each refusal was last logged.
    refusals: Mutex<HashMap<(IpAddr, String), Instant>>,
}

impl Listener {
    pub(crate) fn new(
        router: &Arc<Router>,
        scheme: Scheme,
        security: &Security,
    ) -> Result<Self, Error> {
        let tls = security.server(scheme)?.map(Arc::new);
        Ok(Self {
            router: router.clone(),
            scheme,
            security: security.clone(),
            tls,
            greeting: Mutex::default(),
            refusals: Mutex::default(),
        })
    }

    /// Binds, accepts in the background, and returns the URL with the port that was bound.
    pub(crate) async fn start(
        router: &Arc<Router>,
        url: &Url,
        security: &Security,
    ) -> Result<Url, Error> {
        let listener = Arc::new(Self::new(router, url.scheme, security)?);
        let failed = |error: std::io::Error| {
            let cause = match error.kind() {
                std::io::ErrorKind::AddrInUse => {
                    "the port is in use; stop what holds it, or choose another".into()
                }
                std::io::ErrorKind::AddrNotAvailable => "this machine has no such address".into(),
                _ => error.to_string(),
            };
            Error::Listen {
                address: url.to_string(),
                cause,
            }
        };
        let socket = bind(url).await.map_err(failed)?;
        let port = socket.local_addr().map_err(failed)?.port();
        router.spawn_connector(listener.accept_all(socket));
        Ok(Url {
            port,
            ..url.clone()
        })
    }

    async fn accept_all(self: Arc<Self>, socket: TcpListener) {
        let limit = self
            .router
            .endpoint
            .settings
            .max_connections
            .min(Semaphore::MAX_PERMITS - MAX_SURPLUS);
        let places = Arc::new(Semaphore::new(limit));
        let sockets = Arc::new(Semaphore::new(limit + MAX_SURPLUS));
        while let Ok(open) = sockets.clone().acquire_owned().await {
            match socket.accept().await {
                Ok((socket, address)) => {
                    let address = SocketAddr::new(address.ip().to_canonical(), address.port());
                    let place = places.clone().try_acquire_owned();
                    let listener = self.clone();
                    self.router.spawn_connector(async move {
                        listener.serve(socket, address, place.is_ok()).await;
                        drop((open, place));
                    });
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(ACCEPT_AGAIN_AFTER).await; // out of descriptors, most likely
                }
            }
        }
    }

    async fn serve(&self, socket: TcpStream, address: SocketAddr, has_place: bool) {
        let settings = &self.router.endpoint.settings;
        let limit = settings.max_peer_connections.saturating_mul(4);
        let greeted = if self.count_greetings(address.ip(), 1) > limit {
            Err((
                Stage::Tcp,
                format!("the limit of {limit} greetings at once is reached"),
            ))
        } else {
            self.greet(
                transport::watch(transport::tune(socket), settings),
                has_place,
            )
            .await
        };
        self.count_greetings(address.ip(), -1);
        match greeted {
            Ok(link) => {
                link.address.get_or_init(|| address);
                let lost = link.closed().await;
                tracing::debug!("{lost}");
            }
            Err((Stage::Identity, cause)) => self.log_refusal(address, cause),
            Err((stage, cause)) => self.log_refusal(address, format!("{stage} failed: {cause}")),
        }
    }

    /// A cell that waits for its turn dials again and again, which is no news.
    fn log_refusal(&self, address: SocketAddr, cause: String) {
        let line = format!("refused a connection from {address}: {cause}");
        let mut refusals = self.refusals.lock();
        refusals.retain(|_, logged| logged.elapsed() < WARN_EVERY);
        let key = (address.ip(), cause);
        if refusals.contains_key(&key) {
            return tracing::debug!("{line}");
        }
        if refusals.len() < MAX_REFUSALS_KEPT {
            refusals.insert(key, Instant::now());
        }
        tracing::warn!("{line}");
    }

    /// A cell that was restarted finds its old link dead. One that finds it alive is a copy.
    async fn check_name_is_free(&self, name: &str) -> Result<(), String> {
        let holder = self.router.links.get(name).map(|link| link.clone());
        let patience = PROBE_WITHIN.min(self.router.endpoint.settings.idle / 2);
        match holder {
            Some(link) if self.router.policy.exclusive_names && link.shows_life(patience).await => {
                let from = link
                    .address
                    .get()
                    .map_or(String::new(), |address| format!(", from {address}"));
                Err(format!(
                    "the name {name} is in use{from}; stop one of the two that have its key"
                ))
            }
            _ => Ok(()),
        }
    }

    async fn judge(
        &self,
        name: &str,
        certificate: Option<&CertificateDer<'static>>,
        has_place: bool,
    ) -> Result<(), Refusal> {
        let Self { router, .. } = self;
        self.security
            .check_peer(&router.endpoint.name, name, certificate, None)?;
        let shown = certificate.and_then(|der| Certificate::parse(der).ok());
        router
            .admits_certificate(shown.as_ref())
            .map_err(|reason| Refusal {
                reason,
                is_of_certificate: true,
            })?;
        router.admits(name)?;
        if !has_place {
            let limit = router.endpoint.settings.max_connections;
            return Err(format!(
                "{} has reached its limit `connections`, which is {limit}",
                router.endpoint.name
            )
            .into());
        }
        Ok(self.check_name_is_free(name).await?)
    }

    fn count_greetings(&self, from: IpAddr, change: isize) -> usize {
        let mut counts = self.greeting.lock();
        let count = counts
            .remove(&from)
            .unwrap_or(0)
            .saturating_add_signed(change);
        counts.extend((count > 0).then_some((from, count)));
        count
    }

    pub(crate) async fn greet(&self, socket: Socket, has_place: bool) -> Result<Arc<Link>, Failed> {
        let greeted = timeout(
            self.router.endpoint.settings.idle,
            self.admit(socket, has_place),
        )
        .await;
        greeted
            .unwrap_or_else(|_| Err((Stage::Greeting, "it took longer than the idle limit".into())))
    }

    async fn admit(&self, socket: Socket, has_place: bool) -> Result<Arc<Link>, Failed> {
        let Self { router, .. } = self;
        let mut connection = Connection::accept(
            socket,
            self.scheme,
            self.tls.clone(),
            &router.endpoint.settings,
        )
        .await?;
        let peer = hear(&mut connection, FrameKind::Hello).await?;
        let refusal = self
            .judge(&peer.name, connection.certificate.as_ref(), has_place)
            .await
            .err();
        introduce(
            &mut connection,
            FrameKind::Ready,
            &router.endpoint.name,
            &router.endpoint.settings,
            refusal.as_ref(),
        )
        .await?;
        let Some(refusal) = refusal else {
            return Ok(router.start_link(connection, peer, false));
        };
        _ = connection.writer.close().await; // a gRPC call that is merely dropped loses what it has queued
        Err((Stage::Identity, refusal.reason))
    }
}

/// On `::` it takes IPv4 too, whatever the system's default is.
async fn bind(url: &Url) -> io::Result<TcpListener> {
    if url.host.parse() != Ok(Ipv6Addr::UNSPECIFIED) {
        return TcpListener::bind(url.target()).await;
    }
    let socket = TcpSocket::new_v6()?;
    socket2::SockRef::from(&socket).set_only_v6(false)?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv6Addr::UNSPECIFIED, url.port).into())?;
    socket.listen(BACKLOG)
}
