//! What a workflow and its coordinator say to each other. Only fedferry's coordinator uses it, and it may change in any
//! release. Models and results go by numbers that the coordinator gives.
#![allow(
    missing_docs,
    clippy::exhaustive_enums,
    clippy::exhaustive_structs,
    reason = "only the coordinator uses it"
)]

use std::collections::BTreeMap;

use bytes::Bytes;
use fedferry_core::{Limits, Map, Protocol, msgpack, view};
use serde::de::{DeserializeOwned, Error as _};
use serde::ser::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::message::MAX_MESSAGE;
use crate::{Error, Message};

const TOPIC: &str = "workflow";
/// The most tensor data that goes beside one call or reply.
pub const PIECE: u64 = 4 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    /// The workflow holds these no longer.
    pub released: Vec<u64>,
    pub call: Call,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    Hello,
    Ask(Box<Ask>),
    Evaluate {
        model: u64,
        round: Option<u64>,
    },
    Log {
        tag: String,
        value: f64,
        round: Option<u64>,
    },
    Save {
        model: u64,
        name: String,
    },
    Take {
        results: u64,
        name: Option<String>,
        how: Combination,
    },
    Calculate(Term, Operator, Term),
    SquareRoot(u64),
    ZerosLike(u64),
    Select(u64, Vec<String>),
    Norm(u64),
    Dot(u64, u64),
    /// Begins a model. The reply lists its tensors in the order in which they are to be written.
    Create(Vec<ArrayInfo>),
    Write,
    Finish,
    /// Begins to read a model. The reply lists its tensors in the order of their data.
    Open(u64),
    /// That many of the next bytes.
    Read(u64),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Job(JobFacts),
    Handle(u64),
    Number(f64),
    Results(Answers),
    Means(BTreeMap<String, f64>),
    Arrays(Vec<ArrayInfo>),
    Refused(String),
    Gone(String),
    TooFew {
        cause: String,
        failures: BTreeMap<String, String>,
    },
}

/// What a calculation does with each pair of values.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operator {
    /// `+`
    Add,
    /// `-`
    Subtract,
    /// `*`
    Multiply,
    /// `/`
    Divide,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Term {
    Model(u64),
    Number(f64),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Combination {
    OfSite(String),
    Mean { is_weighted: bool },
    Sum { is_weighted: bool },
    Median,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct JobFacts {
    pub model: Option<u64>,
    pub sites: Vec<String>,
    pub rounds: Option<u64>,
    pub config: Values,
    pub seed: i64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Ask {
    pub task: String,
    pub inputs: Inputs,
    pub each: BTreeMap<String, Inputs>,
    pub sites: Option<Vec<String>>,
    pub round: Option<u64>,
    pub min_sites: Option<u64>,
    pub deadline: Option<f64>,
    pub weighted: BTreeMap<String, bool>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Inputs {
    pub model: Option<u64>,
    pub models: BTreeMap<String, u64>,
    pub meta: Values,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Answers {
    pub number: u64,
    pub sites: Vec<Answer>,
    pub failures: BTreeMap<String, String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Answer {
    pub site: String,
    pub weight: f64,
    pub metrics: Values,
    pub meta: Values,
    pub has_model: bool,
    pub models: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ArrayInfo {
    pub name: String,
    pub dtype: String,
    pub shape: Vec<u64>,
    pub bytes: u64,
}

/// A map within a message. It goes as msgpack, which keeps all that it can hold.
#[derive(Debug)]
pub struct Values(pub Map);

impl Serialize for Values {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let bytes = msgpack::encode(&self.0.clone().into()).map_err(S::Error::custom)?;
        bytes.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Values {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = view(Vec::deserialize(deserializer)?);
        let value = msgpack::decode(bytes, Limits::default()).map_err(D::Error::custom)?;
        let map = value.into_map().map(Self);
        map.ok_or_else(|| D::Error::custom("it is not a map"))
    }
}

pub fn encode(body: &impl Serialize, data: Bytes) -> Result<Message, Error> {
    let body = bincode::serde::encode_to_vec(body, bincode::config::standard())
        .map_err(|error| Error::Malformed(error.to_string()))?;
    let fields = Map::new()
        .with(Protocol::KEY, Protocol::OURS.number())
        .with("body", view(body))
        .with("data", data);
    Ok(Message::new(TOPIC, fields))
}

/// `sender` is what an error calls the other end.
pub fn decode<T: DeserializeOwned>(message: &Message, sender: &str) -> Result<(T, Bytes), Error> {
    let malformed = || Error::Malformed("it is not a workflow's call or its reply".into());
    let fields = message.data.as_map().filter(|_| message.topic == TOPIC);
    let fields = fields.ok_or_else(malformed)?;
    let protocol = Protocol::of(fields).check(sender, "this process");
    protocol.map_err(Error::Protocol)?;
    let (body, data) = fields
        .bin("body")
        .zip(fields.bin("data"))
        .ok_or_else(malformed)?;
    let config = bincode::config::standard().with_limit::<MAX_MESSAGE>();
    let (body, _) = bincode::serde::decode_from_slice(body, config).map_err(|_| malformed())?;
    Ok((body, data.clone()))
}
