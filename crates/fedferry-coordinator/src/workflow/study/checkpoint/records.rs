//! The files that get some lines of JSON for each step. The state says how many of their bytes count.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::{Not, Range};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use fedferry_pipe::Pooled;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use super::state::AFRESH;
use crate::job::scores::Partial;
use crate::job::site_score::{Score, SiteScore};
use crate::job::step::{Timing, Traffic};

/// A line of `checkpoint/rounds.jsonl`. Formats 1 and 2 have only the first three fields.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct RoundRecord {
    pub(crate) round: u64,
    pub(crate) seconds: f64,
    pub(crate) sites: Vec<String>,
    #[serde(default)]
    pub(crate) weights: BTreeMap<String, f64>,
    /// Whether no result had a weight, so that all have counted alike.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(crate) is_unweighted: bool,
    /// How many values each site has kept back, if any.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) withheld: BTreeMap<String, u64>,
    /// The sites that were asked, and whose results are not in the round.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) left_out: BTreeMap<String, LeftOut>,
    pub(crate) traffic: Option<Traffic>,
    pub(crate) timing: Option<Timing>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct LeftOut {
    pub(crate) cause: String,
    /// That of the site's latest result, if it has had one.
    pub(crate) weight: Option<f64>,
}

/// A line of `checkpoint/evaluations.jsonl`: what would make `evaluation.jsonl` differ from run to run.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct EvaluationRecord {
    pub(crate) round: u64,
    pub(crate) seconds: f64,
    pub(crate) traffic: Traffic,
    pub(crate) timing: Option<Timing>,
    /// As in a round's record.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) withheld: BTreeMap<String, u64>,
    /// The sites whose scores it lacks, each with the cause.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) left_out: BTreeMap<String, String>,
}

/// A line of `evaluation.jsonl`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct EvaluationLine {
    pub(crate) round: u64,
    /// `None` for the weighted mean.
    pub(crate) site: Option<String>,
    pub(crate) metrics: BTreeMap<String, Json>,
    pub(crate) weight: f64,
    /// In the mean's line: the scores that some site has no part in.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) partial: BTreeMap<String, Partial>,
    /// In a site's line: how many of its scores it has kept back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) withheld: Option<u64>,
    /// In a site's line: its parts in the scores that are pooled.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) pooled: BTreeMap<String, Pooled>,
}

impl EvaluationLine {
    pub(crate) fn new<'a>(
        round: u64,
        site: Option<&str>,
        metrics: impl Iterator<Item = (&'a String, impl Serialize)>,
        weight: f64,
    ) -> Self {
        let metrics = metrics
            .map(|(tag, value)| (tag.clone(), json!(value)))
            .collect();
        Self {
            round,
            site: site.map(String::from),
            metrics,
            weight,
            partial: BTreeMap::new(),
            withheld: None,
            pooled: BTreeMap::new(),
        }
    }

    pub(crate) fn number(&self, tag: &str) -> Option<f64> {
        self.metrics.get(tag)?.as_f64()
    }

    /// By site: what the mean of `tag` is made of, in the `lines` of one evaluation.
    pub(crate) fn parts_in(lines: &[Self], tag: &str) -> BTreeMap<String, SiteScore> {
        let counted = || lines.iter().filter(|line| line.weight > 0.0);
        let first = counted().find_map(|line| line.pooled.get(tag));
        let part_of = |line: &Self| {
            let pooled = line.pooled.get(tag).cloned().map(Score::Pooled);
            let part = SiteScore {
                value: pooled.or(line.number(tag).map(Score::Number))?,
                weight: line.weight,
            };
            part.goes_with(first).then_some((line.site.clone()?, part))
        };
        counted().filter_map(part_of).collect()
    }
}

/// Writes `records` after the `len` bytes that count, durably, and returns the file's new length.
pub(crate) fn append(path: &Path, len: u64, records: &[impl Serialize]) -> Result<u64> {
    let write = || -> io::Result<u64> {
        let mut lines = Vec::new();
        for record in records {
            serde_json::to_writer(&mut lines, record)?;
            lines.push(b'\n');
        }
        let file = File::options()
            .create(true)
            .write(true)
            .truncate(false)
            .open(path)?;
        file.write_all_at(&lines, len)?;
        let end = len + lines.len() as u64;
        file.set_len(end)?;
        file.sync_data().map(|()| end)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Shows each record within these `bytes` to `visit`.
pub(super) fn scan<T: DeserializeOwned>(
    path: &Path,
    bytes: Range<u64>,
    mut visit: impl FnMut(T),
) -> Result<()> {
    if bytes.is_empty() {
        return Ok(());
    }
    let damaged = || {
        format!(
            "{} is damaged or has been edited; restore it, or {AFRESH}",
            path.display()
        )
    };
    let mut file = File::open(path).with_context(damaged)?;
    ensure!(file.metadata()?.len() >= bytes.end, damaged());
    file.seek(SeekFrom::Start(bytes.start))?;
    for record in
        serde_json::Deserializer::from_reader(BufReader::new(file.take(bytes.end - bytes.start)))
            .into_iter()
    {
        visit(record.with_context(damaged)?);
    }
    Ok(())
}
