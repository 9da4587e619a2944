//! The one owner of what has arrived and what is arriving, by peer and task.

mod ticket;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Once};
use std::time::Duration;

use fedferry_net::Workers;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

pub(in crate::net) use ticket::Ticket;

use super::ReceiverSettings;
use crate::net::Form;
use crate::net::blocks::{Appetite, Partial};
use crate::net::nvflare::stream::OpenStream;
use crate::net::store::Store;
use crate::{Error, Model, Progress};

/// Stands for the task of what a peer sends before it has named one.
pub(in crate::net) const UNNAMED: &str = "";
const MAX_TASK: usize = 1024;
const MANY_SLOTS: usize = 64;

type Key = (String, String);
type Outcome = Result<Received, Error>;
pub(in crate::net) type OnEnd = Box<dyn Fn(&Ended<'_>) + Send + Sync>;

/// A model that has arrived whole.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Received {
    /// Its tensors. The keys of nested maps are joined with `/`.
    pub model: Model,
    /// Its file, if it was [placed](crate::net::Placement::at) in one.
    pub path: Option<PathBuf>,
    /// The bytes that the latest attempt brought. What was here already does not count.
    pub bytes_sent: u64,
    /// How it was nested.
    pub form: Form,
}

/// A transfer that has ended, well or not.
#[derive(Debug)]
#[non_exhaustive]
pub struct Ended<'a> {
    /// The cell that sent.
    pub peer: &'a str,
    /// Empty if the transfer failed before it named one.
    pub task: &'a str,
    /// The model, or why there is none.
    pub outcome: &'a Result<Received, Error>,
}

/// What a receiver keeps that nobody has taken, whole or still arriving.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub struct Unclaimed {
    /// How many models.
    pub models: usize,
    /// Their bytes, with those that were announced and have yet to come.
    pub bytes: u64,
}

pub(in crate::net) struct Inbox {
    pub(in crate::net) settings: ReceiverSettings,
    pub(in crate::net) store: Store,
    pub(in crate::net) workers: Workers,
    on_end: Option<OnEnd>,
    slots: Mutex<BTreeMap<Key, Slot>>,
    /// When those that had expired were last removed.
    swept: Mutex<Instant>,
    sweeper: Once,
}

struct Slot {
    /// Of the latest attempt, or of the next if there has been none. Those who wait hold it, so they hear of that
    /// attempt's end whatever becomes of the slot.
    ending: Arc<SetOnce<Outcome>>,
    /// Stays until a repeat is whole too.
    whole: Option<Received>,
    attempt: Option<Arc<Attempt>>,
    reserved: u64,
    unfinished: Arc<tokio::sync::Mutex<Unfinished>>,
    made: Instant,
}

/// What has arrived of a model. It is locked by the attempt that is at work.
#[derive(Default)]
pub(in crate::net) struct Unfinished {
    pub(in crate::net) blocks: Option<Partial>,
    pub(in crate::net) stream: Option<OpenStream>,
}

struct Attempt {
    number: u64,
    is_stream: bool,
    outdated: CancellationToken,
    pulse: Mutex<Pulse>,
    appetite: Mutex<Appetite>,
}

struct Pulse {
    last: Instant,
    /// Steps of ours under way, such as a sync. Their time is not the peer's silence.
    busy: u32,
    progress: Progress,
}

fn key(peer: &str, task: &str) -> Key {
    (peer.into(), task.into())
}

impl Slot {
    fn new() -> Self {
        let (ending, whole, attempt, reserved, unfinished) = Default::default();
        Self {
            ending,
            whole,
            attempt,
            reserved,
            unfinished,
            made: Instant::now(),
        }
    }

    fn quiet_for(&self) -> Option<Duration> {
        let pulse = self.attempt.as_ref()?.pulse.lock();
        Some(if pulse.busy > 0 {
            Duration::ZERO
        } else {
            pulse.last.elapsed()
        })
    }

    fn outcome(&self) -> Option<Outcome> {
        self.whole
            .clone()
            .map(Ok)
            .or_else(|| self.ending.get().cloned())
    }

