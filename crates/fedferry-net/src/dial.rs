//! Making links, and making them again.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use fedferry_core::FrameKind;
use rustls::ClientConfig;
use tokio::time::{Instant, sleep, timeout};

use crate::greeting::{Refusal, hear, introduce};
use crate::link::Link;
use crate::proxy::DialRoute;
use crate::router::Router;
use crate::transport::{self, Connection, Failed, Socket};
use crate::{DialFailure, Error, Proxy, Security, Stage, Url};

const FIRST_WAIT: Duration = Duration::from_millis(250);
/// While the listener is not up, or has no use for us yet. That is how a site waits for its next job.
const WAIT_FOR_TURN: Duration = Duration::from_secs(1);
/// After failures that somebody has to mend.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// Why one attempt has made no link.
enum NoLink {
    Failed(Stage, String),
    /// The listener has said why.
    Refused(Refusal),
}

impl From<Failed> for NoLink {
    fn from((stage, cause): Failed) -> Self {
        Self::Failed(stage, cause)
    }
}

impl NoLink {
    /// Whether the attempt has got as far as the listener, so that another way there would fare no better.
    fn has_reached_listener(&self) -> bool {
        matches!(self, Self::Refused(_) | Self::Failed(Stage::Identity, _))
    }

    fn into_stage_and_cause(self) -> Failed {
        match self {
            Self::Failed(stage, cause) => (stage, cause),
            Self::Refused(refusal) => (
                Stage::Identity,
                format!("it refused us: {}", refusal.reason),
            ),
        }
    }
}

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

    fn error(&self, no_link: NoLink) -> Error {
        let (stage, cause) = no_link.into_stage_and_cause();
        Error::Connect {
            address: self.url.to_string(),
            stage,
            cause,
        }
    }

    pub(crate) async fn keep_connected(self) {
        let mut wait = FIRST_WAIT;
        let mut last_warned = None;
        loop {
            let failure = match self.dial().await {
                Ok(link) => {
                    last_warned = None;
                    *self.router.endpoint.dial_failure.lock() = None;
                    self.use_link(&link, &mut wait).await.map(DialFailure::new)
                }
                Err(no_link) => Some(self.describe(no_link, &mut wait)),
            };
            self.router
                .endpoint
                .dial_failure
                .lock()
                .clone_from(&failure);
            if let Some(failure) = failure.filter(|failure| last_warned.as_ref() != Some(failure)) {
                tracing::warn!("{failure}");
                last_warned = Some(failure);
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
    fn describe(&self, no_link: NoLink, wait: &mut Duration) -> DialFailure {
        if let NoLink::Refused(Refusal {
            reason,
            is_of_certificate,
        }) = no_link
        {
            *wait = WAIT_FOR_TURN;
            let url = &self.url;
            return DialFailure {
                text: format!(
                    "{url} has refused us: {reason}; next attempt in {wait:?}, and so on"
                ),
                certificate_refusal: is_of_certificate.then_some(reason),
            };
        }
        if matches!(no_link, NoLink::Failed(Stage::Tcp | Stage::Proxy, _)) {
            *wait = WAIT_FOR_TURN.min(*wait);
        }
        DialFailure::new(format!("{}; next attempt in {wait:?}", self.error(no_link)))
    }

    async fn dial(&self) -> Result<Arc<Link>, NoLink> {
        let proxy = self.router.proxy.as_ref();
        let (first, second) =
            proxy.map_or((DialRoute::Direct, None), |proxy| proxy.ways(&self.url));
        let (stage, cause) = match self.first_hop(first).await {
            // What a proxy does with a link may be a refusal, so that is final.
            Ok(socket) if first == DialRoute::Proxied => return self.link_by(first, socket).await,
            Ok(socket) => match self.link_by(first, socket).await {
                Err(no_link) if !no_link.has_reached_listener() => no_link.into_stage_and_cause(),
                outcome => return outcome,
            },
            Err(failed) => failed,
        };
        let Some(second) = second else {
            return Err(NoLink::Failed(stage, cause));
        };
        let by_second = async { self.link_by(second, self.first_hop(second).await?).await };
        match by_second.await {
            Ok(link) => {
                let way = if second == DialRoute::Direct {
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
            Err(no_link) if no_link.has_reached_listener() => Err(no_link),
            Err(_) => Err(NoLink::Failed(stage, cause)),
        }
    }

    fn proxy_on(&self, way: DialRoute) -> Option<&Proxy> {
        self.router
            .proxy
            .as_ref()
            .filter(|_| way == DialRoute::Proxied)
    }

    async fn first_hop(&self, way: DialRoute) -> Result<Socket, Failed> {
        let settings = &self.router.endpoint.settings;
        transport::first_hop(&self.url, self.proxy_on(way), settings).await
    }

    async fn link_by(&self, way: DialRoute, socket: Socket) -> Result<Arc<Link>, NoLink> {
        let socket = transport::lead_on(socket, &self.url, self.proxy_on(way)).await?;
        self.greet(socket).await
    }

    async fn greet(&self, socket: Socket) -> Result<Arc<Link>, NoLink> {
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
        let mut greeting = hear(&mut connection, FrameKind::Ready).await?;
        if let Some(refusal) = greeting.refusal.take() {
            return Err(NoLink::Refused(refusal));
        }
        let peer = &greeting.name;
        if let Some(expected) = self.expected.as_ref().filter(|expected| *expected != peer) {
            return Err(NoLink::Failed(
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
        Err(NoLink::Failed(Stage::Identity, cause))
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
