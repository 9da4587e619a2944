//! A trainer's request to charge a dataset's privacy ledger, and its site's answer.

use fedferry_core::{Map, Value};

use crate::Error;

/// Some steps of DP-SGD that a trainer is about to take.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Spend {
    /// One that the job lists.
    pub dataset: String,
    /// The noise's deviation over the clipping norm.
    pub noise_multiplier: f64,
    /// The chance of each row to be in each step.
    pub sample_rate: f64,
    /// How many.
    pub steps: u64,
}

impl Spend {
    /// The topic of the request.
    pub const TOPIC: &str = "spend_privacy";

    /// The data of the reply: the ε spent so far, [`Error::BudgetSpent`], or any other refusal.
    pub fn answer(outcome: Result<f64, Error>) -> Map {
        match outcome {
            Ok(spent) => Map::new().with("spent", spent),
            Err(Error::BudgetSpent(cause)) => Map::new().with("budget_spent", cause),
            Err(other) => Map::new().with("refused", other.to_string()),
        }
    }

    pub(crate) fn read_answer(data: &Value) -> Result<f64, Error> {
        let answer = data.as_map().cloned().unwrap_or_default();
        if let Some(cause) = answer.str("budget_spent") {
            return Err(Error::BudgetSpent(cause.into()));
        }
        let refusal = answer.str("refused").unwrap_or("the site keeps no ledger");
        answer.f64("spent").ok_or(Error::Refused(refusal.into()))
    }
}

impl From<Spend> for Value {
    fn from(spend: Spend) -> Self {
        Map::new()
            .with("dataset", spend.dataset)
            .with("noise_multiplier", spend.noise_multiplier)
            .with("sample_rate", spend.sample_rate)
            .with("steps", spend.steps)
            .into()
    }
}

impl TryFrom<&Value> for Spend {
    type Error = Error;

    fn try_from(data: &Value) -> Result<Self, Error> {
        let read = |fields: &Map| {
            Some(Self {
                dataset: fields.str("dataset")?.into(),
                noise_multiplier: fields.f64("noise_multiplier")?,
                sample_rate: fields.f64("sample_rate")?,
                steps: fields.u64("steps")?,
            })
        };
        let spend = data.as_map().and_then(read);
        spend.ok_or_else(|| Error::Malformed("a charge lacks one of its four fields".into()))
    }
}
