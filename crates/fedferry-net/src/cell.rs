use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use fedferry_core::Map;
use fedferry_core::stream::Stats;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::dial::Dialer;
use crate::error::DialFailure;
use crate::exchange::Exchange;
use crate::keyring::Keyring;
use crate::listen::Listener;
use crate::route::Route;
use crate::router::{Policy, Router};
use crate::serve::{Handler, Handlers};
use crate::{
    Arrival, Certificate, Error, Fault, Message, Proxy, Request, Scheme, Security, Settings, Trust,
    Url, Workers, header, name, transport,
};

/// How long a neighbour gets to answer a goodbye.
const FAREWELL: Duration = Duration::from_millis(500);

/// Sets up a [`Cell`].
pub struct Builder {
    name: String,
    settings: Settings,
    policy: Policy,
    proxy: Option<Proxy>,
    keyring: Option<Keyring>,
}

impl Builder {
    /// Uses other limits.
    pub fn settings(mut self, settings: Settings) -> Self {
        self.settings = settings;
        self
    }

    /// Dials out through a proxy, if there is one.
    pub fn proxy(mut self, proxy: Option<Proxy>) -> Self {
        self.proxy = proxy;
        self
    }

    /// Lets the cell send and receive [secure](Message::secure) messages.
    pub fn secure_messages(mut self, trust: Trust) -> Self {
        self.keyring = Some(Keyring::new(trust));
        self
    }

    /// Decides by name which cells may dial in, after their certificate is checked. A refused one is told the reason.
    pub fn admit(
        mut self,
        admit: impl Fn(&str) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        self.policy.admit = Some(Box::new(admit));
        self
    }

    /// Decides which certificates may dial in over mutual TLS, as by a list of [`Revocations`](crate::Revocations).
    /// A refused cell is told the reason. [`Cell::cut_unadmitted`] asks again for the links that are up.
    pub fn admit_certificates(
        mut self,
        admit: impl Fn(&Certificate) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        self.policy.admit_certificate = Some(Box::new(admit));
        self
    }

    /// Checks every frame from a cell that dialed in. It runs on the link's reader, so it must be quick.
    pub fn guard(
        mut self,
        guard: impl Fn(&Arrival<'_>) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        self.policy.guard = Some(Box::new(guard));
        self
    }

    /// Refuses a cell that dials in under the name of one whose link is alive. Otherwise the newer link takes the name.
    pub fn exclusive_names(mut self) -> Self {
        self.policy.exclusive_names = true;
        self
    }

    /// Passes on messages that are meant for other cells, instead of turning them back.
    pub fn forward(mut self) -> Self {
        self.policy.forward = true;
        self
    }

    /// Makes the cell. It has no links yet.
    pub fn build(self) -> Result<Cell, Error> {
        let Self {
            name,
            settings,
            policy,
            proxy,
            keyring,
        } = self;
        if !(Duration::from_millis(100)..=Duration::from_secs(365 * 24 * 3600))
            .contains(&settings.idle)
        {
            return Err(Error::Invalid(format!(
                "the idle limit must be between 0.1 s and a year, not {:?}",
                settings.idle
            )));
        }
        Cell::register(
            Arc::new(Router::new(name.clone(), settings, policy, proxy, keyring)),
            name,
            None,
        )
    }
}

/// A named endpoint. Clones share it; when the last one is dropped, its links are cut.
#[derive(Clone)]
pub struct Cell(Arc<Inner>);

struct Inner {
    name: String,
    router: Arc<Router>,
    handlers: Arc<Handlers>,
    parent: Option<Cell>,
}

impl Cell {
    /// Starts to set up a cell with this name.
    pub fn builder(name: &str) -> Builder {
        Builder {
            name: name.into(),
            settings: Settings::default(),
            policy: Policy::default(),
            proxy: None,
            keyring: None,
        }
    }

    /// A cell one level below this one, in the same process and on the same links.
    pub fn child(&self, segment: &str) -> Result<Cell, Error> {
        Self::register(
            self.0.router.clone(),
            format!("{}.{segment}", self.0.name),
            Some(self.clone()),
        )
    }

