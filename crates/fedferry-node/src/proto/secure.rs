//! What a site announces in a round of secure aggregation. The coordinator passes it on unread.

use bytes::Bytes;
use fedferry_core::{Map, Value};

/// Of each part. A certificate takes about a kilobyte.
const MAX_BYTES: usize = 16 << 10;

#[derive(Clone, PartialEq)]
pub(crate) struct Announcement {
    /// JSON, with the round's terms and the site's weight and key.
    pub(crate) statement: Bytes,
    pub(crate) signature: Bytes,
    /// In PEM form.
    pub(crate) certificate: Bytes,
}

impl Announcement {
    pub(super) fn encode(self) -> Value {
        Map::new()
            .with("statement", self.statement)
            .with("signature", self.signature)
            .with("certificate", self.certificate)
            .into()
    }

    pub(super) fn decode(value: &Value) -> Option<Self> {
        let part = |key| {
            value
                .as_map()?
                .bin(key)
                .filter(|bytes| bytes.len() <= MAX_BYTES)
                .map(|bytes| Bytes::copy_from_slice(bytes))
        };
        Some(Self {
            statement: part("statement")?,
            signature: part("signature")?,
            certificate: part("certificate")?,
        })
    }
}
