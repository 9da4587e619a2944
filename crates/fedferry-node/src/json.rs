//! From wire values to JSON.

use fedferry_core::Value;
use serde_json::{Value as Json, json};

/// What JSON cannot hold, such as bytes or a NaN, becomes null.
pub(crate) fn from_value(value: &Value) -> Json {
    match value {
        Value::Bool(value) => json!(value),
        Value::Int(value) => json!(value),
        Value::LargeInt(value) => json!(value),
        Value::Float(value) => json!(value),
        Value::Str(text) => json!(text),
        Value::List(items) => items.iter().map(from_value).collect(),
        Value::Map(map) => map.iter().map(|(name, value)| (key(name), from_value(value))).collect(),
        Value::Object(object) => from_value(&object.data),
        _ => Json::Null,
    }
}

fn key(name: &Value) -> String {
    match (name.as_str(), name.as_object()) {
        // A job's meta has an enum among its keys, and NVFlare spells each member's value as its name in lower case.
        (Some(member), Some(_)) => member.to_lowercase(),
        (Some(text), None) => text.into(),
        (None, _) => from_value(name).to_string(),
    }
}