    fn renew(&mut self) {
        if self.ending.initialized() {
            self.ending = Arc::default();
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Some(attempt) = &self.attempt {
            attempt.outdated.cancel();
        }
        // An attempt that has ended keeps its outcome.
        _ = self.ending.set(Err(Error::Cancelled));
    }
}

fn usage(slots: &BTreeMap<Key, Slot>) -> Unclaimed {
    let size = |slot: &Slot| {
        slot.whole
            .as_ref()
            .map_or(0, |whole| whole.model.layout().data_len())
    };
    Unclaimed {
        models: slots.values().filter(|slot| slot.attempt.is_some()).count(),
        bytes: slots.values().fold(0, |sum: u64, slot| {
            sum.saturating_add(slot.reserved).saturating_add(size(slot))
        }),
    }
}

impl Inbox {
    pub(in crate::net) fn new(
        settings: ReceiverSettings,
        workers: Workers,
        on_end: Option<OnEnd>,
    ) -> Arc<Self> {
        let store = Store {
            folder: settings.folder.clone(),
        };
        Arc::new(Self {
            settings,
            store,
            workers,
            on_end,
            slots: Mutex::default(),
            swept: Mutex::new(Instant::now()),
            sweeper: Once::new(),
        })
    }

    /// Locks the slots, less those that have expired. Many are looked through only now and then, or the work would
    /// grow with the square of their number.
    fn slots(&self) -> MutexGuard<'_, BTreeMap<Key, Slot>> {
        let mut slots = self.slots.lock();
        let mut swept = self.swept.lock();
        if slots.len() > MANY_SLOTS && swept.elapsed() < self.settings.keep_for / 8 {
            return slots;
        }
        *swept = Instant::now();
        slots.retain(|_, slot| {
            let is_awaited = !slot.ending.initialized() && Arc::strong_count(&slot.ending) > 1;
            is_awaited
                || slot.quiet_for().unwrap_or_else(|| slot.made.elapsed()) < self.settings.keep_for
        });
        slots
    }

    /// Starts an attempt, which ends the one before. Those who waited for that wait for this one.
    pub(in crate::net) fn begin(
        self: &Arc<Self>,
        peer: &str,
        task: &str,
        is_stream: bool,
    ) -> Result<Ticket, Error> {
        self.sweeper.call_once(|| {
            let (inbox, every) = (
                Arc::downgrade(self),
                (self.settings.keep_for / 4).max(Duration::from_millis(10)),
            );
            tokio::spawn(async move {
                while inbox.upgrade().map(|inbox| inbox.unclaimed()).is_some() {
                    sleep(every).await;
                }
            });
        });
        if task.len() > MAX_TASK {
            return Err(Error::Invalid(format!(
                "the task's id is past the limit of {MAX_TASK} bytes"
            )));
        }
        let (mut slots, limit) = (self.slots(), self.settings.max_models);
        forget_unnamed_failure(&mut slots, peer);
        let known = slots.get(&key(peer, task));
        let is_full = slots.len() >= limit && usage(&slots).models >= limit;
        if is_full && known.is_none_or(|slot| slot.attempt.is_none()) {
            let error = Error::Invalid(format!("the limit of {limit} unclaimed models is reached"));
            if let Some(slot) = known {
                _ = slot.ending.set(Err(error.clone())); // an earlier outcome stays
            }
            return Err(error);
        }
        let slot = slots.entry(key(peer, task)).or_insert_with(Slot::new);
        let pulse = Mutex::new(Pulse {
            last: Instant::now(),
            busy: 0,
            progress: Progress::default(),
        });
        let number = uuid::Uuid::new_v4().as_u64_pair().1;
        let attempt = Arc::new(Attempt {
            number,
            is_stream,
            outdated: CancellationToken::new(),
            pulse,
            appetite: Mutex::default(),
        });
        if let Some(older) = slot.attempt.replace(attempt.clone()) {
            older.outdated.cancel();
        }
        slot.renew();
        Ok(Ticket {
            inbox: self.clone(),
            key: key(peer, task),
            attempt,
            unfinished: slot.unfinished.clone(),
        })
    }

    /// The peer's attempt with this number, or with `None` its stream, unless that has ended.
    pub(in crate::net) fn under_way(
        self: &Arc<Self>,
        peer: &str,
        number: Option<u64>,
    ) -> Option<Ticket> {
        self.slots()
            .range(key(peer, UNNAMED)..)
            .take_while(|(key, _)| key.0 == peer)
            .filter(|(_, slot)| !slot.ending.initialized())
            .find_map(|(key, slot)| {
                let attempt = slot
                    .attempt
                    .clone()
                    .filter(|it| number.map_or(it.is_stream, |number| number == it.number))?;
                Some(Ticket {
                    inbox: self.clone(),
                    key: key.clone(),
                    attempt,
                    unfinished: slot.unfinished.clone(),
                })
            })
    }

