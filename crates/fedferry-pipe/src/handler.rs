use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crossbeam_channel::{RecvTimeoutError, Sender, bounded};

use crate::{Error, Message, Pipe};

const HEARTBEAT: &str = "_HEARTBEAT_";
const END: &str = "_END_";
const ABORT: &str = "_ABORT_";

/// How the ends of a pipe prove that they are alive. Any message counts as a heartbeat.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Liveness {
    /// Time between heartbeats. The default is 5 s.
    pub interval: Duration,
    /// The silence after which the other end is gone. The default is 30 s.
    pub gone_after: Duration,
}

impl Default for Liveness {
    fn default() -> Self {
        Self { interval: Duration::from_secs(5), gone_after: Duration::from_secs(30) }
    }
}

/// What a [`Handler`] hears. Anything but a message is the last event.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A message.
    Message(Message),
    /// The other end says that the work is over.
    End,
    /// The other end gave up, fell silent, closed the pipe or spoke nonsense.
    Broken(Error),
}

/// Keeps a pipe alive on threads of its own, so that its owner may be busy for hours. Dropping it closes the pipe.
pub struct Handler {
    pipe: Arc<dyn Pipe>,
    _stops_heartbeats: Sender<()>,
}

impl Handler {
    /// Starts the heartbeats, and calls `on_event` on another thread for everything that is heard.
    pub fn start(
        pipe: impl Pipe + 'static,
        liveness: Liveness,
        mut on_event: impl FnMut(Event) + Send + 'static,
    ) -> Self {
        let pipe: Arc<dyn Pipe> = Arc::new(pipe);
        let (stop, stopped) = bounded(0);
        let (beating, reading) = (pipe.clone(), pipe.clone());
        thread::spawn(move || {
            while stopped.recv_timeout(liveness.interval) == Err(RecvTimeoutError::Timeout)
                && beating.send(Message::new(HEARTBEAT, ())).is_ok()
            {}
        });
        thread::spawn(move || {
            let mut ended = false;
            let error = loop {
                match reading.receive(liveness.gone_after) {
                    // The pipe stays open after the end, so that the last metrics can still be sent.
                    Ok(message) if ended || message.topic == HEARTBEAT => {}
                    Ok(message) if message.topic == END => {
                        ended = true;
                        on_event(Event::End);
                    }
                    Ok(message) if message.topic == ABORT => {
                        break Error::Aborted(message.data.as_str().unwrap_or("").into());
                    }
                    Ok(message) => on_event(Event::Message(message)),
                    Err(error) => break error,
                }
            };
            reading.close();
            if !ended {
                on_event(Event::Broken(error));
            }
        });
        Self { pipe, _stops_heartbeats: stop }
    }

    /// Sends a message.
    pub fn send(&self, message: Message) -> Result<(), Error> {
        self.pipe.send(message)
    }

    /// Tells the other end that the work is over.
    pub fn end(&self) -> Result<(), Error> {
        self.send(Message::new(END, ()))
    }

    /// Tells the other end to give up.
    pub fn abort(&self, reason: &str) -> Result<(), Error> {
        self.send(Message::new(ABORT, reason))
    }

    pub(crate) fn pipe(&self) -> Arc<dyn Pipe> {
        self.pipe.clone()
    }
}

impl Drop for Handler {
    fn drop(&mut self) {
        self.pipe.close();
    }
}
