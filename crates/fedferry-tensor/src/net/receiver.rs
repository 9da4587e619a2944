use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fedferry_core::{Map, Value};
use fedferry_net::{Body, Cell, Fault, Message, Request};
use tokio::sync::{Mutex, OwnedMutexGuard, watch};
use tokio::time::timeout;

use super::partial::Partial;
use super::{BLOCKS_FEATURE, CHANNEL, FOLLOWS, HELD, RECORD_HEAD, Topic, blocks, off_thread};
use crate::layout::MAX_HEADER;
use crate::{Error, Layout, Model, Progress};

/// Models that may be arriving or unclaimed at once.
const MAX_SLOTS: usize = 4096;

/// A peer's wish to send a model.
#[derive(Debug)]
#[non_exhaustive]
pub struct Offer<'a> {
    /// The cell that sends.
    pub peer: &'a str,
    /// The task that the model belongs to. It is the peer's text, so keep it out of paths.
    pub task: &'a str,
    /// What the model holds.
    pub layout: &'a Layout,
}

/// Where an accepted model goes.
pub struct Placement {
    pub(super) path: PathBuf,
    pub(super) basis: Option<Model>,
    pub(super) durable: bool,
    on_progress: Box<dyn FnMut(Progress) + Send>,
}

impl Placement {
    /// Into the file `path`, which is replaced once the model is whole, verified and safe on disk.
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), basis: None, durable: true, on_progress: Box::new(drop) }
    }

    /// Blocks that `basis` has in the same place are copied from it instead of sent.
    pub fn basis(self, basis: Option<Model>) -> Self {
        Self { basis, ..self }
    }

    /// Does not wait for the disk, as [`ModelWriter::finish_unsynced`](crate::ModelWriter::finish_unsynced).
    pub fn unsynced(self) -> Self {
        Self { durable: false, ..self }
    }

    /// Calls `on_progress` after each block.
    pub fn on_progress(self, on_progress: impl FnMut(Progress) + Send + 'static) -> Self {
        Self { on_progress: Box::new(on_progress), ..self }
    }
}

/// A model that has arrived whole.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Received {
    /// The model.
    pub model: Model,
    /// Its file.
    pub path: PathBuf,
}

/// Takes the models that peers [`send`](super::send), and keeps them by peer and task. Clones share them.
#[derive(Clone)]
pub struct TensorReceiver(Arc<Inner>);

