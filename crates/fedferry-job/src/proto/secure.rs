//! The messages of secure aggregation, which travel among the values of a task and of its result.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use fedferry_core::{Map, Value};

use crate::support::names::{MAX_NAME, MAX_SITES};

/// Brings a [`Plan`] before anyone trains. The site answers with its objection, if it has one.
pub const CHECK_PLAN: &str = "fedferry_check_plan";
/// Brings a [`Roster`] and no model. The site answers it with its masked update.
pub const MASK: &str = "fedferry_mask";
/// Comes after the last upload. An answer shows that the site is still there.
pub const ROLL_CALL: &str = "fedferry_roll_call";
/// Says that every upload of the roster is whole. The site answers with its seed.
pub const RELEASE: &str = "fedferry_release";
/// The site does these without its trainer.
pub const OWN_TASKS: [&str; 4] = [CHECK_PLAN, MASK, ROLL_CALL, RELEASE];

const OBJECTION: &str = "objection";
const SEED: &str = "seed";
const MAX_OBJECTION: usize = 2000;

/// Of each part. A certificate takes about a kilobyte.
const MAX_BYTES: usize = 16 << 10;

/// The sum that a step is to end with. It is among the values of the step's own task too.
#[derive(Clone, Default)]
pub struct Plan {
    /// The fingerprint of the step's model, if it has one.
    pub model: Option<String>,
    /// Those that are asked.
    pub sites: BTreeSet<String>,
    /// How many of those it needs.
    pub least: usize,
}

impl Plan {
    pub fn add_to(&self, values: &mut Map) {
        values.insert("planned_model", self.model.clone());
        values.insert("planned_sites", Value::from_iter(&self.sites));
        values.insert("least_sites", self.least as u64);
    }

    pub fn read(values: &Map) -> Self {
        Self {
            model: values.str("planned_model").map(|it| format!("{it:.64}")),
            sites: names_in(values, "planned_sites"),
            least: values.u64("least_sites").unwrap_or(0) as usize,
        }
    }

    /// Whether the step can end with just these `sites`.
    pub fn allows(&self, sites: &BTreeSet<String>) -> bool {
        sites.is_subset(&self.sites) && sites.len() >= self.least
    }
}

fn names_in(values: &Map, key: &str) -> BTreeSet<String> {
    let names = values.list(key).iter().take(MAX_SITES);
    let names = names.filter_map(Value::as_str);
    names.map(|name| format!("{name:.MAX_NAME$}")).collect()
}

pub fn encode_objection(cause: &str) -> Map {
    Map::new().with(OBJECTION, cause)
}

pub fn objection_in(values: &Map) -> Option<String> {
    let cause = values.str(OBJECTION)?;
    Some(format!("{cause:.MAX_OBJECTION$}"))
}

pub fn encode_seed(seed: [u8; 32]) -> Map {
    Map::new().with(SEED, Bytes::copy_from_slice(&seed))
}

pub fn seed_in(values: &Map) -> Option<[u8; 32]> {
    values.bin(SEED)?[..].try_into().ok()
}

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
    pub required_sites: BTreeSet<String>,
}

impl Announced {
    pub fn encode(self) -> Map {
        Map::new()
            .with("announcement", self.announcement.encode())
            .with("required_sites", Value::from_iter(self.required_sites))
    }

    pub fn decode(values: &Map) -> Option<Self> {
        Some(Self {
            announcement: Announcement::decode(values.get("announcement")?)?,
            required_sites: names_in(values, "required_sites"),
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
