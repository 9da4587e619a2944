//! What a site knows of some values of one column, by which it judges whether their sums may leave.

/// Past this many, different values are not counted.
const FEW_VALUES: usize = 64;
/// A row with this share of the squares about the mean can be read from them.
pub(super) const MAX_LEVERAGE: f64 = 0.9;

#[derive(Clone)]
pub(super) struct Tally {
    pub(super) n: u64,
    /// The first value. It is taken from all, so that a column near 1e9 keeps its digits.
    origin: f64,
    mean_from_origin: f64,
    /// About the mean.
    pub(super) squares: f64,
    pub(super) least: f64,
    pub(super) greatest: f64,
    pub(super) has_fraction: bool,
    /// Each value with its rows, while they are few.
    counts: Option<Vec<(f64, u64)>>,
}

impl Default for Tally {
    fn default() -> Self {
        Self {
            n: 0,
            origin: 0.0,
            mean_from_origin: 0.0,
            squares: 0.0,
            least: f64::INFINITY,
            greatest: f64::NEG_INFINITY,
            has_fraction: false,
            counts: Some(Vec::new()),
        }
    }
}

impl Tally {
    /// By Welford's method.
    pub(super) fn add(&mut self, value: f64) {
        if self.n == 0 {
            self.origin = value;
        }
        self.n += 1;
        let from_origin = value - self.origin;
        let change = from_origin - self.mean_from_origin;
        self.mean_from_origin += change / self.n as f64;
        self.squares += change * (from_origin - self.mean_from_origin);
        self.least = self.least.min(value);
        self.greatest = self.greatest.max(value);
        self.has_fraction = self.has_fraction || value.fract() != 0.0;
        if let Some(counts) = &mut self.counts {
            match counts.iter().position(|(known, _)| *known == value) {
                Some(place) => counts[place].1 += 1,
                None if counts.len() < FEW_VALUES => counts.push((value, 1)),
                None => self.counts = None,
            }
        }
    }

    pub(super) fn mean(&self) -> f64 {
        self.mean_from(0.0)
    }

    pub(super) fn mean_from(&self, centre: f64) -> f64 {
        (self.origin - centre) + self.mean_from_origin
    }

    pub(super) fn sum(&self) -> f64 {
        self.mean() * self.n as f64
    }

    pub(super) fn sd(&self) -> f64 {
        (self.squares / self.n.max(1) as f64).sqrt()
    }

    pub(super) fn is_zero_or_one(&self) -> bool {
        !self.has_fraction && self.least >= 0.0 && self.greatest <= 1.0
    }

    /// Whether all rows but too few have one value. The sum then shows those few.
    pub(super) fn is_nearly_constant(&self, min_count: u64) -> bool {
        let counts = self.counts.iter().flatten().map(|(_, count)| *count);
        counts
            .max()
            .is_some_and(|most| is_rare(self.n - most, min_count))
    }

    /// Whether one row is so far from the others that the mean and the deviation give it away.
    pub(super) fn has_outlier(&self) -> bool {
        let farthest = self
            .mean_from(self.least)
            .max(-self.mean_from(self.greatest));
        self.squares > 0.0 && 1.0 / self.n as f64 + farthest.powi(2) / self.squares > MAX_LEVERAGE
    }

    /// How many bins may be counted. Together with the sum and the squares, more would give the count of a rare value.
    pub(super) fn most_bins(&self, min_count: u64) -> usize {
        match &self.counts {
            Some(counts) if counts.iter().any(|(_, count)| is_rare(*count, min_count)) => {
                counts.len().saturating_sub(3)
            }
            _ => usize::MAX,
        }
    }
}

/// Whether a count may not leave.
pub(super) fn is_rare(count: u64, min_count: u64) -> bool {
    (1..min_count).contains(&count)
}