    fn register(router: Arc<Router>, name: String, parent: Option<Cell>) -> Result<Self, Error> {
        name::check_name(&name)?;
        let handlers = Arc::new(Handlers::new());
        if !Arc::ptr_eq(
            &router
                .server
                .cells
                .entry(name.clone())
                .or_insert(handlers.clone()),
            &handlers,
        ) {
            return Err(Error::Invalid(format!("the cell {name} exists already")));
        }
        Ok(Self(Arc::new(Inner {
            name,
            router,
            handlers,
            parent,
        })))
    }

    /// Its full name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its limits.
    pub fn settings(&self) -> Settings {
        self.0.router.endpoint.settings
    }

    /// Where the streams of this cell and its family do their blocking work.
    pub fn workers(&self) -> Workers {
        self.0.router.workers.clone()
    }

    /// What the ended streams of this cell and its family have carried. Their type is `sent` or `received`.
    pub fn stream_stats(&self) -> Stats {
        self.0.router.endpoint.stats.lock().clone()
    }

    /// Serves `topic`, or every other topic if it is `*`. Requests run concurrently, whether plain or streamed.
    ///
    /// Read a streamed request before replying: once the reply starts, the asker stops sending.
    pub fn handle<F, A>(&self, channel: &str, topic: &str, handler: F)
    where
        F: Fn(Request) -> A + Send + Sync + 'static,
        A: Future<Output = Result<Message, Fault>> + Send + 'static,
    {
        let handler: Handler = Arc::new(move |request| Box::pin(handler(request)));
        self.0
            .handlers
            .insert((channel.into(), topic.into()), handler);
    }

    /// Accepts links at `url`, and returns it with the port that was bound.
    pub async fn listen(&self, url: &Url, security: &Security) -> Result<Url, Error> {
        Listener::start(&self.0.router, url, security).await
    }

    /// Makes one link, to the cell `expected` if that is given, and returns the name of the cell it leads to.
    pub async fn connect(
        &self,
        url: &Url,
        security: &Security,
        expected: Option<&str>,
    ) -> Result<String, Error> {
        Ok(Dialer::new(&self.0.router, url, security, expected)?
            .connect(None)
            .await?
            .peer
            .clone())
    }

    /// As [`connect`](Self::connect), over a byte stream that leads to `url` already, such as a tunnel.
    pub async fn connect_over(
        &self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        url: &Url,
        security: &Security,
        expected: Option<&str>,
    ) -> Result<String, Error> {
        let socket = transport::watch(stream, &self.settings());
        Ok(Dialer::new(&self.0.router, url, security, expected)?
            .connect(Some(socket))
            .await?
            .peer
            .clone())
    }

    /// Takes one link over a byte stream whose other end dials, and returns the name of the cell there.
    pub async fn accept_over(
        &self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        scheme: Scheme,
        security: &Security,
    ) -> Result<String, Error> {
        let socket = transport::watch(stream, &self.settings());
        let link = Listener::new(&self.0.router, scheme, security)?
            .greet(socket, true)
            .await;
        let link = link.map_err(|(stage, cause)| Error::Connect {
            address: "the dialer".into(),
            stage,
            cause,
        })?;
        Ok(link.peer.clone())
    }

    /// Keeps a link to the cell `peer` up, in the background. Each failure is logged with its stage and cause.
    pub fn keep_connected(&self, url: &Url, security: &Security, peer: &str) -> Result<(), Error> {
        self.0.router.spawn_connector(
            Dialer::new(&self.0.router, url, security, Some(peer))?.keep_connected(),
        );
        Ok(())
    }

    /// Cuts the links of the cells that have dialed in with a certificate that is
    /// [no longer admitted](Builder::admit_certificates).
    pub fn cut_unadmitted(&self) {
        let router = &self.0.router;
        let links: Vec<_> = router.links.iter().map(|link| link.clone()).collect();
        for link in links.iter().filter(|link| !link.dialed) {
            if let Err(reason) = router.admits_certificate(link.certificate.as_ref()) {
                link.close(&reason);
            }
        }
    }

    /// Whether some link leads towards the cell `peer`.
    pub fn is_connected(&self, peer: &str) -> bool {
        self.0.router.link_towards(peer).is_ok()
    }

    /// Whether the link towards `peer` has carried bulk data within `span`. If so, whatever else has not come may only
    /// be waiting for its turn.
    pub fn is_busy(&self, peer: &str, span: Duration) -> bool {
        self.0
            .router
            .link_towards(peer)
            .is_ok_and(|link| link.is_busy(span))
    }

