//! Taking back the metrics of work that will be done again, so that none is logged twice.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use fedferry_core::{Map, Value};
use fedferry_job::support::files;
use fedferry_job::support::names::SERVER;
use fedferry_pipe::{DataType, Metric, MetricsWriter};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::{EVENTS, LINES};

/// How far the files went when a round was finished. What lies within these lengths is never taken back.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Lengths {
    metrics_bytes: u64,
    /// By path within `tb_events`.
    events_bytes: BTreeMap<PathBuf, u64>,
}

/// The metrics that will be logged again.
pub(super) struct Redone<'a> {
    pub(super) whose: Whose<'a>,
    /// Those of this round and later ones, and those that a trainer logs before its first task.
    pub(super) from_round: u64,
}

pub(super) enum Whose<'a> {
    Site(&'a str),
    AllSites,
    /// And the workflow's own, of whatever round.
    Everyone,
}

impl Redone<'_> {
    fn covers(&self, site: &str) -> bool {
        match self.whose {
            Whose::Site(only) => only == site,
            Whose::AllSites => site != SERVER,
            Whose::Everyone => true,
        }
    }
}

impl Lengths {
    pub(super) fn now(folder: &Path, metrics_bytes: u64) -> Self {
        Self {
            metrics_bytes,
            events_bytes: event_files(&folder.join(EVENTS)),
        }
    }

    /// Those of the files as they are now.
    pub(crate) fn whole(folder: &Path) -> Self {
        let lines = folder.join(LINES).metadata();
        Self::now(folder, lines.map_or(0, |about| about.len()))
    }

    /// Each file, by its path within the output folder.
    pub(crate) fn by_file(&self) -> impl Iterator<Item = (PathBuf, u64)> {
        let events = self.events_bytes.iter();
        let events = events.map(|(name, len)| (Path::new(EVENTS).join(name), *len));
        events.chain([(LINES.into(), self.metrics_bytes)])
    }

    /// Takes out what is `redone`. The event files are cut back, and what stays of their rest is written to `events`.
    pub(super) fn roll_back(
        &self,
        folder: &Path,
        redone: &Redone<'_>,
        events: &mut impl MetricsWriter,
    ) -> io::Result<()> {
        self.cut_event_files(&folder.join(EVENTS), redone)?;
        let path = folder.join(LINES);
        let lines = open_lines(folder)?;
        if lines.metadata()?.len() > self.metrics_bytes {
            let draft = folder.join(".fedferry-metrics");
            let mut old = BufReader::new(lines);
            let mut new = BufWriter::new(File::create(&draft)?);
            io::copy(&mut (&mut old).take(self.metrics_bytes), &mut new)?;
            for line in old.split(b'\n') {
                keep_line(&line?, redone, &mut new, events)?;
            }
            new.into_inner()?.sync_all()?;
            fs::rename(draft, path)?;
            events.flush()?;
        }
        files::sync_folder(folder)
    }

    fn cut_event_files(&self, events: &Path, redone: &Redone<'_>) -> io::Result<()> {
        for (name, len) in event_files(events) {
            if !name
                .parent()
                .and_then(Path::to_str)
                .is_some_and(|site| redone.covers(site))
            {
                continue;
            }
            let path = events.join(&name);
            match self.events_bytes.get(&name) {
                Some(kept) => File::options()
                    .write(true)
                    .open(path)?
                    .set_len(len.min(*kept))?,
                None => fs::remove_file(path)?,
            }
        }
        Ok(())
    }
}

/// The file of lines, to read from its start and to append to.
pub(super) fn open_lines(folder: &Path) -> io::Result<File> {
    File::options()
        .create(true)
        .read(true)
        .append(true)
        .open(folder.join(LINES))
}

/// Copies a line unless it is redone, or was torn by a crash.
fn keep_line(
    line: &[u8],
    redone: &Redone<'_>,
    lines: &mut impl Write,
    events: &mut impl MetricsWriter,
) -> io::Result<()> {
    let point: Json = serde_json::from_slice(line).unwrap_or_default();
    let Some(site) = point["site"].as_str() else {
        return Ok(());
    };
    if redone.covers(site) {
        // A trainer may log in a round after it has sent that round's result.
        let round = point["round"].as_u64().filter(|_| site != SERVER);
        if round.is_none_or(|round| round >= redone.from_round) {
            return Ok(());
        }
        if let Some(metric) = metric_of(&point) {
            events.write(site, &metric)?;
        }
    }
    lines.write_all(line)?;
    lines.write_all(b"\n")
}

/// A line as TensorBoard shows it.
fn metric_of(point: &Json) -> Option<Metric> {
    let plain = |value: &Json| {
        value
            .as_f64()
            .map(Value::from)
            .or_else(|| value.as_str().map(Value::from))
    };
    let entries = |map: &serde_json::Map<_, _>| {
        map.iter()
            .map(|(key, value)| (key, plain(value)))
            .collect::<Map>()
            .into()
    };
    let value = plain(&point["value"]).or_else(|| point["value"].as_object().map(entries))?;
    let mut metric = Metric::new(
        point["tag"].as_str()?,
        value,
        DataType::Parameter,
        point["step"].as_u64(),
    )
    .ok()?;
    metric.round = point["round"].as_u64();
    metric.time = point["time"].as_f64()?;
    Some(metric)
}

/// The event files that fedferry wrote, and their lengths.
fn event_files(events: &Path) -> BTreeMap<PathBuf, u64> {
    let ours = files::entries(events)
        .flat_map(|site| files::entries(&site.path()))
        .filter_map(|file| {
            let name = file.path().strip_prefix(events).ok()?.to_owned();
            name.to_str()?
                .ends_with(".fedferry")
                .then_some((name, file.metadata().ok()?.len()))
        });
    ours.collect()
}