type Key = (String, String);
type Accept = Box<dyn Fn(&Offer<'_>) -> Result<Placement, String> + Send + Sync>;

struct Inner {
    accept: Accept,
    slots: watch::Sender<HashMap<Key, Slot>>,
}

#[derive(Default)]
struct Slot {
    /// Each offer starts a new attempt, and ends the one before.
    attempt: u64,
    state: State,
    /// Locked by the attempt that is at work.
    partial: Arc<Mutex<Option<Partial>>>,
}

#[derive(Default)]
enum State {
    /// It is the peer's turn.
    #[default]
    Waiting,
    /// It is ours, and the network's idle limit applies.
    Working,
    Ended(Result<Received, Error>),
}

impl TensorReceiver {
    /// Serves `topic` on `cell`. `accept` sees each layout before any data, and places the model or refuses it.
    pub fn register(
        cell: &Cell,
        topic: Topic,
        accept: impl Fn(&Offer<'_>) -> Result<Placement, String> + Send + Sync + 'static,
    ) -> Self {
        let receiver = Self(Arc::new(Inner { accept: Box::new(accept), slots: watch::Sender::default() }));
        let (offers, blocks) = (receiver.clone(), receiver.clone());
        cell.handle(CHANNEL, &topic.step("offer"), move |request| offers.clone().take_offer(request));
        cell.handle(CHANNEL, &topic.step("blocks"), move |request| blocks.clone().take_blocks(request));
        receiver
    }

    /// Waits for the end of the latest attempt to send a model, whether that came before this call or comes after.
    /// `patience` bounds only the time in which nothing is being sent. Cancel-safe.
    pub async fn wait(&self, peer: &str, task: &str, patience: Duration) -> Result<Received, Error> {
        let (key, mut slots) = ((peer.to_owned(), task.to_owned()), self.0.slots.subscribe());
        let state_is = |wanted: fn(&State) -> bool| {
            let key = &key;
            move |slots: &HashMap<Key, Slot>| wanted(slots.get(key).map_or(&State::Waiting, |slot| &slot.state))
        };
        loop {
            let begun =
                timeout(patience, slots.wait_for(state_is(|state| !matches!(state, State::Waiting)))).await.is_ok();
            if !begun {
                return Err(fedferry_net::Error::Idle { peer: peer.into(), limit: patience, bytes: 0 }.into());
            }
            let now = slots
                .wait_for(state_is(|state| !matches!(state, State::Working)))
                .await
                .map_err(|_| Error::Cancelled)?;
            if let Some(Slot { state: State::Ended(outcome), .. }) = now.get(&key) {
                return outcome.clone();
            }
        }
    }

    /// Forgets that an attempt failed, but not its blocks, so that [`wait`](Self::wait) waits for the next one.
    pub fn expect_retry(&self, peer: &str, task: &str) {
        self.0.slots.send_modify(|slots| {
            let slot = slots.get_mut(&(peer.into(), task.into()));
            slot.filter(|slot| matches!(slot.state, State::Ended(Err(_))))
                .into_iter()
                .for_each(|slot| slot.state = State::Waiting);
        });
    }

    /// Forgets every model. Finished files stay; transfers under way are ended, and their partial files removed.
    pub async fn clear(&self) {
        for slot in self.0.slots.send_replace(HashMap::new()).into_values() {
            slot.partial.lock().await.take();
        }
    }

    async fn take_offer(self, request: Request) -> Result<Message, Fault> {
        if request.message.body.remaining().is_none_or(|size| size > MAX_HEADER + (1 << 16)) {
            return Err(Fault::new(format!("the layout is past the limit of {MAX_HEADER} bytes")));
        }
        let offer = request.message.body.value().await?.into_map().unwrap_or_default();
        if !offer.list("features").iter().any(|feature| feature.as_str() == Some(BLOCKS_FEATURE)) {
            return Err(Fault::new("the two ends have no way of moving a model in common; update the older one"));
        }
        let key = (request.origin, offer.str("task").unwrap_or_default().to_owned());
        let attempt = self.begin(&key, None)?;
        let held = attempt.run(|partial| self.prepare(&key, offer, partial), |_| State::Waiting).await?;
        let features = Value::from_iter([BLOCKS_FEATURE]);
        Ok(Message::new(Map::new().with("features", features).with("attempt", attempt.number).with("held", held)))
    }

    async fn prepare(&self, key: &Key, offer: Map, mut partial: Guard) -> Result<Bytes, Error> {
        let (inner, (peer, task)) = (self.0.clone(), key.clone());
        off_thread(move || {
            let header = offer.bin("layout").cloned().unwrap_or_default();
            if offer.bin("layout_hash").is_none_or(|hash| blake3::hash(&header) != hash[..]) {
                return Err(Error::Damaged("the layout does not match its hash".into()));
            }
            let layout = Layout::parse(header.into()).map_err(Error::Damaged)?;
            let placement =
                (inner.accept)(&Offer { peer: &peer, task: &task, layout: &layout }).map_err(Error::Invalid)?;
            let resumed = Partial::resume(partial.take(), layout, placement)?;
            Ok(partial.insert(resumed).held().into())
        })
        .await
    }

    async fn take_blocks(self, request: Request) -> Result<Message, Fault> {
        let Message { headers, body } = request.message;
        let key = (request.origin, headers.str("task").unwrap_or_default().to_owned());
        let attempt = self.begin(&key, Some(headers.u64("attempt").unwrap_or(0)))?;
        attempt.run(|partial| store_blocks(body, partial), |received| State::Ended(Ok(received.clone()))).await?;
        Ok(Message::default())
    }

    /// Starts a new attempt, or goes on with the one that has the number `resumed`.
    fn begin(&self, key: &Key, resumed: Option<u64>) -> Result<Attempt<'_>, Fault> {
        let mut begun = Err(Fault::new("the offer is unknown or outdated; send the model again"));
        self.0.slots.send_modify(|slots| {
            if slots.len() >= MAX_SLOTS && !slots.contains_key(key) {
                begun = Err(Fault::new(format!("more than {MAX_SLOTS} models are unclaimed")));
                return;
            }
            let slot = match resumed {
                Some(number) => {
                    slots.get_mut(key).filter(|slot| slot.attempt == number && matches!(slot.state, State::Waiting))
                }
                None => Some(slots.entry(key.clone()).or_default()),
            };
            if let Some(slot) = slot {
                (slot.attempt, slot.state) = (resumed.unwrap_or_else(random_attempt), State::Working);
                begun = Ok(Attempt {
                    inner: &self.0,
                    key: key.clone(),
                    number: slot.attempt,
                    partial: slot.partial.clone(),
                });
            }
        });
        begun
    }
}

fn random_attempt() -> u64 {
    uuid::Uuid::new_v4().as_u64_pair().1
}

type Guard = OwnedMutexGuard<Option<Partial>>;

/// One step of one attempt. However the step ends, those who wait are told.
struct Attempt<'a> {
    inner: &'a Inner,
    key: Key,
    number: u64,
    partial: Arc<Mutex<Option<Partial>>>,
}

