//! `metrics.jsonl`.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result};
use fedferry_pipe::{Metric, MetricBatch};
use serde::Serialize;

use crate::{json, lock};

pub(super) struct MetricsLog {
    path: PathBuf,
    state: Mutex<State>,
}

struct State {
    file: File,
    /// By site. A batch with a lower number is a repeat.
    next_batch: HashMap<String, u64>,
    /// Kept so that the round fails, instead of finishing without its metrics.
    failure: Option<String>,
}

#[derive(Serialize)]
struct Line<'a> {
    site: &'a str,
    tag: &'a str,
    value: serde_json::Value,
    step: Option<u64>,
    round: Option<u64>,
    time: f64,
}

impl MetricsLog {
    /// Keeps the first `len` bytes. Any more are from a round that will be done again.
    pub(super) fn open(path: &Path, len: u64) -> Result<Self> {
        let open = || {
            let file = File::options().create(true).append(true).open(path)?;
            file.set_len(len.min(file.metadata()?.len())).map(|()| file)
        };
        let file = open().with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { path: path.into(), state: Mutex::new(State { file, next_batch: HashMap::new(), failure: None }) })
    }

    pub(super) fn append(&self, site: &str, number: u64, batch: &MetricBatch) -> Result<()> {
        let mut lines = Vec::new();
        for Metric { tag, value, step, round, time, .. } in &batch.metrics {
            let line = Line { site, tag, value: json::from_value(value), step: *step, round: *round, time: *time };
            serde_json::to_writer(&mut lines, &line)?;
            lines.push(b'\n');
        }
        let mut state = lock(&self.state);
        if state.next_batch.get(site).is_some_and(|next| number < *next) {
            return Ok(());
        }
        state.next_batch.insert(site.into(), number.saturating_add(1));
        if batch.dropped > 0 {
            tracing::warn!("{site} dropped {} metrics: its trainer logs faster than they can be sent", batch.dropped);
        }
        let written = state.file.write_all(&lines).inspect_err(|error| state.failure = Some(error.to_string()));
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// Makes all that was appended durable, and returns the file's length.
    pub(super) fn sync(&self) -> Result<u64> {
        let state = lock(&self.state);
        let sync = || {
            state.failure.clone().map_or(Ok(()), |failure| Err(std::io::Error::other(failure)))?;
            state.file.sync_data().and_then(|()| state.file.metadata())
        };
        Ok(sync().with_context(|| format!("cannot write {}", self.path.display()))?.len())
    }
}
