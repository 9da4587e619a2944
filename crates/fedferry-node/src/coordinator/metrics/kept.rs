//! Which metrics belong to finished rounds. The others are logged again when their round is done again.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use fedferry_core::{Map, Value};
use fedferry_pipe::{DataType, Metric, MetricsWriter};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::{EVENTS, LINES};
use crate::files;

/// How far the files went when a round was finished.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(in crate::coordinator) struct Lengths {
    metrics_bytes: u64,
    /// By path within `tb_events`.
    events_bytes: BTreeMap<PathBuf, u64>,
}

impl Lengths {
    pub(super) fn now(folder: &Path, metrics_bytes: u64) -> Self {
        Self { metrics_bytes, events_bytes: event_files(&folder.join(EVENTS)) }
    }

    /// Takes out what came later, but for what a trainer logged in a finished round after it had sent its result.
    /// Returns the file of lines, to append to.
    pub(super) fn restore(&self, folder: &Path, rounds_done: u64, events: &mut impl MetricsWriter) -> io::Result<File> {
        for (name, len) in event_files(&folder.join(EVENTS)) {
            let path = folder.join(EVENTS).join(&name);
            match self.events_bytes.get(&name) {
                Some(kept) => File::options().write(true).open(path)?.set_len(len.min(*kept))?,
                None => fs::remove_file(path)?,
            }
        }
        let (path, fresh) = (folder.join(LINES), folder.join(".fedferry-metrics"));
        let open = || File::options().create(true).read(true).append(true).open(&path);
        if open()?.metadata()?.len() > self.metrics_bytes {
            let (mut old, mut new) = (BufReader::new(open()?), File::create(&fresh)?);
            io::copy(&mut (&mut old).take(self.metrics_bytes), &mut new)?;
            for line in old.split(b'\n') {
                let line = line?;
                let point: Json = serde_json::from_slice(&line).unwrap_or_default(); // the last may be torn
                if point["round"].as_u64().is_some_and(|round| round < rounds_done) {
                    new.write_all(&[&line[..], b"\n"].concat())?;
                    metric_of(&point).map_or(Ok(()), |(site, metric)| events.write(site, &metric))?;
                }
            }
            new.sync_all().and_then(|()| fs::rename(fresh, &path)).and_then(|()| events.flush())?;
        }
        files::sync_folder(folder).and_then(|()| open())
    }
}

/// A line as TensorBoard shows it.
fn metric_of(point: &Json) -> Option<(&str, Metric)> {
    let plain = |value: &Json| value.as_f64().map(Value::from).or_else(|| value.as_str().map(Value::from));
    let entries =
        |map: &serde_json::Map<_, _>| map.iter().map(|(key, value)| (key, plain(value))).collect::<Map>().into();
    let value = plain(&point["value"]).or_else(|| point["value"].as_object().map(entries))?;
    let mut metric = Metric::new(point["tag"].as_str()?, value, DataType::Parameter, point["step"].as_u64()).ok()?;
    (metric.round, metric.time) = (point["round"].as_u64(), point["time"].as_f64()?);
    Some((point["site"].as_str()?, metric))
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
