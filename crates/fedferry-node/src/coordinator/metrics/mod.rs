//! `metrics.jsonl` and `tb_events`.

mod kept;
mod quota;

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, anyhow};
use fedferry_pipe::{JsonLinesWriter, MetricBatch, MetricsReceiver, TensorBoardWriter};

pub(super) use kept::Lengths;

use crate::lock;
use crate::ui::printable;
use quota::Quota;

pub(super) const LINES: &str = "metrics.jsonl";
pub(super) const EVENTS: &str = "tb_events";
const SHOWN_TAGS: usize = 4;

pub(super) struct MetricsLog {
    folder: PathBuf,
    lines: File,
    state: Mutex<State>,
}

struct State {
    receiver: MetricsReceiver,
    /// By site. A batch with a lower number is a repeat.
    next_batch: HashMap<String, u64>,
    quotas: HashMap<String, Quota>,
    /// By tag and site: the latest number of this round.
    latest: BTreeMap<String, BTreeMap<String, f64>>,
    /// Kept so that the round fails, instead of finishing without its metrics.
    failure: Option<String>,
}

impl MetricsLog {
    /// Goes on from `kept`, after `rounds_done` rounds.
    pub(super) fn open(folder: &Path, kept: &Lengths, rounds_done: u64) -> Result<Self> {
        let mut events = TensorBoardWriter::new(&folder.join(EVENTS));
        let lines = kept.restore(folder, rounds_done, &mut events);
        let lines = lines.with_context(|| format!("cannot write the metrics in {}", folder.display()))?;
        let receiver =
            MetricsReceiver::default().with_writer(JsonLinesWriter::new(lines.try_clone()?)).with_writer(events);
        let (next_batch, quotas, latest, failure) = Default::default();
        Ok(Self {
            folder: folder.into(),
            lines,
            state: Mutex::new(State { receiver, next_batch, quotas, latest, failure }),
        })
    }

    /// A site that starts the job again numbers its batches afresh.
    pub(super) fn restart(&self, site: &str) {
        lock(&self.state).next_batch.remove(site);
    }

    /// A batch that has a number is taken only once.
    pub(super) fn append(&self, site: &str, number: Option<u64>, mut batch: MetricBatch) -> Result<()> {
        let mut state = lock(&self.state);
        if let Some(number) = number {
            if state.next_batch.get(site).is_some_and(|next| number < *next) {
                return Ok(());
            }
            state.next_batch.insert(site.into(), number.saturating_add(1));
        }
        state.quotas.entry(site.into()).or_insert_with(Quota::new).apply(site, &mut batch.metrics);
        let numbers = batch.metrics.iter().filter_map(|metric| Some((&metric.tag, metric.value.as_f64()?)));
        for (tag, value) in numbers.collect::<BTreeMap<_, _>>() {
            state.latest.entry(tag.clone()).or_default().insert(site.into(), value);
        }
        while state.latest.len() > SHOWN_TAGS {
            state.latest.pop_last();
        }
        if batch.dropped > 0 {
            tracing::warn!("{site} dropped {} metrics: its trainer logs faster than they can be sent", batch.dropped);
        }
        let written =
            state.receiver.write(site, &batch).map_err(|error| format!("in {}: {error}", self.folder.display()));
        written.map_err(|failure| anyhow!(state.failure.insert(failure).clone()))
    }

    /// For a round's line: the mean over sites of each tag's latest number. The next round starts afresh.
    pub(super) fn take_latest(&self) -> String {
        let show = |(tag, by_site): (String, BTreeMap<_, f64>)| {
            let mean = by_site.values().sum::<f64>() / by_site.len() as f64;
            let rounded = format!("{mean:.3e}").parse().unwrap_or(mean); // to four digits
            format!(", {} {rounded:?}", printable(&tag))
        };
        std::mem::take(&mut lock(&self.state).latest).into_iter().map(show).collect()
    }

    /// Makes the lines durable, and says how far the files go. The events are a copy, and are not waited for.
    pub(super) fn sync(&self) -> Result<Lengths> {
        let state = lock(&self.state);
        state.failure.clone().map_or(Ok(()), |failure| Err(anyhow!(failure)))?;
        let about = self.lines.sync_data().and_then(|()| self.lines.metadata());
        let about = about.with_context(|| format!("cannot write {}", self.folder.join(LINES).display()))?;
        Ok(Lengths::now(&self.folder, about.len()))
    }
}
