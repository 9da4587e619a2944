//! `metrics.jsonl` and `tb_events`. Everything here blocks.

mod quota;
mod rollback;

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use fedferry_core::Value;
use fedferry_job::proto::job::NumberedBatch;
use fedferry_job::support::names::SERVER;
use fedferry_job::support::{Limits, counted};
use fedferry_pipe::{
    DataType, JsonLinesWriter, Metric, MetricBatch, MetricsReceiver, TensorBoardWriter,
};
use parking_lot::Mutex;

use super::scores::{Numbers, SHOWN, Scores};
use quota::Quota;
use rollback::{Redone, Whose};

pub(crate) use rollback::Lengths;

pub(crate) const LINES: &str = "metrics.jsonl";
pub(crate) const EVENTS: &str = "tb_events";

pub(crate) struct MetricsLog {
    folder: PathBuf,
    limits: Limits,
    state: Mutex<State>,
}

struct State {
    files: Files,
    /// As of the last finished round.
    kept: Lengths,
    sites: HashMap<String, SiteMetrics>,
    /// By tag and site: the latest number of this round.
    latest: BTreeMap<String, BTreeMap<String, f64>>,
    /// Kept so that the round fails, instead of finishing without its metrics.
    failure: Option<String>,
}

struct Files {
    lines: File,
    to_lines: MetricsReceiver,
    to_events: MetricsReceiver,
}

#[derive(Default)]
struct SiteMetrics {
    /// A batch with a lower number is a repeat.
    next_batch: u64,
    /// The id of the latest task whose scores stand in the files.
    scored_task: Option<String>,
    quota: Quota,
}

impl Files {
    /// Opens them without what is `redone`.
    fn open(folder: &Path, kept: &Lengths, redone: &Redone<'_>) -> Result<Self> {
        let open = || -> std::io::Result<Self> {
            let mut events = TensorBoardWriter::new(&folder.join(EVENTS));
            kept.roll_back(folder, redone, &mut events)?;
            let lines = rollback::open_lines(folder)?;
            Ok(Self {
                to_lines: MetricsReceiver::default()
                    .with_writer(JsonLinesWriter::new(lines.try_clone()?)),
                to_events: MetricsReceiver::default().with_writer(events),
                lines,
            })
        };
        open().with_context(|| format!("cannot write the metrics in {}", folder.display()))
    }
}

impl MetricsLog {
    /// Goes on from `kept`. What was logged since then in `from_round` or later will be logged again.
    pub(crate) fn open(
        folder: &Path,
        kept: Lengths,
        from_round: u64,
        limits: Limits,
    ) -> Result<Self> {
        let files = Files::open(
            folder,
            &kept,
            &Redone {
                whose: Whose::Everyone,
                from_round,
            },
        )?;
        let state = State {
            files,
            kept,
            sites: HashMap::new(),
            latest: BTreeMap::new(),
            failure: None,
        };
        Ok(Self {
            folder: folder.into(),
            limits,
            state: Mutex::new(state),
        })
    }

    /// For a workflow, which learns only from its script in which round it goes on. No site may have begun.
    pub(crate) fn redo_from(&self, from_round: u64) -> Result<()> {
        let mut state = self.state.lock();
        let redone = Redone {
            whose: Whose::AllSites,
            from_round,
        };
        state.files = Files::open(&self.folder, &state.kept, &redone)?;
        Ok(())
    }

    /// Takes a point that the workflow has logged.
    pub(crate) fn append_own(&self, point: Metric) -> Result<()> {
        self.append(
            &mut self.state.lock(),
            SERVER,
            MetricBatch::new(vec![point], 0),
        )
    }

    /// For a site that starts the job again. It numbers its batches afresh, and repeats the rounds from `from_round`.
    pub(crate) fn forget(&self, site: &str, from_round: u64) -> Result<()> {
        let mut state = self.state.lock();
        let Some(earlier) = state.sites.get_mut(site) else {
            return Ok(());
        };
        earlier.next_batch = 0;
        earlier.scored_task = None;
        match Files::open(
            &self.folder,
            &state.kept,
            &Redone {
                whose: Whose::Site(site),
                from_round,
            },
        ) {
            Ok(files) => state.files = files,
            Err(error) => state.failure = Some(format!("{error:#}")),
        }
        state.check()
    }

    /// Takes a batch unless it has been taken before.
    pub(crate) fn append_batch(&self, site: &str, numbered: NumberedBatch) -> Result<()> {
        let mut state = self.state.lock();
        let next_batch = &mut state.sites.entry(site.into()).or_default().next_batch;
        if numbered.number < *next_batch {
            return Ok(());
        }
        *next_batch = numbered.number.saturating_add(1);
        self.append(&mut state, site, numbered.batch)
    }

