//! What a pair's job must come to.

use std::collections::BTreeMap;

use super::features::Pair;

/// The manual's formulas, for one value.
#[derive(Default)]
pub(super) struct Server {
    pub(super) value: f64,
    momentum: f64,
    variance: f64,
    /// By site, how often it has trained.
    rounds: BTreeMap<String, f64>,
}

impl Server {
    /// `seed` is the setting of that name.
    pub(super) fn step<'a>(
        &mut self,
        pair: &Pair,
        seed: f64,
        sites: impl Iterator<Item = &'a str>,
    ) {
        let change_and_weight = |site: &str| {
            let (add, weight) = match site {
                "site-3" => (3.0, 3.0),
                "site-4" => (2.0, 1.0),
                _ => (1.0, 1.0),
            };
            let rounds = self.rounds.entry(site.into()).or_default();
            *rounds += 1.0;
            let times = if pair.has("state") { *rounds } else { 1.0 };
            (times * (add + seed), weight)
        };
        let mut results: Vec<(f64, f64)> = sites.map(change_and_weight).collect();
        results.sort_by(|a, b| a.0.total_cmp(&b.0));
        let total: f64 = results.iter().map(|(_, weight)| weight).sum();
        let mean = results
            .iter()
            .map(|(change, weight)| change * weight)
            .sum::<f64>()
            / total;
        let middle = |dropped: usize| {
            let kept = &results[dropped..results.len() - dropped];
            kept.iter().map(|(change, _)| change).sum::<f64>() / kept.len() as f64
        };
        let square = mean * mean;
        self.value += match pair.strategy() {
            "median" | "trimmed_mean" => middle(1),
            "fedavgm" => {
                self.momentum = 0.9 * self.momentum + mean;
                self.momentum
            }
            "fedadam" => self.adapt(0.9, mean, 0.99 * self.variance + 0.01 * square),
            "fedyogi" => self.adapt(
                0.9,
                mean,
                self.variance - 0.01 * square * (self.variance - square).signum(),
            ),
            "fedadagrad" => self.adapt(0.0, mean, self.variance + square),
            _ => mean,
        };
    }

    fn adapt(&mut self, beta1: f64, mean: f64, variance: f64) -> f64 {
        self.momentum = beta1 * self.momentum + (1.0 - beta1) * mean;
        self.variance = variance;
        0.01 * self.momentum / (variance.sqrt() + 0.001)
    }
}
