//! Under `run`: what the trainers have sent that a real site would keep back.

use std::collections::BTreeSet;

use fedferry_core::{Map, Value};
use fedferry_job::kit::{MetricKinds, POLICY};
use fedferry_pipe::Metric;
use parking_lot::Mutex;

const NAMES_SHOWN: usize = 10;

#[derive(Default)]
pub(crate) struct Rehearsal(Mutex<KeptBack>);

#[derive(Default)]
struct KeptBack {
    names: BTreeSet<String>,
    has_more_names: bool,
    kinds: MetricKinds,
}

impl KeptBack {
    fn add(&mut self, name: &str, kinds: &MetricKinds) {
        if kinds.is_empty() {
            return;
        }
        self.kinds.add(kinds);
        self.names.insert(format!("{:?}", format!("{name:.80}")));
        if self.names.len() > NAMES_SHOWN {
            self.names.pop_last();
            self.has_more_names = true;
        }
    }
}

impl Rehearsal {
    /// For a result's scores or meta.
    pub(crate) fn note_values(&self, values: &Map) {
        let note = |(key, value): (&Value, &Value)| {
            self.0
                .lock()
                .add(&key.to_key(), &MetricKinds::of_value(value));
        };
        values.iter().for_each(note);
    }

    pub(crate) fn note_metrics(&self, metrics: &[Metric]) {
        for metric in metrics {
            let whole = MetricKinds::of_whole(metric);
            let kinds = whole.unwrap_or_else(|| MetricKinds::of_value(&metric.value));
            self.0.lock().add(&metric.tag, &kinds);
        }
    }

    pub(crate) fn tell(&self) {
        let kept = self.0.lock();
        if kept.names.is_empty() {
            return;
        }
        let names = Vec::from_iter(kept.names.iter().cloned()).join(", ");
        let more = if kept.has_more_names { " and more" } else { "" };
        tracing::warn!(
            "a real site would keep back {names}{more}, since only single numbers leave it; its operator can allow those with {} in {POLICY}",
            kept.kinds.line()
        );
    }
}
