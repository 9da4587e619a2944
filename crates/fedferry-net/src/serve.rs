//! Running handlers, and answering in the form that the request had.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use dashmap::DashMap;
use fedferry_core::stream::Opening;
use fedferry_core::{Frame, Map, Value};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::exchange::{Exchange, Outbox};
use crate::inbound::StreamReader;
use crate::route::Route;
use crate::{Body, Encoding, Error, Fault, Message, Request, header};

type HandlerResult = Result<Message, Fault>;
pub(crate) type Handler =
    Arc<dyn Fn(Request) -> Pin<Box<dyn Future<Output = HandlerResult> + Send>> + Send + Sync>;

/// One cell's handlers, by channel and topic.
pub(crate) type Handlers = DashMap<(String, String), Handler>;

/// Serves the requests to every cell of a process.
pub(crate) struct Server {
    pub(crate) cells: DashMap<String, Arc<Handlers>>,
    pub(crate) running: TaskTracker,
    /// Ends the handlers that still run.
    pub(crate) killed: CancellationToken,
    pub(crate) outbox: Arc<Outbox>,
}

impl Server {
    /// Serves a request that came in one frame.
    pub(crate) fn plain(self: &Arc<Self>, route: Route, frame: Frame) {
        let Frame {
            headers, payload, ..
        } = frame;
        let text = |key| headers.str(key).unwrap_or_default().to_owned();
        let encoding = Encoding::named(headers.str(header::ENCODING));
        let body = Body::whole(encoding, payload, route.endpoint.settings.body);
        let call = Call {
            server: self.clone(),
            route,
            channel: text(header::CHANNEL),
            topic: text(header::TOPIC),
            id: headers
                .is_set(header::REPLY_EXPECTED)
                .then(|| text(header::REQUEST_ID)),
            secure: headers.is_set(header::SECURE),
            stream: None,
        };
        call.start(headers, body);
    }

    /// Serves a request whose body is still arriving through `stream`.
    pub(crate) fn streamed(
        self: &Arc<Self>,
        route: Route,
        opening: Opening,
        body: Body,
        stream: StreamReader,
    ) {
        let call = Call {
            server: self.clone(),
            route,
            id: opening.request_id().map(String::from),
            secure: opening.headers.is_set(header::SECURE),
            channel: opening.channel,
            topic: opening.topic,
            stream: Some(stream),
        };
        call.start(opening.headers, body);
    }
}

/// A request that has arrived, less its body.
struct Call {
    server: Arc<Server>,
    route: Route,
    channel: String,
    topic: String,
    /// `None` if no reply is wanted.
    id: Option<String>,
    secure: bool,
    stream: Option<StreamReader>,
}

impl Call {
    fn start(self, headers: Map, body: Body) {
        let server = self.server.clone();
        let Ok(place) = self.route.link.requests.clone().try_acquire_owned() else {
            let reason = format!(
                "more than {} requests are being handled",
                self.route.endpoint.settings.max_requests
            );
            return self.refuse_at_once(Fault::unavailable(reason));
        };
        server
            .running
            .spawn(server.killed.clone().run_until_cancelled_owned(async move {
                let answer = self.run(headers, body).await;
                if let Err(error) = self.reply(answer).await {
                    tracing::debug!(
                        "cannot answer {}/{} from {}: {error}",
                        self.channel,
                        self.topic,
                        self.route.there
                    );
                }
                drop(place);
            }));
    }

    async fn run(&self, headers: Map, body: Body) -> HandlerResult {
        match (self.channel.as_str(), self.topic.as_str()) {
            (header::CELL_CHANNEL, header::BYE) => {
                self.route.link.leaving.store(true, Ordering::Relaxed);
                Ok(Message::default())
            }
            (header::CELL_CHANNEL, header::BULK) => self.run_batch(body).await,
            (header::KEY_CHANNEL, header::KEY_EXCHANGE) => {
                let keyring = self.server.outbox.keyring(&self.route)?;
                keyring.meet(&self.route, body).await?;
                Ok(keyring.introduction())
            }
            _ => self.run_handler(headers, body).await,
        }
    }

