//! The site's end of a trainer's pipe.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use fedferry_core::{Map, Protocol};
use fedferry_job::support::{blocking, spawn};
use fedferry_launch::{Connections, Processes};
use fedferry_pipe::{Event, Handler, Liveness, MetricBatch, Spend, Trainer};
use futures_util::StreamExt;
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::charges;
use super::metrics::MetricsQueue;
use crate::egress::Privacy;
use crate::site::Site;

const REMIND_EVERY: Duration = Duration::from_secs(60);
/// Three of a trainer's heartbeats.
const LEAST_SILENCE: Duration = Duration::from_secs(15);

/// After how long a silence each end gives the other up.
pub(super) fn silence_limit(site: &Site) -> Duration {
    site.options.limits.idle().max(LEAST_SILENCE)
        + site.launcher.slack()
        + site.options.console.slack()
}

pub(super) struct Pipe {
    pub(super) handler: Arc<Handler>,
    /// All but metrics and charges.
    pub(super) events: mpsc::Receiver<Event>,
    has_greeted: bool,
    contested: CancellationToken,
    _watch: AbortOnDropHandle<()>,
    _charging: AbortOnDropHandle<()>,
}

impl Pipe {
    /// `None` if the trainer ended without opening it. Loading data first may take hours, so only the trainer's end
    /// ends the wait. If a second process connects, `contested` is cancelled and the trainer is ended.
    pub(super) async fn open(
        mut connections: Connections,
        silence: Duration,
        processes: Processes,
        metrics: Arc<MetricsQueue>,
        privacy: Arc<Privacy>,
        contested: CancellationToken,
    ) -> Result<Option<Self>> {
        let socket = loop {
            tokio::select! {
                biased;
                Some(socket) = connections.next() => break socket.context("cannot open the trainer's pipe")?,
                _ = processes.gone() => return Ok(None),
                () = sleep(REMIND_EVERY) => tracing::info!("still waiting for the trainer to connect to its site"),
            }
        };
        let contest = contested.clone();
        let watch = spawn(async move {
            // Both ends of the second pipe stay open meanwhile, so that its process ends by our signal and blames nobody.
            if let Some(Ok(_second)) = connections.next().await {
                contest.cancel();
                processes.terminate().await;
            }
        });
        let mut liveness = Liveness::default();
        liveness.gone_after = silence;
        let (heard, events) = mpsc::channel(16);
        let (charge, requests) = mpsc::channel(16);
        let span = tracing::Span::current();
        let handler = Handler::start(socket, liveness, move |event| match event {
            Event::Message(message) if message.topic == MetricBatch::TOPIC => {
                span.in_scope(|| metrics.add(&message.data))
            }
            Event::Message(request) if request.topic == Spend::TOPIC => {
                _ = charge.blocking_send(request);
            }
            other => _ = heard.blocking_send(other), // once the job has ended, nobody listens
        });
        let handler = Arc::new(handler);
        let charging = spawn(charges::answer_all(requests, handler.clone(), privacy));
        Ok(Some(Self {
            handler,
            events,
            has_greeted: false,
            contested,
            _watch: AbortOnDropHandle::new(watch),
            _charging: AbortOnDropHandle::new(charging),
        }))
    }

    /// The next event, or `None` once the pipe has ended. It fails if the trainer speaks another protocol, which its
    /// first message shows. Cancel-safe.
    pub(super) async fn next_event(&mut self) -> Result<Option<Event>> {
        let event = self.events.recv().await;
        let is_first = !std::mem::replace(&mut self.has_greeted, true);
        // A contested trainer may have been ended before it could greet.
        if is_first && !self.contested.is_cancelled() {
            let hello = match &event {
                Some(Event::Message(first)) if first.topic == Trainer::HELLO_TOPIC => {
                    first.data.as_map()
                }
                _ => None,
            };
            Protocol::of(hello.unwrap_or(&Map::new())).check("the trainer", "its site")?;
        }
        Ok(event)
    }

    /// A failure is only logged, since a trainer that has gone shows among the events and in its exit status.
    pub(super) async fn tell(
        &self,
        send: impl FnOnce(&Handler) -> Result<(), fedferry_pipe::Error> + Send + 'static,
    ) {
        let handler = self.handler.clone();
        if let Err(error) = blocking(move || Ok(send(&handler)?)).await {
            tracing::debug!("cannot write to the trainer's pipe: {error}");
        }
    }
}