    /// Takes the scores that came with a site's result, unless that result has come before.
    pub(crate) fn append_scores(
        &self,
        site: &str,
        task_id: &str,
        round: u64,
        scores: &Scores,
    ) -> Result<()> {
        let mut state = self.state.lock();
        let scored_task = &mut state.sites.entry(site.into()).or_default().scored_task;
        if scored_task.replace(task_id.into()).as_deref() == Some(task_id) {
            return Ok(());
        }
        let scores = scores
            .iter()
            .map(|(tag, value)| (tag.clone(), value.clone()));
        self.append(&mut state, site, as_batch(site, round, scores))
    }

    /// Shows an evaluation's numbers in TensorBoard. Their lines have a file of their own.
    pub(crate) fn show_evaluation(&self, site: &str, round: u64, numbers: &Numbers) -> Result<()> {
        let tagged = numbers
            .iter()
            .map(|(tag, value)| (format!("evaluation/{tag}"), (*value).into()));
        let batch = as_batch(site, round, tagged);
        let written = self.state.lock().files.to_events.write(site, &batch);
        written.with_context(|| format!("in {}", self.folder.display()))
    }

    fn append(&self, state: &mut State, site: &str, mut batch: MetricBatch) -> Result<()> {
        state.sites.entry(site.into()).or_default().quota.apply(
            site,
            &mut batch.metrics,
            &self.limits,
        );
        let numbers = batch
            .metrics
            .iter()
            .filter(|_| site != SERVER) // the workflow logs a round once that has had its line
            .filter_map(|metric| Some((&metric.tag, metric.value.as_f64()?)));
        for (tag, value) in numbers.collect::<BTreeMap<_, _>>() {
            state
                .latest
                .entry(tag.clone())
                .or_default()
                .insert(site.into(), value);
        }
        while state.latest.len() > SHOWN {
            state.latest.pop_last();
        }
        if batch.dropped > 0 {
            tracing::warn!(
                "{site} dropped {}: its trainer logs more than can be sent",
                counted(batch.dropped, "metric")
            );
        }
        let Files {
            to_lines,
            to_events,
            ..
        } = &mut state.files;
        if let Err(error) = to_lines
            .write(site, &batch)
            .and(to_events.write(site, &batch))
        {
            state.failure = Some(format!("in {}: {error}", self.folder.display()));
        }
        state.check()
    }

    /// For a round's line: the mean over sites of each tag's latest number. The next round starts afresh.
    pub(crate) fn take_latest(&self) -> Numbers {
        let mean = |by_site: BTreeMap<_, f64>| by_site.values().sum::<f64>() / by_site.len() as f64;
        let latest = std::mem::take(&mut self.state.lock().latest);
        latest
            .into_iter()
            .map(|(tag, by_site)| (tag, mean(by_site)))
            .collect()
    }

    /// Makes the lines durable, and says how far the files go. The events are a copy, and are not waited for.
    pub(crate) fn sync(&self) -> Result<Lengths> {
        let mut state = self.state.lock();
        state.check()?;
        let lines = &state.files.lines;
        let about = lines.sync_data().and_then(|()| lines.metadata());
        let about =
            about.with_context(|| format!("cannot write {}", self.folder.join(LINES).display()))?;
        state.kept = Lengths::now(&self.folder, about.len());
        Ok(state.kept.clone())
    }
}

impl State {
    fn check(&self) -> Result<()> {
        match &self.failure {
            Some(failure) => bail!("{failure}"),
            None => Ok(()),
        }
    }
}

/// A point of one of the workflow's own curves.
pub(crate) fn own_point(tag: &str, value: f64, round: u64) -> Result<Metric> {
    let mut point = Metric::new(tag, value, DataType::Scalar, Some(round))?;
    point.round = Some(round);
    Ok(point)
}

fn as_batch(site: &str, round: u64, scores: impl Iterator<Item = (String, Value)>) -> MetricBatch {
    let mut metrics = Vec::new();
    for (tag, value) in scores {
        let data_type = if value.as_f64().is_some() {
            DataType::Scalar
        } else {
            DataType::Parameter
        };
        match Metric::new(&tag, value, data_type, Some(round)) {
            Ok(mut metric) => {
                metric.round = Some(round);
                metrics.push(metric);
            }
            Err(error) => tracing::warn!("a score of {site} is lost: {error}"),
        }
    }
    MetricBatch::new(metrics, 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_s_scores_stand_once_however_often_its_result_comes() {
        let folder = tempfile::tempdir().unwrap();
        let log =
            MetricsLog::open(folder.path(), Lengths::default(), 0, Limits::default()).unwrap();
        let scores = Scores::new(&fedferry_core::Map::new().with("loss", 0.5)).unwrap();
        let lines_after = |round| {
            log.append_scores("a", &format!("{round}"), round, &scores)
                .unwrap();
            let lines = std::fs::read_to_string(folder.path().join(LINES)).unwrap();
            lines.lines().count()
        };
        assert_eq!([lines_after(0), lines_after(0)], [1, 1]);
        log.forget("a", 0).unwrap();
        assert_eq!([lines_after(0), lines_after(1)], [1, 2]);
    }
}
