use std::time::Duration;

use fedferry_core::{Map, Value};

use crate::Error;

/// One thing said over a pipe.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Message {
    /// What it is about. Topics that start and end with `_` belong to the [`Handler`](crate::Handler).
    pub topic: String,
    /// Its content.
    pub data: Value,
}

impl Message {
    /// A message.
    pub fn new(topic: &str, data: impl Into<Value>) -> Self {
        Self { topic: topic.into(), data: data.into() }
    }

    pub(crate) fn into_value(self) -> Value {
        Map::new().with("topic", self.topic).with("data", self.data).into()
    }

    pub(crate) fn from_value(value: Value) -> Result<Self, Error> {
        let mut map = value.into_map().unwrap_or_default();
        let topic = map.str("topic").ok_or_else(|| Error::Malformed("it has no topic".into()))?.to_owned();
        Ok(Self { topic, data: map.remove("data").unwrap_or_default() })
    }
}

/// One end of an ordered, two-way channel. One thread may send while another receives.
pub trait Pipe: Send + Sync {
    /// Sends a message. It blocks while the other end is behind, until the pipe is closed.
    fn send(&self, message: Message) -> Result<(), Error>;
    /// Waits for a message. After `silence` without a byte, the other end counts as gone.
    fn receive(&self, silence: Duration) -> Result<Message, Error>;
    /// Closes both directions, and wakes any thread that is waiting on them.
    fn close(&self);
}
