//! The way from a cell of this process to another cell, and the addressing of its frames.

use std::sync::Arc;

use bytes::Bytes;
use fedferry_core::stream::{self, Packet, Stats};
use fedferry_core::{Frame, FrameKind, Map, Value};
use parking_lot::Mutex;

use crate::encoding::Encoding;
use crate::link::Link;
use crate::{Settings, header, name};

/// This process's end of every route.
pub(crate) struct Endpoint {
    /// The name of the process's top cell, which owns the links.
    pub(crate) name: String,
    pub(crate) settings: Settings,
    /// Added to whatever this process sends upstream.
    pub(crate) credentials: Mutex<Map>,
    /// Why the latest attempt to keep a link has failed, until one succeeds.
    pub(crate) dial_failure: Mutex<Option<crate::DialFailure>>,
    pub(crate) stats: Mutex<Stats>,
}

#[derive(Clone)]
pub(crate) struct Route {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) link: Arc<Link>,
    pub(crate) here: String,
    pub(crate) there: String,
}

impl Route {
    /// Addresses one cell message.
    pub(crate) fn frame(
        &self,
        kind: &str,
        channel: &str,
        topic: &str,
        mut headers: Map,
        payload: Option<(Encoding, Bytes)>,
    ) -> Frame {
        let Self {
            endpoint,
            link,
            here,
            there,
        } = self;
        if link.dialed {
            for (key, value) in endpoint.credentials.lock().iter() {
                headers.insert(key.as_str().unwrap_or_default(), value.clone());
            }
            // Only then does the server strip our token before it passes the message to another site.
            if !name::is_within(there, name::SERVER) && *there != link.peer {
                headers.insert(header::SERVER_TRANSIT, true);
            }
        }
        let (encoding, payload) = payload.unwrap_or((Encoding::None, Bytes::new()));
        let step = |cell: &str| Value::from(vec![Value::from(cell), header::unix_time().into()]);
        let steps = if *here == endpoint.name {
            vec![step(here)]
        } else {
            vec![step(here), step(&endpoint.name)]
        };
        let headers = headers
            .with(header::TYPE, kind)
            .with(header::CHANNEL, channel)
            .with(header::TOPIC, topic)
            .with(header::ORIGIN, here)
            .with(header::DESTINATION, there)
            .with(header::FROM, &endpoint.name)
            .with(header::TO, &link.peer)
            .with(header::ROUTE, steps)
            .with(header::ENCODING, encoding.name());
        Frame::new(FrameKind::Data, headers, payload)
    }

    pub(crate) fn packet(&self, packet: Packet) -> Frame {
        let is_chunk = matches!(packet, Packet::Chunk(_));
        let (topic, headers, payload) = packet.encode();
        self.frame(
            header::REQUEST,
            stream::CHANNEL,
            topic,
            headers,
            is_chunk.then_some((Encoding::Bytes, payload)),
        )
    }

    /// Best effort: if the link is gone, so is the need to tell the peer.
    pub(crate) fn post(&self, frame: Frame) {
        _ = self.link.post(frame);
    }

    pub(crate) fn post_packet(&self, packet: Packet) {
        self.post(self.packet(packet));
    }
}
