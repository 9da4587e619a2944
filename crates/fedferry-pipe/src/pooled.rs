//! Scores whose value over all sites is not the mean of the sites' own.

use fedferry_core::{Map, Value};
use serde::{Deserialize, Serialize};

/// A score's map has its kind under this key, and its numbers under the next.
const KIND: &str = "fedferry_pooled";
const NUMBERS: &str = "numbers";
/// No bin has fewer rows.
const LEAST_ROWS: u64 = 5;
const MAX_BINS: usize = 256;
/// Floats count exactly up to here.
const MOST_ROWS: f64 = 1e15;

/// One site's part in a score of all rows. Put it among an [`Outcome`](crate::Outcome)'s metrics in place of a number.
///
/// ```
/// use fedferry_pipe::Pooled;
///
/// let sites = [Pooled::Ratio(9.0, 10.0), Pooled::Ratio(1.0, 30.0)];
/// assert_eq!(Pooled::value_of_all(&sites), 0.25);
/// ```
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Pooled {
    /// The sum over the sites.
    Sum(f64),
    /// The greatest of the sites'.
    Max(f64),
    /// The sum of the numerators over that of the denominators.
    Ratio(f64, f64),
    /// The area under the ROC curve of all rows. [`Pooled::auc`] makes one.
    Auc(Auc),
}

/// A site's rows in bins of at least 5, so that no row's score is in it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Auc {
    /// From the rows themselves. There is none if they are of one class.
    own: Option<f64>,
    bins: Vec<Bin>,
}

/// The mean score of some rows, and how many of them are positive and negative.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Bin(f64, u64, u64);

impl Bin {
    fn rows(self) -> u64 {
        self.1.saturating_add(self.2)
    }

    fn join(&mut self, other: Self) {
        let share = other.rows() as f64 / self.rows().saturating_add(other.rows()) as f64;
        if other.0 != self.0 {
            self.0 = self.0 * (1.0 - share) + other.0 * share;
        }
        self.1 = self.1.saturating_add(other.1);
        self.2 = self.2.saturating_add(other.2);
    }
}

/// From the highest score down, with equal ones joined.
fn ranked(bins: impl Iterator<Item = Bin>) -> Vec<Bin> {
    let mut bins: Vec<_> = bins.collect();
    bins.sort_by(|a, b| b.0.total_cmp(&a.0));
    bins.dedup_by(|later, earlier| {
        let is_tied = later.0 == earlier.0;
        if is_tied {
            earlier.join(*later);
        }
        is_tied
    });
    bins
}

/// The shares of the negative and the positive rows at or above each of the `ranked` bins. `None` for one class.
fn curve(ranked: &[Bin]) -> Option<Vec<[f64; 2]>> {
    let mut counts = vec![[0.0; 2]];
    let mut total = [0.0; 2];
    for Bin(_, positive, negative) in ranked {
        total = [total[0] + *negative as f64, total[1] + *positive as f64];
        counts.push(total);
    }
    let shares = counts.iter().map(|[x, y]| [x / total[0], y / total[1]]);
    (!total.contains(&0.0)).then(|| shares.collect())
}

fn area(curve: Vec<[f64; 2]>) -> f64 {
    let strip = |pair: &[[f64; 2]]| (pair[1][0] - pair[0][0]) * (pair[0][1] + pair[1][1]) / 2.0;
    curve.windows(2).map(strip).sum()
}

