//! A model that a script can hold.

use std::fmt;
use std::sync::Arc;

use anyhow::anyhow;
use fedferry_tensor::Model;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::failure::{Failure, Outcome};

const DIGITS: usize = 32;

/// A hash of how a model or a value was made. Output folders hold these, so what goes into each must never change.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct Id(String);

impl Id {
    pub(super) fn of<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> Self {
        let mut hasher = blake3::Hasher::new();
        for part in parts {
            hasher.update(&(part.as_ref().len() as u64).to_le_bytes());
            hasher.update(part.as_ref());
        }
        Self(hasher.finalize().to_hex()[..DIGITS].into())
    }

    /// That of what an `operation` makes of some models.
    pub(super) fn made_by(operation: &str, operands: &[Node]) -> Self {
        let operands = operands.iter().map(|node| node.id().as_str());
        Self::of([operation].into_iter().chain(operands))
    }

    pub(super) fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone)]
pub(super) struct Node(Arc<(Id, Mutex<Content>)>);

#[derive(Clone)]
pub(super) enum Content {
    /// The job's starting model, which needs no file in the output folder.
    Initial(Model),
    /// In the store.
    Stored(Model),
    /// It is worked out whenever it is read, by so many operations.
    Formula { model: Model, operations: usize },
    /// Its values cannot be worked out, for this cause.
    Faulty(String),
    /// It belongs to a step that is being replayed, and the script had let go of it by its last step.
    Gone,
}

impl Node {
    pub(super) fn new(id: Id, content: Content) -> Self {
        Self(Arc::new((id, Mutex::new(content))))
    }

    pub(super) fn id(&self) -> &Id {
        &self.0.0
    }

    pub(super) fn content(&self) -> Content {
        self.0.1.lock().clone()
    }

    pub(super) fn set(&self, content: Content) {
        *self.0.1.lock() = content;
    }

    pub(super) fn is_gone(&self) -> bool {
        matches!(self.content(), Content::Gone)
    }

    /// How many it takes to read one of its values.
    pub(super) fn operations(&self) -> usize {
        match self.content() {
            Content::Formula { operations, .. } => operations,
            _ => 0,
        }
    }

    pub(super) fn model(&self) -> Outcome<Model> {
        match self.content() {
            Content::Initial(model) | Content::Stored(model) | Content::Formula { model, .. } => {
                Ok(model)
            }
            Content::Faulty(cause) => Err(Failure::invalid(cause)),
            Content::Gone => Err(Failure::Fatal(anyhow!(
                "the workflow needs a model of a finished step that is no longer on disk, since it did not hold that model when it last ran. Use it only in steps that are still to come, or start afresh, with another --out or as a new submission"
            ))),
        }
    }
}
