//! Which metrics, scores and meta leave: single numbers, unless the policy lists more kinds or fewer names. All else
//! stays at the site.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use fedferry_core::{Map, Value};
use fedferry_job::kit::{MetricKind, MetricKinds, POLICY};
use fedferry_job::spec::Patterns;
use fedferry_job::support::files;
use fedferry_pipe::{DataType, Metric, Outcome, Pooled, without_arrays};
use serde_json::json;

/// In the job's folder, or under `run` in the site's folder of the output.
pub const WITHHELD: &str = "withheld.jsonl";
/// Past this size, what is withheld is only counted.
const MAX_FILE: u64 = 1 << 30;
/// Lines are written once they come to this many bytes.
const MAX_PENDING: usize = 1 << 20;
/// A map with a longer name is withheld whole, since the name of each value in it would repeat that.
const MAX_MAP_NAME: usize = 1024;
/// The tag under which MLflow's and W&B's writers log a map, whose keys are then the names that users know.
const TRACKERS_TAG: &str = "metrics";

/// The key by which a map in an outline stands for a tensor.
const STAND_IN: &str = "fedferry_tensor";

pub(super) struct Filter {
    /// Those that may leave, or `None` for any.
    names: Option<Patterns>,
    kinds: MetricKinds,
    file: PathBuf,
    /// Lines that have yet to be written there.
    lines: Vec<u8>,
    /// Since it was last asked for.
    count: u64,
    has_withheld: bool,
    has_failed: bool,
}

/// Where a value that is withheld came from.
#[derive(Clone, Copy)]
struct Origin {
    kind: &'static str,
    round: Option<u64>,
    step: Option<u64>,
}

impl Filter {
    /// `None` if there is nothing to withhold.
    pub(super) fn new(names: Option<Patterns>, kinds: MetricKinds, folder: &Path) -> Option<Self> {
        let allows_all = names.is_none() && kinds == MetricKinds::all();
        (!allows_all).then(|| Self {
            names,
            kinds,
            file: folder.join(WITHHELD),
            lines: Vec::new(),
            count: 0,
            has_withheld: false,
            has_failed: false,
        })
    }

    pub(super) fn take_count(&mut self) -> u64 {
        std::mem::take(&mut self.count)
    }

    /// Returns how many of its scores are withheld. The result's weight always leaves.
    pub(super) fn outcome(&mut self, outcome: &mut Outcome, round: u64) -> Result<u64> {
        let origin = |kind| Origin {
            kind,
            round: Some(round),
            step: None,
        };
        let weight = outcome.meta.remove(Outcome::WEIGHT);
        let before = self.count;
        outcome.metrics = self.map(std::mem::take(&mut outcome.metrics), "", origin("score"));
        let withheld_scores = self.count - before;
        outcome.meta = self.map(std::mem::take(&mut outcome.meta), "", origin("meta"));
        self.write();
        if let Some(weight) = weight {
            ensure!(
                is_number(&weight),
                "its {} is not a number",
                Outcome::WEIGHT
            );
            outcome.meta.insert(Outcome::WEIGHT, weight);
        }
        Ok(withheld_scores)
    }

    pub(super) fn metrics(&mut self, metrics: Vec<Metric>) -> Vec<Metric> {
        let kept = metrics
            .into_iter()
            .filter_map(|metric| self.metric(metric))
            .collect();
        self.write();
        kept
    }

    fn metric(&mut self, mut metric: Metric) -> Option<Metric> {
        let origin = Origin {
            kind: "metric",
            round: metric.round,
            step: metric.step,
        };
        let tag = &metric.tag;
        let whole = MetricKinds::of_whole(&metric);
        metric.value = match (whole, std::mem::take(&mut metric.value)) {
            (Some(kinds), value) => self.whole(tag, value, &kinds, origin)?,
            (None, Value::Map(map))
                if metric.data_type == DataType::Metrics && tag == TRACKERS_TAG =>
            {
                unless_empty(self.map(map, "", origin))?
            }
            (None, value) => self.value(tag, value, origin)?,
        };
        // Either could hold any text.
        if !self.kinds.has(MetricKind::Text) {
            metric.path = None;
            // An image cannot be drawn without the order of its axes.
            if metric.data_type != DataType::Image {
                metric.options = Map::new();
            }
        }
        Some(metric)
    }

    /// What is in a nested map has a name such as `dice/liver`.
    fn map(&mut self, map: Map, prefix: &str, origin: Origin) -> Map {
        let entry = |(key, value): (Value, Value)| {
            let key = key.to_key();
            let value = self.value(&format!("{prefix}{key}"), value, origin)?;
            Some((key, value))
        };
        map.into_iter().filter_map(entry).collect()
    }

