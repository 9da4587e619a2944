//! The messages of secure aggregation, which travel among the values of a task and of its result.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use fedferry_core::{Map, Value};

use crate::support::names::{MAX_NAME, MAX_SITES};

/// Brings a [`Roster`] and no model. The site answers it with its masked update.
pub const MASK: &str = "fedferry_mask";

/// Of each part. A certificate takes about a kilobyte.
const MAX_BYTES: usize = 16 << 10;

/// The coordinator passes it on unread.
#[derive(Clone, PartialEq)]
pub struct Announcement {
    /// JSON, with the round's terms and the site's weight and key.
    pub statement: Bytes,
    pub signature: Bytes,
    /// In PEM form.
    pub certificate: Bytes,
}

impl Announcement {
    fn encode(self) -> Value {
        Map::new()
            .with("statement", self.statement)
            .with("signature", self.signature)
            .with("certificate", self.certificate)
            .into()
    }

    fn decode(value: &Value) -> Option<Self> {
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

/// What a site answers a round's training with, in place of its tensors.
pub struct Announced {
    pub announcement: Announcement,
    /// The only sites with which this one may add to a sum of the task's model, if it has done so before.
    pub required_sites: Vec<String>,
}

impl Announced {
    pub fn encode(self) -> Map {
        Map::new()
            .with("announcement", self.announcement.encode())
            .with("required_sites", Value::from_iter(self.required_sites))
    }

    pub fn decode(values: &Map) -> Option<Self> {
        let names = values.list("required_sites").iter().take(MAX_SITES);
        let names = names.filter_map(Value::as_str);
        Some(Self {
            announcement: Announcement::decode(values.get("announcement")?)?,
            required_sites: names.map(|name| format!("{name:.MAX_NAME$}")).collect(),
        })
    }
}

/// The announcements of the sites that count in a round.
pub struct Roster {
    pub announcements: Vec<Announcement>,
    /// The root's revocation list in PEM form, if the server has one.
    pub revoked: Option<String>,
}

impl Roster {
    pub fn encode(self) -> Map {
        let announcements = self.announcements.into_iter().map(Announcement::encode);
        Map::new()
            .with("roster", Value::from_iter(announcements))
            .with("revoked", self.revoked)
    }

    pub fn decode(values: &Map) -> Result<Self> {
        let listed = values.list("roster");
        ensure!(
            listed.len() <= MAX_SITES,
            "it is past the limit of {MAX_SITES} sites"
        );
        let announcements = listed
            .iter()
            .map(Announcement::decode)
            .collect::<Option<_>>();
        Ok(Self {
            announcements: announcements.context("it is malformed")?,
            revoked: values.str("revoked").map(String::from),
        })
    }
}
