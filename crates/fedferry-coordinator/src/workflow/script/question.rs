//! A step that a script asks for, as the journal compares it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use fedferry_core::{Map, msgpack};
use fedferry_job::proto::task::MODEL;
use fedferry_job::support::a_few;
use serde::{Deserialize, Serialize};

use super::failure::{Failure, Outcome};
use super::node::{Id, Node};

/// What one site is to be given.
#[derive(Clone, Default)]
pub(super) struct Given {
    pub(super) model: Option<Node>,
    pub(super) models: BTreeMap<String, Node>,
    pub(super) meta: Map,
}

impl Given {
    pub(super) fn under(&self, own: Option<&Self>) -> Self {
        let mut given = self.clone();
        if let Some(own) = own.cloned() {
            given.model = own.model.or(given.model);
            given.models.extend(own.models);
            for (key, value) in own.meta {
                given.meta.insert(&key.to_key(), value);
            }
        }
        given
    }
}

/// All of a step that must be the same when it is replayed. How long it may wait, and for whom, need not.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Question {
    pub(super) task: String,
    pub(super) round: u64,
    /// If the script has named them. The job's own may change while it goes on.
    pub(super) sites: Option<BTreeSet<String>>,
    /// By name: a hash of what each site is given under it.
    pub(super) models: BTreeMap<String, Id>,
    pub(super) meta: BTreeMap<String, Id>,
    /// Under secure aggregation, by output: what the script has said of its weighting.
    pub(super) weighted: BTreeMap<String, bool>,
}

impl fmt::Display for Question {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the task {} of round {}", self.task, self.round)
    }
}

impl Question {
    /// Whether secure aggregation weights the mean of this `output`.
    pub(super) fn is_weighted(&self, output: &str) -> bool {
        self.weighted
            .get(output)
            .copied()
            .unwrap_or(output == MODEL)
    }

    /// As the end of a sentence.
    pub(super) fn difference_from(&self, recorded: &Self) -> Option<String> {
        let shown = |sites: &Option<BTreeSet<_>>| sites.as_ref().map_or("the job's".into(), a_few);
        if (&self.task, self.round) != (&recorded.task, recorded.round) {
            Some(format!("is now {self}"))
        } else if self.sites != recorded.sites {
            let [old, new] = [recorded, self].map(|it| shown(&it.sites));
            Some(format!("its sites were {old} and are {new}"))
        } else if let Some(name) = first_differing(&self.models, &recorded.models) {
            Some(match name.as_str() {
                MODEL => "its model is now another, or is worked out in another way".into(),
                _ => format!("its models now differ in {name:?}"),
            })
        } else if let Some(key) = first_differing(&self.meta, &recorded.meta) {
            Some(format!("its meta now differs in {key:?}"))
        } else {
            let output = first_differing(&self.weighted, &recorded.weighted)?;
            Some(format!("its weighted now differs in {output:?}"))
        }
    }

    /// Takes in what one `site` is given, or with an empty name what all are.
    pub(super) fn add(&mut self, site: &str, given: &Given) -> Outcome<()> {
        let mix = |hashes: &mut BTreeMap<String, Id>, name: String, content: &[u8]| {
            let before = hashes.get(&name).map_or("", Id::as_str);
            let hash = Id::of([before.as_bytes(), site.as_bytes(), content]);
            hashes.insert(name, hash);
        };
        let main = given.model.iter().map(|node| (MODEL, node));
        for (name, node) in main.chain(given.models.iter().map(|(name, it)| (&**name, it))) {
            mix(&mut self.models, name.into(), node.id().as_str().as_bytes());
        }
        for (key, value) in given.meta.iter() {
            let content = msgpack::encode(value).map_err(Failure::invalid)?;
            mix(&mut self.meta, key.to_key(), &content);
        }
        Ok(())
    }
}

fn first_differing<'a, T: PartialEq>(
    a: &'a BTreeMap<String, T>,
    b: &'a BTreeMap<String, T>,
) -> Option<&'a String> {
    a.keys()
        .chain(b.keys())
        .find(|key| a.get(*key) != b.get(*key))
}