    fn value(&mut self, name: &str, value: Value, origin: Origin) -> Option<Value> {
        match value {
            _ if Pooled::in_value(&value).is_some() => {
                self.whole(name, value, &MetricKinds::default(), origin)
            }
            Value::Map(map) if name.len() <= MAX_MAP_NAME => {
                unless_empty(self.map(map, &format!("{name}/"), origin))
            }
            // Its keys have not been looked at.
            Value::Map(map) => self.whole(name, map.into(), &MetricKinds::all(), origin),
            value => {
                let kinds = MetricKinds::of_value(&value);
                self.whole(name, value, &kinds, origin)
            }
        }
    }

    fn whole(
        &mut self,
        name: &str,
        value: Value,
        kinds: &MetricKinds,
        origin: Origin,
    ) -> Option<Value> {
        let is_listed = self.names.as_ref().is_none_or(|names| names.matches(name));
        if is_listed && self.kinds.covers(kinds) {
            return Some(value);
        }
        self.withhold(name, value, origin);
        None
    }

    fn withhold(&mut self, name: &str, value: Value, origin: Origin) {
        self.count += 1;
        if !std::mem::replace(&mut self.has_withheld, true) {
            tracing::info!(
                "the site withholds {name:?}; all that it withholds is in {}. Without secure aggregation, metric_kinds and metrics in {POLICY} say what may leave, and beside a privacy budget its dataset needs scores = true",
                self.file.display()
            );
        }
        let Origin { kind, round, step } = origin;
        let value = without_arrays(value);
        let line = json!({"kind": kind, "tag": name, "value": value, "round": round, "step": step});
        self.lines.extend(format!("{line}\n").as_bytes());
        if self.lines.len() >= MAX_PENDING {
            self.write();
        }
    }

    /// A file that cannot be written does not stop the job.
    fn write(&mut self) {
        let lines = std::mem::take(&mut self.lines);
        let append = || {
            self.file.parent().map_or(Ok(()), files::create_folder)?;
            let mut file = files::append_privately(&self.file)?;
            ensure!(
                file.metadata()?.len() < MAX_FILE,
                "it has reached its limit of 1 GiB"
            );
            Ok(file.write_all(&lines)?)
        };
        if !lines.is_empty()
            && let Err(error) = append()
            && !std::mem::replace(&mut self.has_failed, true)
        {
            tracing::warn!(
                "what is withheld is only counted, and not kept in {}: {error}",
                self.file.display()
            );
        }
    }
}

/// Refuses params that hold more than tensors and numbers. To withhold a part of them would change the model.
pub(super) fn check_outline(params: &Map) -> Result<()> {
    ensure!(
        params.iter().all(|(_, value)| holds_no_text(value)),
        "its params hold text or other objects beside tensors and numbers, which the site's policy does not let out"
    );
    Ok(())
}

fn holds_no_text(value: &Value) -> bool {
    match value {
        Value::Map(map) if map.len() == 2 && map.str(STAND_IN).is_some() => true,
        Value::Map(map) => map.iter().all(|(_, value)| holds_no_text(value)),
        Value::List(items) => items.iter().all(holds_no_text),
        other => is_number(other) || matches!(other, Value::Nil | Value::Bool(_)),
    }
}

/// A bare one. An object that wraps a number has names that could hold any text.
fn is_number(value: &Value) -> bool {
    matches!(value, Value::Int(_) | Value::LargeInt(_) | Value::Float(_))
}

fn unless_empty(map: Map) -> Option<Value> {
    (!map.is_empty()).then(|| map.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn params_with_text_beside_their_tensors_are_refused() {
        let tensor = Map::new().with(STAND_IN, "w").with("type", "numpy");
        let params = Map::new().with("w", tensor).with("steps", 3);
        assert!(check_outline(&params).is_ok());
        assert!(check_outline(&params.with("ids", Value::from_iter(["patient 1"]))).is_err());
    }

    #[test]
    fn a_map_under_a_very_long_name_is_withheld_in_one_line() {
        let folder = tempfile::tempdir().unwrap();
        let mut filter = Filter::new(None, MetricKinds::default(), folder.path()).unwrap();
        let values: Map = (0..1000).map(|key| (key.to_string(), 1)).collect();
        let mut outcome = Outcome::scores(Map::new().with(&"x".repeat(2000), values));
        filter.outcome(&mut outcome, 0).unwrap();
        let withheld = std::fs::read_to_string(folder.path().join(WITHHELD)).unwrap();
        assert_eq!((withheld.lines().count(), outcome.metrics.len()), (1, 0));
    }
}
