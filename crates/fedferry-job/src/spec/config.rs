//! The trainer's settings, which are any TOML.

use fedferry_core::{Map, Value};
use toml::Table;

/// Lays `over` on `config`. A table that both have is merged key by key, and any other value is replaced.
pub fn lay_over(config: &mut Map, over: Map) {
    for (key, value) in over {
        let key = key.to_key();
        let merged = match (config.map(&key), value) {
            (Some(under), Value::Map(over)) => {
                let mut under = under.clone();
                lay_over(&mut under, over);
                under.into()
            }
            (_, value) => value,
        };
        config.insert(&key, merged);
    }
}

/// Undoes [`to_map`]. `None` if `map` has anything that TOML cannot say.
pub fn to_table(map: &Map) -> Option<Table> {
    let mut table = Table::new();
    for (key, value) in map.iter() {
        let Value::Str(key) = key else { return None };
        if table.insert(key.clone(), from_value(value)?).is_some() {
            return None;
        }
    }
    Some(table)
}

fn from_value(value: &Value) -> Option<toml::Value> {
    Some(match value {
        Value::Str(text) => text.as_str().into(),
        Value::Int(number) => (*number).into(),
        Value::Float(number) => (*number).into(),
        Value::Bool(truth) => (*truth).into(),
        Value::List(items) => {
            toml::Value::Array(items.iter().map(from_value).collect::<Option<_>>()?)
        }
        Value::Map(map) => to_table(map)?.into(),
        _ => return None,
    })
}

/// Dates and times become text.
pub fn to_map(table: &Table) -> Map {
    table
        .iter()
        .map(|(key, value)| (key, to_value(value)))
        .collect()
}

fn to_value(value: &toml::Value) -> Value {
    match value {
        toml::Value::String(text) => text.into(),
        toml::Value::Integer(number) => (*number).into(),
        toml::Value::Float(number) => (*number).into(),
        toml::Value::Boolean(truth) => (*truth).into(),
        toml::Value::Datetime(time) => time.to_string().into(),
        toml::Value::Array(items) => items.iter().map(to_value).collect(),
        toml::Value::Table(table) => to_map(table).into(),
    }
}