impl Pooled {
    /// Of rows that are each positive or not, with a higher score for a likelier one. If a score is not finite, or the
    /// rows are fewer than 5, it has no part in the pooled value.
    pub fn auc(rows: impl IntoIterator<Item = (bool, f64)>) -> Self {
        let rows = rows.into_iter();
        let mut rows = ranked(rows.map(|(is, score)| Bin(score, is.into(), (!is).into())));
        if !rows.iter().all(|row| row.0.is_finite()) {
            rows.clear();
        }
        let count: u64 = rows.iter().map(|row| row.rows()).sum();
        let size = count.div_ceil(MAX_BINS as u64).max(LEAST_ROWS);
        let mut bins: Vec<Bin> = Vec::new();
        let mut left = count;
        for row in &rows {
            match bins.last_mut() {
                Some(bin) if bin.rows() < size || left < LEAST_ROWS => bin.join(*row),
                _ => bins.push(*row),
            }
            left -= row.rows();
        }
        bins.retain(|bin| bin.rows() >= LEAST_ROWS);
        let own = curve(&rows).map(area);
        Self::Auc(Auc { own, bins })
    }

    /// Over this site's rows alone. It is NaN where that is not defined.
    pub fn value(&self) -> f64 {
        match self {
            Self::Sum(value) | Self::Max(value) => *value,
            Self::Ratio(numerator, denominator) => numerator / denominator,
            Self::Auc(auc) => auc.own.unwrap_or(f64::NAN),
        }
    }

    /// Whether it has anything to add to the others: its numbers are finite, and an AUC has bins.
    pub fn can_be_pooled(&self) -> bool {
        match self {
            Self::Auc(auc) => !auc.bins.is_empty(),
            _ => self.numbers().iter().all(|number| number.is_finite()),
        }
    }

    /// Such as `sum` or `auc`.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Sum(_) => "sum",
            Self::Max(_) => "max",
            Self::Ratio(..) => "ratio",
            Self::Auc(_) => "auc",
        }
    }

    /// Over the rows of all `parts`. It is NaN unless they are of one kind.
    pub fn value_of_all(parts: &[Self]) -> f64 {
        let total = |index: usize| parts.iter().map(|it| it.numbers()[index]).sum::<f64>();
        match parts.first() {
            Some(first) if parts.iter().any(|it| it.kind() != first.kind()) => f64::NAN,
            Some(Self::Sum(_)) => total(0),
            Some(Self::Max(_)) => parts.iter().map(Self::value).fold(f64::MIN, f64::max),
            Some(Self::Ratio(..)) => total(0) / total(1),
            Some(Self::Auc(_)) | None => Self::roc_of_all(parts).map_or(f64::NAN, area),
        }
    }

    /// The rates of false and true positives along the ROC curve of those `parts` that are AUCs, if it has both classes.
    pub fn roc_of_all(parts: &[Self]) -> Option<Vec<[f64; 2]>> {
        let bins = parts.iter().flat_map(|part| match part {
            Self::Auc(auc) => &auc.bins[..],
            _ => &[],
        });
        curve(&ranked(bins.copied()))
    }

    fn numbers(&self) -> Vec<f64> {
        match self {
            Self::Sum(value) | Self::Max(value) => vec![*value],
            Self::Ratio(numerator, denominator) => vec![*numerator, *denominator],
            Self::Auc(auc) => {
                let bins = auc.bins.iter();
                let bins = bins.flat_map(|bin| [bin.0, bin.1 as f64, bin.2 as f64]);
                [self.value()].into_iter().chain(bins).collect()
            }
        }
    }

    /// The one that `value` is. An AUC whose bins are too small or too many is none, and so does not leave a site as one.
    pub fn in_value(value: &Value) -> Option<Self> {
        let map = value.as_map().filter(|map| map.len() == 2)?;
        let kind = map.str(KIND)?;
        let number =
            |it: &Value| matches!(it, Value::Float(_) | Value::Int(_)).then(|| it.as_f64())?;
        let numbers: Option<Vec<_>> = map.list(NUMBERS).iter().map(number).collect();
        match (kind, &numbers?[..]) {
            ("sum", &[value]) => Some(Self::Sum(value)),
            ("max", &[value]) => Some(Self::Max(value)),
            ("ratio", &[numerator, denominator]) => Some(Self::Ratio(numerator, denominator)),
            ("auc", &[own, ref bins @ ..]) => Auc::of_numbers(own, bins).map(Self::Auc),
            _ => None,
        }
    }
}

