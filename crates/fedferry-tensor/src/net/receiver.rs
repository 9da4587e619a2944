use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use fedferry_core::{Shareable, Value};
use fedferry_net::{Cell, Fault};

use super::inbox::{Inbox, OnEnd};
use super::nvflare::Traffic;
use super::{DEFAULT_CHANNEL, Flavor, MergeError, Offer, Placement, Received, Topic, Unclaimed, blocks, nvflare};
use crate::layout::{MAX_HEADER, MAX_TENSORS};
use crate::{Error, Layout, Progress};

type Admit = Box<dyn Fn(&str) -> bool + Send + Sync>;
type Place = Box<dyn Fn(&Offer<'_>) -> Result<Placement, String> + Send + Sync>;

/// Where a [`TensorReceiver`] listens and keeps things, and its limits.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReceiverSettings {
    /// The default is `tensor_stream`.
    pub channel: String,
    /// Where models wait, in files that have no name. The default, `None`, keeps them in memory.
    pub folder: Option<PathBuf>,
    /// Whether NVFlare's tensor stream is taken too, as it is by default. On one cell only the receiver that was
    /// registered last gets it.
    pub nvflare: bool,
    /// How long a wait lasts with no progress. The default is 5 s.
    pub timeout: Duration,
    /// How long a model, or the beginning of one, is kept for someone to take it. The default is an hour.
    pub keep_for: Duration,
    /// Unclaimed models. The default is 4,096.
    pub max_models: usize,
    /// Their bytes. The default is 16 GiB in memory, and 4 TiB [on disk](Self::on_disk).
    pub max_bytes: u64,
    /// Tensors in one model. The default is 1,000,000, and no model can have more.
    pub max_tensors: usize,
    /// Bytes in one model's header. The default is 100,000,000, and no model can have more.
    pub max_header: u64,
}

impl Default for ReceiverSettings {
    fn default() -> Self {
        Self {
            channel: DEFAULT_CHANNEL.into(),
            folder: None,
            nvflare: true,
            timeout: Duration::from_secs(5),
            keep_for: Duration::from_secs(3600),
            max_models: 4096,
            max_bytes: 16 << 30,
            max_tensors: MAX_TENSORS,
            max_header: MAX_HEADER,
        }
    }
}

impl ReceiverSettings {
    /// The defaults for models that wait in `folder`.
    pub fn on_disk(folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()), max_bytes: 4 << 40, ..Self::default() }
    }

    pub(super) fn check(&self, layout: &Layout) -> Result<(), Error> {
        let Self { max_tensors, max_header, .. } = *self;
        if layout.tensors().len() > max_tensors || layout.header().len() as u64 > max_header {
            let limits = format!("{max_tensors} tensors or {max_header} bytes of header");
            return Err(Error::Invalid(format!("the model is past the limit of {limits}")));
        }
        Ok(())
    }
}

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
        Self { admit: Box::new(admit), ..self }
    }

    /// Has `place` see the layout that a fedferry peer sends before any data, and place the model or refuse it.
    /// NVFlare sends no layout, so its models always go where the settings say.
    pub fn place(self, place: impl Fn(&Offer<'_>) -> Result<Placement, String> + Send + Sync + 'static) -> Self {
        Self { place: Box::new(place), ..self }
    }

    /// Calls `on_end` whenever a transfer ends. It must not block.
    pub fn on_end(self, on_end: impl Fn(&super::Ended<'_>) + Send + Sync + 'static) -> Self {
        Self { on_end: Some(Box::new(on_end)), ..self }
    }

    /// Starts to serve on `cell`.
    pub fn register(self, cell: &Cell) -> TensorReceiver {
        let Self { topic, settings, admit, place, on_end } = self;
        let (inbox, traffic) = (Inbox::new(settings, cell.workers(), on_end), Traffic::new(cell.workers()));
        let intake = Arc::new(Intake { topic, inbox, admit, place, traffic });
        blocks::serve(cell, &intake);
        if intake.inbox.settings.nvflare {
            nvflare::serve(cell, &intake);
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
}

impl Intake {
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
        let (admit, place) = (Box::new(|_: &str| true), Box::new(|_: &Offer<'_>| Ok(Placement::default())));
        ReceiverBuilder { topic, settings: ReceiverSettings::default(), admit, place, on_end: None }
    }

    /// Waits for the end of the latest attempt to send a model, whether that came before this call or comes after.
    /// It gives up after the timeout with no progress. The model stays until it is taken. Cancel-safe.
    pub async fn wait(&self, peer: &str, task: &str) -> Result<Received, Error> {
        self.0.inbox.wait(peer, task, || false).await
    }

    /// As [`wait`](Self::wait), but any bulk data on the link from `cell` to `peer` counts as progress. That suits a
    /// link so slow, or so full, that one block may take longer than the timeout.
    pub async fn wait_on(&self, cell: &Cell, peer: &str, task: &str) -> Result<Received, Error> {
        self.0.inbox.wait(peer, task, || cell.is_busy(peer, self.0.inbox.settings.timeout)).await
    }

    /// As [`wait`](Self::wait), for a thread that runs no async code.
    pub fn wait_blocking(&self, peer: &str, task: &str) -> Result<Received, Error> {
        let timer = tokio::runtime::Builder::new_current_thread().enable_time().build();
        timer.map_err(|error| Error::Invalid(format!("cannot wait: {error}")))?.block_on(self.wait(peer, task))
    }

    /// Removes a model that has arrived whole, and returns it.
    pub fn take(&self, peer: &str, task: &str) -> Option<Received> {
        self.0.inbox.take(peer, task)
    }

    /// Returns the Shareable `message` with a model merged into its DXO, and so in memory. Nested maps are merged, and
    /// other values are kept. The model is taken only if that succeeds. It blocks while it reads.
    pub fn merge(&self, peer: &str, task: &str, message: &Value, flavor: Flavor) -> Result<Shareable, MergeError> {
        let received = self.0.inbox.outcome(peer, task).ok_or(MergeError::NoTensors)??;
        nvflare::merge(&received, message, flavor).inspect(|_| _ = self.take(peer, task))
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
        self.0.inbox.cancel(|from, id| (from, id) == (peer, task)).await;
    }

    /// [Cancels](Self::cancel) every model. Finished files stay, and so do those that transfers resume from.
    pub async fn clear(&self) {
        self.0.inbox.cancel(|_, _| true).await;
    }
}
