use std::sync::Arc;

use bytes::Bytes;
use fedferry_core::stream::{self, Packet};
use fedferry_core::{Frame, FrameKind, Map, Value};

use crate::hub::Hub;
use crate::link::Link;
use crate::{Encoding, Error, header, lock, name, secure};

/// The way from a cell of this process to another cell.
#[derive(Clone)]
pub(crate) struct Path {
    pub(crate) hub: Arc<Hub>,
    pub(crate) link: Arc<Link>,
    pub(crate) here: String,
    pub(crate) there: String,
}

impl Path {
    /// Addresses one cell message.
    pub(crate) fn frame(
        &self,
        kind: &str,
        channel: &str,
        topic: &str,
        mut headers: Map,
        payload: Option<(Encoding, Bytes)>,
    ) -> Frame {
        let Self { hub, link, here, there } = self;
        if link.dialed {
            for (key, value) in lock(&hub.credentials).iter() {
                headers.insert(key.as_str().unwrap_or_default(), value.clone());
            }
            // Only then does the server strip our token before it passes the message to another site.
            if !name::is_within(there, name::SERVER) && *there != link.peer {
                headers.insert(header::SERVER_TRANSIT, true);
            }
        }
        let (encoding, payload) = payload.unwrap_or((Encoding::None, Bytes::new()));
        let step = |cell: &str| Value::from(vec![Value::from(cell), header::unix_time().into()]);
        let route = if *here == hub.name { vec![step(here)] } else { vec![step(here), step(&hub.name)] };
        let headers = headers
            .with(header::TYPE, kind)
            .with(header::CHANNEL, channel)
            .with(header::TOPIC, topic)
            .with(header::ORIGIN, here)
            .with(header::DESTINATION, there)
            .with(header::FROM, &hub.name)
            .with(header::TO, &link.peer)
            .with(header::ROUTE, route)
            .with(header::ENCODING, encoding.name());
        Frame::new(FrameKind::Data, headers, payload)
    }

    pub(crate) fn packet(&self, packet: Packet) -> Frame {
        let is_chunk = matches!(packet, Packet::Chunk(_));
        let (topic, headers, payload) = packet.encode();
        self.frame(header::REQUEST, stream::CHANNEL, topic, headers, is_chunk.then_some((Encoding::Bytes, payload)))
    }

    /// Queues a frame once there is room, sealed if it is marked as secure.
    pub(crate) async fn send(&self, mut frame: Frame) -> Result<(), Error> {
        if frame.headers.is_set(header::SECURE) {
            secure::seal(&*secure::cipher(self).await?, &mut frame)?;
        }
        self.link.send(frame).await
    }

    /// Best effort: if the link is gone, so is the need to tell the peer.
    pub(crate) fn post(&self, frame: Frame) {
        _ = self.link.post(frame);
    }

    pub(crate) fn post_packet(&self, packet: Packet) {
        self.post(self.packet(packet));
    }
}