impl Auc {
    fn of_numbers(own: f64, numbers: &[f64]) -> Option<Self> {
        let (bins, []) = numbers.as_chunks() else {
            return None;
        };
        let count =
            |it: f64| (it.fract() == 0.0 && (0.0..MOST_ROWS).contains(&it)).then_some(it as u64);
        let bin = |&[score, positive, negative]: &[f64; 3]| {
            let bin = Bin(score, count(positive)?, count(negative)?);
            (score.is_finite() && bin.rows() >= LEAST_ROWS).then_some(bin)
        };
        let bins: Vec<_> = bins.iter().map(bin).collect::<Option<_>>()?;
        let own = own.is_finite().then_some(own);
        (bins.len() <= MAX_BINS).then_some(Self { own, bins })
    }
}

impl From<Pooled> for Value {
    fn from(pooled: Pooled) -> Self {
        let numbers = Self::from_iter(pooled.numbers());
        let map = Map::new().with(KIND, pooled.kind());
        map.with(NUMBERS, numbers).into()
    }
}

/// `scores` with each [`Pooled`] one as its site's own number, for a reader that cannot pool.
pub fn without_pooling(scores: Map) -> Map {
    let plain = |(key, value): (Value, Value)| match (Pooled::in_value(&value), value) {
        (Some(pooled), _) => (key, pooled.value().into()),
        (None, Value::Map(map)) => (key, without_pooling(map).into()),
        (None, value) => (key, value),
    };
    scores.into_iter().map(plain).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The share of the pairs that are in order, with a half for a tie.
    fn exact(rows: &[(bool, f64)]) -> f64 {
        let of_class = |class| rows.iter().filter(move |it| it.0 == class).map(|it| it.1);
        let pairs = of_class(true).flat_map(|a| of_class(false).map(move |b| (a, b)));
        let wins = pairs.map(|(a, b)| f64::from(a > b) + f64::from(a == b) / 2.0);
        wins.clone().sum::<f64>() / wins.count() as f64
    }

    proptest! {
        #[test]
        fn a_site_s_own_auc_is_exact_and_its_bins_hold_every_row(
            rows in prop::collection::vec((any::<bool>(), (0..40).prop_map(f64::from)), 5..200),
        ) {
            let auc = Pooled::auc(rows.clone());
            prop_assert!((auc.value() - exact(&rows)).abs() < 1e-12 || exact(&rows).is_nan());
            let counts = auc.numbers()[1..].chunks(3).map(|bin| bin[1] + bin[2]).sum::<f64>();
            prop_assert_eq!(counts, rows.len() as f64);
            prop_assert_eq!(Pooled::in_value(&auc.clone().into()), Some(auc));
        }
    }

    #[test]
    fn sites_of_one_class_each_give_the_auc_of_all_rows() {
        let rows =
            |is: bool| (0..3000).map(move |row| (is, f64::from(row).sin() + f64::from(is) / 2.0));
        let sites = [true, false].map(|is| Pooled::auc(rows(is)));
        assert!(sites.iter().all(|site| site.value().is_nan()));
        let all: Vec<_> = rows(true).chain(rows(false)).collect();
        assert!((Pooled::value_of_all(&sites) - exact(&all)).abs() < 0.002);
    }

    #[test]
    fn bins_of_fewer_than_five_rows_are_no_score() {
        assert!(!Pooled::auc([(true, 1.0), (false, 0.0)]).can_be_pooled());
        assert!(!Pooled::auc([(true, f64::NAN); 9]).can_be_pooled());
        let numbers = Value::from_iter([0.5, 0.3, 2.0, 2.0]);
        let forged = Map::new().with(KIND, "auc").with(NUMBERS, numbers);
        assert_eq!(Pooled::in_value(&forged.into()), None);
    }
}