    async fn run_handler(&self, headers: Map, body: Body) -> HandlerResult {
        let handler = self.handler().ok_or_else(|| {
            Fault::new(format!(
                "{} has no handler for {}/{}",
                self.route.here, self.channel, self.topic
            ))
        })?;
        let patience = headers.f64(header::PATIENCE);
        let message = Message {
            headers: header::of_application(headers),
            body,
        };
        let request = Request {
            origin: self.route.there.clone(),
            topic: self.topic.clone(),
            secure: self.secure,
            message,
        };
        // A task of its own, so that a panic still gets a reply.
        let work = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(handler(request)));
        tokio::select! {
            answer = work => answer.unwrap_or_else(|_| Err(Fault::new("the handler panicked"))),
            never = self.show_life(patience) => match never {},
        }
    }

    /// Runs the one-way messages that NVFlare has sent as one batch, in their order.
    async fn run_batch(&self, batch: Body) -> HandlerResult {
        for entry in batch
            .value()
            .await?
            .as_list()
            .unwrap_or_default()
            .iter()
            .filter_map(Value::as_map)
        {
            let text = |key| entry.str(key).unwrap_or_default().to_owned();
            let inner = entry.map("message").cloned().unwrap_or_default();
            let headers = inner.map("headers").cloned().unwrap_or_default();
            // An encoded payload is one binary value, or a list of its pieces.
            let pieces = inner
                .list("payload")
                .iter()
                .filter_map(Value::as_bin)
                .chain(inner.bin("payload"));
            let payload = pieces.flatten().copied().collect();
            let body = Body::whole(
                Encoding::named(headers.str(header::ENCODING)),
                payload,
                self.route.endpoint.settings.body,
            );
            let call = Call {
                server: self.server.clone(),
                route: self.route.clone(),
                channel: text("channel"),
                topic: text("topic"),
                id: None,
                secure: self.secure,
                stream: None,
            };
            if let Err(fault) = call.run_handler(headers, body).await {
                tracing::debug!(
                    "a batched message from {} failed: {}",
                    self.route.there,
                    fault.reason
                );
            }
        }
        Ok(Message::default())
    }

    fn handler(&self) -> Option<Handler> {
        let handlers = self.server.cells.get(&self.route.here)?.clone();
        let find = |topic: &str| {
            handlers
                .get(&(self.channel.clone(), topic.into()))
                .map(|handler| handler.clone())
        };
        find(&self.topic).or_else(|| find("*"))
    }

    /// Tells a fedferry asker, for as long as it is polled, that slow work is still work.
    async fn show_life(&self, patience: Option<f64>) -> Infallible {
        let (Some(id), Some(patience)) = (&self.id, patience.filter(|seconds| seconds.is_finite()))
        else {
            return std::future::pending().await;
        };
        loop {
            tokio::time::sleep(Duration::from_secs_f64((patience / 3.0).clamp(0.05, 20.0))).await;
            let headers = Map::new().with(header::REQUEST_ID, id);
            self.route.post(self.route.frame(
                header::REQUEST,
                header::CELL_CHANNEL,
                header::WORKING,
                headers,
                None,
            ));
        }
    }

    async fn reply(&self, answer: HandlerResult) -> Result<(), Error> {
        let message = match answer {
            Ok(message) => message.with_header(header::RETURN_CODE, header::OK),
            Err(fault)
                if self
                    .stream
                    .as_ref()
                    .is_some_and(|stream| stream.refuse_rest(&fault.reason)) =>
            {
                return Ok(());
            }
            Err(fault) => Message {
                headers: fault.into_headers(),
                body: Body::default(),
            },
        };
        let Some(id) = &self.id else { return Ok(()) };
        let message = if self.secure {
            message.secure()
        } else {
            message
        };
        let Self {
            route,
            channel,
            topic,
            ..
        } = self;
        if self.stream.is_some() {
            let exchange = Exchange::new(&self.server.outbox, route, route.endpoint.settings.idle);
            let topic = format!("{channel}:{topic}");
            return exchange
                .stream(
                    header::REPLY_CHANNEL,
                    &topic,
                    Some(id),
                    message.with_header(header::REQUEST_ID, ""),
                )
                .await;
        }
        let Message { headers, body } = message.with_header(header::REQUEST_ID, id);
        let payload = Some((body.encoding(), body.into_bytes().await?));
        self.server
            .outbox
            .send(
                route,
                route.frame(header::REPLY, channel, topic, headers, payload),
            )
            .await
    }

    /// Without a task, since there are too many of those.
    fn refuse_at_once(self, fault: Fault) {
        match (&self.stream, &self.id) {
            (Some(stream), _) => stream.reject(fault.reason),
            (None, Some(id)) => {
                let headers = fault.into_headers().with(header::REQUEST_ID, id);
                self.route.post(self.route.frame(
                    header::REPLY,
                    &self.channel,
                    &self.topic,
                    headers,
                    None,
                ));
            }
            (None, None) => {}
        }
    }
}
