//! `metrics.jsonl` and `tb_events`.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, anyhow};
use fedferry_pipe::{JsonLinesWriter, MetricBatch, MetricsReceiver, TensorBoardWriter};
use serde::{Deserialize, Serialize};

use crate::lock;
use crate::ui::printable;

pub(super) const LINES: &str = "metrics.jsonl";
pub(super) const EVENTS: &str = "tb_events";
const SHOWN_TAGS: usize = 4;

/// How much of each file belongs to finished rounds.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Lengths {
    metrics_bytes: u64,
    /// By path within `tb_events`.
    #[serde(default)]
    events_bytes: BTreeMap<PathBuf, u64>,
}

pub(super) struct MetricsLog {
    folder: PathBuf,
    lines: File,
    state: Mutex<State>,
}

struct State {
    receiver: MetricsReceiver,
    /// By site. A batch with a lower number is a repeat.
    next_batch: HashMap<String, u64>,
    /// By tag and site: the latest number of this round.
    latest: BTreeMap<String, BTreeMap<String, f64>>,
    /// Kept so that the round fails, instead of finishing without its metrics.
    failure: Option<String>,
}

impl MetricsLog {
    /// Cuts the files back to `kept`. Any more is from a round that will be done again.
    pub(super) fn open(folder: &Path, kept: &Lengths) -> Result<Self> {
        let cut = |path: &Path, len: u64| {
            let file = File::options().create(true).append(true).open(path);
            let file = file.and_then(|file| file.set_len(len.min(file.metadata()?.len())).map(|()| file));
            file.with_context(|| format!("cannot write {}", path.display()))
        };
        let (lines, events) = (cut(&folder.join(LINES), kept.metrics_bytes)?, folder.join(EVENTS));
        for name in event_files(&events).into_keys() {
            match kept.events_bytes.get(&name) {
                Some(len) => drop(cut(&events.join(name), *len)?),
                None => fs::remove_file(events.join(name))?,
            }
        }
        let receiver = MetricsReceiver::default()
            .with_writer(JsonLinesWriter::new(lines.try_clone()?))
            .with_writer(TensorBoardWriter::new(&events));
        let state = Mutex::new(State { receiver, next_batch: HashMap::new(), latest: BTreeMap::new(), failure: None });
        Ok(Self { folder: folder.into(), lines, state })
    }

    /// A batch that has a number is taken only once.
    pub(super) fn append(&self, site: &str, number: Option<u64>, batch: &MetricBatch) -> Result<()> {
        let mut state = lock(&self.state);
        if let Some(number) = number {
            if state.next_batch.get(site).is_some_and(|next| number < *next) {
                return Ok(());
            }
            state.next_batch.insert(site.into(), number.saturating_add(1));
        }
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
            state.receiver.write(site, batch).map_err(|error| format!("in {}: {error}", self.folder.display()));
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
        Ok(Lengths { metrics_bytes: about.len(), events_bytes: event_files(&self.folder.join(EVENTS)) })
    }
}

/// The event files that fedferry wrote, and their lengths.
fn event_files(events: &Path) -> BTreeMap<PathBuf, u64> {
    let within = |folder: &Path| folder.read_dir().into_iter().flatten().flatten();
    let ours = within(events).flat_map(|site| within(&site.path())).filter_map(|file| {
        let name = file.path().strip_prefix(events).ok()?.to_owned();
        name.to_str()?.ends_with(".fedferry").then_some((name, file.metadata().ok()?.len()))
    });
    ours.collect()
}
