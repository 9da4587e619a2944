//! The grid that all sites count a column on, and the quartiles that those counts give.

use crate::messages::MAX_EDGES;
use crate::outcome::Quartile;

const STEPS_PER_SD: f64 = 12.0;
/// No quartile is more than 1.8 standard deviations from the mean. That of a site or a group may be.
const REACH_IN_SD: f64 = 4.0;

/// Up to this standard deviation, a grid of ones reaches far enough.
const WIDEST_EXACT: f64 = 33.0;

/// The 1, 2 or 5 times a power of ten that is nearest to a number above 0.
pub(super) fn round_step(rough: f64) -> f64 {
    let power = 10f64.powf(rough.log10().floor());
    let digit = match rough / power {
        ..1.42 => 1.0,
        ..3.17 => 2.0,
        ..7.08 => 5.0,
        _ => 10.0,
    };
    tidy(digit * power)
}

/// Without the last digits, so that 3 times 0.1 is 0.3.
pub(super) fn tidy(number: f64) -> f64 {
    format!("{number:.14e}").parse().unwrap_or(number)
}

#[derive(Default)]
pub(super) struct Grid {
    /// Each cell holds its upper edge.
    pub(super) edges: Vec<f64>,
    /// Whether the values and the edges are whole numbers.
    is_whole: bool,
}

impl Grid {
    pub(super) fn around(mean: f64, sd: f64, is_whole: bool) -> Self {
        let mut step = round_step((sd / STEPS_PER_SD).max(mean.abs() * 1e-12).max(1e-100));
        // A cell for each value makes their quartiles exact.
        if is_whole && (step < 1.0 || (sd <= WIDEST_EXACT && mean.abs() < 1e12)) {
            step = 1.0;
        }
        let reach = ((REACH_IN_SD * sd / step).ceil() as usize + 1).min(MAX_EDGES / 2 - 1) as i32;
        let middle = (mean / step).round();
        let edges = (-reach..=reach).map(|index| tidy((middle + f64::from(index)) * step));
        Self {
            edges: edges.collect(),
            is_whole,
        }
    }

    /// `counts` has for each edge the least, the most and the likely number of the `n` rows that are at or below it.
    pub(super) fn quartiles(&self, counts: &[[f64; 3]], n: f64) -> [Quartile; 3] {
        [0.25, 0.5, 0.75].map(|share| self.quantile(counts, n, share))
    }

    /// As R and NumPy have it, it lies between the two rows around its rank.
    fn quantile(&self, counts: &[[f64; 3]], n: f64, share: f64) -> Quartile {
        let rank = 1.0 + (n - 1.0) * share;
        let below = counts.iter().rposition(|[_, most, _]| *most < rank.floor());
        let above = counts.iter().position(|[least, ..]| *least >= rank.ceil());
        let low = below.map(|edge| self.edges[edge] + f64::from(self.is_whole));
        let high = above.map(|edge| self.edges[edge]);
        let estimate = || {
            let reached = counts
                .iter()
                .position(|[.., likely]| *likely >= rank - 0.5)?;
            let before = reached.checked_sub(1)?;
            let (from, to) = (counts[before][2], counts[reached][2]);
            let width = self.edges[reached] - self.edges[before];
            let value = self.edges[before] + width * (rank - 0.5 - from) / (to - from);
            let value = if self.is_whole { value.ceil() } else { value };
            Some(value.max(low?).min(high?))
        };
        Quartile {
            estimate: estimate(),
            low,
            high,
        }
    }
}
