//! One call at a time, and its reply. No heartbeats go with them, since each end sees the other's process end.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;

use super::wire::{self, Call, Reply, Request};
use crate::{Error, Pipe, lock};

/// A step may take months.
const FOREVER: Duration = Duration::from_secs(u32::MAX as u64);

pub(super) struct Link {
    pipe: Mutex<Box<dyn Pipe>>,
    /// The id of the process that has connected. A forked child has the same socket.
    owner: u32,
    /// The numbers of what has been dropped since the last call.
    released: Mutex<Vec<u64>>,
}

/// No other thread's call comes between those of one turn.
pub(super) struct Turn<'a> {
    link: &'a Link,
    pipe: MutexGuard<'a, Box<dyn Pipe>>,
}

/// The coordinator keeps a model or a step's results under this number until it is dropped.
pub(super) struct Held {
    pub(super) link: Arc<Link>,
    pub(super) number: u64,
}

impl Drop for Held {
    fn drop(&mut self) {
        lock(&self.link.released).push(self.number);
    }
}

impl Link {
    pub(super) fn over(pipe: impl Pipe + 'static) -> Arc<Self> {
        Arc::new(Self {
            pipe: Mutex::new(Box::new(pipe)),
            owner: std::process::id(),
            released: Mutex::default(),
        })
    }

    pub(super) fn turn(&self) -> Result<Turn<'_>, Error> {
        // Before the lock, which a forked child may have inherited as taken.
        if std::process::id() != self.owner {
            let cause = "only the workflow's own process can use its job and its models";
            return Err(Error::Refused(cause.into()));
        }
        Ok(Turn {
            link: self,
            pipe: lock(&self.pipe),
        })
    }

    pub(super) fn call(&self, call: Call) -> Result<Reply, Error> {
        Ok(self.turn()?.call(call, Bytes::new())?.0)
    }
}

impl Turn<'_> {
    /// Tensor data goes beside a call or a reply.
    pub(super) fn call(&mut self, call: Call, data: Bytes) -> Result<(Reply, Bytes), Error> {
        let released = std::mem::take(&mut *lock(&self.link.released));
        let request = Request { released, call };
        let sent = wire::encode(&request, data).and_then(|message| self.pipe.send(message));
        sent.inspect_err(|_| lock(&self.link.released).extend(request.released))?;
        match wire::decode(&self.pipe.receive(FOREVER)?, "the coordinator")? {
            (Reply::Refused(cause), _) => Err(Error::Refused(cause)),
            (Reply::Gone(cause), _) => Err(Error::ModelIsGone(cause)),
            (Reply::TooFew { cause, failures }, _) => Err(Error::TooFewAnswers { cause, failures }),
            answered => Ok(answered),
        }
    }
}

pub(super) fn unexpected() -> Error {
    Error::Malformed("the coordinator's reply does not fit the call".into())
}
