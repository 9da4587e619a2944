//! Making links, and making them again.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use fedferry_core::FrameKind;
use rustls::ClientConfig;
use tokio::time::{Instant, sleep, timeout};

use crate::greeting::{REFUSED_US, hear, introduce};
use crate::link::Link;
use crate::proxy::Way;
use crate::router::Router;
use crate::transport::{self, Connection, Failed, Socket};
use crate::{Error, Proxy, Security, Stage, Url};

const FIRST_WAIT: Duration = Duration::from_millis(250);
/// While the listener is not up, or has no use for us yet. That is how a site waits for its next job.
const WAIT_FOR_TURN: Duration = Duration::from_secs(1);
/// After failures that somebody has to mend.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

pub(crate) struct Dialer {
    router: Arc<Router>,
    url: Url,
    security: Security,
    tls: Option<Arc<ClientConfig>>,
    expected: Option<String>,
}

impl Dialer {
    pub(crate) fn new(
        router: &Arc<Router>,
        url: &Url,
        security: &Security,
        expected: Option<&str>,
    ) -> Result<Self, Error> {
        let (tls, expected) = (
            security.client(url.scheme)?.map(Arc::new),
            expected.map(String::from),
        );
        Ok(Self {
            router: router.clone(),
            url: url.clone(),
            security: security.clone(),
            tls,
            expected,
        })
    }

    /// Over `socket`, or else over a new TCP connection.
    pub(crate) async fn connect(&self, socket: Option<Socket>) -> Result<Arc<Link>, Error> {
        let linked = match socket {
            Some(socket) => self.greet(socket).await,
            None => self.dial().await,
        };
        linked.map_err(|failed| self.error(failed))
    }

    fn error(&self, (stage, cause): Failed) -> Error {
        Error::Connect {
            address: self.url.to_string(),
            stage,
            cause,
        }
    }

    pub(crate) async fn keep_connected(self) {
        let mut wait = FIRST_WAIT;
        let mut last_warning = String::new();
        loop {
            let warning = match self.dial().await {
                Ok(link) => {
                    last_warning.clear();
                    *self.router.endpoint.dial_failure.lock() = None;
                    self.use_link(&link, &mut wait).await
                }
                Err(failed) => Some(self.describe(failed, &mut wait)),
            };
            self.router
                .endpoint
                .dial_failure
                .lock()
                .clone_from(&warning);
            if let Some(warning) = warning.filter(|warning| *warning != last_warning) {
                tracing::warn!("{warning}");
                last_warning = warning;
            }
            sleep(wait).await;
            wait = (wait * 2).min(LONGEST_WAIT);
        }
    }

    /// Returns once the link has ended, with a warning unless the other end said goodbye.
    async fn use_link(&self, link: &Link, wait: &mut Duration) -> Option<String> {
        tracing::info!("connected to {} at {}", link.peer, self.url);
        let since = Instant::now();
        let lost = link.closed().await;
        // A link that is dropped at once, as when two cells share a name, must not be redialed hotly.
        if since.elapsed() > 4 * FIRST_WAIT {
            *wait = FIRST_WAIT;
        }
        if link.leaving.load(Ordering::Relaxed) {
            tracing::info!("{} has shut down; next attempt in {wait:?}", link.peer);
            return None;
        }
        Some(format!("{lost}; next attempt in {wait:?}"))
    }

    /// The warning for a failed attempt. It shortens the `wait` if the failure may end at any moment.
    fn describe(&self, (stage, cause): Failed, wait: &mut Duration) -> String {
        if let Some(reason) = cause.strip_prefix(REFUSED_US) {
            *wait = WAIT_FOR_TURN;
            return format!(
                "{} has refused us: {reason}; next attempt in {wait:?}, and so on",
                self.url
            );
        }
        if matches!(stage, Stage::Tcp | Stage::Proxy) {
            *wait = WAIT_FOR_TURN.min(*wait);
        }
        format!("{}; next attempt in {wait:?}", self.error((stage, cause)))
    }