impl Attempt<'_> {
    async fn run<T, F: Future<Output = Result<T, Error>>>(
        &self,
        step: impl FnOnce(Guard) -> F,
        next: impl FnOnce(&T) -> State,
    ) -> Result<T, Fault> {
        let mut slots = self.inner.slots.subscribe();
        let outdated = async {
            drop(slots.wait_for(|slots| slots.get(&self.key).is_none_or(|slot| slot.attempt != self.number)).await)
        };
        let outcome = tokio::select! {
            outcome = async { step(self.partial.clone().lock_owned().await).await } => outcome,
            () = outdated => Err(Error::Cancelled),
        };
        self.settle(outcome.as_ref().map_or_else(|error| State::Ended(Err(error.clone())), next));
        outcome.map_err(|error| if error.is_transient() { Fault::unavailable(error) } else { Fault::new(error) })
    }

    fn settle(&self, state: State) {
        self.inner.slots.send_modify(|slots| {
            let slot = slots
                .get_mut(&self.key)
                .filter(|slot| slot.attempt == self.number && matches!(slot.state, State::Working));
            if let Some(slot) = slot {
                slot.state = state;
            }
        });
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        self.settle(State::Ended(Err(Error::Cancelled)));
    }
}

async fn store_blocks(mut body: Body, mut guard: Guard) -> Result<Received, Error> {
    let layout = guard.as_ref().ok_or(Error::Cancelled)?.layout().clone();
    for (offset, len) in blocks(&layout) {
        let head = body.read_exact(RECORD_HEAD).await?;
        let hash = blake3::Hash::from_slice(&head[1..]).map_err(|error| Error::Damaged(error.to_string()))?;
        let data = match head[0] {
            FOLLOWS => Some(body.read_exact(len).await?),
            HELD => None,
            other => return Err(Error::Damaged(format!("the block at byte {offset} is of the unknown kind {other}"))),
        };
        let progress = Progress { done: offset + len as u64, total: layout.data_len() };
        guard = off_thread(move || {
            let partial = guard.as_mut().ok_or(Error::Cancelled)?;
            partial.store(offset, len, hash, data.as_deref())?;
            (partial.placement.on_progress)(progress);
            Ok(guard)
        })
        .await?;
    }
    while let Some(more) = body.next().await? {
        if !more.is_empty() {
            return Err(Error::Damaged("it goes on after its last block".into()));
        }
    }
    off_thread(move || {
        let partial = guard.take().ok_or(Error::Cancelled)?;
        Ok(Received { path: partial.placement.path.clone(), model: partial.finish()? })
    })
    .await
}
