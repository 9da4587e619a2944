use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::MutexGuard;
use tokio::time::Instant;

use super::{Attempt, Ended, Inbox, Key, Outcome, Slot, UNNAMED, Unfinished, usage};
use crate::net::blocks::Appetite;
use crate::net::off_thread;
use crate::{Error, Progress};

/// One attempt's right to its slot, which lasts until a newer attempt begins.
#[derive(Clone)]
pub(in crate::net) struct Ticket {
    pub(super) inbox: Arc<Inbox>,
    pub(super) key: Key,
    pub(super) attempt: Arc<Attempt>,
    pub(in crate::net) unfinished: Arc<tokio::sync::Mutex<Unfinished>>,
}

impl Ticket {
    pub(in crate::net) fn number(&self) -> u64 {
        self.attempt.number
    }

    pub(in crate::net) fn task(&self) -> &str {
        &self.key.1
    }

    pub(in crate::net) fn appetite(&self) -> MutexGuard<'_, Appetite> {
        self.attempt.appetite.lock()
    }

    fn slot<'a>(&self, slots: &'a mut BTreeMap<Key, Slot>) -> Option<&'a mut Slot> {
        slots
            .get_mut(&self.key)
            .filter(|_| !self.attempt.outdated.is_cancelled())
    }

    /// Counts the attempt as `bytes` in all, if the limit allows that.
    pub(in crate::net) fn reserve(&self, bytes: u64) -> Result<(), Error> {
        let (mut slots, limit) = (self.inbox.slots.lock(), self.inbox.settings.max_bytes);
        let used = usage(&slots).bytes;
        let slot = self.slot(&mut slots).ok_or(Error::Cancelled)?;
        if (used - slot.reserved).saturating_add(bytes) > limit {
            return Err(Error::Invalid(format!(
                "with its {bytes} bytes, unclaimed models are past the limit of {limit}"
            )));
        }
        slot.reserved = bytes;
        Ok(())
    }

    pub(in crate::net) fn advance(&self, progress: Progress) {
        let mut pulse = self.attempt.pulse.lock();
        (pulse.last, pulse.progress) = (Instant::now(), progress);
    }

    /// Runs a blocking step, during which nobody's wait times out.
    pub(in crate::net) async fn work<T: Send + 'static>(
        &self,
        step: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.attempt.pulse.lock().busy += 1;
        let _rested = OnDrop(Some(|| {
            let mut pulse = self.attempt.pulse.lock();
            (pulse.last, pulse.busy) = (Instant::now(), pulse.busy - 1);
        }));
        off_thread(&self.inbox.workers, step).await
    }

    /// Runs a part of the attempt. If that fails or is dropped, so ends the attempt.
    pub(in crate::net) async fn guard<T>(
        &self,
        part: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let mut dropped = OnDrop(Some(|| self.end(Err(Error::Cancelled))));
        let outcome = self
            .attempt
            .outdated
            .run_until_cancelled(part)
            .await
            .unwrap_or(Err(Error::Cancelled));
        dropped.0 = None;
        outcome.inspect_err(|error| self.end(Err(error.clone())))
    }

    /// Tells those who wait, unless the attempt has ended or is outdated.
    pub(in crate::net) fn end(&self, outcome: Outcome) {
        let (mut slots, (peer, task)) = (self.inbox.slots.lock(), &self.key);
        let Some(slot) = self
            .slot(&mut slots)
            .filter(|slot| slot.ending.set(outcome.clone()).is_ok())
        else {
            return;
        };
        self.attempt.pulse.lock().last = Instant::now();
        if let Ok(whole) = &outcome {
            (slot.whole, slot.reserved) = (Some(whole.clone()), 0);
        } else if self.attempt.is_stream {
            // Nothing can go on from a stream's beginning.
            (slot.unfinished, slot.reserved) = Default::default();
            self.attempt.outdated.cancel();
        } else if slot
            .unfinished
            .try_lock()
            .is_ok_and(|mut it| it.blocks.take_if(|it| it.is_on_disk()).is_some())
        {
            slot.reserved = 0; // and its file is free for whoever resumes, under any name
        }
        if task == UNNAMED {
            let waiting = slots
                .iter()
                .filter(|(key, slot)| key.0 == *peer && slot.attempt.is_none());
            for (_, slot) in waiting {
                _ = slot.ending.set(outcome.clone()); // an earlier outcome stays
            }
        }
        drop(slots);
        if let Some(on_end) = &self.inbox.on_end {
            on_end(&Ended {
                peer,
                task,
                outcome: &outcome,
            });
        }
    }

    /// Removes the slot without a word to anyone.
    pub(in crate::net) fn withdraw(&self) {
        let mut slots = self.inbox.slots.lock();
        if self.slot(&mut slots).is_some() {
            slots.remove(&self.key);
        }
    }
}

struct OnDrop<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|action| action());
    }
}