    /// Waits until some link leads towards `peer`. Cancel-safe.
    pub async fn connected(&self, peer: &str) {
        // The wait fails only once the sender is gone, and this cell holds it.
        _ = self
            .0
            .router
            .links_changed
            .subscribe()
            .wait_for(|()| self.is_connected(peer))
            .await;
    }

    /// Waits for the end of the link that now leads towards `peer`, and returns the cause. Cancel-safe.
    pub async fn disconnected(&self, peer: &str) -> Error {
        match self.0.router.link_towards(peer) {
            Ok(link) => link.closed().await,
            Err(error) => error,
        }
    }

    /// Why [`keep_connected`](Self::keep_connected) has no link at present, if it has tried and failed.
    pub fn dial_failure(&self) -> Option<DialFailure> {
        self.0.router.endpoint.dial_failure.lock().clone()
    }

    /// Puts `headers` on everything that this cell and its family send over links that they dialed.
    pub fn set_credentials(&self, headers: Map) {
        *self.0.router.endpoint.credentials.lock() = headers;
    }

    /// Asks the cell `to`, and returns its reply as soon as that starts to arrive.
    ///
    /// `patience` bounds silence, not the total time: it restarts whenever more of the request is consumed, and whenever
    /// a fedferry peer reports that its handler is still at work. Dropping the future abandons a half-sent request.
    pub async fn request(
        &self,
        to: &str,
        channel: &str,
        topic: &str,
        message: Message,
        patience: Duration,
    ) -> Result<Message, Error> {
        Exchange::new(&self.0.router.outbox, &self.route(to)?, patience)
            .request(channel, topic, message)
            .await
    }

    /// Sends a message that gets no reply. Success means that all of it is queued, not that it arrived.
    pub async fn notify(
        &self,
        to: &str,
        channel: &str,
        topic: &str,
        message: Message,
    ) -> Result<(), Error> {
        Exchange::new(
            &self.0.router.outbox,
            &self.route(to)?,
            self.settings().idle,
        )
        .send(channel, topic, message)
        .await
    }

    fn route(&self, to: &str) -> Result<Route, Error> {
        let router = &self.0.router;
        Ok(router.route(router.link_towards(to)?, &self.0.name, to))
    }

    /// Stops the cell within `deadline`. Handlers and stream work get half of that to finish; then the neighbours are
    /// told, and what is queued is sent.
    ///
    /// A [child](Self::child) only stops taking requests, and leaves the links alone.
    pub async fn shutdown(&self, deadline: Duration) {
        if self.0.parent.is_none() {
            // Whatever is left at the deadline is cut off below.
            _ = timeout(deadline, self.wind_down(deadline / 2)).await;
        }
        self.0.stop();
    }

    async fn wind_down(&self, for_handlers: Duration) {
        let router = &self.0.router;
        router.stopping.cancel();
        router.server.running.close();
        // Handlers that need longer are ended with the cell.
        _ = timeout(for_handlers, router.server.running.wait()).await;
        let mut goodbyes = JoinSet::new();
        for link in router.links.iter().map(|link| link.clone()) {
            let route = router.route(link.clone(), &router.endpoint.name, &link.peer);
            let outbox = router.outbox.clone();
            goodbyes.spawn(async move {
                route.link.leaving.store(true, Ordering::Relaxed);
                let bye = Exchange::new(&outbox, &route, FAREWELL).request(
                    header::CELL_CHANNEL,
                    header::BYE,
                    Message::default(),
                );
                _ = bye.await; // a neighbour that does not answer learns it from the closed link
                route.link.drain();
                route.link.closed().await
            });
        }
        goodbyes.join_all().await;
    }
}

impl Inner {
    fn stop(&self) {
        self.router
            .server
            .cells
            .remove_if(&self.name, |_, handlers| {
                Arc::ptr_eq(handlers, &self.handlers)
            });
        self.handlers.clear(); // they often hold clones of the cell
        if self.parent.is_none() {
            self.router.stopping.cancel();
            self.router.killed.cancel();
            self.router.workers.close();
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.stop();
    }
}

impl std::fmt::Debug for Cell {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Cell").field(&self.0.name).finish()
    }
}
