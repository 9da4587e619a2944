//! The messages of an analysis, which travel among the values of a task and of its result, and the list of a site's
//! datasets.

use anyhow::{Context, Result};
use bytes::Bytes;
use fedferry_core::Map;
use fedferry_stats::{Answer, Error, Kind, Question};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Brings a question, and is answered with a [`Reply`]. Under secure aggregation that lacks the sums.
pub const ANALYSE: &str = "fedferry_analyse";
/// Brings the same question once no site has refused it. The site announces its sums, and then masks them.
pub const ADD_UP: &str = "fedferry_add_up";
/// An admin command. The reply is a JSON list of [`ListedDataset`].
pub const LIST_DATASETS: &str = "fedferry.datasets";

const QUESTION: &str = "question";
const REPLY: &str = "reply";
const READING: &str = "reading";
const MASKED: &str = "masked";

pub type Reply = Result<Answer, Error>;

fn encode(key: &str, value: &impl Serialize) -> Result<Map> {
    Ok(Map::new().with(key, Bytes::from(serde_json::to_vec(value)?)))
}

fn decode<T: DeserializeOwned>(key: &str, values: &Map) -> Result<T> {
    let bytes = values.bin(key).map_or(&[][..], |it| it);
    serde_json::from_slice(bytes).with_context(|| format!("its {key} cannot be read"))
}

pub fn encode_question(question: &Question) -> Result<Map> {
    encode(QUESTION, question)
}

pub fn question_in(values: &Map) -> Result<Question> {
    decode(QUESTION, values)
}

pub fn encode_reply(reply: &Reply) -> Result<Map> {
    encode(REPLY, reply)
}

pub fn reply_in(values: &Map) -> Result<Reply> {
    decode(REPLY, values)
}

/// `reading` is a random id, which is new whenever the site reads its table anew.
pub fn with_reading(values: Map, reading: &str) -> Map {
    values.with(READING, reading)
}

pub fn reading_in(values: &Map) -> &str {
    values.str(READING).unwrap_or_default()
}

pub fn encode_masked(sums: Vec<u8>) -> Map {
    Map::new().with(MASKED, Bytes::from(sums))
}

pub fn masked_in(values: &Map) -> &[u8] {
    values.bin(MASKED).map_or(&[], |it| it)
}

/// What researchers may know of a dataset.
#[derive(Serialize, Deserialize)]
pub struct ListedDataset {
    pub name: String,
    pub description: String,
    /// The kinds that need no approval.
    pub analyses: Vec<Kind>,
    pub min_count: u64,
    /// Only if it has such kinds.
    pub columns: Option<Vec<String>>,
    /// Why it cannot be used.
    pub error: Option<String>,
}