    pub(in crate::net) async fn wait(
        &self,
        peer: &str,
        task: &str,
        is_busy: impl Fn() -> bool,
    ) -> Outcome {
        let (mut began, wanted, patience) =
            (Instant::now(), key(peer, task), self.settings.timeout);
        let ending = {
            let mut slots = self.slots();
            if let Some(outcome) = outcome(&slots, peer, task) {
                return outcome;
            }
            slots
                .entry(wanted.clone())
                .or_insert_with(Slot::new)
                .ending
                .clone()
        };
        loop {
            let quiet =
                [&wanted, &key(peer, UNNAMED)].map(|key| self.slots.lock().get(key)?.quiet_for());
            let left = patience.saturating_sub(
                quiet
                    .into_iter()
                    .flatten()
                    .fold(began.elapsed(), Duration::min),
            );
            match timeout(left, ending.wait()).await {
                Ok(outcome) => return outcome.clone(),
                Err(_) if left.is_zero() && is_busy() => began = Instant::now(),
                Err(_) if left.is_zero() => {
                    let bytes = self
                        .progress(peer, task)
                        .map_or(0, |progress| progress.done);
                    return Err(fedferry_net::Error::idle(peer, patience, bytes).into());
                }
                Err(_) => {}
            }
        }
    }

    /// How the latest attempt ended, if it has.
    pub(in crate::net) fn outcome(&self, peer: &str, task: &str) -> Option<Outcome> {
        outcome(&self.slots(), peer, task)
    }

    pub(in crate::net) fn progress(&self, peer: &str, task: &str) -> Option<Progress> {
        Some(
            self.slots
                .lock()
                .get(&key(peer, task))?
                .attempt
                .as_ref()?
                .pulse
                .lock()
                .progress,
        )
    }

    /// Removes a model if it is whole.
    pub(in crate::net) fn take(&self, peer: &str, task: &str) -> Option<Received> {
        let mut slots = self.slots();
        let slot = slots.get_mut(&key(peer, task))?;
        let whole = slot.whole.take()?;
        // A repeat that is under way goes on, so that its sender hears of no failure.
        if slot.ending.initialized() {
            slots.remove(&key(peer, task));
        }
        Some(whole)
    }

    pub(in crate::net) fn expect_retry(&self, peer: &str, task: &str) {
        let mut slots = self.slots();
        forget_unnamed_failure(&mut slots, peer);
        if let Some(slot) = slots.get_mut(&key(peer, task))
            && slot.whole.is_none()
        {
            slot.renew();
        }
    }

    /// Ends what `is_chosen` picks by peer and task, and returns once its files are let go.
    pub(in crate::net) async fn cancel(&self, is_chosen: impl Fn(&str, &str) -> bool) {
        let slots: Vec<_> = self
            .slots()
            .extract_if(.., |(peer, task), _| is_chosen(peer, task))
            .collect();
        for ((peer, task), slot) in slots {
            if slot.attempt.is_some()
                && slot.ending.set(Err(Error::Cancelled)).is_ok()
                && let Some(on_end) = &self.on_end
            {
                on_end(&Ended {
                    peer: &peer,
                    task: &task,
                    outcome: &Err(Error::Cancelled),
                });
            }
            let unfinished = slot.unfinished.clone();
            drop(slot);
            *unfinished.lock().await = Unfinished::default();
        }
    }

    pub(in crate::net) fn unclaimed(&self) -> Unclaimed {
        usage(&self.slots())
    }
}

/// A failure from before a task was named counts for every task that the peer has not begun.
fn outcome(slots: &BTreeMap<Key, Slot>, peer: &str, task: &str) -> Option<Outcome> {
    let own = slots.get(&key(peer, task));
    let unnamed = slots
        .get(&key(peer, UNNAMED))
        .filter(|_| own.is_none_or(|slot| slot.attempt.is_none()));
    own.and_then(Slot::outcome).or_else(|| unnamed?.outcome())
}

fn forget_unnamed_failure(slots: &mut BTreeMap<Key, Slot>, peer: &str) {
    let unnamed = key(peer, UNNAMED);
    if slots
        .get(&unnamed)
        .is_some_and(|slot| slot.ending.initialized())
    {
        slots.remove(&unnamed);
    }
}
