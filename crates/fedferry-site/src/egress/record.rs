//! What leaves, as the audit record has it: names, sizes and hashes.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use fedferry_core::Map;
use fedferry_job::proto::task::MODEL;
use fedferry_pipe::Metric;
use fedferry_tensor::Model;

use super::stages::OutgoingResult;
use crate::store::audit::{Audit, Entry, Kind, MAX_NAMES, Sending, Sent, short};

/// Past this many in a job, tags are counted together.
const MAX_TAGS: usize = 100_000;
const OTHER_TAGS: &str = "(other tags)";

/// The lines of one job.
pub(super) struct Record {
    audit: Audit,
    job: String,
    /// The tags that the record has.
    known_tags: BTreeSet<String>,
    /// Those that have left since the last line with counts.
    counts: BTreeMap<String, u64>,
}

impl Record {
    pub(super) fn new(audit: &Audit, job: &str) -> Self {
        Self {
            audit: audit.clone(),
            job: job.into(),
            known_tags: BTreeSet::new(),
            counts: BTreeMap::new(),
        }
    }

    fn before(&self, sending: Sending) -> Result<()> {
        let job = self.job.clone();
        self.audit
            .record(&Entry::Sending(Sending { job, ..sending }))
    }

    fn after(&self, sent: Sent) -> Result<()> {
        let job = self.job.clone();
        self.audit.note(&Entry::Sent(Sent { job, ..sent }))
    }

    pub(super) fn before_result(&self, outgoing: &OutgoingResult) -> Result<()> {
        let result = &outgoing.result;
        let layouts = || outgoing.models().map(|(_, model)| model.layout());
        let size_of = |(name, model): (&String, &Model)| (name.clone(), model.layout().data_len());
        self.before(Sending {
            kind: outgoing.kind,
            round: result.round,
            tensors: layouts().map(|it| it.tensors().len() as u64).sum(),
            bytes: layouts().map(|it| it.data_len()).sum(),
            outputs: outgoing.further.iter().map(size_of).collect(),
            sums: outgoing.sums as u64,
            scores: names_in(&result.scores),
            meta: names_in(&result.meta),
            roster: outgoing.roster.iter().map(|name| short(name)).collect(),
            ..Sending::default()
        })
    }

    pub(super) fn after_result(
        &self,
        outgoing: &OutgoingResult,
        mut hashes: BTreeMap<String, String>,
        is_taken: bool,
    ) -> Result<()> {
        self.after(Sent {
            kind: outgoing.kind,
            round: outgoing.result.round,
            hash: hashes.remove(MODEL),
            outputs: hashes,
            taken: Some(is_taken),
            ..Sent::default()
        })
    }

    pub(super) fn before_log(&self, bytes: usize) -> Result<()> {
        self.before(Sending {
            kind: Kind::Log,
            bytes: bytes as u64,
            ..Sending::default()
        })
    }

    /// A line for each batch would dwarf the rest. So a tag gets one before it first leaves, and is counted after.
    pub(super) fn before_metrics(&mut self, metrics: &[Metric]) -> Result<()> {
        let mut counts = BTreeMap::<String, u64>::new();
        let mut room = MAX_TAGS.saturating_sub(self.known_tags.len());
        for mut tag in metrics.iter().flat_map(tags_of) {
            if !self.known_tags.contains(&tag) && !counts.contains_key(&tag) {
                match room.checked_sub(1) {
                    Some(left) => room = left,
                    None => tag = OTHER_TAGS.into(),
                }
            }
            *counts.entry(tag).or_default() += 1;
        }
        let new: Vec<_> = counts
            .keys()
            .filter(|tag| !self.known_tags.contains(*tag))
            .cloned()
            .collect();
        for tags in new.chunks(MAX_NAMES) {
            self.before(Sending {
                kind: Kind::Metrics,
                round: metrics.first().and_then(|metric| metric.round),
                tags: tags.to_vec(),
                ..Sending::default()
            })?;
        }
        self.known_tags.extend(new);
        for (tag, count) in counts {
            *self.counts.entry(tag).or_default() += count;
        }
        Ok(())
    }

    /// Writes how many metrics have left, and how many values were `withheld`, since it was last called.
    pub(super) fn count_metrics(&mut self, round: Option<u64>, mut withheld: u64) -> Result<()> {
        let mut counts = std::mem::take(&mut self.counts).into_iter();
        while counts.len() > 0 || withheld > 0 {
            self.after(Sent {
                kind: Kind::Metrics,
                round,
                tags: counts.by_ref().take(MAX_NAMES).collect(),
                withheld: Some(std::mem::take(&mut withheld)),
                ..Sent::default()
            })?;
        }
        Ok(())
    }
}

fn names_in(map: &Map) -> Vec<String> {
    let mut names: Vec<_> = map
        .iter()
        .take(MAX_NAMES)
        .map(|(key, _)| short(&key.to_key()))
        .collect();
    if map.len() > MAX_NAMES {
        names.push(format!("({} more)", map.len() - MAX_NAMES));
    }
    names
}

/// A map of values has a tag for each, as TensorBoard shows them.
fn tags_of(metric: &Metric) -> Vec<String> {
    let tag = short(&metric.tag);
    match metric.value.as_map() {
        Some(map) => map
            .iter()
            .map(|(key, _)| short(&format!("{tag}/{}", key.to_key())))
            .collect(),
        None => vec![tag],
    }
}

#[cfg(test)]
mod tests {
    use fedferry_core::Value;
    use fedferry_pipe::DataType;

    use super::*;

    #[test]
    fn one_batch_cannot_pass_the_limit_of_tags() {
        let kit = tempfile::tempdir().unwrap();
        let mut record = Record::new(&Audit::of_kit(kit.path(), Default::default()), "job");
        record.known_tags = (1..MAX_TAGS).map(|tag| tag.to_string()).collect();
        let metric = |tag| Metric::new(tag, Value::from(1), DataType::Scalar, None).unwrap();
        record
            .before_metrics(&["a", "b", "a", "c"].map(metric))
            .unwrap();
        let counts = BTreeMap::from([("a".into(), 2), (OTHER_TAGS.into(), 2)]);
        assert_eq!(record.counts, counts);
    }
}
