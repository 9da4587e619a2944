//! The ways to carry messages.

mod folder;
mod linux;
mod memory;
mod unix;

use std::time::Duration;

pub use folder::FolderPipe;
pub use memory::MemoryPipe;
pub use unix::{UnixListener, UnixPipe};

use crate::{Error, Message};

/// How many messages may wait in a pipe that has no buffer of the system's.
const BACKLOG: usize = 64;

/// One end of an ordered, two-way link that carries any number of named channels. One thread may send while another
/// receives. Dropping an end closes it.
pub trait Pipe: Send + Sync {
    /// Sends a message. It blocks while the other end is behind, until the pipe is closed.
    fn send(&self, message: Message) -> Result<(), Error>;
    /// Waits for a message. After `silence` without a byte, the other end counts as gone.
    fn receive(&self, silence: Duration) -> Result<Message, Error>;
    /// Closes both directions, and wakes any thread that is waiting on them. What was sent can still be received.
    fn close(&self);
}

impl Pipe for Box<dyn Pipe> {
    fn send(&self, message: Message) -> Result<(), Error> {
        (**self).send(message)
    }

    fn receive(&self, silence: Duration) -> Result<Message, Error> {
        (**self).receive(silence)
    }

    fn close(&self) {
        (**self).close();
    }
}