    async fn dial(&self) -> Result<Arc<Link>, Failed> {
        let proxy = self.router.proxy.as_ref();
        let (first, second) = proxy.map_or((Way::Direct, None), |proxy| proxy.ways(&self.url));
        let (stage, cause) = match self.first_hop(first).await {
            // What a proxy does with a link may be a refusal, so that is final.
            Ok(socket) if first == Way::Proxied => return self.link_by(first, socket).await,
            Ok(socket) => match self.link_by(first, socket).await {
                Err(failed) if failed.0 != Stage::Identity => failed,
                outcome => return outcome,
            },
            Err(failed) => failed,
        };
        let Some(second) = second else {
            return Err((stage, cause));
        };
        let by_second = async { self.link_by(second, self.first_hop(second).await?).await };
        match by_second.await {
            Ok(link) => {
                let way = if second == Way::Direct {
                    "without"
                } else {
                    "through"
                };
                tracing::warn!(
                    "{stage} failed: {cause}; connected {way} the proxy, as NVFlare does"
                );
                Ok(link)
            }
            // This way has reached the listener, so its answer is the true cause.
            Err(refused @ (Stage::Identity, _)) => Err(refused),
            Err(_) => Err((stage, cause)),
        }
    }

    fn proxy_on(&self, way: Way) -> Option<&Proxy> {
        self.router.proxy.as_ref().filter(|_| way == Way::Proxied)
    }

    async fn first_hop(&self, way: Way) -> Result<Socket, Failed> {
        let settings = &self.router.endpoint.settings;
        transport::first_hop(&self.url, self.proxy_on(way), settings).await
    }

    async fn link_by(&self, way: Way, socket: Socket) -> Result<Arc<Link>, Failed> {
        let socket = transport::lead_on(socket, &self.url, self.proxy_on(way)).await?;
        self.greet(socket).await
    }

    async fn greet(&self, socket: Socket) -> Result<Arc<Link>, Failed> {
        let Self { router, .. } = self;
        let mut connection = Connection::dial(
            socket,
            &self.url,
            self.tls.clone(),
            &router.endpoint.settings,
        )
        .await?;
        introduce(
            &mut connection,
            FrameKind::Hello,
            &router.endpoint.name,
            &router.endpoint.settings,
            None,
        )
        .await?;
        let greeting = hear(&mut connection, FrameKind::Ready).await?;
        let peer = &greeting.name;
        if let Some(expected) = self.expected.as_ref().filter(|expected| *expected != peer) {
            return Err((
                Stage::Identity,
                format!("the cell there is {peer}, not {expected}"),
            ));
        }
        let verdict = self.security.check_peer(
            &router.endpoint.name,
            peer,
            connection.certificate.as_ref(),
            Some(&self.url.host),
        );
        verdict.map_err(|cause| (Stage::Identity, cause))?;

        let link = router.start_link(connection, greeting, true);
        let unless_attached = CloseOnDrop(Some(&link));
        // NVFlare sends READY before it has checked and recorded us, and drops what comes meanwhile. A PONG needs both.
        let pinging = async {
            loop {
                link.signal(FrameKind::Ping);
                sleep(Duration::from_millis(100)).await;
            }
        };
        let cause = tokio::select! {
            biased;
            () = link.ponged.notified() => {
                unless_attached.disarm();
                router.attach(&link);
                return Ok(link);
            }
            _ = link.closed() => format!("it did not accept us as {}: {}", router.endpoint.name, link.cause()),
            _ = timeout(router.endpoint.settings.idle, pinging) => "it answers no PING".into(),
        };
        Err((Stage::Identity, cause))
    }
}

struct CloseOnDrop<'a>(Option<&'a Link>);

impl CloseOnDrop<'_> {
    fn disarm(mut self) {
        self.0 = None;
    }
}

impl Drop for CloseOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(link) = self.0 {
            link.close("the greeting was given up");
        }
    }
}
