//! Receiving models, in blocks or by NVFlare's tensor stream, and keeping them until they are taken.

mod blocks;
mod inbox;
mod settings;
pub(super) mod stream;

use std::sync::Arc;

use fedferry_core::{Shareable, Value};
use fedferry_net::{Cell, Fault};
use parking_lot::Mutex;

pub use inbox::{Ended, Received, Unclaimed};
pub use settings::ReceiverSettings;

use super::nvflare::{self, Traffic};
use super::{Flavor, MergeError, Offer, Placement, Topic};
use crate::{Error, Layout, Progress};
use inbox::{Inbox, OnEnd};

type Admit = Box<dyn Fn(&str) -> bool + Send + Sync>;
type Place = Box<dyn Fn(&Offer<'_>) -> Result<Placement, String> + Send + Sync>;

/// Sets up a [`TensorReceiver`].
pub struct ReceiverBuilder {
    topic: Topic,
    settings: ReceiverSettings,
    admit: Admit,
    place: Place,
    on_end: Option<OnEnd>,
}

impl ReceiverBuilder {
    /// Uses other settings.
    pub fn settings(self, settings: ReceiverSettings) -> Self {
        Self { settings, ..self }
    }

    /// Takes models only from the cells that `admit` allows.
    pub fn only_from(self, admit: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        Self {
            admit: Box::new(admit),
            ..self
        }
    }

    /// Has `place` see the layout that a fedferry peer sends before any data, and place the model or refuse it.
    /// NVFlare sends no layout, so its models always go where the settings say.
    pub fn place(
        self,
        place: impl Fn(&Offer<'_>) -> Result<Placement, String> + Send + Sync + 'static,
    ) -> Self {
        Self {
            place: Box::new(place),
            ..self
        }
    }

    /// Calls `on_end` whenever a transfer ends. It must not block.
    pub fn on_end(self, on_end: impl Fn(&Ended<'_>) + Send + Sync + 'static) -> Self {
        Self {
            on_end: Some(Box::new(on_end)),
            ..self
        }
    }

    /// Starts to serve on `cell`.
    pub fn register(self, cell: &Cell) -> TensorReceiver {
        let Self {
            topic,
            settings,
            admit,
            place,
            on_end,
        } = self;
        let (inbox, traffic) = (
            Inbox::new(settings, cell.workers(), on_end),
            Traffic::new(cell.workers()),
        );
        let intake = Arc::new(Intake {
            topic,
            inbox,
            admit,
            place,
            traffic,
            latest_layout: Mutex::default(),
        });
        blocks::serve(cell, &intake);
        if intake.inbox.settings.nvflare {
            stream::serve(cell, &intake);
        }
        TensorReceiver(intake)
    }
}

/// What both protocols need of their receiver.
pub(super) struct Intake {
    pub(super) topic: Topic,
    pub(super) inbox: Arc<Inbox>,
    pub(super) place: Place,
    pub(super) traffic: Traffic,
    admit: Admit,
    latest_layout: Mutex<Option<Layout>>,
}

impl Intake {
    /// Many peers send models with the same header, and those share one layout.
    fn layout_of(&self, header: &[u8]) -> Result<Layout, Error> {
        let latest = self.latest_layout.lock().clone();
        if let Some(same) = latest.filter(|layout| layout.header() == header) {
            return Ok(same);
        }
        let layout = Layout::parse(header.into()).map_err(Error::Damaged)?;
        self.inbox.settings.check(&layout)?;
        *self.latest_layout.lock() = Some(layout.clone());
        Ok(layout)
    }

    pub(super) fn admit(&self, peer: &str) -> Result<(), Fault> {
        (self.admit)(peer)
            .then_some(())
            .ok_or_else(|| Fault::unauthenticated(format!("{peer} may not send models here")))
    }
}

/// Takes models from fedferry's [`TensorSender`](super::TensorSender) and from NVFlare's tensor stream, and keeps them
/// by peer and task. Clones share them.
///
/// NVFlare ends a stream that was cut just as it ends a whole one, so compare such a model with what you expect.
#[derive(Clone)]
pub struct TensorReceiver(pub(super) Arc<Intake>);

impl TensorReceiver {
    /// Starts to set up a receiver for the models of tasks, or for those of results.
    pub fn builder(topic: Topic) -> ReceiverBuilder {
        let (admit, place) = (
            Box::new(|_: &str| true),
            Box::new(|_: &Offer<'_>| Ok(Placement::default())),
        );
        ReceiverBuilder {
            topic,
            settings: ReceiverSettings::default(),
            admit,
            place,
            on_end: None,
        }
    }

    /// Waits for the end of the latest attempt to send a model, whether that came before this call or comes after.
    /// It gives up after the timeout with no progress. The model stays until it is taken. Cancel-safe.
    pub async fn wait(&self, peer: &str, task: &str) -> Result<Received, Error> {
        self.0.inbox.wait(peer, task, || false).await
    }

    /// As [`wait`](Self::wait), but any bulk data on the link from `cell` to `peer` counts as progress. That suits a
    /// link so slow, or so full, that one block may take longer than the timeout.
    pub async fn wait_on(&self, cell: &Cell, peer: &str, task: &str) -> Result<Received, Error> {
        self.0
            .inbox
            .wait(peer, task, || {
                cell.is_busy(peer, self.0.inbox.settings.timeout)
            })
            .await
    }

    /// As [`wait`](Self::wait), for a thread that runs no async code.
    pub fn wait_blocking(&self, peer: &str, task: &str) -> Result<Received, Error> {
        let timer = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .build();
        timer
            .map_err(|error| Error::Invalid(format!("cannot wait: {error}")))?
            .block_on(self.wait(peer, task))
    }

    /// Removes a model that has arrived whole, and returns it.
    pub fn take(&self, peer: &str, task: &str) -> Option<Received> {
        self.0.inbox.take(peer, task)
    }

    /// Returns the Shareable `message` with a model merged into its DXO, and so in memory. Nested maps are merged, and
    /// other values are kept. The model is taken only if that succeeds. It blocks while it reads.
    pub fn merge(
        &self,
        peer: &str,
        task: &str,
        message: &Value,
        flavor: Flavor,
    ) -> Result<Shareable, MergeError> {
        let received = self
            .0
            .inbox
            .outcome(peer, task)
            .ok_or(MergeError::NoTensors)??;
        let merged = nvflare::merge(&received.model, &received.form, message, flavor)?;
        self.take(peer, task);
        Ok(merged)
    }

    /// How far the latest attempt has come, if one has begun.
    pub fn progress(&self, peer: &str, task: &str) -> Option<Progress> {
        self.0.inbox.progress(peer, task)
    }

    /// What counts against the limits now.
    pub fn unclaimed(&self) -> Unclaimed {
        self.0.inbox.unclaimed()
    }

    /// Forgets that an attempt failed, but not its blocks, so that [`wait`](Self::wait) waits for the next one.
    pub fn expect_retry(&self, peer: &str, task: &str) {
        self.0.inbox.expect_retry(peer, task);
    }

    /// Forgets one model. A transfer under way is ended, and its sender and those who wait are told.
    pub async fn cancel(&self, peer: &str, task: &str) {
        self.0
            .inbox
            .cancel(|from, id| (from, id) == (peer, task))
            .await;
    }

    /// [Cancels](Self::cancel) every model. Finished files stay, and so do those that transfers resume from.
    pub async fn clear(&self) {
        self.0.inbox.cancel(|_, _| true).await;
    }
}
