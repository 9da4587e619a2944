use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

use fedferry_job::support::{Limits, counted};
use fedferry_pipe::Metric;

/// A site may log this many seconds' worth at once, as it does when its link comes back.
const BURST: f64 = 10.0;

/// One site's use of the limits on the rate of metrics and the number of tags.
pub(super) struct Quota {
    /// Hashes of its tags, in which each key of a map counts as one.
    tags: HashSet<u64>,
    hasher: RandomState,
    allowance: f64,
    since: Instant,
}

impl Default for Quota {
    fn default() -> Self {
        Self {
            tags: HashSet::new(),
            hasher: RandomState::new(),
            allowance: f64::INFINITY,
            since: Instant::now(),
        }
    }
}

impl Quota {
    /// Takes out the metrics that are past a limit, and says so.
    pub(super) fn apply(&mut self, site: &str, metrics: &mut Vec<Metric>, limits: &Limits) {
        let rate = limits.metric_rate;
        let most_tags = limits.tags as usize;
        let count = metrics.len();
        let earned = std::mem::replace(&mut self.since, Instant::now())
            .elapsed()
            .as_secs_f64()
            * rate as f64;
        self.allowance = (self.allowance + earned).min(BURST * rate as f64);
        metrics.truncate(self.allowance as usize);
        self.allowance -= metrics.len() as f64;
        let within_rate = metrics.len();
        if within_rate < count {
            tracing::warn!(
                "dropped {} of {site}, past --limit metric-rate={rate}",
                counted(count - within_rate, "metric")
            );
        }

        let mut has_room = |tag: &str, key: String| {
            let hash = self.hasher.hash_one((tag, key));
            self.tags.contains(&hash) || (self.tags.len() < most_tags && self.tags.insert(hash))
        };
        metrics.retain(|Metric { tag, value, .. }| match value.as_map() {
            Some(map) => map.iter().all(|(key, _)| has_room(tag, key.to_key())),
            None => has_room(tag, String::new()),
        });
        if metrics.len() < within_rate {
            tracing::warn!(
                "dropped {} of {site}, past --limit tags={most_tags}",
                counted(within_rate - metrics.len(), "metric")
            );
        }
    }
}
