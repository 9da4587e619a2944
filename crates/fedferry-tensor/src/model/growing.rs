//! A model that can be read and sent while it is still being written or received.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, RwLock};
use std::task::Waker;

use super::Computed;
use crate::{Error, Model};

/// A model whose blocks are still being written or received. Clones share it.
#[derive(Debug, Clone)]
pub struct Growing {
    model: Model,
    growth: Arc<Growth>,
}

impl Growing {
    /// Reading or sending it waits for each block, and fails with [`Error::Cancelled`] once it has been given up.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Whether its maker has finished it without an error.
    pub fn is_whole(&self) -> bool {
        self.growth.state().stage == Stage::Whole
    }

    /// Whether its maker has failed, or someone has called [`give_up`](Self::give_up).
    pub fn is_given_up(&self) -> bool {
        self.growth.state().stage == Stage::GivenUp
    }

    /// Fails all who read it, now or later. Its maker goes on.
    pub fn give_up(&self) {
        self.growth.give_up();
    }
}

/// The maker's end of a [`Growing`]. Dropping it unfinished gives that up.
#[derive(Debug)]
pub(crate) struct Feed(Growing);

impl Feed {
    /// `source` has each block that has been added.
    pub(crate) fn new(source: Model) -> Self {
        let growth = Arc::new(Growth {
            source: RwLock::new(Some(source.clone())),
            state: Mutex::default(),
            changed: Condvar::new(),
        });
        let mut model = Model::made_by(source.layout().clone(), growth.clone());
        model.hashes = source.hashes;
        model.quantizer = source.quantizer;
        model.growth = Some(growth.clone());
        Self(Growing { model, growth })
    }

    pub(crate) fn growing(&self) -> &Growing {
        &self.0
    }

    /// Lets readers have a block, as soon as all before it have been added too.
    pub(crate) fn add(&self, offset: u64, len: usize) {
        self.0.growth.change(|state| {
            state.out_of_order.insert(offset, len as u64);
            while let Some(len) = state.out_of_order.remove(&state.ready) {
                state.ready += len;
            }
        });
    }

    /// As [`add`](Self::add). The block is hashed at once, while it is in the processor's cache.
    pub(crate) fn add_data(&self, offset: u64, data: &[u8]) {
        #[cfg(feature = "net")]
        self.0.model.note_hash(offset, blake3::hash(data));
        self.add(offset, data.len());
    }

    /// Gives the `finished` model all that is known of its blocks.
    pub(crate) fn finish(self, mut finished: Model) -> Model {
        self.0.growth.change(|state| {
            if state.stage == Stage::Growing {
                state.stage = Stage::Whole;
            }
        });
        finished.hashes = self.0.model.hashes.clone();
        finished.quantizer = self.0.model.quantizer.clone();
        finished
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        if !self.0.is_whole() {
            self.0.give_up();
        }
    }
}

#[derive(Debug)]
pub(crate) struct Growth {
    /// Each read holds the lock. So once this is taken away, its file is closed and may be written over.
    source: RwLock<Option<Model>>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    /// All data before this offset can be read.
    ready: u64,
    /// The lengths of later blocks that are done, by their offsets.
    out_of_order: BTreeMap<u64, u64>,
    stage: Stage,
    /// Of the senders that wait for a block.
    wakers: Vec<Waker>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq)]
enum Stage {
    #[default]
    Growing,
    Whole,
    GivenUp,
}

impl State {
    fn lacks(&self, end: u64) -> bool {
        self.ready < end && self.stage == Stage::Growing
    }
}

impl Growth {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state();
        change(&mut state);
        let wakers = std::mem::take(&mut state.wakers);
        drop(state);
        self.changed.notify_all();
        wakers.into_iter().for_each(Waker::wake);
    }

    fn give_up(&self) {
        let mut source = self.source.write().unwrap_or_else(PoisonError::into_inner);
        *source = None;
        self.change(|state| state.stage = Stage::GivenUp);
    }

    /// Whether the data before `end` has yet to come.
    #[cfg(feature = "net")]
    pub(crate) fn lacks(&self, end: u64) -> bool {
        self.state().lacks(end)
    }

    /// Waits for the data before `end`, without holding a thread.
    #[cfg(feature = "net")]
    pub(crate) async fn reach(&self, end: u64) -> Result<(), Error> {
        use std::task::Poll;

        let poll = |context: &mut std::task::Context<'_>| {
            let mut state = self.state();
            if state.stage == Stage::GivenUp {
                return Poll::Ready(Err(Error::Cancelled));
            }
            if !state.lacks(end) {
                return Poll::Ready(Ok(()));
            }
            if !state.wakers.iter().any(|it| it.will_wake(context.waker())) {
                state.wakers.push(context.waker().clone());
            }
            Poll::Pending
        };
        std::future::poll_fn(poll).await
    }
}

impl Computed for Growth {
    fn fill(&self, position: u64, buffer: &mut [u8]) -> Result<(), Error> {
        let end = position + buffer.len() as u64;
        drop(self.changed.wait_while(self.state(), |it| it.lacks(end)));
        let source = self.source.read().unwrap_or_else(PoisonError::into_inner);
        let source = source.as_ref().ok_or(Error::Cancelled)?;
        source.read_at(position, buffer)
    }
}
