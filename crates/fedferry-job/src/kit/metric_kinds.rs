//! What a metric, a score or a value of meta may be beside a single number.

use std::collections::BTreeSet;

use fedferry_core::Value;
use fedferry_pipe::{DataType, Metric, Pooled, without_arrays};
use serde::Deserialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MetricKind {
    Text,
    Images,
    Arrays,
}

impl MetricKind {
    fn name(self) -> &'static str {
        match self {
            Self::Text => "text",
            Self::Images => "images",
            Self::Arrays => "arrays",
        }
    }
}

/// Those that a policy lets out, or those that a value is made of. A single number is of none, and nor is a pooled score.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(transparent)]
pub struct MetricKinds(BTreeSet<MetricKind>);

impl<const N: usize> From<[MetricKind; N]> for MetricKinds {
    fn from(kinds: [MetricKind; N]) -> Self {
        Self(kinds.into())
    }
}

impl MetricKinds {
    pub fn all() -> Self {
        [MetricKind::Text, MetricKind::Images, MetricKind::Arrays].into()
    }

    /// Those of a metric that leaves as a whole or not at all. `None` if each value in it counts by itself.
    pub fn of_whole(metric: &Metric) -> Option<Self> {
        match metric.data_type {
            DataType::Scalar
            | DataType::Scalars
            | DataType::Metric
            | DataType::Metrics
            | DataType::Parameter
            | DataType::Parameters => None,
            DataType::Image => Some([MetricKind::Images].into()),
            _ => {
                let mut kinds = Self::of_value(&metric.value);
                kinds.0.insert(MetricKind::Text);
                Some(kinds)
            }
        }
    }

    pub fn of_value(value: &Value) -> Self {
        let mut kinds = Self::default();
        kinds.add_those_of(value);
        kinds
    }

    fn add_those_of(&mut self, value: &Value) {
        match value {
            Value::Int(_) | Value::LargeInt(_) | Value::Float(_) | Value::Bool(_) | Value::Nil => {}
            Value::Str(_) => self.0.extend([MetricKind::Text]),
            Value::Map(_) if Pooled::in_value(value).is_some() => {}
            Value::Map(map) => map.iter().for_each(|(_, value)| self.add_those_of(value)),
            Value::List(items) => {
                self.0.insert(MetricKind::Arrays);
                items.iter().for_each(|item| self.add_those_of(item));
            }
            other => match without_arrays(other.clone()) {
                plain @ Value::List(_) => self.add_those_of(&plain),
                // Bytes, and objects that we do not know, could be anything.
                _ => self.add(&Self::all()),
            },
        }
    }

    pub fn add(&mut self, others: &Self) {
        self.0.extend(&others.0);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, kind: MetricKind) -> bool {
        self.0.contains(&kind)
    }

    pub fn covers(&self, others: &Self) -> bool {
        self.0.is_superset(&others.0)
    }

    /// The line of a policy that lets these out.
    pub fn line(&self) -> String {
        let names: Vec<_> = self.0.iter().map(|kind| kind.name()).collect();
        format!("metric_kinds = {names:?}")
    }
}

#[cfg(test)]
mod tests {
    use fedferry_core::{Map, view};
    use fedferry_pipe::array;

    use super::MetricKind::{Arrays, Text};
    use super::*;

    #[test]
    fn a_value_is_of_every_kind_that_it_holds() {
        let numbers = Value::from_iter([1, 2]);
        let words = Value::from_iter(["patient 1"]);
        for (value, kinds) in [
            (Value::from(0.5), MetricKinds::default()),
            (Map::new().with("a", true).into(), MetricKinds::default()),
            (Map::new().with("a", "note").into(), [Text].into()),
            (array(vec![0], numbers.clone()), [Arrays].into()),
            (numbers, [Arrays].into()),
            (array(vec![0], words), [Text, Arrays].into()),
            (view(vec![1]).into(), MetricKinds::all()),
        ] {
            assert_eq!(MetricKinds::of_value(&value), kinds, "{value:?}");
        }
    }
}
